//! The classification of an attempt.

use crate::context::SendStatus;
use crate::error::{Cause, Error, ErrorKind, Limit};
use crate::verdict::Verdict;

/// The one classification of an attempt in a preset. Retry reads `assessment`; the breaker, the
/// limiter, pacing, endpoints and telemetry read `ending`.
#[derive(Clone, Copy, Debug)]
pub struct AttemptOutcome {
    pub(crate) assessment: Assessment,
    pub(crate) ending: Ending,
}

impl AttemptOutcome {
    #[inline]
    pub(crate) fn from_assessment(assessment: Assessment) -> Self {
        Self { assessment, ending: Ending::Answered(assessment.verdict) }
    }

    /// The verdict on the backend, without the adjustments that only decide a retry.
    #[inline]
    pub(crate) fn get_verdict(&self) -> Verdict {
        match self.ending {
            Ending::Answered(verdict) => verdict,
            _ => self.assessment.verdict,
        }
    }
}

/// How an attempt ended, as a gate receives it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ending {
    /// With a response or an error that has this verdict.
    Answered(Verdict),
    /// The backend used all of its configured timeout.
    TimedOut,
    /// No connection could be made, which is a failure of the origin and not of one route.
    Unreachable,
    /// The caller dropped the call, or the caller's own shorter deadline expired.
    Abandoned,
    /// It was cancelled in favour of another attempt, and might have succeeded.
    Replaced,
    /// An inner gate rejected it.
    Refused(ErrorKind),
    /// It says nothing about the backend: for example, it was not sent, or its upload stalled.
    Excused,
}

impl Ending {
    /// The ending of an attempt that failed with `error`. `classify` gives the verdict on an error
    /// of the inner service.
    pub fn of(error: &Error, classify: impl FnOnce(&Error) -> Verdict) -> Self {
        match error.kind() {
            ErrorKind::Inner => match classify(error) {
                // Without a response, there is no evidence that the backend is up.
                Verdict::CallerFault => Self::Excused,
                verdict => Self::Answered(verdict),
            },
            ErrorKind::Timeout(Limit::Connect) => Self::Unreachable,
            ErrorKind::Timeout(_) if error.0.cause == Cause::Backend => Self::TimedOut,
            ErrorKind::Timeout(_) if error.may_have_run() => Self::Abandoned,
            ErrorKind::Timeout(_) => Self::Excused,
            rejection => Self::Refused(rejection),
        }
    }
}

/// What the result of an attempt means for a retry.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Assessment {
    /// The result's classification.
    pub verdict: Verdict,
    /// The HTTP status or gRPC code, for the call's history.
    pub status: Option<u16>,
    /// Whether a closing connection or an expired token caused the failure. The retry is then
    /// transparent: a bounded number of them cost no attempt and no budget.
    pub is_transparent_retry: bool,
    /// Whether the response suggests that an earlier attempt is still running. The backoff then
    /// grows with the call's elapsed time.
    pub may_be_running: bool,
    /// Whether the retry rule is for another error type, and so was not applied.
    pub(crate) has_no_rule: bool,
}

impl Assessment {
    /// An assessment with only a verdict.
    #[inline]
    pub fn new(verdict: Verdict) -> Self {
        Self {
            verdict,
            status: None,
            is_transparent_retry: false,
            may_be_running: false,
            has_no_rule: false,
        }
    }

    /// Assesses `error`, and records on it whether the request was not sent and whether the failure
    /// is permanent. `assess_inner` is called for an error of the inner service.
    #[cold]
    pub(crate) fn from_error(error: &mut Error, assess_inner: impl FnOnce(&Error) -> Self) -> Self {
        let mut assessment = match error.kind() {
            ErrorKind::Inner => assess_inner(error),
            ErrorKind::Timeout(limit) if limit != Limit::Deadline => Self::new(Verdict::TRANSIENT),
            _ => return Self::new(Verdict::Lasting),
        };
        if assessment.verdict.advice().not_run && !error.0.retries_spent {
            error.0.send_status = SendStatus::NotSent;
        }
        error.0.is_lasting = !assessment.verdict.may_change();
        if error.0.retries_spent {
            assessment.verdict = assessment.verdict.no_retry();
        }
        assessment
    }
}
