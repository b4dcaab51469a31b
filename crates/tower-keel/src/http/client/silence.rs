//! Retires an unresponsive HTTP/2 connection, so that the next attempt opens a new one.
//!
//! An HTTP/1 connection needs none of this, since it closes when its request is dropped.

use std::time::Duration;

use crate::random::FastHasher;
use crate::time::{AtomicDuration, Moment};
use http::Uri;
use hyper_util::client::legacy::connect::CaptureConnection;

/// Origins share this many slots. Sharing one can only keep a connection, never retire it.
const SLOT_COUNT: usize = 509;
/// The minimum time between two retirements at one origin, regardless of its timeouts.
const MIN_RETIREMENT_INTERVAL: Duration = Duration::from_secs(1);

/// Tracks each origin's last response. A server that sends any response is slow but alive, and new
/// connections would only add to its load.
#[derive(Debug)]
pub(crate) struct LivenessTracker {
    epoch: Moment,
    hasher: FastHasher,
    slots: Box<[Slot]>,
}

/// Times since the epoch.
#[derive(Debug)]
struct Slot {
    last_response: AtomicDuration,
    /// The start of the oldest cancelled attempt. It applies only if it is after `last_response`.
    unanswered_since: AtomicDuration,
    may_retire_from: AtomicDuration,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Origin(usize);

impl LivenessTracker {
    pub(crate) fn new() -> Self {
        let zero = || AtomicDuration::new(Duration::ZERO);
        Self {
            epoch: Moment::now(),
            hasher: FastHasher::new(),
            slots: (0..SLOT_COUNT)
                .map(|_| Slot {
                    last_response: zero(),
                    unanswered_since: zero(),
                    may_retire_from: zero(),
                })
                .collect(),
        }
    }

    #[inline]
    pub(super) fn origin(&self, uri: &Uri) -> Origin {
        Origin(
            self.hasher.hash_one(uri.authority().map(|host| host.as_str())) as usize % SLOT_COUNT,
        )
    }

    pub(super) fn record_response(&self, origin: Origin) {
        self.slots[origin.0].last_response.set(Moment::now() - self.epoch);
    }

    /// Records an attempt that started at `began`, and is overdue or was cancelled without a response.
    pub(super) fn record_no_response(
        &self,
        origin: Origin,
        began: Moment,
        timeout: Duration,
        capture: &CaptureConnection,
    ) {
        let slot = &self.slots[origin.0];
        let began = began - self.epoch;
        let last_response = slot.last_response.get();
        let previous_since = slot.unanswered_since.get();
        let since = if previous_since > last_response { previous_since.min(began) } else { began };
        slot.unanswered_since.set(since);
        if Moment::now() >= self.epoch + since.max(last_response) + timeout {
            self.retire(origin, capture);
        }
    }

    pub(super) fn retire(&self, origin: Origin, capture: &CaptureConnection) {
        let slot = &self.slots[origin.0];
        let now = Moment::now() - self.epoch;
        if now >= slot.may_retire_from.get()
            && let Some(connection) = &*capture.connection_metadata()
        {
            slot.may_retire_from.set(now + MIN_RETIREMENT_INTERVAL);
            // Restart the timeout for the next connection.
            slot.last_response.set(now);
            connection.poison();
        }
    }
}
