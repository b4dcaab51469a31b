//! What the call driver does about a slow attempt: it sends a hedge beside it, or replaces it.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;

use super::Assessment;
use super::attempt::Attempt;
use super::call::{Backoff, CallStages, Classified};
use super::retries::{Resend, RetryState, RetryTerms};
use crate::attempt::AttemptResult;
use crate::context::{Report, SendStatus, withdraw};
use crate::error::{Cause, Error, ErrorKind, Limit};
use crate::retry::RetrySettings;
use crate::retry::latency::ReadLatencies;
use crate::telemetry::Event;
use crate::time::Moment;
use crate::verdict::Verdict;

/// When the first attempt of a read is hedged.
pub(crate) struct HedgeSchedule {
    hedge_at: Moment,
    /// When to check next whether later reads have overtaken this one.
    straggler_check_at: Moment,
    /// The read's sequence number on its route, until its latency is recorded.
    sequence: Option<u64>,
    percentile: Option<f64>,
}

impl HedgeSchedule {
    pub(crate) const NONE: Self = Self {
        hedge_at: Moment::NEVER,
        straggler_check_at: Moment::NEVER,
        sequence: None,
        percentile: None,
    };

    /// The schedule of a read that runs from `start` to at most `deadline`. `get_latencies` is
    /// called only if `settings` need the route's latencies.
    #[inline]
    pub(crate) fn new<'a>(
        settings: &RetrySettings,
        terms: &RetryTerms,
        get_latencies: impl FnOnce() -> &'a Mutex<ReadLatencies>,
        start: Moment,
        deadline: Moment,
    ) -> Self {
        let percentile = settings.hedge_percentile;
        let mut schedule =
            Self { hedge_at: start + settings.hedge_after, percentile, ..Self::NONE };
        let hedges_stragglers =
            settings.resend_stragglers && settings.attempts > 1 && terms.attempts != Some(1);
        if !hedges_stragglers && percentile.is_none() {
            return schedule;
        }
        let mut latencies = get_latencies().lock();
        if hedges_stragglers {
            schedule.straggler_check_at = start + latencies.get_straggler_delay(deadline - start);
        }
        if let Some(delay) = percentile.and(latencies.percentile) {
            schedule.hedge_at = start + delay;
        }
        schedule.sequence = Some(latencies.record_start());
        schedule
    }
}

pub(super) enum HedgeAction<Q> {
    /// Send this request beside the attempt.
    Hedge(Q),
    /// Cancel the attempt, and retry.
    Replace(Box<Backoff<Q>>),
}

impl<C: CallStages> RetryState<C> {
    /// Ready when the pending attempt is to be hedged or replaced.
    #[inline]
    pub(super) fn poll_slow_attempt(&mut self, is_hedged: bool) -> Poll<HedgeAction<C::Request>> {
        loop {
            let HedgeSchedule { hedge_at, straggler_check_at, .. } = self.hedge_schedule;
            let due = self.stalled_at.min(hedge_at).min(straggler_check_at);
            if due >= self.get_deadline() || !self.call.alarm.is_due(due) {
                return Poll::Pending;
            }
            if let Some(action) = self.select_action(due, is_hedged) {
                return Poll::Ready(action);
            }
        }
    }

    #[cold]
    fn select_action(&mut self, due: Moment, is_hedged: bool) -> Option<HedgeAction<C::Request>> {
        let report = self.call.link.report().unwrap_or_default();
        if due == self.hedge_schedule.hedge_at
            || due == self.hedge_schedule.straggler_check_at && self.check_straggler(&report)
        {
            return self.prepare_hedge(&report);
        }
        if due == self.stalled_at { self.replace_stalled(report, is_hedged) } else { None }
    }

    /// Whether the read is a straggler. Schedules the next check.
    fn check_straggler(&mut self, report: &Report) -> bool {
        let latencies = self.stages.get_resources().read_latencies;
        let (latencies, sequence) =
            latencies.zip(self.hedge_schedule.sequence).expect("a checked read is measured");
        let timeout = self.get_deadline() - self.call_start;
        let (is_overtaken, next_check) =
            latencies.lock().check_straggler(sequence, self.call_start, timeout, Moment::now());
        self.hedge_schedule.straggler_check_at = next_check.into();
        // A read that is still queued here, or whose body is being transferred, has not been lost.
        is_overtaken && report.may_have_run() && report.busy_until.is_none()
    }

    fn prepare_hedge(&mut self, report: &Report) -> Option<HedgeAction<C::Request>> {
        self.hedge_schedule.hedge_at = Moment::NEVER;
        self.hedge_schedule.straggler_check_at = Moment::NEVER;
        if !self
            .stages
            .get_resources()
            .balance
            .try_withdraw_token(self.call.link.context.priority())
        {
            return None;
        }
        let resend = Resend { previous: 1, overlapping: true, may_have_run: true };
        let Some(request) = self.stages.replay_request(resend) else {
            self.stages.get_resources().balance.refund_token();
            return None;
        };
        self.call.link.context.follow(report, false);
        Some(HedgeAction::Hedge(request))
    }

    fn replace_stalled(
        &mut self,
        report: Report,
        is_hedged: bool,
    ) -> Option<HedgeAction<C::Request>> {
        let extended = report.busy_until.map(|busy_until| busy_until + self.stall_timeout);
        if let Some(extended) = extended.filter(|&extended| extended > self.stalled_at) {
            self.stalled_at = extended;
            return None;
        }
        self.stalled_at = Moment::NEVER;
        if report.refused_until.is_some() {
            return None;
        }
        // A request that stalls twice may always be this slow, and must be able to finish.
        let timed_out = AttemptResult::Error(ErrorKind::Timeout(Limit::Attempt));
        if self.get_history().iter().any(|attempt| attempt.result == timed_out) {
            let may_hedge =
                !is_hedged && self.stages.get_terms().is_read && self.has_attempts_left();
            return if may_hedge { self.prepare_hedge(&report) } else { None };
        }
        let error = Error::timeout(Limit::Attempt, Cause::Backend).with_progress(report);
        if error.0.retries_spent {
            return None;
        }
        let backoff =
            self.plan_retry(Err(&error), Assessment::new(Verdict::TRANSIENT), None).ok()?;
        self.stages.get_resources().emit(|| Event::TimedOut { limit: Limit::Attempt });
        Some(HedgeAction::Replace(backoff))
    }

