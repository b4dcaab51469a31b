//! What the call driver keeps between attempts, and what it does when one fails.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use tower_keel_core::breaker::OutageStatus;

use super::call::{Backoff, CallStages};
use super::hedge::HedgeSchedule;
use super::outage_waiters::{OutageWaiter, OutageWaiters};
use super::{Assessment, CallState};

use crate::context::{History, Link, Report, SendStatus, record_retries_exhausted};
use crate::error::attempt::{Attempt, AttemptResult, GiveUp};
use crate::error::{Error, ErrorKind, Limit};
use crate::key::Key;
use crate::random::ThreadRng;
use crate::telemetry::{Event, Listeners};
use crate::time::{AtomicDuration, Moment};
use crate::verdict::Verdict;
use tower_keel_core::retry::Balance;
use tower_keel_core::retry::RetrySettings;
use tower_keel_core::retry::latency::ReadLatencies;
use tower_keel_core::retry::plan::{Failure, OutageWait, RetryCounts, RetryPlan, Schedule};

/// The most attempts that a call's history holds, which bounds the memory of a long call.
const MAX_HISTORY_LENGTH: usize = 100;
/// How long the lowest budget balance is reported after its origin's last attempt.
const LOWEST_BALANCE_TTL: Duration = Duration::from_secs(10);

/// The retry options of one request.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct RetryTerms {
    /// The request changes nothing, so it may be hedged.
    pub is_read: bool,
    /// It is safe to repeat only at the [endpoint](crate::endpoints) where it may have run.
    pub is_bound_to_endpoint: bool,
    /// Overrides the setting of this name.
    pub attempts: Option<u32>,
    /// Overrides the setting of this name.
    pub ride_out: Option<Duration>,
}

/// The attempt that a request is replayed for.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Resend {
    /// The number of earlier attempts, without transparent retries.
    pub previous: u32,
    /// Whether an earlier attempt is still in flight, and must keep its request body.
    pub overlapping: bool,
    /// Whether the previous attempt may have run.
    pub may_have_run: bool,
}

/// The shared state that a call's retries use.
pub trait RetrySource {
    fn get_resources(&self) -> RetryResources<'_>;

    /// The current settings. It is not called for a first attempt that succeeds.
    fn load_settings(&self) -> RetrySettings;
}

/// The state of the policies that admit each attempt.
pub(crate) trait AttemptPolicies {
    fn is_breaker_enabled(&self) -> bool;

    /// The outage that the breakers show, which `ride_out` waits for.
    fn get_outage(&self) -> Option<OutageStatus>;

    /// Whether a new attempt would wait under the adaptive limit.
    fn is_saturated(&self) -> bool;
}

#[derive(Clone, Copy)]
pub struct RetryResources<'a> {
    pub(crate) balance: &'a Balance,
    pub(crate) outage_waiters: &'a OutageWaiters,
    /// Present in a preset.
    pub(crate) policies: Option<&'a dyn AttemptPolicies>,
    /// Present if the call is a read whose latency is measured.
    pub(crate) read_latencies: Option<&'a Mutex<ReadLatencies>>,
    pub(crate) schedule: Option<&'a Schedule>,

    pub(crate) stats: &'a RetryStats,
    pub(crate) listeners: &'a Listeners,
    pub(crate) key: Option<&'a Key<'static>>,
    pub(crate) always_record: bool,
    /// True in a hedge layer, which leaves failures to the layers outside it.
    pub(crate) only_hedges: bool,
}

impl RetryResources<'_> {
    pub(super) fn emit(&self, event: impl FnOnce() -> Event) {
        self.listeners.emit_for(self.key, event);
    }
}

/// Figures over all keys and routes, for handles and listeners.
#[derive(Debug)]
pub(crate) struct RetryStats {
    /// The hedge percentile that any route computed last.
    pub(crate) last_hedge_delay: AtomicDuration,
    lowest_balance: Mutex<Option<LowestBalance>>,
}

#[derive(Clone, Copy, Debug)]
struct LowestBalance {
    retry_count: f64,
    balance_address: usize,
    observed_at: Moment,
}

impl RetryStats {
    pub(crate) fn new() -> Self {
        let last_hedge_delay = AtomicDuration::new(Duration::MAX);
        Self { last_hedge_delay, lowest_balance: Mutex::default() }
    }

    /// Records that `balance` holds `retry_count`, and returns the lowest recent balance.
    fn update_lowest_balance(&self, balance: &Balance, retry_count: f64) -> f64 {
        let balance_address = std::ptr::from_ref(balance).addr();
        let new = LowestBalance { retry_count, balance_address, observed_at: Moment::now() };
        let mut lowest = self.lowest_balance.lock();
        lowest.take_if(|old| {
            retry_count < old.retry_count
                || old.balance_address == balance_address
                || new.observed_at > old.observed_at + LOWEST_BALANCE_TTL
        });
        lowest.get_or_insert(new).retry_count
    }
}

