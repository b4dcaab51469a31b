//! What a preset resolves once for each call.

use std::borrow::Borrow;
use std::sync::Arc;
use std::time::Duration;

use tower_keel_core::breaker::OutageStatus;

use super::{Pipeline, ResolvedSettings, RouteRule, Target};
use crate::context::{CallContext, Deadline};
use crate::driver::{AttemptPolicies, HedgeSchedule, RetryResources, RetrySource, RetryTerms};
use crate::retry::RetrySettings;
use crate::timeout::TimeLimit;

/// The timeouts and limits of one call: the preset's, unless its route or request has its own.
#[derive(Debug)]
pub(crate) struct CallLimits {
    pub(crate) deadline: TimeLimit,
    /// The request's own, if it has one.
    pub(crate) attempt_timeout: Option<Duration>,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) route_rule: Option<Arc<RouteRule>>,
}

/// One call in a preset. `P` owns or borrows the [`Pipeline`], and `T` the [`Target`].
#[derive(Debug)]
pub struct PresetCall<P, T> {
    pub(crate) pipeline: P,
    pub(crate) target: T,
    pub(super) deadline: TimeLimit,
    pub(super) attempt_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) route_rule: Option<Arc<RouteRule>>,
    pub(super) has_fixed_limits: bool,
    pub(super) is_pacing_enabled: bool,
    pub(super) has_breaker: bool,
    always_record: bool,
}

impl<P: AsRef<Pipeline>, T: Borrow<Target>> PresetCall<P, T> {
    #[inline]
    pub(crate) fn new(
        pipeline: P,
        target: T,
        settings: &ResolvedSettings,
        limits: CallLimits,
    ) -> Self {
        Self {
            pipeline,
            target,
            deadline: limits.deadline,
            attempt_timeout: limits.attempt_timeout.unwrap_or(settings.attempt_timeout),
            idle_timeout: limits.idle_timeout.unwrap_or(settings.idle_timeout),
            has_fixed_limits: settings.rate_limit.is_some() || limits.route_rule.is_some(),
            route_rule: limits.route_rule,
            is_pacing_enabled: settings.is_pacing_enabled,
            has_breaker: !settings.is_server,
            always_record: settings.retry.always_record,
        }
    }

    /// The deadline, or `NEVER` for a streaming call, whose deadline moves with its upload.
    pub(crate) fn get_deadline(&self) -> Deadline {
        self.deadline.get_fixed_deadline()
    }

    /// Starts a client's call: deposits its share of the retry budget, and returns its hedge
    /// schedule.
    #[inline]
    pub(crate) fn begin_retries(
        &self,
        settings: &ResolvedSettings,
        terms: &RetryTerms,
        context: &mut CallContext,
    ) -> HedgeSchedule {
        let Target { origin, route } = self.target.borrow();
        origin.state.balance.deposit_tokens();
        // Another call's attempt may be making this call.
        context.set_resends(0);
        context.set_outbound();
        self.deadline.apply_to_client(context);

        if !terms.is_read {
            return HedgeSchedule::NONE;
        }
        let get_latencies = || &route.read_latencies;
        let deadline = self.deadline.expiry.at;
        HedgeSchedule::new(&settings.retry, terms, get_latencies, context.began(), deadline)
    }
}

impl<P, T: Borrow<Target>> PresetCall<P, T> {
    /// Whether the origin's breaker would reject an attempt on any route.
    pub(crate) fn is_breaker_open(&self) -> bool {
        self.target.borrow().origin.state.breaker.rejects_all()
    }
}

impl<P: AsRef<Pipeline>, T: Borrow<Target>> RetrySource for PresetCall<P, T> {
    #[inline]
    fn get_resources(&self) -> RetryResources<'_> {
        let Target { origin, route } = self.target.borrow();
        RetryResources {
            balance: &origin.state.balance,
            outage_waiters: &origin.state.outage_waiters,
            policies: Some(self.target.borrow()),
            read_latencies: Some(&route.read_latencies),
            schedule: None,

            stats: &self.pipeline.as_ref().retry_stats,
            listeners: self.pipeline.as_ref().get_listeners(),
            key: origin.reporter.key(),
            always_record: self.always_record,
            only_hedges: false,
        }
    }

    fn load_settings(&self) -> RetrySettings {
        self.pipeline.as_ref().settings.load().retry.clone()
    }
}

impl AttemptPolicies for Target {
    fn is_breaker_enabled(&self) -> bool {
        !self.origin.state.breaker.is_disabled()
    }

    fn get_outage(&self) -> Option<OutageStatus> {
        self.origin.state.breaker.get_outage(&self.route.breaker)
    }

    fn is_saturated(&self) -> bool {
        self.origin.state.bulkhead.is_saturated(&self.route.limiter)
    }
}
