//! The status that a layer reports to its outer layer.

use std::sync::Arc;

pub(crate) use tower_keel_core::endpoints::pool::EndpointId;

use super::Deadline;
use crate::error::attempt::{Attempt, AttemptResult};

use crate::error::{Error, ErrorKind, SendStatus};
use crate::time::Moment;

/// A call's status, as a layer reports it when it returns from a poll.
///
/// A layer that is queued, connecting or backing off [leaves](super::Link::leave) one as it returns
/// `Pending`. A timeout that fires reads it, and drops the future without polling it again. No
/// report at all means that the call may have run, which is also the default.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub(crate) send_status: SendStatus,
    pub(crate) history: Option<Arc<History>>,
    pub(crate) endpoint: Option<EndpointId>,
    /// Until when an inner gate will reject another attempt, if that is known.
    pub refused_until: Option<Moment>,
    /// Present if the backend's timeout was shortened. A failure after this deadline is probably
    /// caused by that, since downstream services time out early.
    pub short_of_time: Option<Deadline>,
    /// The last known progress of a transfer. Timeouts that restart on progress count from it.
    pub busy_until: Option<Moment>,
    /// Whether that transfer is the response body, so that the idle timeout applies to it.
    pub is_reading_body: bool,
}

/// The endpoint of the previous attempt.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PreviousEndpoint {
    pub(crate) endpoint: EndpointId,
    /// Whether the next attempt must use the same endpoint. Otherwise it should use another.
    pub(crate) must_stay: bool,
}

/// The attempts of a call that is being retried.
#[derive(Clone, Debug, Default)]
pub(crate) struct History {
    pub(crate) ended: Vec<Attempt>,
    /// When the attempt that is now running began.
    pub(crate) running_since: Option<Moment>,
}

impl Report {
    /// A report that the request has not been sent.
    pub fn not_started() -> Self {
        Self::of(SendStatus::NotSent)
    }

    /// Whether the request may have had an effect.
    pub fn may_have_run(&self) -> bool {
        self.send_status != SendStatus::NotSent
    }

    /// The attempts that have ended. If there are any, the call's retries count as exhausted.
    pub fn attempts(&self) -> &[Attempt] {
        self.history.as_ref().map_or(&[], |history| &history.ended)
    }

    /// Adds the call's progress to the `error` that interrupts it.
    pub(crate) fn annotate_error(self, mut error: Error) -> Error {
        error.0.send_status = self.send_status;
        if let Some(history) = self.history {
            error.set_history(history.list_attempts_until(error.kind(), Moment::now()));
            error.0.retries_spent = true;
        }
        error
    }

    pub(crate) fn of(send_status: SendStatus) -> Self {
        Self { send_status, ..Self::default() }
    }

    /// Restricts a report that came through foreign code to the fields that cannot cause a retry.
    pub(super) fn restrict_untrusted(self, is_response: bool) -> Option<Self> {
        let short_of_time = self.short_of_time.filter(|_| is_response);
        let endpoint = self.endpoint;
        (short_of_time.is_some() || endpoint.is_some()).then(|| Self {
            short_of_time,
            endpoint,
            ..Self::default()
        })
    }
}

impl History {
    pub(crate) fn next_number(&self) -> u32 {
        self.ended.last().map_or(1, |last| last.number.saturating_add(1))
    }

    /// The completed attempts, and any running one as interrupted by `kind` at `now`.
    pub(crate) fn list_attempts_until(&self, kind: ErrorKind, now: Moment) -> Vec<Attempt> {
        let interrupted = self.running_since.map(|since| Attempt {
            number: self.next_number(),
            result: AttemptResult::Error(kind),
            took: now - since,
            wait: None,
            gave_up: None,
        });
        self.ended.iter().copied().chain(interrupted).collect()
    }
}