    /// Records the latency of a successful read, once. A hedge's response does not show how long
    /// the original would have taken, so it counts only for the percentile.
    #[inline]
    pub(super) fn record_read_latency(&mut self, is_original: bool) {
        let resources = self.stages.get_resources();
        let Some((sequence, latencies)) =
            self.hedge_schedule.sequence.take().zip(resources.read_latencies)
        else {
            return;
        };
        let latency = Moment::now() - self.call_start;
        let mut latencies = latencies.lock();
        if is_original {
            latencies.record_success(sequence, latency);
        }
        if let Some(percentile) = self.hedge_schedule.percentile
            && let Some(delay) = latencies.update_percentile(latency, percentile)
        {
            resources.stats.last_hedge_delay.set(delay);
        }
    }

    pub(super) fn record_read_failure(&self) {
        let latencies = self.stages.get_resources().read_latencies;
        if let Some(latencies) = latencies.filter(|_| self.hedge_schedule.sequence.is_some()) {
            latencies.lock().record_failure();
        }
    }
}

/// A hedge that runs beside the original attempt. The first final response wins.
pub(super) struct HedgedAttempts<F, Q, G, T> {
    hedge: Pin<Box<Attempt<F, Q, G>>>,
    is_hedge_sent: bool,
    first_failure: Option<Classified<T>>,
}

impl<F, Q, G, T> HedgedAttempts<F, Q, G, T> {
    #[cold]
    pub(super) fn new<C>(request: Q, retries: &mut RetryState<C>) -> Box<Self>
    where
        C: CallStages<Future = F, Request = Q, Guard = G, CallResponse = T>,
    {
        retries.call.link.context.reset_start();
        let hedge = Attempt::queued(request, retries.stages.begin_attempt(&mut retries.call));
        Box::new(Self { hedge: Box::pin(hedge), is_hedge_sent: false, first_failure: None })
    }

    /// When it is ready, both attempts have ended.
    #[cold]
    pub(super) fn poll<C>(
        &mut self,
        mut original: Pin<&mut Attempt<F, Q, G>>,
        retries: &mut RetryState<C>,
        cx: &mut Context<'_>,
    ) -> Poll<Classified<T>>
    where
        C: CallStages<Future = F, Request = Q, Guard = G, CallResponse = T>,
    {
        let polled = self.poll_both(original.as_mut(), retries, cx);
        // The inner report describes only one of the two attempts.
        if !matches!(&polled, Poll::Ready((Err(_), _))) {
            retries.call.link.amend(|report| report.send_status = SendStatus::MayHaveRun);
        }
        if polled.is_ready() {
            if self.hedge.is_queued() {
                retries.stages.get_resources().balance.refund_token();
            }
            withdraw(|| {
                original.set(Attempt::COMPLETED);
                self.hedge.set(Attempt::COMPLETED);
            });
        }
        polled
    }

    fn poll_both<C>(
        &mut self,
        mut original: Pin<&mut Attempt<F, Q, G>>,
        retries: &mut RetryState<C>,
        cx: &mut Context<'_>,
    ) -> Poll<Classified<T>>
    where
        C: CallStages<Future = F, Request = Q, Guard = G, CallResponse = T>,
    {
        loop {
            let mut polled = Poll::Pending;
            if !original.is_completed() {
                polled = original.as_mut().poll(&mut retries.stages, &mut retries.call, cx);
            }
            let is_original = polled.is_ready();
            if !is_original && !self.hedge.is_completed() {
                polled = self.poll_hedge(retries, cx);
            }
            let (result, outcome) = ready!(polled);
            if result.is_ok() && !outcome.assessment.verdict.may_change() {
                retries.record_read_latency(is_original);
                return Poll::Ready((result, outcome));
            }
            let failure = select_failure(self.first_failure.take(), (result, outcome));
            if original.is_completed() && (self.hedge.is_completed() || self.hedge.is_queued()) {
                return Poll::Ready(failure);
            }
            self.first_failure = Some(failure);
        }
    }

    fn poll_hedge<C>(
        &mut self,
        retries: &mut RetryState<C>,
        cx: &mut Context<'_>,
    ) -> Poll<Classified<T>>
    where
        C: CallStages<Future = F, Request = Q, Guard = G, CallResponse = T>,
    {
        let polled = self.hedge.as_mut().poll(&mut retries.stages, &mut retries.call, cx);
        let resources = retries.stages.get_resources();
        if matches!(&polled, Poll::Ready((Err(error), _)) if error.is_refusal()) {
            resources.balance.refund_token();
        } else if !self.is_hedge_sent && !self.hedge.is_queued() {
            self.is_hedge_sent = true;
            resources.emit(|| Event::Hedged);
        }
        polled
    }
}

/// Of two failures, prefers a response to an error, and an attempt that may have run to one that
/// was not sent.
fn select_failure<T>(first: Option<Classified<T>>, last: Classified<T>) -> Classified<T> {
    let rank = |(result, _): &Classified<T>| {
        (result.is_ok(), result.as_ref().is_err_and(Error::may_have_run))
    };
    first.filter(|first| rank(first) > rank(&last)).unwrap_or(last)
}
