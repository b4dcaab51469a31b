//! The call driver: runs attempts until one is final, the deadline passes or the budget is empty.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::attempt::{Attempt, AttemptStages};
use super::hedge::{HedgeSchedule, HedgedAttempts};
use super::retries::{Resend, RetrySource, RetryState, RetryTerms};
use super::{AttemptOutcome, CallState};
use crate::context::Link;
use crate::error::Error;
use crate::error::attempt::Attempt as AttemptRecord;
use crate::time::Moment;

/// The result of an attempt or a call, and its classification.
pub(super) type Classified<T> = (Result<T, Error>, AttemptOutcome);

/// What a preset or a retry layer adds to [`AttemptStages`] so that its attempts can be repeated.
pub trait CallStages: AttemptStages<Output = Classified<Self::CallResponse>> + RetrySource {
    /// The response that the caller gets.
    type CallResponse;

    /// The request's own retry options.
    fn get_terms(&self) -> RetryTerms;

    /// Whether the request may be sent again after it may have run.
    fn is_repeatable(&self) -> bool;

    /// Whether the request continues an earlier one that may have run, as after a redirect.
    fn may_have_run_before(&self) -> bool;

    /// The request for another attempt, or `None` if it cannot be rebuilt.
    fn replay_request(&mut self, resend: Resend) -> Option<Self::Request>;

    /// The guard of a retry or a hedge that starts now.
    fn begin_attempt(&mut self, call: &mut CallState) -> Self::Guard;

    /// Attaches the call's history to its final response.
    fn attach_history(
        &self,
        response: &mut Self::CallResponse,
        get_history: impl FnOnce() -> Vec<AttemptRecord>,
    );
}

pin_project! {
    /// A call with the stages `C`. `F`, `Q` and `G` are those of its [`Attempt`], and `T` is its
    /// response.
    pub struct CallFuture<C: RetrySource, F, Q, G, T> {
        #[pin]
        attempt: Attempt<F, Q, G>,
        phase: Phase<F, Q, G, T>,
        retries: RetryState<C>,
    }
}

opaque_debug!(CallFuture<C: RetrySource, F, Q, G, T>);

enum Phase<F, Q, G, T> {
    /// One attempt is in flight.
    Attempting,
    /// A hedge runs beside it.
    Hedging(Box<HedgedAttempts<F, Q, G, T>>),
    /// None is in flight, and the next is sent when its backoff ends.
    BackingOff(Box<Backoff<Q>>),
}

/// A retry that has been planned.
pub(super) struct Backoff<Q> {
    pub(super) request: Q,
    pub(super) due: Moment,
}

impl<C: RetrySource, F, Q, G, T> CallFuture<C, F, Q, G, T> {
    /// Continues a call whose first attempt is `attempt`.
    #[inline]
    pub(crate) fn new(
        stages: C,
        link: Link,
        hedge_schedule: HedgeSchedule,
        attempt: Attempt<F, Q, G>,
    ) -> Self {
        let retries = RetryState::new(stages, link, hedge_schedule);
        Self { attempt, phase: Phase::Attempting, retries }
    }

    /// The stages, for work that follows the call.
    pub(crate) fn get_stages(self: Pin<&mut Self>) -> &mut C {
        &mut self.project().retries.stages
    }
}

impl<C, F, Q, G, T> CallFuture<C, F, Q, G, T>
where
    C: CallStages<Future = F, Request = Q, Guard = G, CallResponse = T>,
{
    #[inline]
    fn poll_phases(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Classified<T>> {
        let mut this = self.project();
        let retries = this.retries;
        loop {
            let polled = match this.phase {
                Phase::Attempting => {
                    this.attempt.as_mut().poll(&mut retries.stages, &mut retries.call, cx)
                }
                Phase::Hedging(hedged) => hedged.poll(this.attempt.as_mut(), retries, cx),
                Phase::BackingOff(backoff) => {
                    ready!(retries.poll_backoff(backoff.due));
                    if let Phase::BackingOff(backoff) = this.phase.take() {
                        this.attempt.set(Attempt::queued(backoff.request, retries.begin_retry()));
                    }
                    continue;
                }
            };
            let Poll::Ready((result, outcome)) = polled else {
                let request = ready!(retries.poll_hedge_request());
                *this.phase = Phase::Hedging(HedgedAttempts::new(request, retries));
                continue;
            };
            if result.is_ok() && retries.try_finish_first_attempt(outcome.assessment.verdict) {
                return Poll::Ready((result, outcome));
            }
            match retries.plan_next_attempt(result.as_ref(), outcome.assessment) {
                Ok(backoff) => *this.phase = Phase::BackingOff(backoff),
                Err(reason) => {
                    return Poll::Ready((
                        retries.finish(result, outcome.assessment, reason),
                        outcome,
                    ));
                }
            }
        }
    }
}

impl<F, Q, G, T> Phase<F, Q, G, T> {
    fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Attempting)
    }
}

impl<C, F, Q, G, T> Future for CallFuture<C, F, Q, G, T>
where
    C: CallStages<Future = F, Request = Q, Guard = G, CallResponse = T>,
{
    type Output = Classified<T>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Classified<T>> {
        loop {
            if let Poll::Ready(classified) = self.as_mut().poll_phases(cx) {
                return Poll::Ready(classified);
            }
            let retries = self.as_mut().project().retries;
            if retries.call.alarm.poll(cx).is_pending() {
                retries.report_earlier_attempts();
                return Poll::Pending;
            }
        }
    }
}
