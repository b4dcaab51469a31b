//! One route's read latencies, from which hedge delays follow ("The Tail at Scale", Dean and
//! Barroso).

use std::collections::VecDeque;
use std::time::Duration;

use crate::time::{Timestamp, scale};

/// A straggler's latency is at least this multiple of the mean latency.
const MEAN_LATENCY_FACTOR: u32 = 15;
/// It is also at least this multiple of the recent peak, since some routes have a long tail.
const PEAK_LATENCY_FACTOR: f64 = 1.5;
/// Scheduling alone can delay a call this long.
const MIN_DELAY: Duration = Duration::from_millis(50);
/// A read that none has overtaken is not presumed lost before TCP's initial retransmission timeout
/// (RFC 6298), so that a caller's short deadline does not double the load at each hop.
const MIN_QUIET_ROUTE_DELAY: Duration = Duration::from_secs(1);
/// A straggler has been overtaken by a read that started at least this many reads later.
const MIN_SEQUENCE_GAP: u64 = 20;
/// Above this failure rate, hedges would add load to a failing route.
const MAX_FAILURE_RATE: f64 = 0.1;
/// A late read that has not been overtaken is checked again after its age divided by this.
const CHECKS_PER_AGE: u32 = 4;
/// Each read has a weight of one over this in the exponentially weighted moving averages.
const EWMA_SAMPLE_COUNT: f64 = 32.0;
/// Each later read multiplies the peak latency by this.
const PEAK_DECAY: f64 = 0.998;

/// The number of latencies that the percentile is computed from.
const WINDOW_SIZE: usize = 512;
/// The number of reads between computations of the percentile.
const BATCH_SIZE: u32 = 64;

/// Latency statistics. `mean_latency` and `peak_latency` are in seconds.
#[derive(Debug, Default)]
pub struct ReadLatencies {
    start_count: u64,
    max_completed_sequence: u64,
    mean_latency: f64,
    peak_latency: f64,
    failure_rate: f64,
    latencies: VecDeque<Duration>,
    batch_count: u32,
    pub percentile: Option<Duration>,
}

impl ReadLatencies {
    /// Returns the read's sequence number.
    #[inline]
    pub fn record_start(&mut self) -> u64 {
        self.start_count += 1;
        self.start_count
    }

    /// The minimum age of a straggler whose call has `timeout`.
    #[inline]
    pub fn get_straggler_delay(&self, timeout: Duration) -> Duration {
        let mean_threshold =
            (self.mean_latency * f64::from(MEAN_LATENCY_FACTOR)).min(timeout.as_secs_f64() / 2.0);
        scale(Duration::from_secs(1), mean_threshold.max(self.peak_latency * PEAK_LATENCY_FACTOR))
            .max(MIN_DELAY)
    }

    /// Whether the read number `sequence`, which began at `start` with `timeout` in all, is a
    /// straggler at `now`, and when to check again. It is one if later reads have overtaken it.
    /// If too few have started for that, it is one at half of `timeout`, the last time at which a
    /// hedge gets as long as the original has had. Under overload no read overtakes another, or many
    /// fail.
    pub fn check_straggler(
        &self,
        sequence: u64,
        start: impl Into<Timestamp>,
        timeout: Duration,
        now: impl Into<Timestamp>,
    ) -> (bool, Timestamp) {
        let start = start.into();
        let now = now.into();
        let late_at = start + self.get_straggler_delay(timeout);
        let half_timeout_at = start + (timeout / 2).max(MIN_QUIET_ROUTE_DELAY);
        let is_overtaken = self.max_completed_sequence >= sequence + MIN_SEQUENCE_GAP;
        let is_route_quiet = self.start_count < sequence + MIN_SEQUENCE_GAP;
        let is_straggler = now >= late_at
            && (is_overtaken || is_route_quiet && now >= half_timeout_at)
            && self.failure_rate <= MAX_FAILURE_RATE;
        let mut next_check = now + (now - start) / CHECKS_PER_AGE;
        if now < half_timeout_at {
            next_check = next_check.min(half_timeout_at);
        }
        (is_straggler, next_check.max(late_at))
    }

    #[inline]
    pub fn record_success(&mut self, sequence: u64, latency: Duration) {
        let latency = latency.as_secs_f64();
        self.mean_latency += (latency - self.mean_latency)
            / if self.max_completed_sequence == 0 { 1.0 } else { EWMA_SAMPLE_COUNT };
        self.max_completed_sequence = self.max_completed_sequence.max(sequence);
        self.peak_latency = latency.max(self.peak_latency * PEAK_DECAY);
        self.failure_rate -= self.failure_rate / EWMA_SAMPLE_COUNT;
    }

    pub fn record_failure(&mut self) {
        self.failure_rate += (1.0 - self.failure_rate) / EWMA_SAMPLE_COUNT;
    }

    /// Records `latency`, and returns the percentile at `ratio` whenever it is recomputed.
    pub fn update_percentile(&mut self, latency: Duration, ratio: f64) -> Option<Duration> {
        if self.latencies.len() == WINDOW_SIZE {
            self.latencies.pop_front();
        }
        self.latencies.push_back(latency);
        self.batch_count = (self.batch_count + 1) % BATCH_SIZE;
        if self.batch_count > 0 {
            return None;
        }
        let mut latencies = Vec::from(self.latencies.clone());
        let rank = ((latencies.len() - 1) as f64 * ratio).ceil() as usize;
        self.percentile = Some(*latencies.select_nth_unstable(rank).1);
        self.percentile
    }
}
