//! The policies that admit, delay or reject a preset's attempt, in their order.

use std::borrow::Borrow;
use std::task::{Context, Poll, ready};

use super::fixed_limits::RoutePermit;
use super::{Permit, Pipeline, PresetCall, Target};
use crate::context::Link;
use crate::driver::{Ending, QueueWait};
use crate::error::Error;
use crate::gate::AttemptPermit;
use crate::pacing::PacingPermit;
use crate::time::{Alarm, Moment};
use crate::timeout::Watch;

/// The steps of admission, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    FixedLimits,
    Pacing,
    /// The breaker is open, and the attempt waits for its rejection or for a probe.
    DelayedRejection,
    /// The attempt timeout starts after the breaker, so that it covers the bulkhead's queue and
    /// the breaker counts it.
    Breaker,
    Bulkhead,
    Admitted,
}

/// Which tenant a request belongs to, for the policies that ask.
pub(crate) trait Tenants {
    /// Whose quota the request uses.
    fn get_quota_owner(&self) -> Option<String> {
        None
    }

    /// Whose fair share of the concurrency limit it uses.
    fn get_tenant(&self) -> Option<String> {
        None
    }
}

/// One attempt's progress through admission, its context and its timeouts.
#[derive(Debug)]
pub(crate) struct Admission {
    /// The call's link, with the attempt's own start and deadline.
    pub(crate) link: Link,
    pub(crate) watch: Watch,
    /// The step to enter, or the one that the attempt waits at.
    step: Step,
    wait: Option<Box<QueueWait>>,
    /// When the attempt timeout starts, if the caller has waited for `poll_ready`.
    wait_start: Moment,
    /// When the open breaker rejects the attempt, or `NEVER`.
    reject_at: Moment,
    route_permit: Option<RoutePermit>,
    pacing: Option<Box<PacingPermit>>,
}

impl Admission {
    /// For an attempt whose caller began to wait for the service at `wait_start`.
    #[inline]
    pub(crate) fn new<P, T>(call: &PresetCall<P, T>, mut link: Link, wait_start: Moment) -> Self
    where
        P: AsRef<Pipeline>,
    {
        let listeners = call.pipeline.as_ref().get_listeners();
        Self {
            watch: Watch::new(
                link.context.began(),
                call.deadline.clone(),
                call.idle_timeout,
                listeners,
            ),
            link,
            step: Step::FixedLimits,
            wait: None,
            wait_start,
            reject_at: Moment::NEVER,
            route_permit: None,
            pacing: None,
        }
    }

    /// Waits for the inner service before any step, as a caller's `poll_ready` does. A call that
    /// holds the service's readiness may be queued for a permit, so none is held during this wait.
    /// It counts against the attempt timeout, and an open breaker skips it.
    pub(crate) fn poll_readiness<P, T: Borrow<Target>>(
        &mut self,
        call: &PresetCall<P, T>,
        alarm: &mut Alarm,
        poll_service: impl FnOnce(&Link) -> Poll<Result<(), Error>>,
    ) -> Poll<Result<(), Error>> {
        self.wait_start = self.wait_start.min(self.link.context.began());
        let expiry = self.watch.limit.expiry.at.min(self.wait_start + call.attempt_timeout);
        let has_expired = Moment::now() >= expiry || alarm.is_due(expiry);
        if !has_expired && !call.is_breaker_open() {
            ready!(poll_service(&self.link))?;
        }
        self.link.context.reset_start();
        Poll::Ready(Ok(()))
    }

    /// Enters each remaining step. Returns true if the attempt is admitted, and false if it waits.
    #[inline]
    pub(crate) fn advance<P, T>(
        &mut self,
        call: &PresetCall<P, T>,
        permit: &mut Permit<T>,
        tenants: &impl Tenants,
    ) -> Result<bool, Error>
    where
        P: AsRef<Pipeline>,
        T: Borrow<Target>,
    {
        let origin = &call.target.borrow().origin;
        match self.enter_steps(call, permit, tenants) {
            Ok(None) => Ok(true),
            Ok(Some(due)) => {
                let wait = QueueWait::new(self.link.context.began(), due, &origin.reporter);
                self.wait = Some(Box::new(wait));
                Ok(false)
            }
            Err(error) => Err(report_rejection(error, permit)),
        }
    }