pub(super) struct RetryState<C: RetrySource> {
    pub(super) stages: C,
    pub(super) call: CallState,
    pub(super) call_start: Moment,
    /// The start of the attempt in flight, or `NEVER` if there is none.
    attempt_start: Moment,
    pub(super) hedge_schedule: HedgeSchedule,
    /// Boxed, since most calls have no failure.
    failures: Option<Box<Failures>>,
}

/// The attempts that have failed.
struct Failures {
    history: Arc<History>,
    spent: RetryCounts,
    first_failure_at: Moment,
    last_failure_at: Moment,
    may_have_run: bool,
    /// Whether the latest retry withdrew from the budget.
    is_charged: bool,
    /// The outage that the call waits for, with its start.
    awaited_outage: Option<(OutageWaiter, Moment)>,
}

impl Failures {
    fn new(now: Moment) -> Box<Self> {
        Box::new(Self {
            history: Arc::default(),
            spent: RetryCounts::default(),
            first_failure_at: now,
            last_failure_at: now,
            may_have_run: false,
            is_charged: false,
            awaited_outage: None,
        })
    }
}

impl<C: RetrySource> RetryState<C> {
    #[inline]
    pub(super) fn new(stages: C, mut link: Link, hedge_schedule: HedgeSchedule) -> Self {
        let call_start = link.context.began();
        Self {
            stages,
            call: CallState::new(link),
            call_start,
            attempt_start: call_start,
            hedge_schedule,
            failures: None,
        }
    }

    #[inline]
    pub(super) fn get_deadline(&self) -> Moment {
        self.call.link.context.deadline().moment()
    }

    /// The attempts that have ended.
    pub(super) fn get_history(&self) -> &[Attempt] {
        self.failures.as_ref().map_or(&[], |failures| &failures.history.ended)
    }

    /// Records the end of the attempt in flight, and reports it to the listeners.
    fn end_attempt(
        &mut self,
        result: AttemptResult,
        wait: Option<Duration>,
        gave_up: Option<GiveUp>,
    ) -> Attempt {
        let number = self.failures.as_ref().map_or(1, |failures| failures.history.next_number());
        let took = Moment::now() - std::mem::replace(&mut self.attempt_start, Moment::NEVER);
        let attempt = Attempt { number, result, took, wait, gave_up };
        let resources = self.stages.get_resources();
        resources.emit(|| {
            let budget = resources.balance.get_token_count();
            let lowest_budget =
                budget.map(|count| resources.stats.update_lowest_balance(resources.balance, count));
            Event::Attempted { attempt, budget, lowest_budget }
        });
        attempt
    }
}

impl<C: CallStages> RetryState<C> {
    /// Records a response. Returns true if it ends the call on its first attempt, and neither a
    /// listener nor the response needs the history.
    #[inline]
    pub(super) fn try_finish_first_attempt(&mut self, verdict: Verdict) -> bool {
        if verdict.may_change() {
            return false;
        }
        self.record_read_latency(true);
        let resources = self.stages.get_resources();
        if self.failures.is_some() || resources.listeners.any() || resources.always_record {
            return false;
        }
        self.attempt_start = Moment::NEVER;
        true
    }

    /// Plans the attempt that follows `result`. If there is none, gives the reason why a failure
    /// is not retried.
    #[cold]
    pub(super) fn plan_next_attempt(
        &mut self,
        result: Result<&C::CallResponse, &Error>,
        assessment: Assessment,
    ) -> Result<Box<Backoff<C::Request>>, Option<GiveUp>> {
        self.record_read_failure();
        if self.stages.get_resources().only_hedges {
            return Err(None);
        }
        let outage_wait = self.join_outage(result.err(), assessment.verdict);
        if result.is_err_and(Error::is_refusal) {
            if self.failures.as_mut().is_some_and(|last| std::mem::take(&mut last.is_charged)) {
                self.stages.get_resources().balance.refund_token();
            }
            let unsent = Assessment::new(Verdict::TRANSIENT);
            let backoff = outage_wait
                .and_then(|outage_wait| self.plan_retry(result, unsent, Some(outage_wait)).ok());
            return backoff.ok_or(Some(GiveUp::Refused));
        }
        if !assessment.verdict.may_change() {
            return Err(assessment.has_no_rule.then_some(GiveUp::NoRule));
        }
        self.plan_retry(result, assessment, outage_wait).map_err(Some)
    }

