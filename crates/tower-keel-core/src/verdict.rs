//! The classification of a result, which retry, the gates and telemetry all read.

use std::time::Duration;

/// What a response, or an error of the inner service, means.
///
/// | Verdict | Retried | Counts against the breaker |
/// |---|---|---|
/// | `Success`, `CallerFault` | no | no |
/// | `Lasting` | no | no |
/// | `Transient` | yes | yes |
/// | `Throttled` | yes | no |
/// | `Running` | until the deadline, at no cost | no |
///
/// ```
/// # use std::time::Duration;
/// # use tower_keel_core::verdict::Verdict;
/// let quota_spent = Verdict::THROTTLED.after(Duration::from_secs(2)).not_run();
/// assert_eq!(quota_spent.advice().wait, Some(Duration::from_secs(2)));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// The backend did what was asked.
    Success,
    /// The request was wrong.
    CallerFault,
    /// A permanent failure: another attempt would fail too. It does not indicate the backend's
    /// health.
    Lasting,
    /// A transient failure: another attempt might succeed.
    Transient(RetryHint),
    /// The backend is healthy, but limits this caller's rate.
    Throttled(RetryHint),
    /// An earlier request with the same idempotency key is still running.
    Running(RetryHint),
}

/// Constraints on a retry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RetryHint {
    /// The minimum wait before the retry.
    pub wait: Option<Duration>,
    /// Do not try again.
    pub stop: bool,
    /// The request did not run, so even a write may be sent again.
    pub not_run: bool,
}

impl RetryHint {
    const NONE: Self = Self { wait: None, stop: false, not_run: false };
}

impl Verdict {
    /// [`Transient`](Self::Transient), with no retry hint.
    pub const TRANSIENT: Self = Self::Transient(RetryHint::NONE);
    /// [`Throttled`](Self::Throttled), with no retry hint.
    pub const THROTTLED: Self = Self::Throttled(RetryHint::NONE);
    /// [`Running`](Self::Running), with no retry hint.
    pub const RUNNING: Self = Self::Running(RetryHint::NONE);

    /// Asks for at least this wait before another attempt.
    #[must_use]
    pub fn after(self, wait: Duration) -> Self {
        self.advised(RetryHint { wait: Some(wait), ..self.advice() })
    }

    /// Rules out another attempt. A transient failure still counts against the breaker.
    #[must_use]
    pub fn no_retry(self) -> Self {
        self.advised(RetryHint { stop: true, ..self.advice() })
    }

    /// States that the request did not run, so that it is retried whatever its method. If that is
    /// not true, a write runs twice.
    #[must_use]
    pub fn not_run(self) -> Self {
        self.advised(RetryHint { not_run: true, ..self.advice() })
    }

    /// Replaces the retry hint, if this verdict has one.
    #[must_use]
    pub fn advised(self, advice: RetryHint) -> Self {
        match self {
            Self::Transient(_) => Self::Transient(advice),
            Self::Throttled(_) => Self::Throttled(advice),
            Self::Running(_) => Self::Running(advice),
            Self::Success | Self::CallerFault | Self::Lasting => self,
        }
    }

    /// The retry hint.
    pub fn advice(self) -> RetryHint {
        match self {
            Self::Transient(advice) | Self::Throttled(advice) | Self::Running(advice) => advice,
            Self::Success | Self::CallerFault | Self::Lasting => RetryHint::NONE,
        }
    }

    /// Whether a later attempt could end differently.
    #[inline]
    pub fn may_change(self) -> bool {
        matches!(self, Self::Transient(_) | Self::Throttled(_) | Self::Running(_))
    }

    /// A short fixed name, for labels and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::CallerFault => "caller_fault",
            Self::Lasting => "lasting",
            Self::Transient(_) => "transient",
            Self::Throttled(_) => "throttled",
            Self::Running(_) => "running",
        }
    }
}
