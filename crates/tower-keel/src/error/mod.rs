//! The one error type of every layer.

pub(crate) mod attempt;
mod convert;
mod kind;
mod redact;
mod send_status;
mod source;

use std::any::Any;
use std::error::Error as StdError;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::attempt::{Attempt, AttemptResult, GiveUp};
pub use self::kind::{ErrorKind, Limit, Refusal};
use self::redact::redact_text;
pub(crate) use self::send_status::SendStatus;
use self::source::Source;

/// Any error, as tower passes it.
pub type BoxError = Box<dyn StdError + Send + Sync>;

/// Why a call failed: a layer stopped it, or the inner service returned an error.
///
/// It is the same type in every order of layers. The inner service's error is its
/// [`source`](StdError::source), and [`find`](Self::find) gets it by type.
///
/// `{:#}` and `{:?}` print only the origin of a URL, since the rest may hold a secret.
pub struct Error(
    // Boxed to keep `Result` small, since every layer also moves it on successful calls.
    pub(crate) Box<Failure>,
);

pub(crate) struct Failure {
    kind: ErrorKind,
    pub(crate) send_status: SendStatus,
    pub(crate) cause: Cause,
    pub(crate) retries_spent: bool,
    /// A retry layer classified the failure as permanent.
    pub(crate) is_lasting: bool,
    pub(crate) is_inbound: bool,
    pub(crate) owner: ErrorOwner,
    pub(crate) dependency: Option<Arc<String>>,
    retry_after_ms: Option<u32>,
    detail: Option<Box<Detail>>,
}

/// The origin of the limit behind a timeout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The backend exceeded its full timeout.
    Backend,
    /// The request set a shorter timeout.
    Request,
    /// The inherited deadline expired first.
    Inherited,
}

/// The last owner of an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorOwner {
    /// It only wraps a foreign error, and no layer has seen it.
    Unowned,
    Layer,
    /// A fallback passed it to the user's function, which may return it.
    Fallback,
}

#[derive(Debug, Default)]
struct Detail {
    source: Option<Source>,
    history: Vec<Attempt>,
    idempotency_key: Option<String>,
}

impl Error {
    /// What stopped the call.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The name of the preset whose call failed, if it was given one.
    pub fn dependency(&self) -> Option<&str> {
        self.0.dependency.as_deref().map(String::as_str)
    }

    /// Whether a timeout expired.
    pub fn is_timeout(&self) -> bool {
        matches!(self.0.kind, ErrorKind::Timeout(_))
    }

    /// Whether a breaker, bulkhead, rate limit or other gate rejected the last attempt.
    pub fn is_refusal(&self) -> bool {
        self.0.kind.is_refusal()
    }

    /// Whether the backend may have acted on the request. False only when there is proof that no
    /// attempt was sent.
    pub fn may_have_run(&self) -> bool {
        self.0.send_status != SendStatus::NotSent
    }

    /// How many attempts were made, counting one that was rejected.
    pub fn attempts(&self) -> u32 {
        self.history().last().map_or(1, |last| last.number)
    }

    /// The attempts that a retry layer made, up to the last hundred. It can be empty if there was
    /// only one.
    pub fn history(&self) -> &[Attempt] {
        self.0.detail.as_ref().map_or(&[], |detail| &detail.history)
    }

    /// Why a retry layer made no further attempt, if the failure was retryable.
    pub fn gave_up(&self) -> Option<GiveUp> {
        self.history().last()?.gave_up
    }

    /// How long to wait before a retry can succeed, if that is known.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.retry_after_ms.map(|ms| Duration::from_millis(ms.into()))
    }

    /// The HTTP status or gRPC code of the last response that an earlier attempt got.
    pub fn last_status(&self) -> Option<u16> {
        self.history().iter().rev().find_map(|attempt| match attempt.result {
            AttemptResult::Response { status, .. } => status,
            AttemptResult::Error(_) => None,
        })
    }

    /// The `Idempotency-Key` header that the request carried. Send the same request with it again to
    /// learn the outcome, without running it twice.
    pub fn idempotency_key(&self) -> Option<&str> {
        self.0.detail.as_ref()?.idempotency_key.as_deref()
    }

    /// The first error of type `E` among the causes, including those inside a [`std::io::Error`], a
    /// `Box`, an `Arc` or an `anyhow::Error`.
    pub fn find<E: StdError + 'static>(&self) -> Option<&E> {
        self.causes().find_map(|cause| {
            let boxed = || cause.downcast_ref::<Box<E>>().map(Box::as_ref);
            let shared = || cause.downcast_ref::<Arc<E>>().map(Arc::as_ref);
            cause.downcast_ref().or_else(boxed).or_else(shared)
        })
    }

    /// The inner service's error and its causes, outermost first.
    pub fn causes(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        self.get_source().into_iter().flat_map(Source::causes)
    }

    /// The inner service's error, if there is one.
    pub fn into_source(self) -> Option<BoxError> {
        self.0.detail?.source.map(Source::into_box)
    }

    /// The inner service's own error, if it is an `E`.
    ///
    /// # Errors
    /// This error as it was, if it holds no `E`, as a timeout or a rejection does not.
    pub fn into_inner<E: StdError + Send + Sync + 'static>(mut self) -> Result<E, Self> {
        let Some(detail) = &mut self.0.detail else { return Err(self) };
        match detail.source.take().map(Source::downcast) {
            Some(Ok(inner)) => Ok(inner),
            other => {
                detail.source = other.and_then(Result::err);
                Err(self)
            }
        }
    }

    /// Wraps any error as [`ErrorKind::Inner`], for a handler or a fallback to return.
    ///
    /// If an [`Error`] is among its causes, as it may be for tonic's `Status`, the result copies
    /// that error's kind and metadata.
    pub fn other<E: Into<BoxError> + 'static>(error: E) -> Self {
        let mut error = Self::wrap(error);
        let Some(keel_error) =
            error.find::<Self>().filter(|_| error.0.owner == ErrorOwner::Unowned)
        else {
            return error;
        };
        let metadata =
            Failure { detail: None, dependency: keel_error.0.dependency.clone(), ..*keel_error.0 };
        let history = keel_error.history().to_vec();
        let key = keel_error.idempotency_key().map(str::to_owned);
        let detail = error.0.detail.get_or_insert_default();
        detail.history = history;
        detail.idempotency_key = key;
        *error.0 = Failure { detail: error.0.detail.take(), ..metadata };
        error
    }
}

