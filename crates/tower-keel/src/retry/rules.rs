//! What a protocol tells the retry and hedge layers.

use super::Attempt;
use crate::driver::{Assessment, Resend, RetryTerms};
use crate::error::Error;
use crate::route::Route;
use crate::rules::{Always, Never, Predicate};
use crate::verdict::Verdict;

/// How a protocol repeats a request, and which of its failures are retryable.
#[diagnostic::on_unimplemented(
    message = "a retry with the rules `{Self}` cannot wrap a service from `{Req}` to `{Res}`",
    note = "`::http` and `::grpc` need `http::Request` and `http::Response`; for any other service use `RetryLayer::when`, with a request that is `Clone`"
)]
pub trait RetryRules<Req, Res> {
    /// What is kept of a request in order to send it again.
    type Saved;

    /// Keeps what is needed, before the first attempt.
    fn save(&self, request: &mut Req) -> Self::Saved;

    /// The request for another attempt, or `None` if it cannot be made again.
    fn replay(&self, saved: &mut Self::Saved, resend: Resend) -> Option<Req>;

    /// Whether it does no harm for the request to run twice, one run after the other.
    fn is_repeatable(&self, saved: &Self::Saved) -> bool;

    /// Whether the request continues an earlier one, as after a redirect, which may have run
    /// regardless of this one's result.
    fn may_have_run_before(&self, _saved: &Self::Saved) -> bool {
        false
    }

    /// The request's own retry options.
    fn terms(&self, _saved: &Self::Saved) -> RetryTerms {
        RetryTerms::default()
    }

    /// Which kind of call the request is.
    fn route<'r>(&self, _request: &'r Req) -> Route<'r> {
        Route::ALL
    }

    /// Whether an error straight from the inner service proves that the request was never sent.
    fn is_unsent(&self, saved: &Self::Saved, error: &Error) -> bool;

    /// Classifies an error of the inner service.
    fn assess_error(&self, saved: &Self::Saved, error: &Error) -> Assessment;

    /// Classifies a response.
    fn assess(&self, _saved: &Self::Saved, _response: &Res) -> Assessment {
        Assessment::new(Verdict::Success)
    }

    /// Attaches the call's attempts to its final response, if the response type supports that.
    fn record(&self, _response: &mut Res, _attempts: impl FnOnce() -> Vec<Attempt>) {}
}

/// Says which plain requests are safe to repeat even though they may have run.
#[diagnostic::on_unimplemented(
    message = "this retry layer has not been told which calls are safe to repeat",
    note = "add `.repeatable(|request| ..)`, or `.only_unsent()` to retry only the calls that were never sent"
)]
pub trait Repeats<Req> {
    /// Whether `request` is safe to repeat.
    fn repeats(&self, request: &Req) -> bool;

    /// Whether `request` also changes nothing, so that it may be hedged.
    #[inline]
    fn is_read(&self, _request: &Req) -> bool {
        false
    }
}

/// Marks a retry layer that has yet to be told which calls are safe to repeat.
#[derive(Clone, Copy, Debug)]
pub struct Unspecified;

/// The calls that pass the test are safe to repeat.
#[derive(Clone, Copy, Debug)]
pub struct Specified<F>(pub(crate) F);

impl<Req, F: Predicate<Req>> Repeats<Req> for Specified<F> {
    fn repeats(&self, request: &Req) -> bool {
        self.0.test(request)
    }
}

/// The requests that pass the test change nothing.
#[derive(Clone, Copy, Debug)]
pub struct Reads<F>(pub(crate) F);

impl<Req, F: Predicate<Req>> Repeats<Req> for Reads<F> {
    fn repeats(&self, request: &Req) -> bool {
        self.0.test(request)
    }

    fn is_read(&self, request: &Req) -> bool {
        self.0.test(request)
    }
}

impl From<Unspecified> for Specified<Never> {
    fn from(_: Unspecified) -> Self {
        Self(Never)
    }
}

/// What is repeated once a layer has been told which errors prove a call unsent.
pub trait ResolveRepeatable {
    /// The choice so far, or else nothing.
    type Choice: From<Self>
    where
        Self: Sized;
}

impl ResolveRepeatable for Unspecified {
    type Choice = Specified<Never>;
}

impl<F> ResolveRepeatable for Specified<F> {
    type Choice = Self;
}

/// Retry rules for a plain call, built by [`RetryLayer::when`](super::RetryLayer::when).
#[derive(Clone, Copy, Debug)]
pub struct Retryable<T = Always, R = Unspecified, U = Never> {
    pub(crate) transient: T,
    pub(crate) repeatable: R,
    pub(crate) unsent: U,
}

impl<T, R, U, Req, Res> RetryRules<Req, Res> for Retryable<T, R, U>
where
    T: Predicate<Error>,
    R: Repeats<Req>,
    U: Predicate<Error>,
    Req: Clone,
{
    type Saved = Req;

    #[inline]
    fn save(&self, request: &mut Req) -> Req {
        request.clone()
    }

    fn replay(&self, saved: &mut Req, _: Resend) -> Option<Req> {
        Some(saved.clone())
    }

    fn is_repeatable(&self, saved: &Req) -> bool {
        self.repeatable.repeats(saved)
    }

    #[inline]
    fn terms(&self, saved: &Req) -> RetryTerms {
        RetryTerms { is_read: self.repeatable.is_read(saved), ..RetryTerms::default() }
    }

    fn assess_error(&self, _: &Req, error: &Error) -> Assessment {
        let is_transient = !error.may_have_run() || self.transient.test(error);
        let mut assessment =
            Assessment::new(if is_transient { Verdict::TRANSIENT } else { Verdict::Lasting });
        assessment.has_no_rule = !is_transient && !self.transient.applies_to(error);
        assessment
    }

    fn is_unsent(&self, _: &Req, error: &Error) -> bool {
        self.unsent.test(error)
    }
}
