//! An origin's breaker and those of its routes. A call passes its route's, and then its origin's.
//!
//! The origin's breaker counts failed connections, and a route's counts that route's other failures.

use std::sync::Arc;
use std::time::Duration;

use tower_keel_core::breaker::{CallResult, Counts, OutageStatus};
use tower_keel_core::time::scale;

use super::aggregate::{BreakerScope, StateAggregator};
use super::shared::{Admission, SharedBreaker};
use super::summary::Summary;
use super::{BreakerSettings, BreakerSnapshot, BreakerState, Score};
use crate::context::CallContext;
use crate::error::Error;
use crate::gate::Ending;
use crate::route::RouteTable;
use crate::telemetry::{Event, Reporter};
use crate::time::{AtomicMoment, Moment};

/// An open route with no probe for this long after its open wait is closed when another route
/// succeeds. It would otherwise show an outage indefinitely.
const STALE_ROUTE_TIMEOUT: Duration = Duration::from_secs(10);
/// A rejection is delayed by at most this ratio of the call's remaining time, so that the caller
/// gets the rejection and not a timeout.
const MAX_REJECTION_DELAY_RATIO: f64 = 0.9;

const IGNORED: CallResult = CallResult::fast(Score::Ignored);

#[derive(Debug)]
pub(crate) struct OriginBreaker {
    breaker: SharedBreaker,
    stale_check_at: AtomicMoment,
    aggregator: Arc<StateAggregator>,
}

#[derive(Debug)]
pub(crate) struct RouteBreaker {
    name: Arc<str>,
    breaker: SharedBreaker,
}

impl AsRef<Self> for RouteBreaker {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// An admitted call.
#[derive(Debug)]
pub(crate) struct BreakerPermit {
    route: Option<Admission>,
    origin: Admission,
}

impl BreakerPermit {
    #[inline]
    pub(crate) fn is_probe(&self) -> bool {
        self.origin.is_probe() || self.route.as_ref().is_some_and(Admission::is_probe)
    }
}

impl OriginBreaker {
    pub(crate) fn new(settings: &Arc<BreakerSettings>, reporter: Reporter) -> Self {
        let aggregator = StateAggregator::new(reporter);
        Self {
            breaker: SharedBreaker::new(settings, aggregator.clone(), BreakerScope::Origin),
            stale_check_at: AtomicMoment::new(Moment::NEVER),
            aggregator,
        }
    }

    pub(crate) fn new_route(&self, name: Arc<str>) -> RouteBreaker {
        let breaker = SharedBreaker::new(
            &self.breaker.settings(),
            self.aggregator.clone(),
            BreakerScope::Route,
        );
        RouteBreaker { name, breaker }
    }

    pub(crate) fn get_settings(&self) -> Arc<BreakerSettings> {
        self.breaker.settings()
    }

    pub(crate) fn update(
        &self,
        settings: &Arc<BreakerSettings>,
        routes: &RouteTable<impl AsRef<RouteBreaker>>,
    ) {
        self.breaker.update(settings);
        routes.for_each(|route| route.as_ref().breaker.update(settings));
    }

    #[inline]
    pub(crate) fn is_per_route(&self) -> bool {
        self.breaker.summary().has(Summary::PER_ROUTE)
    }

    #[inline]
    pub(crate) fn admit(
        &self,
        route: Option<&RouteBreaker>,
        call: &mut CallContext,
    ) -> Result<BreakerPermit, Error> {
        let now = call.began();
        let is_retry = call.resends() > 0;
        let Some(route) = route.filter(|_| self.is_per_route()) else {
            return Ok(BreakerPermit { route: None, origin: self.breaker.admit(now, is_retry)? });
        };
        let route_admission = route.breaker.admit(now, is_retry)?;
        match self.breaker.admit(now, is_retry) {
            Ok(origin) => Ok(BreakerPermit { route: Some(route_admission), origin }),
            Err(rejection) => {
                route.breaker.complete_call(&route_admission, IGNORED);
                Err(rejection)
            }
        }
    }