    /// Ready when the attempt is admitted or rejected.
    pub(crate) fn poll<P, T>(
        &mut self,
        call: &PresetCall<P, T>,
        permit: &mut Permit<T>,
        tenants: &impl Tenants,
        alarm: &mut Alarm,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>>
    where
        P: AsRef<Pipeline>,
        T: Borrow<Target>,
    {
        let Target { origin, route } = call.target.borrow();
        loop {
            if let Some(wait) = &mut self.wait {
                let polled = match (self.step, &mut self.pacing, &mut permit.bulkhead) {
                    (Step::Pacing, Some(pacing), _) => pacing.poll_turn(&mut wait.due, cx),
                    (Step::Bulkhead, _, Some(slot)) => origin.state.bulkhead.poll_turn(
                        Some(&route.limiter),
                        slot,
                        &mut wait.due,
                        cx,
                    ),
                    _ if Moment::now() >= wait.due => Poll::Ready(Ok(())),
                    _ => Poll::Pending,
                };
                let Poll::Ready(result) = polled else {
                    wait.set_alarm(alarm, cx.waker());
                    return Poll::Pending;
                };
                result.map_err(|error| report_rejection(error, permit))?;
                wait.report_admission();
                self.wait = None;
                self.wait_start = Moment::NEVER;
                self.link.context.reset_start();
                self.step = self.step.next();
            }
            if self.advance(call, permit, tenants)? {
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// Stops at a step that makes the attempt wait, and returns when to poll it.
    #[inline]
    fn enter_steps<P, T>(
        &mut self,
        call: &PresetCall<P, T>,
        permit: &mut Permit<T>,
        tenants: &impl Tenants,
    ) -> Result<Option<Moment>, Error>
    where
        P: AsRef<Pipeline>,
        T: Borrow<Target>,
    {
        let Target { origin, route } = call.target.borrow();
        let context = &mut self.link.context;
        let now = context.began();
        self.watch.require_time_left(now)?;

        if self.step == Step::FixedLimits {
            if call.has_fixed_limits {
                let settings = &call.pipeline.as_ref().settings;
                let rule = call.route_rule.as_ref();
                let (route_permit, due) =
                    origin.state.fixed_limits.admit(settings, rule, context)?;
                self.route_permit = route_permit;
                if due.is_some() {
                    return Ok(due);
                }
            }
            self.step = Step::Pacing;
        }
        if self.step == Step::Pacing {
            if call.is_pacing_enabled && route.throttle_window.contains(now) {
                let owner = (origin.reporter.key_text(), &route.name, tenants.get_quota_owner());
                let (pacing, due) =
                    call.pipeline.as_ref().quotas.admit(owner, context).into_result()?;
                self.pacing = Some(pacing);
                if due.is_some() {
                    return Ok(due);
                }
            }
            self.step = Step::Breaker;
        }
        if self.step == Step::Breaker {
            if call.has_breaker {
                let breaker = &origin.state.breaker;
                let deadline = context.deadline().moment();
                let due = breaker.delay_rejection(&route.breaker, &mut self.reject_at, deadline);
                if due.is_some() {
                    self.step = Step::DelayedRejection;
                    return Ok(due);
                }
                permit.breaker = Some(breaker.admit(Some(&route.breaker), context)?);
            }
            if call.attempt_timeout != std::time::Duration::MAX {
                self.watch.start_attempt_timeout(self.wait_start.min(now), call.attempt_timeout);
                self.watch.limit.apply_to_client(context);
                self.watch.require_time_left(now)?;
            }
            self.step = Step::Bulkhead;
        }
        if self.step == Step::Bulkhead {
            let decision =
                origin.state.bulkhead.admit(Some(&route.limiter), context, || tenants.get_tenant());
            let (slot, due) = decision.into_result()?;
            permit.bulkhead = Some(slot);
            if due.is_some() {
                return Ok(due);
            }
            self.step = Step::Admitted;
        }
        Ok(None)
    }

    /// Records the response head or the error for the policies that end there, and returns the
    /// timeouts for the response body.
    #[inline]
    pub(crate) fn finish<P, T>(self, call: &PresetCall<P, T>, ending: Ending) -> Watch
    where
        P: AsRef<Pipeline>,
        T: Borrow<Target>,
    {
        if let Ending::Answered(verdict) = ending {
            let window = &call.target.borrow().route.throttle_window;
            call.pipeline.as_ref().quotas.record_verdict(self.pacing, verdict, window);
        }
        self.watch
    }
}

impl Step {
    fn next(self) -> Self {
        match self {
            Self::FixedLimits => Self::Pacing,
            Self::Pacing | Self::DelayedRejection => Self::Breaker,
            Self::Breaker => Self::Bulkhead,
            Self::Bulkhead | Self::Admitted => Self::Admitted,
        }
    }
}

#[cold]
fn report_rejection(error: Error, permit: &impl AttemptPermit) -> Error {
    if error.is_refusal() {
        permit.report_rejection(error.kind());
    }
    error
}
