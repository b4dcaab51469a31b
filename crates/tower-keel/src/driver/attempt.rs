//! The attempt driver: admission, send and timeouts.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;

use super::CallState;
use crate::context::{Link, Report};
use crate::error::Error;

const COMPLETED: &str = "polled after completion";

/// What a preset or a layer does at each stage of an attempt.
pub trait AttemptStages {
    /// A request that has not been sent, with the service that will send it.
    type Request;
    /// The attempt's permits and timeouts. Dropping it cancels the attempt.
    type Guard;
    /// The inner service's future.
    type Future;
    /// The inner service's response.
    type Response;
    /// What the attempt returns.
    type Output;

    /// Waits for admission and for the inner service to be ready, then sends `request`.
    fn poll_send(
        &mut self,
        request: &mut Self::Request,
        guard: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self::Future, Error>>;

    /// Polls the inner service's future.
    fn poll_response(
        &mut self,
        future: Pin<&mut Self::Future>,
        guard: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Self::Response, Error>>;

    /// The error of a timeout that is due. It is called whenever the attempt is pending.
    #[inline]
    fn check_timeouts(&mut self, _guard: &mut Self::Guard, _call: &mut CallState) -> Option<Error> {
        None
    }

    /// Classifies `result` and ends the attempt. The inner future has been dropped.
    fn finish(
        &mut self,
        result: Result<Self::Response, Error>,
        guard: Self::Guard,
        call: &mut CallState,
    ) -> Self::Output;
}

pin_project! {
    /// One attempt, with the inner future `F`, the unsent request `Q` and the guard `G`.
    pub(crate) struct Attempt<F, Q, G> {
        // Declared first, so that the work is dropped before its permits are released.
        #[pin]
        state: State<F, Q>,
        guard: Option<G>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, Q> {
        Queued { request: Q },
        Sent { #[pin] future: F },
        Rejected { error: Option<Error> },
        Completed,
    }
}

impl<F, Q, G> Attempt<F, Q, G> {
    pub(super) const COMPLETED: Self = Self { state: State::Completed, guard: None };

    pub(crate) fn queued(request: Q, guard: G) -> Self {
        Self { state: State::Queued { request }, guard: Some(guard) }
    }

    #[inline]
    pub(crate) fn sent(future: F, guard: G) -> Self {
        Self { state: State::Sent { future }, guard: Some(guard) }
    }

    pub(crate) fn rejected(error: Error, guard: G) -> Self {
        Self { state: State::Rejected { error: Some(error) }, guard: Some(guard) }
    }

    pub(super) fn is_queued(&self) -> bool {
        matches!(self.state, State::Queued { .. })
    }

    pub(super) fn is_completed(&self) -> bool {
        matches!(self.state, State::Completed)
    }

    #[inline]
    pub(super) fn poll<A>(
        self: Pin<&mut Self>,
        stages: &mut A,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<A::Output>
    where
        A: AttemptStages<Future = F, Request = Q, Guard = G>,
    {
        let mut this = self.project();
        let guard = this.guard.as_mut().expect(COMPLETED);
        let mut timeout = None;
        if call.alarm.take_fired() {
            // The inner future has just been polled, and a timeout must not let it make more progress.
            timeout = this.state.check_timeouts(stages, guard, call);
        }
        let result = match timeout {
            Some(timeout) => Err(timeout),
            None => match this.state.as_mut().poll(stages, guard, call, cx) {
                Poll::Ready(result) => result,
                Poll::Pending => match this.state.check_timeouts(stages, guard, call) {
                    Some(timeout) => Err(timeout),
                    None => return Poll::Pending,
                },
            },
        };
        this.state.set(State::Completed);
        Poll::Ready(stages.finish(result, this.guard.take().expect(COMPLETED), call))
    }
}

impl<F, Q> State<F, Q> {
    #[inline]
    fn check_timeouts<A: AttemptStages>(
        &self,
        stages: &mut A,
        guard: &mut A::Guard,
        call: &mut CallState,
    ) -> Option<Error> {
        // A rejection is pending only in order to yield, which a timeout must not skip.
        if matches!(self, Self::Rejected { .. }) {
            None
        } else {
            stages.check_timeouts(guard, call)
        }
    }

    #[inline]
    fn poll<A: AttemptStages<Future = F, Request = Q>>(
        mut self: Pin<&mut Self>,
        stages: &mut A,
        guard: &mut A::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<A::Response, Error>> {
        loop {
            match self.as_mut().project() {
                StateProjection::Sent { future } => {
                    return stages.poll_response(future, guard, call, cx);
                }
                StateProjection::Queued { request } => {
                    let future = ready!(poll_queued(stages, request, guard, call, cx))?;
                    self.set(Self::Sent { future });
                }
                StateProjection::Rejected { error } => {
                    return call.link.poll_raise(cx, || error.take().expect(COMPLETED)).map(Err);
                }
                StateProjection::Completed => panic!("{COMPLETED}"),
            }
        }
    }
}

#[cold]
fn poll_queued<A: AttemptStages>(
    stages: &mut A,
    request: &mut A::Request,
    guard: &mut A::Guard,
    call: &mut CallState,
    cx: &mut Context<'_>,
) -> Poll<Result<A::Future, Error>> {
    // A caller that loops on immediate rejections must still yield to other tasks.
    call.link.leave(Report::not_started());
    let coop_budget = ready!(tokio::task::coop::poll_proceed(cx));
    let Poll::Ready(sent) = stages.poll_send(request, guard, call, cx) else {
        call.link.leave(Report::not_started());
        return Poll::Pending;
    };
    coop_budget.made_progress();
    Poll::Ready(sent.map_err(|error| call.link.raise(error)))
}

pin_project! {
    /// A call that consists of one attempt, with the stages `A`.
    pub struct AttemptFuture<A, F, Q, G> {
        #[pin]
        attempt: Attempt<F, Q, G>,
        stages: A,
        call: CallState,
    }
}

opaque_debug!(AttemptFuture<A, F, Q, G>);

impl<A, F, Q, G> AttemptFuture<A, F, Q, G> {
    #[inline]
    pub(crate) fn new(stages: A, link: Link, attempt: Attempt<F, Q, G>) -> Self {
        Self { attempt, stages, call: CallState::new(link) }
    }
}

impl<A, F, Q, G> Future for AttemptFuture<A, F, Q, G>
where
    A: AttemptStages<Future = F, Request = Q, Guard = G>,
{
    type Output = A::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<A::Output> {
        let mut this = self.project();
        loop {
            if let Poll::Ready(output) = this.attempt.as_mut().poll(this.stages, this.call, cx) {
                return Poll::Ready(output);
            }
            ready!(this.call.alarm.poll(cx));
        }
    }
}