    /// Returns the outage if the call may wait for its end.
    fn join_outage(&mut self, error: Option<&Error>, verdict: Verdict) -> Option<OutageWait> {
        let now = Moment::now();
        let was_rejected = error.is_some_and(Error::is_refusal);
        let resources = self.stages.get_resources();
        let may_be_outage = match error.map(Error::kind) {
            Some(ErrorKind::CircuitOpen) => true,
            None | Some(ErrorKind::Inner | ErrorKind::Timeout(Limit::Connect)) => {
                matches!(verdict, Verdict::Transient(_))
            }
            Some(_) => false,
        };
        let max_age = self.resolve_settings().ride_out;
        if !may_be_outage || max_age.is_zero() {
            return None;
        }
        let down = self.get_outage(was_rejected, now)?;
        let since = Moment::from(down.since);
        let spans_retry =
            self.failures.as_ref().is_some_and(|failures| since <= failures.last_failure_at);
        let age = now - since;
        if !(down.is_certain || spans_retry) || age >= max_age {
            return None;
        }
        let awaited = &mut self.failures.get_or_insert_with(|| Failures::new(now)).awaited_outage;
        match awaited {
            Some((_, earliest)) => *earliest = since.min(*earliest),
            None => *awaited = Some((resources.outage_waiters.try_add_waiter()?, since)),
        }
        Some(OutageWait {
            age,
            remaining: max_age - age,
            was_rejected,
            is_certain: down.is_certain,
        })
    }

    /// The outage that the breakers show. Without them, only the call's own failures are known,
    /// and whether a breaker inside is open.
    fn get_outage(&self, was_rejected: bool, now: Moment) -> Option<OutageStatus> {
        let failures = self.failures.as_ref();
        let policies = self.stages.get_resources().policies;
        let Some(policies) = policies.filter(|policies| policies.is_breaker_enabled()) else {
            let since = failures.map_or(now, |failures| failures.first_failure_at).into();
            let is_open =
                self.call.link.report().is_some_and(|report| report.refused_until.is_some());
            return Some(OutageStatus { since, is_certain: was_rejected || is_open });
        };
        policies.get_outage().or_else(|| {
            // The breaker may have closed since it rejected the attempt.
            let (_, since) = failures.filter(|_| was_rejected)?.awaited_outage.as_ref()?;
            Some(OutageStatus { since: (*since).into(), is_certain: true })
        })
    }

    /// The settings, with the request's own overrides.
    fn resolve_settings(&self) -> RetrySettings {
        let terms = self.stages.get_terms();
        let mut settings = self.stages.load_settings();
        settings.max_wait = settings.get_effective_max_wait();
        settings.attempts = terms.attempts.unwrap_or(settings.attempts);
        settings.ride_out = terms.ride_out.unwrap_or(settings.ride_out);
        settings
    }

    fn get_spent(&self) -> RetryCounts {
        self.failures.as_ref().map_or_else(RetryCounts::default, |failures| failures.spent)
    }

    pub(super) fn plan_retry(
        &mut self,
        result: Result<&C::CallResponse, &Error>,
        assessment: Assessment,
        outage_wait: Option<OutageWait>,
    ) -> Result<Box<Backoff<C::Request>>, GiveUp> {
        let now = Moment::now();
        let report = self.call.link.report().unwrap_or_default();
        let may_have_run =
            !assessment.verdict.advice().not_run && result.err().is_none_or(Error::may_have_run);
        let failure = Failure {
            verdict: assessment.verdict,
            is_safe_to_repeat: !may_have_run || self.stages.is_repeatable(),
            is_transparent_retry: assessment.is_transparent_retry,
            running_for: assessment.may_be_running.then(|| now - self.call_start),
            time_left: self.get_deadline() - now,
            rejected_for: report.refused_until.map(|until| until - now),
            outage_wait,
        };
        let resources = self.stages.get_resources();
        let mut plan = RetryPlan::new(
            failure,
            self.get_spent(),
            &self.resolve_settings(),
            resources.schedule,
            &mut ThreadRng,
        )?;
        if resources.policies.is_some_and(AttemptPolicies::is_saturated) {
            // A retry that waits for a permit adds no load.
            plan.is_charged = false;
        }
        if plan.is_charged
            && !resources.balance.try_withdraw_token(self.call.link.context.priority())
        {
            return Err(GiveUp::Budget);
        }
        let resend = Resend { previous: plan.counts.retries, overlapping: false, may_have_run };
        let Some(request) = self.stages.replay_request(resend) else {
            if plan.is_charged {
                self.stages.get_resources().balance.refund_token();
            }
            return Err(GiveUp::Body);
        };

        let attempt = self.end_attempt(summarize_result(result, assessment), Some(plan.wait), None);
        let must_stay = may_have_run && self.stages.get_terms().is_bound_to_endpoint;
        self.call.link.context.follow(&report, must_stay);
        self.hedge_schedule = HedgeSchedule::NONE;
        let failures = self.failures.get_or_insert_with(|| Failures::new(now));
        failures.spent = plan.counts;
        failures.last_failure_at = now;
        failures.may_have_run |= may_have_run;
        failures.is_charged = plan.is_charged;
        let history = Arc::make_mut(&mut failures.history);
        history.ended.drain(..history.ended.len().saturating_sub(MAX_HISTORY_LENGTH - 2));
        history.ended.push(attempt);
        history.running_since = None;
        Ok(Box::new(Backoff { request, due: now + plan.wait }))
    }

