//! Drives an origin's [`LimiterGroup`]: its lock, its clock and the wakers of the calls that wait.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;
use tower_keel_core::limiter::{
    self, Admission, AttemptResult, CallParameters, LimiterGroup, LimiterSettings, Permit, Ticket,
};
use tower_keel_core::time::Timestamp;

use super::{BulkheadSettings, RouteSnapshot, RouteState};
use crate::context::CallContext;
use crate::random::KeyedHasher;
use crate::telemetry::{Event, Reporter};
use crate::time::Moment;

/// A call that takes this long without returning `Pending` is CPU-bound. A yield costs a few
/// microseconds, which is about 1% of it.
const MIN_BUSY_TIME: Duration = Duration::from_micros(500);

type Group = LimiterGroup<oneshot::Sender<Permit>>;

/// The adaptive limits of one origin.
#[derive(Debug)]
pub(super) struct AdaptiveLimiter {
    group: Mutex<Group>,
    /// Time 0 of `group`.
    epoch: Moment,
    /// Keyed, since callers choose the names of tenants.
    tenant_hasher: KeyedHasher,
    reporter: Reporter,
}

/// One route's part of an [`AdaptiveLimiter`].
#[derive(Debug)]
pub(crate) struct RouteLimiter {
    name: Arc<str>,
    state: limiter::RouteState,
    waiter_count: AtomicU32,
    is_cpu_bound: AtomicBool,
}

/// A call's queue entry, and then its permit. It must be passed to [`AdaptiveLimiter::release`].
#[derive(Debug)]
pub(super) struct RoutePermit {
    stage: Stage,
    must_yield: bool,
    has_returned_pending: bool,
}

#[derive(Debug)]
enum Stage {
    Queued(Box<(Ticket, oneshot::Receiver<Permit>)>),
    Admitted(Permit),
    Rejected,
}

impl RouteLimiter {
    pub(super) fn new(name: Arc<str>) -> Self {
        Self {
            name,
            state: limiter::RouteState::default(),
            waiter_count: AtomicU32::new(0),
            is_cpu_bound: AtomicBool::new(false),
        }
    }
}

impl AsRef<Self> for RouteLimiter {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl RoutePermit {
    #[inline]
    pub(super) fn record_pending(&mut self) {
        self.has_returned_pending = true;
    }

    /// Records a success that ran for `run_time`.
    #[inline]
    pub(super) fn record_run_time(&self, route: &RouteLimiter, run_time: Duration) {
        let is_cpu_bound = !self.has_returned_pending && run_time >= MIN_BUSY_TIME;
        route.is_cpu_bound.store(is_cpu_bound, Relaxed);
    }
}

impl AdaptiveLimiter {
    pub(super) fn new(settings: &BulkheadSettings, reporter: Reporter) -> Self {
        Self {
            group: Mutex::new(Group::new(convert_settings(settings), 0.0)),
            epoch: Moment::now(),
            tenant_hasher: KeyedHasher::new(),
            reporter,
        }
    }

    pub(super) fn update_settings(&self, settings: &BulkheadSettings) {
        let now = self.convert_to_seconds(Moment::now());
        let mut group = self.group.lock();
        group.set_settings(convert_settings(settings));
        for limiter_index in 0..group.count_limiters() {
            admit_waiters(&mut group, limiter_index, now);
        }
    }

    /// Returns a permit, and when to poll it if the call must wait. `None` rejects the call.
    #[inline]
    pub(super) fn admit(
        &self,
        route: &RouteLimiter,
        call: &mut CallContext,
        get_tenant: impl FnOnce() -> Option<String>,
    ) -> Option<(RoutePermit, Option<Moment>)> {
        let now = self.convert_to_seconds(call.began());
        let mut parameters = CallParameters {
            deadline: self.convert_to_seconds(call.deadline().moment()),
            priority: call.priority().into(),
            tenant: 0,
        };
        let mut receiver = None;
        let mut group = self.group.lock();
        if group.has_limit(&route.state) {
            // `get_tenant` is the user's code, which must not run under the lock.
            let hash_tenant = || get_tenant().map_or(0, |name| self.tenant_hasher.hash_one(name));
            parameters.tenant = MutexGuard::unlocked(&mut group, hash_tenant);
        }
        let admission = group.admit_call(&route.state, now, parameters, || {
            let channel = oneshot::channel();
            receiver = Some(channel.1);
            channel.0
        });
        drop(group);

        let must_yield = route.is_cpu_bound.load(Relaxed);
        let (stage, due) = match admission {
            Admission::Admitted(permit) => {
                if permit.would_be_rejected {
                    self.reporter.emit(|| Event::WouldRefuse);
                }
                (Stage::Admitted(permit), must_yield.then(|| call.deadline().moment()))
            }
            Admission::Queued(ticket) => {
                route.waiter_count.fetch_add(1, Relaxed);
                let receiver = receiver.expect("a queued call has created its waiter");
                let due = self.convert_to_moment(ticket.expiry);
                (Stage::Queued(Box::new((ticket, receiver))), Some(due))
            }
            Admission::Rejected => return None,
        };
        Some((RoutePermit { stage, must_yield, has_returned_pending: false }, due))
    }

