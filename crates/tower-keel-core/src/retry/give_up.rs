//! The reasons not to retry.

use std::fmt;

/// Why a failed call was not retried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GiveUp {
    /// A gate rejected it.
    Refused,
    /// It may have run, and is not safe to repeat.
    Unsafe,
    /// The server forbade a retry, or a downstream client has already retried the failure.
    Told,
    /// All attempts were used.
    Attempts,
    /// The server asked for a longer wait than `max_wait`.
    WaitTooLong,
    /// The wait would pass the deadline.
    Deadline,
    /// The budget is empty.
    Budget,
    /// The request body was too large to keep, or failed.
    Body,
    /// The retry rule is about a type of error that is not among this one's causes.
    NoRule,
}

impl GiveUp {
    /// A short fixed name, for labels and logs.
    pub fn as_str(self) -> &'static str {
        self.names().0
    }

    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Refused => ("refused", "it was refused"),
            Self::Unsafe => ("unsafe", "it may have run, and is not safe to repeat"),
            Self::Told => ("told", "it is marked as not worth retrying"),
            Self::Attempts => ("attempts", "no attempts are left"),
            Self::WaitTooLong => ("wait_too_long", "the server asked for too long a wait"),
            Self::Deadline => ("deadline", "the wait would pass the deadline"),
            Self::Budget => ("budget", "the retry budget is empty"),
            Self::Body => ("body", "its body cannot be sent again"),
            Self::NoRule => ("no_rule", "the retry rule is about another type of error"),
        }
    }
}

impl fmt::Display for GiveUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.names().1)
    }
}
