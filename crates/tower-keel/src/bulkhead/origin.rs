//! An origin's bulkhead. A call passes its route's adaptive limit, and then the fixed limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use tower_keel_core::limiter::AttemptResult;

use super::adaptive::{AdaptiveLimiter, RouteLimiter, RoutePermit};
use super::semaphore::{Semaphore, WaiterKey};
use super::{BulkheadSettings, BulkheadSnapshot};
use crate::context::{CallContext, Priority};
use crate::error::{Error, ErrorKind};
use crate::gate::{Decision, Ending};
use crate::route::RouteTable;
use crate::telemetry::Reporter;
use crate::time::Moment;
use crate::verdict::Verdict;

#[derive(Debug)]
pub(crate) struct OriginBulkhead {
    semaphore: Semaphore,
    is_adaptive: AtomicBool,
    limiter: AdaptiveLimiter,
}

/// What a call holds in a bulkhead, until it is passed to [`OriginBulkhead::release`].
#[derive(Debug)]
pub(crate) struct BulkheadPermit {
    stage: Stage,
    /// Held until the response head.
    route: Option<RoutePermit>,
    /// When the call got its slot. `NEVER` once its latency is recorded, or if it is not measured.
    start: Moment,
}

#[derive(Clone, Copy, Debug)]
enum Stage {
    AwaitingRouteLimit { deadline: Moment, priority: Priority },
    AwaitingSlot(WaiterKey),
    HoldingSlot,
    HoldingStream,
}

impl BulkheadPermit {
    /// Records that the inner service returned `Pending`, and so is not blocking its thread.
    #[inline]
    pub(crate) fn record_pending(&mut self) {
        if let Some(route) = &mut self.route {
            route.record_pending();
        }
    }
}

impl OriginBulkhead {
    pub(crate) fn new(settings: &Arc<BulkheadSettings>, reporter: Reporter) -> Self {
        Self {
            limiter: AdaptiveLimiter::new(settings, reporter.clone()),
            semaphore: Semaphore::new(settings, reporter),
            is_adaptive: AtomicBool::new(settings.adaptive),
        }
    }

    pub(crate) fn new_route(&self, name: Arc<str>) -> RouteLimiter {
        RouteLimiter::new(name)
    }

    pub(crate) fn update(&self, settings: &Arc<BulkheadSettings>) {
        self.semaphore.update(settings);
        self.limiter.update_settings(settings);
        self.is_adaptive.store(settings.adaptive, Relaxed);
    }

    #[inline]
    pub(crate) fn is_adaptive(&self) -> bool {
        self.is_adaptive.load(Relaxed)
    }

    #[inline]
    pub(crate) fn admit(
        &self,
        route: Option<&RouteLimiter>,
        call: &mut CallContext,
        get_tenant: impl FnOnce() -> Option<String>,
    ) -> Decision<BulkheadPermit> {
        let (deadline, priority) = (call.deadline().moment(), call.priority());
        let stage = Stage::AwaitingRouteLimit { deadline, priority };
        let mut permit = BulkheadPermit { stage, route: None, start: Moment::NEVER };
        if let Some(route) = route.filter(|_| self.is_adaptive()) {
            let Some((route_permit, due)) = self.limiter.admit(route, call, get_tenant) else {
                return Decision::Refuse(new_rejection());
            };
            permit.route = Some(route_permit);
            if let Some(due) = due {
                return Decision::Wait(permit, due);
            }
        }
        if self.semaphore.try_acquire(priority) {
            permit.stage = Stage::HoldingSlot;
            if permit.route.is_some() || self.semaphore.has_queue() {
                permit.start = call.began();
            }
            return Decision::Admit(permit);
        }
        let Some((waiter_key, due)) = self.semaphore.enqueue(priority, deadline) else {
            self.release(route, &mut permit);
            return Decision::Refuse(new_rejection());
        };
        permit.stage = Stage::AwaitingSlot(waiter_key);
        Decision::Wait(permit, due)
    }

    /// Ready when a waiting call has its slot, or is rejected. Poll it again at `due`.
    pub(crate) fn poll_turn(
        &self,
        route: Option<&RouteLimiter>,
        permit: &mut BulkheadPermit,
        due: &mut Moment,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let now = Moment::now();
        if let Stage::AwaitingRouteLimit { deadline, priority } = permit.stage
            && let Some((route, route_permit)) = route.zip(permit.route.as_mut())
        {
            if !ready!(self.limiter.poll_admission(route, route_permit, due, cx)) {
                return Poll::Ready(Err(new_rejection()));
            }
            if !self.semaphore.try_acquire(priority) {
                let (waiter_key, expiry) =
                    self.semaphore.enqueue(priority, deadline).ok_or_else(new_rejection)?;
                permit.stage = Stage::AwaitingSlot(waiter_key);
                *due = expiry;
            }
        }
        if let Stage::AwaitingSlot(waiter_key) = permit.stage {
            if self.semaphore.poll_granted(waiter_key, cx).is_pending() {
                return if now >= *due { Poll::Ready(Err(new_rejection())) } else { Poll::Pending };
            }
            if let Some(route_permit) = &mut permit.route {
                self.limiter.restart_latency(route_permit, now);
            }
        }
        permit.stage = Stage::HoldingSlot;
        permit.start = now;
        Poll::Ready(Ok(()))
    }