    /// Ready with whether the call is admitted. Poll it again at `due`.
    pub(super) fn poll_admission(
        &self,
        route: &RouteLimiter,
        permit: &mut RoutePermit,
        due: &mut Moment,
        cx: &mut Context<'_>,
    ) -> Poll<bool> {
        if let Stage::Queued(entry) = &mut permit.stage {
            let (ticket, receiver) = &mut **entry;
            permit.stage = match Pin::new(receiver).poll(cx) {
                Poll::Ready(granted) => granted.map_or(Stage::Rejected, Stage::Admitted),
                Poll::Pending => {
                    ready!(self.poll_expiry(route, ticket, due));
                    Stage::Rejected
                }
            };
            route.waiter_count.fetch_sub(1, Relaxed);
        }
        if matches!(permit.stage, Stage::Rejected) {
            return Poll::Ready(false);
        }
        // Calls to a CPU-bound handler queue in the runtime. The yield lets them reach admission,
        // where they are counted and ordered.
        if std::mem::take(&mut permit.must_yield) {
            ready!(pin!(tokio::task::yield_now()).poll(cx));
        }
        Poll::Ready(true)
    }

    /// Ready when the ticket has expired and has left the queue.
    fn poll_expiry(&self, route: &RouteLimiter, ticket: &mut Ticket, due: &mut Moment) -> Poll<()> {
        let now = Moment::now();
        if now < *due {
            return Poll::Pending;
        }
        let now = self.convert_to_seconds(now);
        if self.group.lock().expire_ticket(&route.state, now, ticket).is_some() {
            return Poll::Ready(());
        }
        *due = self.convert_to_moment(ticket.expiry);
        Poll::Pending
    }

    /// Excludes the time before `now`, which the call spent in the fixed limit's queue, from its latency.
    pub(super) fn restart_latency(&self, permit: &mut RoutePermit, now: Moment) {
        if let Stage::Admitted(permit) = &mut permit.stage {
            permit.admission_time = self.convert_to_seconds(now);
        }
    }

    /// Ends a call, whether it waits or is in flight. `result` is `Ignored` if it was not sent.
    #[inline]
    pub(super) fn release(
        &self,
        route: &RouteLimiter,
        permit: RoutePermit,
        result: AttemptResult,
        now: Moment,
    ) {
        let now = self.convert_to_seconds(now);
        let mut group = self.group.lock();
        let permit = match permit.stage {
            Stage::Admitted(permit) => permit,
            Stage::Queued(mut entry) => {
                route.waiter_count.fetch_sub(1, Relaxed);
                if group.cancel_ticket(&route.state, now, &entry.0).is_some() {
                    return;
                }
                entry.1.try_recv().expect("a permit is sent under the lock that dequeues its call")
            }
            Stage::Rejected => return,
        };
        let limiter_index = permit.limiter_index;
        group.release_permit(&route.state, now, permit, result);
        admit_waiters(&mut group, limiter_index, now);
    }

    pub(super) fn has_any_limit(&self) -> bool {
        let now = self.convert_to_seconds(Moment::now());
        self.group.lock().has_any_limit(now)
    }

    /// Whether a new call on `route` would wait.
    pub(super) fn is_saturated(&self, route: &RouteLimiter) -> bool {
        let now = self.convert_to_seconds(Moment::now());
        self.group.lock().take_snapshot(&route.state, now).is_saturated
    }

    pub(super) fn take_snapshot(&self, route: &RouteLimiter) -> RouteSnapshot {
        let now = self.convert_to_seconds(Moment::now());
        let limiter = self.group.lock().take_snapshot(&route.state, now);
        let load = route.state.get_load();
        let queued = route.waiter_count.load(Relaxed);
        RouteSnapshot {
            route: route.name.to_string(),
            state: match limiter.limit {
                None => RouteState::Healthy,
                Some(_) if limiter.is_overloaded => RouteState::Overloaded,
                Some(_) => RouteState::Limited,
            },
            limit: limiter.limit,
            in_flight: load.call_count.saturating_sub(queued),
            queued,
            refused: load.rejection_count,
            usual_latency: Duration::try_from_secs_f64(load.min_latency).ok(),
            recent_latency: Duration::try_from_secs_f64(load.latency).ok(),
        }
    }

    #[inline]
    fn convert_to_seconds(&self, moment: Moment) -> f64 {
        if moment == Moment::NEVER {
            return f64::INFINITY;
        }
        Timestamp::from(moment).0.saturating_sub(Timestamp::from(self.epoch).0) as f64 * 1e-9
    }

    /// Rounds up by more than the error of an `f64`, so that a ticket has expired when it is due.
    fn convert_to_moment(&self, seconds: f64) -> Moment {
        self.epoch + Duration::try_from_secs_f64(seconds.max(0.0) + 1e-6).unwrap_or(Duration::MAX)
    }
}

#[inline]
fn admit_waiters(group: &mut Group, limiter_index: u32, now: f64) {
    while let Some((sender, permit)) = group.pop_waiter(limiter_index, now) {
        // A call leaves the queue under the lock before it drops its receiver, so this cannot fail.
        let _ = sender.send(permit);
    }
}

fn convert_settings(settings: &BulkheadSettings) -> LimiterSettings {
    let target_latency = settings.target_latency.filter(|&latency| latency != Duration::MAX);
    LimiterSettings {
        target_latency: target_latency.map_or(f64::INFINITY, |latency| latency.as_secs_f64()),
        // Disabling `adaptive` admits the calls that wait.
        observe_only: settings.observe_only || !settings.adaptive,
        ..LimiterSettings::default()
    }
}
