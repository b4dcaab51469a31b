//! The error type of every subject.

use std::fmt;

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The backend responded with an error.
    Backend,
    /// A timeout elapsed.
    Timeout,
    /// The middleware rejected the call without sending it.
    Refused,
}

/// Counts any status but a 2xx as a failure of the backend.
pub fn require_success<B>(response: &http::Response<B>) -> Result<(), Failure> {
    if response.status().is_success() { Ok(()) } else { Err(Failure::Backend) }
}

impl From<tower_keel::Error> for Failure {
    fn from(error: tower_keel::Error) -> Self {
        if error.is_refusal() {
            Self::Refused
        } else if error.is_timeout() {
            Self::Timeout
        } else {
            Self::Backend
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Backend => "the backend failed",
            Self::Timeout => "the call timed out",
            Self::Refused => "the call was refused",
        })
    }
}

impl std::error::Error for Failure {}