/// For implementers of layers and protocol rules.
impl Error {
    /// The error of a call that a layer stopped before passing it on.
    pub fn not_started(kind: ErrorKind) -> Self {
        Self::new(kind, SendStatus::NotSent)
    }

    /// The error of a call whose [deadline](crate::context::CallContext::deadline) passed before a
    /// layer had passed it on. The timeout that set the deadline names its limit.
    pub fn too_late_to_start() -> Self {
        Self::timeout(Limit::Deadline, Cause::Inherited).mark_not_sent()
    }

    /// Sets how long to wait before a retry can succeed.
    #[must_use]
    pub fn with_retry_after(mut self, wait: Duration) -> Self {
        let millis = wait.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u32::MAX);
        self.0.retry_after_ms = Some(millis);
        self
    }

    /// Adds the error that led a layer to stop the call.
    #[must_use]
    pub fn caused_by(mut self, cause: impl Into<BoxError>) -> Self {
        self.set_source(Source::Boxed(cause.into()));
        self
    }

    /// Classifies the inner service's error as the expiry of `limit`.
    #[must_use]
    pub fn into_timeout(mut self, limit: Limit) -> Self {
        self.0.kind = ErrorKind::Timeout(limit);
        self
    }

    /// Marks the request as sent, overriding any proof to the contrary.
    #[must_use]
    pub fn after_sending(mut self) -> Self {
        self.mark_may_have_run();
        self
    }

    /// Records the idempotency key that the request carried.
    #[must_use]
    pub fn with_idempotency_key(mut self, key: impl Into<String>) -> Self {
        self.0.detail.get_or_insert_default().idempotency_key = Some(key.into());
        self
    }

    /// Whether the call's retries are exhausted, here or in a downstream service.
    pub fn retries_spent(&self) -> bool {
        self.0.retries_spent
    }

    /// Whether a server's own layer stopped the request on its way to the handler. It is false for
    /// the error of a call that the handler made.
    pub fn is_inbound(&self) -> bool {
        self.0.is_inbound
    }

    /// Whether the inner error came directly from a future of type `F`, with no code in between but
    /// what the user [vouched for](crate::context::vouch).
    pub fn came_straight_from<F>(&self) -> bool {
        matches!(self.0.send_status, SendStatus::Unexamined { raised_by: Some(future), .. } if future == typeid::of::<F>())
    }

    /// Whether it came directly from a service that the user [vouched for as a
    /// whole](crate::context::Vouched::new).
    pub fn is_vouched_for(&self) -> bool {
        matches!(self.0.send_status, SendStatus::Unexamined { raised_by: None, .. })
    }

    /// Whether there was such code in between, which may have read or replaced the request.
    pub fn is_relayed(&self) -> bool {
        matches!(self.0.send_status, SendStatus::Unexamined { is_relayed: true, .. })
    }
}