    #[cold]
    pub(super) fn poll_backoff(&mut self, due: Moment) -> Poll<()> {
        if Moment::now() >= due || self.call.alarm.is_due(due) {
            return Poll::Ready(());
        }
        self.call.link.leave(Report::not_started());
        Poll::Pending
    }

    #[cold]
    pub(super) fn begin_retry(&mut self) -> C::Guard {
        // The end of the backoff is no timeout of the new attempt.
        self.call.alarm.take_fired();
        self.call.link.context.reset_start();
        self.attempt_start = self.call.link.context.began();
        if let Some(failures) = &mut self.failures {
            Arc::make_mut(&mut failures.history).running_since = Some(self.attempt_start);
        }
        self.stages.begin_attempt(&mut self.call)
    }

    /// Ends the call with `result`, and attaches its history.
    #[cold]
    pub(super) fn finish(
        &mut self,
        mut result: Result<C::CallResponse, Error>,
        assessment: Assessment,
        gave_up: Option<GiveUp>,
    ) -> Result<C::CallResponse, Error> {
        if self.stages.get_resources().only_hedges {
            self.attempt_start = Moment::NEVER;
            return result.map_err(|error| self.call.link.pass_up(error));
        }
        let last = self.end_attempt(summarize_result(result.as_ref(), assessment), None, gave_up);
        let resources = self.stages.get_resources();
        if let Some(reason) = gave_up {
            resources.emit(|| Event::GaveUp { reason });
        }
        let was_retried = !self.get_history().is_empty();
        let has_failed = result.is_err() || assessment.verdict.may_change();
        let is_exhausted =
            has_failed && (was_retried || matches!(gave_up, Some(GiveUp::Budget | GiveUp::Told)));
        if is_exhausted {
            record_retries_exhausted();
        }
        let get_history = || self.get_history().iter().copied().chain([last]).collect();
        match &mut result {
            Ok(response) => {
                if has_failed || was_retried || resources.always_record {
                    self.stages.attach_history(response, get_history);
                }
                if self.may_have_run_before() {
                    self.call.link.amend(|report| report.send_status = SendStatus::MayHaveRun);
                }
            }
            Err(error) => {
                // The history of a single rejection adds nothing to its kind.
                if was_retried || !(error.is_refusal() || error.0.retries_spent) {
                    error.set_history(get_history());
                }
                error.0.retries_spent |= is_exhausted;
                if self.may_have_run_before() {
                    error.mark_may_have_run();
                }
            }
        }
        self.failures = None;
        result.map_err(|error| self.call.link.pass_up(error))
    }

    /// Extends the inner report, which describes only the attempt in flight.
    #[inline]
    pub(super) fn report_earlier_attempts(&self) {
        let may_have_run = self.may_have_run_before();
        if may_have_run || self.failures.is_some() {
            self.call.link.amend(|report| {
                report.history = self.failures.as_ref().map(|failures| failures.history.clone());
                if may_have_run {
                    report.send_status = SendStatus::MayHaveRun;
                }
            });
        }
    }

    #[inline]
    fn may_have_run_before(&self) -> bool {
        self.failures.as_ref().is_some_and(|failures| failures.may_have_run)
            || self.stages.may_have_run_before()
    }
}

impl<C: RetrySource> Drop for RetryState<C> {
    /// An outer timeout layer ends a call by dropping it, and listeners still get that attempt.
    #[inline]
    fn drop(&mut self) {
        if self.attempt_start == Moment::NEVER {
            return;
        }
        let resources = self.stages.get_resources();
        let is_reported = resources.listeners.any() && !resources.only_hedges;
        if is_reported && Moment::now() >= self.get_deadline() {
            let deadline = ErrorKind::Timeout(Limit::Deadline);
            self.end_attempt(AttemptResult::Error(deadline), None, None);
        }
    }
}

fn summarize_result<T>(result: Result<&T, &Error>, assessment: Assessment) -> AttemptResult {
    match result {
        Ok(_) => AttemptResult::Response { status: assessment.status, verdict: assessment.verdict },
        Err(error) => AttemptResult::Error(error.kind()),
    }
}
