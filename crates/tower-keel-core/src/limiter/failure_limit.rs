//! A limit from failures that come with high concurrency.
//!
//! It follows `inflight_hi` of BBRv2 (Cardwell et al., draft-cardwell-iccrg-bbr-congestion-control).
//! A loss sets the limit to the number of calls still in flight, and the headroom above that
//! number then doubles in each round trip.
//!
//! A failure counts as a loss only at a concurrency at which no recent call has succeeded. Random
//! failures, a broken tenant and bad items occur among successes, so they do not lower the limit.

use super::goodput_limit::WINDOW_SAMPLE_COUNT;

/// In calls: the headroom that the first round trip after a loss adds. It reaches one call in three
/// round trips, so a backend with a fixed quota fails about one call in that time.
const INITIAL_HEADROOM: f64 = 0.125;

#[derive(Debug)]
pub(super) struct FailureLimit {
    /// Infinite while there is no limit.
    limit: f64,
    /// How much the limit grows in the next round trip.
    headroom: f64,
    current: Window,
    previous: Window,
    /// The highest concurrency of the last window that had a success.
    last_success_concurrency: u32,
}

#[derive(Debug, Default)]
struct Window {
    completion_count: u32,
    max_success_concurrency: u32,
    /// Failures above the concurrency of every recent success, less the other failures.
    excess_failure_count: i32,
}

impl FailureLimit {
    pub fn new() -> Self {
        Self {
            limit: f64::INFINITY,
            headroom: INITIAL_HEADROOM,
            current: Window::default(),
            previous: Window::default(),
            last_success_concurrency: 0,
        }
    }

    #[inline]
    pub fn get_limit(&self) -> f64 {
        self.limit
    }

    pub fn remove_limit(&mut self) {
        self.limit = f64::INFINITY;
    }

    /// Starts a new window if this one has enough samples. Call it at most once per round trip.
    pub fn rotate_window(&mut self) {
        if self.current.completion_count < WINDOW_SAMPLE_COUNT {
            return;
        }
        if self.current.max_success_concurrency > 0 {
            self.last_success_concurrency = self.current.max_success_concurrency;
        }
        self.previous = std::mem::take(&mut self.current);
    }

    /// The limit grows only if `is_saturated`, since an unused limit has not been tested.
    #[inline]
    pub fn record_success(&mut self, concurrency: u32, is_saturated: bool) {
        if self.get_success_concurrency() == 0 && self.last_success_concurrency > 0 {
            // An outage has ended, and its failures say nothing of the backend's capacity.
            self.remove_limit();
        }
        self.current.completion_count += 1;
        self.current.max_success_concurrency =
            self.current.max_success_concurrency.max(concurrency);
        if is_saturated {
            let increment = (self.headroom / self.limit.floor()).min(1.0);
            self.limit += increment;
            self.headroom += increment;
        }
    }

    /// `in_flight` excludes the call that failed.
    pub fn record_failure(&mut self, concurrency: u32, in_flight: u32) {
        self.current.completion_count += 1;
        if concurrency == 1 && self.get_success_concurrency() == 0 {
            // The backend fails at any load, which is for the breaker to handle.
            self.remove_limit();
            return;
        }
        if concurrency <= self.get_success_concurrency() {
            // This is evidence that the last loss was not caused by the concurrency either.
            self.current.excess_failure_count -= 1;
            self.headroom += 1.0;
            return;
        }
        self.current.excess_failure_count += 1;
        if self.current.excess_failure_count + self.previous.excess_failure_count.min(0) > 0 {
            // In an outage, keep half of what worked before, as TCP's `ssthresh` does.
            let is_outage = self.get_success_concurrency() == 0;
            let min_limit = if is_outage { self.last_success_concurrency / 2 } else { 0 };
            self.limit = self.limit.min(f64::from(in_flight.max(min_limit).max(1)));
            self.headroom = INITIAL_HEADROOM;
        }
    }

    fn get_success_concurrency(&self) -> u32 {
        self.current.max_success_concurrency.max(self.previous.max_success_concurrency)
    }
}
