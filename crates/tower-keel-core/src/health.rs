//! A dependency's health, from the results of its recent calls. It reads no clock.

use std::sync::atomic::{AtomicU16, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use crate::time::{AtomicTimestamp, Timestamp};

/// A result that is older than this is discarded.
const MAX_RESULT_AGE: Duration = Duration::from_secs(30);
/// Calls that go this long without a success indicate a stall.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Timestamps are written at most once per interval, so that healthy calls seldom contend.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);

/// Selects the eight results of a full window.
const WINDOW_MASK: u16 = 0xff;
const EMPTY_WINDOW: u16 = 1;
const FULL_WINDOW_OF_SUCCESSES: u16 = WINDOW_MASK + 1;

/// A dependency's health, from the results of its recent calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum Health {
    /// More than half of the last eight results were successes.
    Working,
    /// At least half of them were failures, or consecutive calls have had no success for 10 s.
    Failing,
    /// No call has had a result in the last 30 s.
    Unknown,
}

/// How a completed call affects [`Health`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HealthSample {
    /// The dependency responded, if only to report the caller's error.
    Success,
    Failure,
    /// One caller can cause this result, so it counts only towards a stall.
    Inconclusive,
    /// A rate limit rejected the call, which therefore never waited for the dependency.
    Throttled,
}

#[derive(Debug)]
pub struct HealthTracker {
    /// One bit per result, set for a failure. The highest set bit is a sentinel above the oldest.
    window: AtomicU16,
    last_result_at: AtomicTimestamp,
    last_success_at: AtomicTimestamp,
    /// The start of the first call after `last_success_at`. An earlier value means that none has.
    pending_since: AtomicTimestamp,
    /// One call per [`SAMPLE_INTERVAL`] is sampled to detect a stall.
    last_sampled_start: AtomicTimestamp,
    last_sampled_end: AtomicTimestamp,
    sampled_in_flight: AtomicU32,
}

impl Default for HealthTracker {
    fn default() -> Self {
        Self {
            window: AtomicU16::new(EMPTY_WINDOW),
            last_result_at: AtomicTimestamp::new(Timestamp::PAST),
            last_success_at: AtomicTimestamp::new(Timestamp::PAST),
            pending_since: AtomicTimestamp::new(Timestamp::PAST),
            last_sampled_start: AtomicTimestamp::new(Timestamp::PAST),
            last_sampled_end: AtomicTimestamp::new(Timestamp::PAST),
            sampled_in_flight: AtomicU32::new(0),
        }
    }
}

impl HealthTracker {
    /// Returns whether the call is sampled. If so, it must call [`record_end`](Self::record_end).
    #[inline]
    pub fn record_start(&self, now: impl Into<Timestamp>) -> bool {
        let now = now.into();
        if now <= self.last_sampled_start.get() + SAMPLE_INTERVAL {
            return false;
        }
        self.last_sampled_start.set(now);
        let other_call_count = self.sampled_in_flight.fetch_add(1, Relaxed);
        let was_idle =
            other_call_count == 0 && now > self.last_sampled_end.get() + STALL_TIMEOUT / 2;
        if was_idle || !self.has_pending_call() {
            self.pending_since.set(now);
        }
        true
    }

    pub fn record_end(&self, now: impl Into<Timestamp>) {
        let now = now.into();
        self.last_sampled_end.set(now);
        self.sampled_in_flight.fetch_sub(1, Relaxed);
    }

    /// `get_now` is not called for a success that changes nothing.
    #[inline]
    pub fn record_sample<T: Into<Timestamp>>(
        &self,
        sample: HealthSample,
        is_sampled: bool,
        started_at: impl Into<Timestamp>,
        get_now: impl FnOnce() -> T,
    ) {
        let started_at = started_at.into();
        match sample {
            HealthSample::Success if self.is_success_redundant(started_at) => {}
            HealthSample::Success => self.push_result(false, get_now().into()),
            HealthSample::Failure => self.push_result(true, get_now().into()),
            HealthSample::Inconclusive => {}
            HealthSample::Throttled => {
                // With no other call in flight, nothing is waiting for the dependency.
                if self.sampled_in_flight.load(Relaxed) == u32::from(is_sampled) {
                    self.pending_since.set(Timestamp::PAST);
                }
            }
        }
    }

    pub fn get_health(&self, now: impl Into<Timestamp>) -> Health {
        let now = now.into();
        if self.is_stalled(now) {
            return Health::Failing;
        }
        if now > self.last_result_at.get() + MAX_RESULT_AGE {
            return Health::Unknown;
        }
        let window = self.window.load(Relaxed);
        let failure_count = window.count_ones() - 1;
        let result_count = window.ilog2();
        if 2 * failure_count >= result_count { Health::Failing } else { Health::Working }
    }

    #[inline]
    fn has_pending_call(&self) -> bool {
        self.pending_since.get() > self.last_success_at.get()
    }

    #[inline]
    fn is_success_redundant(&self, started_at: Timestamp) -> bool {
        self.window.load(Relaxed) == FULL_WINDOW_OF_SUCCESSES
            && !self.has_pending_call()
            && started_at <= self.last_result_at.get() + SAMPLE_INTERVAL
    }

    fn push_result(&self, is_failure: bool, now: Timestamp) {
        let is_expired = now > self.last_result_at.get() + MAX_RESULT_AGE;
        let previous = if is_expired { EMPTY_WINDOW } else { self.window.load(Relaxed) };
        let mut window = previous << 1 | u16::from(is_failure);
        if window > WINDOW_MASK {
            window = window & WINDOW_MASK | FULL_WINDOW_OF_SUCCESSES;
        }
        self.window.store(window, Relaxed);
        self.last_result_at.set(now);
        if !is_failure {
            self.last_success_at.set(now);
        }
    }

    fn is_stalled(&self, now: Timestamp) -> bool {
        let pending_since = self.pending_since.get();
        let has_call_in_flight = self.sampled_in_flight.load(Relaxed) > 0;
        let pending_until = if has_call_in_flight { now } else { self.last_sampled_end.get() };
        // A single call may be slow by design, as a long poll is.
        let has_second_call = self.last_sampled_start.get() > pending_since;
        self.has_pending_call()
            && has_second_call
            && pending_until >= pending_since + STALL_TIMEOUT
            && now <= pending_until + MAX_RESULT_AGE
    }
}