    /// The backend's load shows in the time to the response head, and not in a long download.
    #[inline]
    pub(crate) fn record_head(&self, route: Option<&RouteLimiter>, permit: &mut BulkheadPermit) {
        self.record_ending(route, permit, Ending::Answered(Verdict::Success));
    }

    #[inline]
    pub(crate) fn record_ending(
        &self,
        route: Option<&RouteLimiter>,
        permit: &mut BulkheadPermit,
        ending: Ending,
    ) {
        let start = std::mem::replace(&mut permit.start, Moment::NEVER);
        if start != Moment::NEVER {
            self.record_latency(route.zip(permit.route.take()), start, ending);
        }
    }

    fn record_latency(
        &self,
        route: Option<(&RouteLimiter, RoutePermit)>,
        start: Moment,
        ending: Ending,
    ) {
        let result = classify_ending(ending);
        let now = Moment::now();
        if result != AttemptResult::Ignored {
            self.semaphore.record_run_time(now - start, result == AttemptResult::Success);
        }
        if let Some((route, permit)) = route {
            if result == AttemptResult::Success {
                permit.record_run_time(route, now - start);
            }
            self.limiter.release(route, permit, result, now);
        }
    }

    #[inline]
    pub(crate) fn release(&self, route: Option<&RouteLimiter>, permit: &mut BulkheadPermit) {
        match permit.stage {
            Stage::AwaitingRouteLimit { .. } => {}
            Stage::AwaitingSlot(waiter_key) => self.semaphore.cancel_wait(waiter_key),
            Stage::HoldingSlot => self.semaphore.release(),
            Stage::HoldingStream => self.semaphore.close_stream(),
        }
        if let Some(route) = route
            && let Some(route_permit) = permit.route.take()
        {
            self.limiter.release(route, route_permit, AttemptResult::Ignored, Moment::now());
        }
    }

    /// Exchanges the slot for one of the `streams` permits, if one is free.
    pub(crate) fn try_open_stream(&self, permit: &mut BulkheadPermit) -> bool {
        if matches!(permit.stage, Stage::HoldingSlot) && self.semaphore.try_open_stream() {
            permit.stage = Stage::HoldingStream;
            self.semaphore.release();
        }
        matches!(permit.stage, Stage::HoldingStream)
    }

    pub(crate) fn take_snapshot(
        &self,
        key: Option<String>,
        routes: &RouteTable<impl AsRef<RouteLimiter>>,
    ) -> BulkheadSnapshot {
        let mut snapshot = self.semaphore.snapshot(key);
        if self.is_adaptive() {
            routes
                .for_each(|route| snapshot.routes.push(self.limiter.take_snapshot(route.as_ref())));
        }
        snapshot.routes.sort_by(|left, right| left.route.cmp(&right.route));
        snapshot.queued += snapshot.routes.iter().map(|route| route.queued).sum::<u32>();
        snapshot
    }

    /// Whether any route has an adaptive limit.
    pub(crate) fn is_limiting(&self) -> bool {
        self.is_adaptive() && self.limiter.has_any_limit()
    }

    /// Whether a new call on `route` would wait for the adaptive limit.
    pub(crate) fn is_saturated(&self, route: &RouteLimiter) -> bool {
        self.is_adaptive() && self.limiter.is_saturated(route)
    }
}

#[inline]
fn classify_ending(ending: Ending) -> AttemptResult {
    match ending {
        Ending::Answered(Verdict::Success) => AttemptResult::Success,
        Ending::Answered(Verdict::Transient(_)) => AttemptResult::Failure,
        // A response that names a wait is about a rate, which pacing handles.
        Ending::Answered(Verdict::Throttled(hint)) if hint.wait.is_none() => AttemptResult::Failure,
        Ending::TimedOut | Ending::Abandoned => AttemptResult::Cancelled,
        _ => AttemptResult::Ignored,
    }
}

fn new_rejection() -> Error {
    Error::not_started(ErrorKind::BulkheadFull)
}
