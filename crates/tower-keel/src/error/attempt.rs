//! The record of a call's attempts.

use std::fmt;
use std::time::Duration;

pub use tower_keel_core::retry::GiveUp;

use super::ErrorKind;
use crate::verdict::Verdict;

/// One attempt at a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// Its place in the call, from 1.
    pub number: u32,
    /// How it ended.
    pub result: AttemptResult,
    /// The time to its response head or error.
    pub took: Duration,
    /// The wait before the next attempt, if there was one.
    pub wait: Option<Duration>,
    /// Why there was no next attempt, if this one failed in a way that could have had one.
    pub gave_up: Option<GiveUp>,
}

/// How an [`Attempt`] ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttemptResult {
    /// With a response.
    #[non_exhaustive]
    Response {
        /// Its HTTP status, or its gRPC code if that came with the head.
        status: Option<u16>,
        /// What it meant.
        verdict: Verdict,
    },
    /// With an error.
    Error(ErrorKind),
}

impl fmt::Display for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "attempt {}: ", self.number)?;
        match self.result {
            AttemptResult::Response { status: Some(status), .. } => write!(f, "{status}")?,
            AttemptResult::Response { status: None, .. } => f.write_str("answered")?,
            AttemptResult::Error(kind) => write!(f, "{kind}")?,
        }
        write!(f, " after {:.1?}", self.took)?;
        self.wait.map_or(Ok(()), |wait| write!(f, ", waiting {wait:.1?}"))
    }
}
