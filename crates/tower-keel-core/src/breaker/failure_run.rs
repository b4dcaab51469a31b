//! The attempts since a breaker's last success, and the rate at which it may reject calls.
//!
//! Rejections are paced by the virtual scheduling form of GCRA (ITU-T I.371), at the rate at which
//! calls arrived during the run. By Little's law, a closed loop keeps to that rate if a rejection
//! takes as long as a failure did, so no rejection is delayed for longer.

use std::time::Duration;

use super::CallResult;
use crate::time::Timestamp;

/// Consecutive failures.
#[derive(Debug)]
pub struct FailureRun {
    pub first_failure_at: Timestamp,
    pub last_failure_at: Timestamp,
    /// Failed attempts, including retries.
    pub failure_count: u32,
    /// Failed first attempts, which are distinct calls.
    pub failed_call_count: u32,
    pub has_last_timed_out: bool,
    /// First attempts admitted since the first failure.
    arrival_count: u32,
    /// Attempts admitted since the first failure, minus the results since then.
    pending_count: u32,
    max_latency: Duration,
    /// GCRA's emission interval.
    rejection_interval: Duration,
    /// GCRA's theoretical arrival time.
    next_rejection_at: Timestamp,
}

impl FailureRun {
    pub fn new(now: Timestamp) -> Self {
        Self {
            first_failure_at: now,
            last_failure_at: now,
            failure_count: 0,
            failed_call_count: 0,
            has_last_timed_out: false,
            arrival_count: 0,
            pending_count: 0,
            max_latency: Duration::ZERO,
            rejection_interval: Duration::ZERO,
            next_rejection_at: now,
        }
    }

    pub fn record_admission(&mut self, is_retry: bool) {
        self.arrival_count = self.arrival_count.saturating_add((!is_retry).into());
        self.pending_count = self.pending_count.saturating_add(1);
    }

    pub fn record_ignored(&mut self) {
        self.pending_count = self.pending_count.saturating_sub(1);
    }

    pub fn record_failure(&mut self, result: CallResult, started_at: Timestamp, now: Timestamp) {
        self.pending_count = self.pending_count.saturating_sub(1);
        self.failure_count = self.failure_count.saturating_add(1);
        self.failed_call_count = self.failed_call_count.saturating_add((!result.is_retry).into());
        self.last_failure_at = now;
        self.has_last_timed_out = result.timed_out;
        self.max_latency = self.max_latency.max(now - started_at);
    }

    pub fn get_duration(&self) -> Duration {
        self.last_failure_at - self.first_failure_at
    }

    /// The ratio of failures if every pending attempt succeeds. Failures can be consecutive only
    /// because they complete sooner than successes.
    pub fn get_min_failure_ratio(&self) -> f64 {
        let failure_count = f64::from(self.failure_count);
        failure_count / (failure_count + f64::from(self.pending_count))
    }

    /// Fixes the rate of rejections. Call it when the breaker opens.
    pub fn start_pacing(&mut self, now: Timestamp) {
        self.rejection_interval = self.get_duration() / self.arrival_count.max(1);
        self.next_rejection_at = now;
    }

    /// Returns when to reject a call that arrives at `now`, at most `max_delay` later. Unused
    /// capacity accumulates for up to `burst_time`.
    pub fn reserve_rejection(
        &mut self,
        now: Timestamp,
        burst_time: Duration,
        max_delay: Duration,
    ) -> Timestamp {
        let latest = now + max_delay.min(self.max_latency);
        let due = self.next_rejection_at.clamp(now - burst_time, latest);
        self.next_rejection_at = due + self.rejection_interval;
        due
    }
}