impl Error {
    /// Wraps a foreign error. An [`Error`] is returned unchanged.
    pub(crate) fn wrap<E: Into<BoxError> + 'static>(error: E) -> Self {
        let mut slot = Some(error);
        let any: &mut dyn Any = &mut slot;
        if let Some(keel_error) = any.downcast_mut::<Option<Self>>().and_then(Option::take) {
            return keel_error;
        }
        let source = match any.downcast_mut::<Option<anyhow::Error>>().and_then(Option::take) {
            Some(error) => error.downcast().map_err(Source::Anyhow),
            None => {
                let boxed: BoxError = slot.expect("neither downcast took the error").into();
                boxed.downcast().map(|keel_error| *keel_error).map_err(Source::Boxed)
            }
        };
        source.unwrap_or_else(|source| {
            let mut error = Self::new(ErrorKind::Inner, SendStatus::MayHaveRun);
            error.set_source(source);
            error.0.owner = ErrorOwner::Unowned;
            error
        })
    }

    /// The error of a user's future in `Keel::call`. If that future failed in a nested preset, the
    /// nested rejection or timeout is its cause, and not this call's own. The inherited deadline is.
    #[cold]
    pub(crate) fn from_nested_call<E: Into<BoxError> + 'static>(error: E) -> Self {
        let mut error = Self::wrap(error);
        if error.0.owner != ErrorOwner::Unowned && error.0.cause != Cause::Inherited {
            let retries_spent = error.0.retries_spent;
            error = Self::new(ErrorKind::Inner, SendStatus::MayHaveRun).caused_by(error);
            error.0.retries_spent = retries_spent;
        }
        error.0.owner = ErrorOwner::Layer;
        error.mark_may_have_run();
        error
    }

    /// Takes ownership of an error from a service with the send status `reported`. The error's own
    /// status is kept only if the two agree, since the error may belong to another call.
    pub(crate) fn adopt(&mut self, reported: SendStatus) {
        self.0.send_status = match (self.0.send_status, reported) {
            _ if self.0.owner == ErrorOwner::Unowned => reported,
            (SendStatus::NotSent, SendStatus::NotSent)
            | (SendStatus::Unexamined { .. }, SendStatus::Unexamined { .. }) => reported,
            _ => SendStatus::MayHaveRun,
        };
        self.0.owner = ErrorOwner::Layer;
    }

    /// Records any proof that an error directly from the inner service was raised before sending.
    pub(crate) fn examine(&mut self, is_unsent: impl FnOnce(&Self) -> bool) {
        if matches!(self.0.send_status, SendStatus::Unexamined { .. }) {
            self.0.send_status =
                if is_unsent(self) { SendStatus::NotSent } else { SendStatus::MayHaveRun };
        }
    }

    pub(crate) fn timeout(limit: Limit, cause: Cause) -> Self {
        let mut error = Self::new(ErrorKind::Timeout(limit), SendStatus::MayHaveRun);
        error.0.cause = cause;
        error
    }

    /// Adds an `io::ErrorKind::TimedOut` cause, which checks such as reqwest's `is_timeout` look
    /// for.
    pub(crate) fn with_io_cause(self) -> Self {
        self.caused_by(std::io::Error::from(std::io::ErrorKind::TimedOut))
    }

    pub(crate) fn mark_not_sent(mut self) -> Self {
        self.0.send_status = SendStatus::NotSent;
        self.0.owner = ErrorOwner::Layer;
        self
    }

    /// Marks the request as possibly executed, so the error is no longer an inbound rejection.
    pub(crate) fn mark_may_have_run(&mut self) {
        self.0.send_status = SendStatus::MayHaveRun;
        self.0.is_inbound = false;
    }

    pub(crate) fn set_history(&mut self, history: Vec<Attempt>) {
        self.0.detail.get_or_insert_default().history = history;
    }

    fn set_source(&mut self, mut source: Source) {
        source.redact_url();
        self.0.detail.get_or_insert_default().source = Some(source);
    }

    fn get_source(&self) -> Option<&Source> {
        self.0.detail.as_ref()?.source.as_ref()
    }

    fn new(kind: ErrorKind, send_status: SendStatus) -> Self {
        Self(Box::new(Failure {
            kind,
            send_status,
            cause: Cause::Backend,
            retries_spent: false,
            is_lasting: false,
            is_inbound: false,
            owner: ErrorOwner::Layer,
            dependency: None,
            retry_after_ms: None,
            detail: None,
        }))
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.get_source().map(Source::get_exposed_error)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("Error");
        debug.field("kind", &self.0.kind).field("attempts", &self.attempts());
        debug.field("may_have_run", &self.may_have_run());
        if let Some(dependency) = self.dependency() {
            debug.field("dependency", &dependency);
        }
        if let Some(reason) = self.gave_up() {
            debug.field("gave_up", &reason);
        }
        if let Some(source) = self.get_source() {
            debug.field("source", source);
        }
        debug.finish_non_exhaustive()
    }
}

/// `{}` omits the causes, which [`source`](StdError::source) returns, and `{:#}` appends them.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(dependency) = self.dependency() {
            write!(f, "{dependency}: ")?;
        }
        write!(f, "{}", self.0.kind)?;
        let attempts = Some(self.attempts()).filter(|&attempts| attempts > 1);
        let gave_up =
            self.gave_up().filter(|reason| !matches!(reason, GiveUp::Attempts | GiveUp::Refused));
        let notes = [
            attempts.map(|attempts| format!("after {attempts} attempts")),
            self.last_status().map(|status| format!("last status {status}")),
            gave_up.map(|reason| format!("not retried, since {reason}")),
        ];
        let notes = notes.into_iter().flatten().collect::<Vec<_>>().join(", ");
        if !notes.is_empty() {
            write!(f, " ({notes})")?;
        }
        if f.alternate() {
            for cause in std::iter::successors(self.source(), |&cause| cause.source()) {
                write!(f, ": {}", redact_text(&cause.to_string()))?;
            }
        }
        Ok(())
    }
}