    /// Paces rejections, which would otherwise drain a closed loop. Returns when to call it again
    /// with the same `reject_at`, which starts as `NEVER`, or `None` to go on to `admit`.
    #[inline]
    pub(crate) fn delay_rejection(
        &self,
        route: &RouteBreaker,
        reject_at: &mut Moment,
        deadline: Moment,
    ) -> Option<Moment> {
        self.get_breakers(route).filter(|breaker| !breaker.is_closed()).find_map(|breaker| {
            breaker.with_machine(|machine, now| {
                let max_delay = scale(deadline - Moment::from(now), MAX_REJECTION_DELAY_RATIO);
                let mut reserved = (*reject_at).into();
                let due = machine.delay_rejection(&mut reserved, max_delay, now);
                *reject_at = reserved.into();
                due.map(Moment::from)
            })
        })
    }

    /// Whether the breakers record no results.
    pub(crate) fn is_disabled(&self) -> bool {
        self.breaker.state() == BreakerState::Disabled
    }

    /// The older of the origin's and the route's outage.
    pub(crate) fn get_outage(&self, route: &RouteBreaker) -> Option<OutageStatus> {
        if self.breaker.state() == BreakerState::ForcedOpen {
            return None;
        }
        self.get_breakers(route)
            .filter_map(|breaker| breaker.with_machine(|machine, _| machine.get_outage()))
            .min_by_key(|outage| outage.since)
    }

