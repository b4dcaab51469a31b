//! The kinds of failure.

use std::fmt;

/// What stopped a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A timeout expired.
    Timeout(Limit),
    /// The circuit breaker is open.
    CircuitOpen,
    /// The bulkhead had no free permit or queue capacity.
    BulkheadFull,
    /// The rate limit was reached.
    RateLimited,
    /// A [gate](crate::gate) of your own rejected the call.
    Refused(&'static Refusal),
    /// The inner service returned an error.
    Inner,
}

/// A custom rejection reason. Declare it as a `static`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Refusal {
    name: &'static str,
    description: &'static str,
    is_throttle: bool,
}

impl Refusal {
    /// `name` is a stable identifier for labels, and `description` is human-readable. A server
    /// sends both, with 503.
    pub const fn new(name: &'static str, description: &'static str) -> Self {
        Self { name, description, is_throttle: false }
    }

    /// Marks the rejection as an exceeded quota, so that a server responds with 429.
    #[must_use]
    pub const fn throttle(self) -> Self {
        Self { is_throttle: true, ..self }
    }
}

/// One of the four timeouts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Limit {
    /// The time to get a connection.
    Connect,
    /// The time for one attempt.
    Attempt,
    /// The time between two frames of a response body.
    Idle,
    /// The time for the whole call, with its retries.
    Deadline,
}

impl ErrorKind {
    /// A short fixed name, for labels and logs.
    pub fn as_str(self) -> &'static str {
        self.get_name_and_description().0
    }

    /// Whether a gate rejected the call.
    pub fn is_refusal(self) -> bool {
        !matches!(self, Self::Timeout(_) | Self::Inner)
    }

    /// Whether the call was rejected for exceeding a rate limit or quota.
    pub fn is_throttle(self) -> bool {
        matches!(self, Self::RateLimited | Self::Refused(Refusal { is_throttle: true, .. }))
    }

    fn get_name_and_description(self) -> (&'static str, &'static str) {
        match self {
            Self::Timeout(Limit::Connect) => ("connect_timeout", "the connect limit ran out"),
            Self::Timeout(Limit::Attempt) => ("attempt_timeout", "the attempt limit ran out"),
            Self::Timeout(Limit::Idle) => ("idle_timeout", "the idle limit ran out"),
            Self::Timeout(Limit::Deadline) => ("deadline", "the deadline passed"),
            Self::CircuitOpen => ("circuit_open", "the circuit breaker is open"),
            Self::BulkheadFull => ("bulkhead_full", "the bulkhead is full"),
            Self::RateLimited => ("rate_limited", "the rate limit was reached"),
            Self::Refused(refusal) => (refusal.name, refusal.description),
            Self::Inner => ("inner", "the call failed"),
        }
    }
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_name_and_description().1)
    }
}
