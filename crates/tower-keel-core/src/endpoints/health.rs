//! One endpoint's statistics and ejection state, for one route or for all. It reads no clock.
//!
//! Ejection follows Envoy's outlier detection, with a failure rate that is relative to the peers.
//! The latency estimate is Finagle's peak EWMA.

use std::time::Duration;

use crate::time::Timestamp;

/// Each sample has a weight of one over this in a failure rate or a baseline latency.
pub const EWMA_SAMPLE_COUNT: f64 = 16.0;
/// Five consecutive failures, Envoy's default, raise the failure rate above this.
const FAILURE_RATE_THRESHOLD: f64 = 0.25;
/// An outlier's failure rate exceeds the threshold by this multiple of a peer's, so that a fault
/// that they share ejects neither.
const PEER_FAILURE_RATE_FACTOR: f64 = 3.0;
/// The time from an ejection to the first probe, which is about that of a process restart.
const MIN_PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// Bounds the time for which a recovered endpoint stays unused.
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(30);
/// The time constant with which a latency peak decays, which is Finagle's default.
const LATENCY_DECAY_TIME: Duration = Duration::from_secs(10);

/// What one attempt shows of its endpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sample {
    Success,
    Failure,
    Unreachable,
}

#[derive(Clone, Copy, Debug)]
pub struct Health {
    failure_rate: f64,
    has_succeeded: bool,
    is_ejected: bool,
    ejected_at: Timestamp,
    probe_interval: Duration,
    next_probe_at: Timestamp,
}

impl Health {
    pub const NEW: Self = Self {
        failure_rate: 0.0,
        has_succeeded: false,
        is_ejected: false,
        ejected_at: Timestamp::PAST,
        probe_interval: Duration::ZERO,
        next_probe_at: Timestamp::PAST,
    };

    pub fn is_ejected(&self) -> bool {
        self.is_ejected
    }

    /// Whether the endpoint is in service, or a probe is due.
    pub fn is_available(&self, now: Timestamp) -> bool {
        !self.is_ejected || now >= self.next_probe_at
    }

    /// The time before which the endpoint gets no call, or `PAST` if it is in service.
    pub fn get_next_probe_time(&self) -> Timestamp {
        if self.is_ejected { self.next_probe_at } else { Timestamp::PAST }
    }

    /// Records that an attempt starts. If it is a probe, no other is due for twice the last interval.
    pub fn record_start(&mut self, now: Timestamp) {
        if self.is_ejected && now >= self.next_probe_at {
            self.schedule_probe(now);
        }
    }

    /// A success restores an ejected endpoint, unless its attempt started before the ejection.
    pub fn record_sample(&mut self, sample: Sample, started_at: Timestamp) {
        if started_at < self.ejected_at {
            return;
        }
        if sample == Sample::Success {
            self.has_succeeded = true;
            self.restore_endpoint();
        }
        if sample == Sample::Unreachable {
            // One connection failure is enough to exceed the threshold.
            self.failure_rate = self.failure_rate.max(FAILURE_RATE_THRESHOLD);
        }
        self.failure_rate = update_failure_rate(self.failure_rate, sample);
    }

    pub fn is_failing(&self) -> bool {
        self.failure_rate > FAILURE_RATE_THRESHOLD
    }

    /// Whether `sample` ejects the endpoint. Only an unreachable one needs no success of `peer`.
    pub fn is_outlier_against(&self, peer: &Self, sample: Sample) -> bool {
        (peer.has_succeeded || sample == Sample::Unreachable)
            && self.failure_rate
                > FAILURE_RATE_THRESHOLD + PEER_FAILURE_RATE_FACTOR * peer.failure_rate
    }

    /// The probe interval continues to grow if the endpoint was ejected recently.
    pub fn eject_endpoint(&mut self, now: Timestamp) {
        if now > self.next_probe_at + MAX_PROBE_INTERVAL {
            self.probe_interval = Duration::ZERO;
        }
        self.is_ejected = true;
        self.ejected_at = now;
        self.schedule_probe(now);
    }

    /// Ends any ejection. The failure rate restarts at the threshold, so that an endpoint that still
    /// fails is soon ejected again.
    pub fn restore_endpoint(&mut self) {
        if self.is_ejected {
            self.is_ejected = false;
            self.failure_rate = FAILURE_RATE_THRESHOLD;
        }
    }

    fn schedule_probe(&mut self, now: Timestamp) {
        self.probe_interval =
            (self.probe_interval * 2).clamp(MIN_PROBE_INTERVAL, MAX_PROBE_INTERVAL);
        self.next_probe_at = now + self.probe_interval;
    }
}

/// Returns `failure_rate` after `sample`.
pub fn update_failure_rate(failure_rate: f64, sample: Sample) -> f64 {
    failure_rate + (f64::from(sample != Sample::Success) - failure_rate) / EWMA_SAMPLE_COUNT
}

/// A latency estimate that rises to a peak at once, and decays with time.
#[derive(Clone, Copy, Debug)]
pub struct PeakEwma {
    seconds: f64,
    updated_at: Timestamp,
}

impl PeakEwma {
    pub const NEW: Self = Self { seconds: 0.0, updated_at: Timestamp::PAST };

    /// `None` before the first sample. Without samples it decays to zero, so that an endpoint that was
    /// slow is measured again.
    pub fn get_seconds(&self, now: Timestamp) -> Option<f64> {
        (self.seconds > 0.0).then(|| self.seconds * self.get_decay_factor(now))
    }

    /// The estimate at the last sample, which is zero before the first.
    pub fn get_undecayed_seconds(&self) -> f64 {
        self.seconds
    }

    pub fn record_latency(&mut self, seconds: f64, now: Timestamp) {
        let excess = (self.seconds - seconds).max(0.0);
        self.seconds = seconds + excess * self.get_decay_factor(now);
        self.updated_at = now;
    }

    /// Records an attempt that did not succeed. A fast failure must not attract calls.
    pub fn record_lower_bound(&mut self, seconds: f64, now: Timestamp) {
        if self.get_seconds(now).is_none_or(|estimate| seconds > estimate) {
            *self = Self { seconds, updated_at: now };
        }
    }

    fn get_decay_factor(&self, now: Timestamp) -> f64 {
        (-(now - self.updated_at).div_duration_f64(LATENCY_DECAY_TIME)).exp()
    }
}
