//! Assigns an origin's routes to limiters.
//!
//! All routes start on one shared limiter, so routes with too few calls to be measured alone are
//! measured together. When that limiter is congested and one route has much of its backlog, the
//! route keeps the limiter and the others move to a new one. This isolates a heavy hitter, so that
//! an overloaded route does not delay routes that have capacity of their own.

use super::admission::{
    Admission, AttemptResult, CallParameters, Limiter, LimiterSettings, LimiterSnapshot, Permit,
    Ticket,
};
use super::route::RouteState;

/// The share of the shared limiter's calls at which a route is isolated. It is below a half, so that
/// two overloaded routes are isolated in turn.
const HEAVY_ROUTE_RATIO: f64 = 0.4;
/// In calls: a route with fewer may have that share by chance.
const MIN_HEAVY_ROUTE_CALL_COUNT: u32 = 8;

/// The limiters of one origin. `W` is whatever wakes a waiting call.
///
/// After [`release_permit`](Self::release_permit) or [`set_settings`](Self::set_settings), call
/// [`pop_waiter`](Self::pop_waiter) until it returns `None`, for the permit's limiter or for each.
#[derive(Debug)]
pub struct LimiterGroup<W> {
    settings: LimiterSettings,
    limiters: Vec<Slot<W>>,
    shared_index: usize,
}

#[derive(Debug)]
struct Slot<W> {
    limiter: Limiter<W>,
    /// Starts at 1 and counts reuses, each of which ends the previous route's claim.
    generation: u32,
}

impl<W> LimiterGroup<W> {
    /// A group with no limit.
    pub fn new(settings: LimiterSettings, now: f64) -> Self {
        let slot = Slot { limiter: Limiter::new(0, now), generation: 1 };
        Self { settings, limiters: vec![slot], shared_index: 0 }
    }

    /// Replaces the settings. Calls that wait keep their deadlines.
    pub fn set_settings(&mut self, settings: LimiterSettings) {
        self.settings = settings;
    }

    /// Whether `route` has a limit, without checking whether that limit is idle.
    pub fn has_limit(&self, route: &RouteState) -> bool {
        self.limiters[self.find_limiter(route)].limiter.has_limit()
    }

    /// Whether any route has a limit.
    pub fn has_any_limit(&mut self, now: f64) -> bool {
        self.limiters.iter_mut().any(|slot| {
            slot.limiter.remove_idle_limit(now);
            slot.limiter.has_limit()
        })
    }

    /// The bound on a limiter's index.
    pub fn count_limiters(&self) -> u32 {
        self.limiters.len() as u32
    }

    /// Decides on a new call. `create_waiter` is called only if the call is queued.
    pub fn admit_call(
        &mut self,
        route: &RouteState,
        now: f64,
        call: CallParameters,
        create_waiter: impl FnOnce() -> W,
    ) -> Admission {
        let index = self.assign_limiter(route, now);
        let limiter = &mut self.limiters[index].limiter;
        let admission = limiter.admit_call(&self.settings, now, call, create_waiter);
        route.record_admission(&admission);
        admission
    }

    /// Ends an admitted call.
    pub fn release_permit(
        &mut self,
        route: &RouteState,
        now: f64,
        permit: Permit,
        result: AttemptResult,
    ) {
        route.record_exit();
        if result == AttemptResult::Success {
            route.record_latency(now - permit.admission_time);
        }
        let index = permit.limiter_index as usize;
        // The call is no sample of a limiter that its route has left.
        let result =
            if index == self.find_limiter(route) { result } else { AttemptResult::Ignored };
        self.limiters[index].limiter.release_permit(now, permit, result);
    }

    /// Admits the next call that waits for the limiter at `limiter_index`, if that has room.
    pub fn pop_waiter(&mut self, limiter_index: u32, now: f64) -> Option<(W, Permit)> {
        self.limiters[limiter_index as usize].limiter.pop_waiter(&self.settings, now)
    }

    /// Rejects the call and returns its waiter, if it can no longer meet its deadline. Otherwise
    /// the call has a permit already, or `ticket.expiry` is now later.
    pub fn expire_ticket(
        &mut self,
        route: &RouteState,
        now: f64,
        ticket: &mut Ticket,
    ) -> Option<W> {
        let waiter =
            self.limiters[ticket.limiter_index as usize].limiter.expire_ticket(now, ticket)?;
        route.record_rejection();
        route.record_exit();
        Some(waiter)
    }

    /// Removes a call whose caller stopped waiting. `None` means that the call has a permit
    /// already, which must be released.
    pub fn cancel_ticket(&mut self, route: &RouteState, now: f64, ticket: &Ticket) -> Option<W> {
        let waiter =
            self.limiters[ticket.limiter_index as usize].limiter.cancel_ticket(now, ticket)?;
        route.record_exit();
        Some(waiter)
    }

    /// The state of the limiter that `route` uses.
    pub fn take_snapshot(&mut self, route: &RouteState, now: f64) -> LimiterSnapshot {
        let index = self.find_limiter(route);
        let limiter = &mut self.limiters[index].limiter;
        limiter.remove_idle_limit(now);
        limiter.take_snapshot(&self.settings)
    }

    fn find_limiter(&self, route: &RouteState) -> usize {
        let (index, generation) = route.get_slot();
        if self.limiters[index].generation == generation { index } else { self.shared_index }
    }

    fn assign_limiter(&mut self, route: &RouteState, now: f64) -> usize {
        let index = self.find_limiter(route);
        let Slot { limiter, generation } = &mut self.limiters[index];
        limiter.remove_idle_limit(now);
        if index == self.shared_index
            && limiter.is_congested()
            && route.count_calls() >= MIN_HEAVY_ROUTE_CALL_COUNT
            && f64::from(route.count_calls()) >= HEAVY_ROUTE_RATIO * limiter.count_calls() as f64
        {
            limiter.record_isolation(now, route.get_load());
            route.set_slot(index, *generation);
            self.shared_index = self.create_limiter(now);
        }
        index
    }

    /// Reuses an idle slot if there is one, so the slots are bounded by the routes under a limit.
    fn create_limiter(&mut self, now: f64) -> usize {
        for (index, slot) in self.limiters.iter_mut().enumerate() {
            slot.limiter.remove_idle_limit(now);
            if !slot.limiter.has_limit() && slot.limiter.count_calls() == 0 {
                slot.limiter = Limiter::new(index as u32, now);
                slot.generation = slot.generation.wrapping_add(1).max(1);
                return index;
            }
        }
        let index = self.limiters.len();
        self.limiters.push(Slot { limiter: Limiter::new(index as u32, now), generation: 1 });
        index
    }
}