    /// The breakers that a call on `route` passes, in order.
    #[inline]
    fn get_breakers<'a>(
        &'a self,
        route: &'a RouteBreaker,
    ) -> impl Iterator<Item = &'a SharedBreaker> {
        self.is_per_route().then_some(&route.breaker).into_iter().chain([&self.breaker])
    }

    /// `Some` if another attempt on `route` would be rejected now.
    #[inline]
    pub(crate) fn get_rejection_end(&self, route: Option<&RouteBreaker>) -> Option<Moment> {
        let is_route_open = route.is_some_and(|route| !route.breaker.is_closed());
        (is_route_open && self.is_per_route() || !self.breaker.is_closed()).then_some(Moment::NEVER)
    }

    /// Records a response head whose body will decide the result.
    #[inline]
    pub(crate) fn record_head(&self, route: Option<&RouteBreaker>, permit: &mut BreakerPermit) {
        self.breaker.record_head(&mut permit.origin);
        if let Some((route, admission)) = route.zip(permit.route.as_mut()) {
            route.breaker.record_head(admission);
        }
    }

    /// Records a result. Returns the end of the open wait if either breaker is now open.
    #[inline]
    pub(crate) fn record_ending(
        &self,
        route: Option<&RouteBreaker>,
        routes: &RouteTable<impl AsRef<RouteBreaker>>,
        permit: &BreakerPermit,
        ending: Ending,
    ) -> Option<Moment> {
        let result = self.breaker.classify_ending(&permit.origin, ending);
        if let Some(CallResult { score, slow, .. }) = result {
            self.aggregator.reporter.emit(|| Event::BreakerRecorded { score, slow });
        }
        let result = result.unwrap_or(IGNORED);
        let record_at_origin = |result| self.breaker.complete_call(&permit.origin, result);
        let Some((route, route_admission)) = route.zip(permit.route.as_ref()) else {
            return record_at_origin(result);
        };
        let (for_route, for_origin) = match result.score {
            Score::Failure if ending == Ending::Unreachable => (IGNORED, result),
            Score::Success if !result.slow => (result, result),
            _ => (result, IGNORED),
        };
        let was_route_down =
            route.breaker.summary().has(Summary::TIMES_FAILURES) && !route.breaker.is_closed();
        let route_open_until = route.breaker.complete_call(route_admission, for_route);
        let origin_open_until = record_at_origin(for_origin);
        if let Some(until) = route_open_until {
            self.stale_check_at.set(self.stale_check_at.get().min(until + STALE_ROUTE_TIMEOUT));
        }
        if for_origin.score == Score::Success {
            if was_route_down && route.breaker.is_closed() {
                // An outage often covers all routes, and a slow route's own probe would take long.
                routes.for_each(|route| route.as_ref().breaker.reset());
            } else if route_admission.started_at() >= self.stale_check_at.get() {
                self.close_stale_routes(routes, route_admission.started_at());
            }
        }
        route_open_until.max(origin_open_until)
    }

    /// Whether a call on any route would be rejected now.
    #[inline]
    pub(crate) fn rejects_all(&self) -> bool {
        !self.breaker.would_admit()
    }

    /// The state of the worst of the origin's and the routes' breakers.
    pub(crate) fn take_snapshot(
        &self,
        key: Option<String>,
        routes: &RouteTable<impl AsRef<RouteBreaker>>,
    ) -> BreakerSnapshot {
        let take_snapshot = |breaker: &SharedBreaker, key| {
            breaker.with_machine(|machine, _| {
                let Counts { calls, failed, slow } = machine.results.get_counts();
                let state = machine.state;
                let refused = machine.refused;
                BreakerSnapshot { key, state, calls, failed, slow, refused, routes: Vec::new() }
            })
        };
        let mut of_routes = Vec::new();
        if self.get_settings().per_route == Some(true) {
            routes.for_each(|route| {
                let RouteBreaker { name, breaker, .. } = route.as_ref();
                of_routes.push(take_snapshot(breaker, Some(name.to_string())));
            });
        }
        of_routes.sort_by(|left, right| left.key.cmp(&right.key));
        let origin = take_snapshot(&self.breaker, None);
        let candidates = of_routes.iter().filter(|_| !origin.state.is_manual()).chain([&origin]);
        let worst = candidates.max_by_key(|breaker| breaker.severity()).unwrap_or(&origin);
        BreakerSnapshot { key, routes: of_routes.clone(), ..*worst }
    }

    /// Copies a state that was forced for all keys.
    pub(crate) fn inherit(&self, unkeyed: &Self) {
        let state = unkeyed.breaker.state();
        if state.is_manual() {
            self.breaker.with_machine_unreported(|machine, _| machine.force(state));
        }
    }

    pub(crate) fn is_holding_back(&self, routes: &RouteTable<impl AsRef<RouteBreaker>>) -> bool {
        self.breaker.state() != BreakerState::Closed
            || routes.any(|route| !route.as_ref().breaker.is_closed())
    }

    /// Reports an evicted breaker as closed, which is how it will be created again.
    pub(crate) fn forget(&self, routes: &RouteTable<impl AsRef<RouteBreaker>>) {
        self.force(BreakerState::Closed, routes);
    }

    pub(crate) fn force(&self, state: BreakerState, routes: &RouteTable<impl AsRef<RouteBreaker>>) {
        self.breaker.with_machine(|machine, _| machine.force(state));
        routes.for_each(|route| {
            route.as_ref().breaker.with_machine(|machine, _| machine.force(BreakerState::Closed));
        });
    }

    #[cold]
    fn close_stale_routes(&self, routes: &RouteTable<impl AsRef<RouteBreaker>>, now: Moment) {
        self.stale_check_at.set(Moment::NEVER);
        routes.for_each(|route| {
            let breaker = &route.as_ref().breaker;
            if breaker.is_closed() {
                return;
            }
            if breaker
                .with_machine(|machine, _| now >= Moment::from(machine.until) + STALE_ROUTE_TIMEOUT)
            {
                breaker.reset();
            } else {
                self.stale_check_at.set(now + STALE_ROUTE_TIMEOUT);
            }
        });
    }
}
