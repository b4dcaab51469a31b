//! The states and outcomes that events report.

pub use tower_keel_core::breaker::{BreakerState, Score};

use crate::error::ErrorKind;
use crate::verdict::Verdict;

/// What the idempotency layer did with a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IdempotencyResult {
    /// The key was new, and the handler ran.
    Executed,
    /// The stored response was sent again.
    Replayed,
    /// The first request with this key is still running.
    InProgress,
    /// The key was used before with another request.
    Mismatch,
    /// The request was malformed, too large, or had no scope.
    Invalid,
    /// The first request ran and its result is not known.
    OutcomeUnknown,
    /// The store was down or full.
    Unavailable,
}

impl IdempotencyResult {
    /// A short fixed name, for labels and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Executed => "executed",
            Self::Replayed => "replayed",
            Self::InProgress => "in_progress",
            Self::Mismatch => "mismatch",
            Self::Invalid => "invalid",
            Self::OutcomeUnknown => "outcome_unknown",
            Self::Unavailable => "unavailable",
        }
    }
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// With a response.
    #[non_exhaustive]
    Answered {
        /// Its HTTP status, or its gRPC code if that came with the head.
        status: Option<u16>,
        /// Its classification.
        verdict: Verdict,
    },
    /// With an error.
    Failed(ErrorKind),
    /// Its caller dropped it.
    Cancelled,
}

impl Outcome {
    /// A short fixed name, for labels and logs: a verdict's, or `timeout`, `refused`, `error` or
    /// `cancelled`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Answered { verdict, .. } => verdict.as_str(),
            Self::Failed(ErrorKind::Timeout(_)) => "timeout",
            Self::Failed(ErrorKind::Inner) => "error",
            Self::Failed(_) => "refused",
            Self::Cancelled => "cancelled",
        }
    }
}

/// A call's protocol.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protocol {
    /// A plain call, which has no status.
    #[default]
    Plain,
    /// HTTP.
    Http,
    /// gRPC.
    Grpc,
}
