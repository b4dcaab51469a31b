//! A limit from goodput, which is successes per second.
//!
//! There is no limit until the backend is full by BBR's test (Cardwell et al., "BBR:
//! Congestion-Based Congestion Control", 2016), which is that the concurrency has grown and the
//! goodput has not, and until the backlog is long by Little's law and still growing.
//!
//! The limit then climbs the gradient of a utility, as in PCC (Dong et al., NSDI 2015): each window
//! runs at another limit than the last, and the next step goes towards the better of the two. The
//! utility is `goodput / concurrency^MIN_ELASTICITY`, so its maximum is the smallest limit that
//! keeps the goodput.

/// In calls: the size of a window whose latencies have a coefficient of variation of 1 or more. Its
/// goodput then has a standard error near 12%. With less variation, a smaller window has the same.
pub(super) const WINDOW_SAMPLE_COUNT: u32 = 64;
/// In standard deviations: how far a backlog must exceed the Poisson variation of the concurrency.
const BACKLOG_Z_SCORE: f64 = 3.0;
/// As a share of the timeout: the time to drain the backlog at which a limit is set. It leaves time
/// to detect the backlog before a call is lost.
const RISK_RATIO: f64 = 0.25;
/// In unloaded latencies: the time to drain the backlog at which a limit is set, if the timeout allows
/// more. Callers may cancel long before their deadline, and only our own queue is fair.
const MAX_BACKLOG_RATIO: f64 = 4.0;
/// In bandwidth-delay products: the limit that a descent under overload goes to. It is BBR's `cwnd_gain`.
const TARGET_GAIN: f64 = 2.0;
/// As a share of the timeout: the mean latency up to which the limit may rise.
const MAX_LATENCY_RATIO: f64 = 0.75;
/// The factor between the limits of consecutive windows. Its effect on goodput must exceed noise.
pub(super) const PROBE_GAIN: f64 = 1.5;
/// In unloaded latencies: the most that the limit may cause under overload, which is two probes.
const MAX_OVERLOAD_LATENCY_RATIO: f64 = PROBE_GAIN * PROBE_GAIN;
/// The relative gain in goodput that justifies a relative increase of the concurrency.
const MIN_ELASTICITY: f64 = 0.15;
/// A call that is this many times faster than the mean cannot have waited in the backend's queue.
const BYPASS_SPEEDUP: f64 = 8.0;
/// The share of calls that bypass the backend's queue above which a limit costs more successes
/// than it saves.
const MAX_BYPASS_RATIO: f64 = 0.25;

#[derive(Debug)]
pub(super) struct GoodputLimit {
    /// Infinite while there is no limit.
    limit: f64,
    window: Window,
    /// With no limit, the last window that raised the goodput. With one, the previous window.
    reference: Option<Measurement>,
    /// The mean latency of the last window's calls, whatever their result.
    latency: f64,
    /// The lowest recent latency of a window, which is BBR's `min_rtt`. Infinite before the first.
    unloaded_latency: f64,
    /// The number of calls in flight when the backend first seemed full, or infinity.
    initial_backlog: f64,
    /// Whether the last window had a backlog that many calls bypassed.
    has_partial_backlog: bool,
    /// Whether `reference` includes the goodput of routes that have since left.
    is_reference_stale: bool,
    /// Whether calls that were admitted under the previous limit still decide the goodput.
    is_settling: bool,
    /// The windows in which most calls failed but not all, since the last in which most succeeded.
    degraded_window_count: u32,
}

/// The limiter's state when a window ends.
pub(super) struct Load {
    pub in_flight: u32,
    /// In seconds: how long callers wait for a response.
    pub timeout: f64,
    pub failure_limit: f64,
    pub has_waiters: bool,
    /// Whether waiting calls are being lost.
    pub is_overloaded: bool,
}

#[derive(Debug, Default)]
struct Window {
    start: f64,
    completion_count: u32,
    success_count: u32,
    bypass_count: u32,
    /// The latency of the last call, or infinity if it failed.
    last_latency: f64,
    latency_sum: f64,
    latency_square_sum: f64,
    /// The sum of the number of calls in flight at each completion.
    concurrency_sum: f64,
}

#[derive(Clone, Copy, Debug)]
struct Measurement {
    concurrency: f64,
    goodput: f64,
}

impl GoodputLimit {
    pub fn new(now: f64) -> Self {
        let window = Window { start: now, ..Window::default() };
        Self {
            limit: f64::INFINITY,
            window,
            reference: None,
            latency: 0.0,
            unloaded_latency: f64::INFINITY,
            initial_backlog: f64::INFINITY,
            has_partial_backlog: false,
            is_reference_stale: false,
            is_settling: false,
            degraded_window_count: 0,
        }
    }

    #[inline]
    pub fn get_limit(&self) -> f64 {
        self.limit
    }

    pub fn get_goodput(&self) -> f64 {
        self.reference.map_or(0.0, |reference| reference.goodput)
    }

    #[inline]
    pub fn has_partial_backlog(&self) -> bool {
        self.has_partial_backlog
    }

    /// Discards the measurements of another mix of calls. The backlog is this route's, and stays.
    pub fn restart_detection(&mut self, now: f64) {
        self.is_reference_stale = self.limit.is_finite();
        if std::mem::take(&mut self.has_partial_backlog) {
            self.window = Window { start: now, ..Window::default() };
        }
    }

    /// Drains the backend's queue in one step when calls begin to be lost, as BBR does after startup.
    pub fn record_overload(&mut self, now: f64) {
        let target = TARGET_GAIN * self.get_goodput() * self.unloaded_latency;
        if self.limit.is_finite() && PROBE_GAIN * target < self.limit {
            self.window = Window { start: now, ..Window::default() };
            self.set_limit(target);
        }
    }

    pub fn remove_limit(&mut self) {
        self.initial_backlog = f64::INFINITY;
        self.limit = f64::INFINITY;
        self.is_settling = false;
    }

    /// `in_flight` includes the call that ended.
    #[inline]
    pub fn record_completion(&mut self, latency: f64, is_success: bool, in_flight: u32) {
        let window = &mut self.window;
        window.completion_count += 1;
        window.success_count += u32::from(is_success);
        window.bypass_count += u32::from(is_success && latency * BYPASS_SPEEDUP < self.latency);
        window.last_latency = if is_success { latency } else { f64::INFINITY };
        window.latency_sum += latency;
        window.latency_square_sum += latency * latency;
        window.concurrency_sum += f64::from(in_flight);
    }

    /// A window lasts for at least one round trip. If successes are rare, it ends by the clock.
    #[inline]
    pub fn is_window_complete(&self, now: f64, in_flight: u32, timeout: f64) -> bool {
        let Window { start, completion_count, latency_sum, .. } = self.window;
        let elapsed = now - start;
        if completion_count == 0 || elapsed <= 0.0 {
            return false;
        }
        let has_round_trip = elapsed * f64::from(completion_count) >= latency_sum;
        if self.is_settling {
            // Calls from before the change have the latency of the previous limit.
            let has_drained = f64::from(in_flight) <= self.limit
                && (self.window.last_latency <= elapsed
                    || self.window.success_count == 0 && self.degraded_window_count > 0);
            return has_round_trip && has_drained || elapsed >= timeout;
        }
        let max_duration =
            if self.limit.is_finite() { timeout / RISK_RATIO } else { RISK_RATIO * timeout };
        has_round_trip && self.window.is_accurate() || elapsed >= max_duration
    }

    #[cold]
    pub fn finish_window(&mut self, now: f64, load: &Load) {
        let window =
            std::mem::replace(&mut self.window, Window { start: now, ..Window::default() });
        let completion_count = f64::from(window.completion_count);
        self.latency = window.latency_sum / completion_count;
        self.has_partial_backlog = false;
        if std::mem::take(&mut self.is_settling) {
            return;
        }
        let concurrency = window.concurrency_sum / completion_count;
        let goodput = f64::from(window.success_count) / (now - window.start);
        let current = Measurement { concurrency, goodput };
        let is_failing = 2 * window.success_count < window.completion_count;
        let is_timing_out = is_failing && self.latency > MAX_LATENCY_RATIO * load.timeout;
        if !is_failing {
            self.degraded_window_count = 0;
            // It follows a lower latency at once, and a higher one slowly.
            let latency = window.latency_sum / f64::from(window.success_count);
            let minimum = self.unloaded_latency.min(latency);
            self.unloaded_latency = minimum + (latency - minimum) / f64::from(WINDOW_SAMPLE_COUNT);
        } else if window.success_count > 0 {
            self.degraded_window_count += 1;
        }
        // An outage, which a lower limit cannot help, has a degraded window only at each end.
        let is_congested =
            (is_timing_out || self.degraded_window_count > 2) && !window.has_bypass();
        if load.has_waiters && (is_congested || self.limit <= load.failure_limit) {
            let counted_goodput = goodput;
            // Little's law does not depend on where the window's ends fall among the completions.
            let goodput = concurrency * f64::from(window.success_count) / window.latency_sum;
            let concurrency = self.limit.min(load.failure_limit.floor());
            let current = Measurement { concurrency, goodput };
            self.probe_limit(current, counted_goodput, is_congested, load);
        } else if self.limit.is_infinite() {
            self.detect_backlog(current, &window, is_timing_out, load);
        }
    }

    fn detect_backlog(
        &mut self,
        current: Measurement,
        window: &Window,
        is_timing_out: bool,
        load: &Load,
    ) {
        let reference = self.reference.get_or_insert(current);
        let completion_count = f64::from(window.completion_count);
        let is_flat =
            current.concurrency > reference.concurrency && !is_better(current, *reference);
        let in_flight = f64::from(load.in_flight);
        let noise = BACKLOG_Z_SCORE * in_flight.sqrt();
        // Slow calls that have not yet ended raise the concurrency, and delay no other call.
        let is_delayed = self.latency > PROBE_GAIN * self.unloaded_latency;
        let is_full = is_delayed && in_flight > PROBE_GAIN * reference.concurrency + noise;
        // A step in the latency also raises the concurrency, but only once.
        let is_growing = in_flight > self.initial_backlog + noise;
        if !is_full {
            self.initial_backlog = f64::INFINITY;
        } else if !is_flat || self.initial_backlog.is_infinite() {
            self.initial_backlog = in_flight;
        }
        if !is_flat && !is_timing_out {
            let weight = completion_count / (completion_count + f64::from(WINDOW_SAMPLE_COUNT));
            reference.concurrency += weight * (current.concurrency - reference.concurrency);
            reference.goodput += weight * (current.goodput - reference.goodput);
            return;
        }
        let goodput = current.goodput.max(reference.goodput);
        let risk_concurrency = goodput * self.get_risk_latency(load.timeout);
        // A few timeouts at a low concurrency are the tail of the latency, and no backlog.
        let is_backlogged = is_timing_out && in_flight > noise;
        if window.has_bypass() {
            self.has_partial_backlog = is_full;
        } else if (is_growing || is_backlogged) && in_flight > risk_concurrency && goodput > 0.0 {
            self.reference =
                Some(if is_timing_out { Measurement { goodput, ..current } } else { current });
            self.set_limit(in_flight.min(TARGET_GAIN * risk_concurrency));
        }
    }

    fn probe_limit(
        &mut self,
        current: Measurement,
        counted_goodput: f64,
        is_congested: bool,
        load: &Load,
    ) {
        let limit = current.concurrency;
        let mut gain = PROBE_GAIN;
        let is_reference_stale = std::mem::take(&mut self.is_reference_stale);
        let should_increase = match self.reference.replace(current) {
            _ if is_reference_stale => self.latency < TARGET_GAIN * self.unloaded_latency,
            Some(previous) if previous.concurrency < limit => is_better(current, previous),
            Some(previous) if previous.concurrency > limit => {
                let concurrency = previous.concurrency.min(PROBE_GAIN * limit);
                let has_lost_goodput = is_better(Measurement { concurrency, ..previous }, current);
                // Noise or cancellations can lower one estimate a little, but not both this much.
                let max_goodput = current.goodput.max(counted_goodput);
                if previous.goodput > PROBE_GAIN.sqrt() * max_goodput && !is_congested {
                    // The backend has no queue at this limit, so goodput is proportional to it.
                    self.unloaded_latency = self.latency;
                    gain = gain.max(
                        (previous.goodput / current.goodput).min(previous.concurrency / limit),
                    );
                }
                has_lost_goodput
            }
            _ => !is_congested,
        };
        // Without a queue in the backend, a higher limit does not raise the latency.
        let mut max_latency = (MAX_LATENCY_RATIO * load.timeout).max(if is_congested {
            0.0
        } else {
            PROBE_GAIN * self.unloaded_latency
        });
        if load.is_overloaded {
            // Above this, a gain in goodput is taken from other routes or clients of the backend.
            max_latency = max_latency.min(MAX_OVERLOAD_LATENCY_RATIO * self.unloaded_latency);
        }
        let max_limit = limit * max_latency / self.latency;
        let can_hold = load.is_overloaded && !is_congested;
        if should_increase && (max_limit >= limit + 1.0 || can_hold) {
            self.set_limit(max_limit.min(gain * limit));
        } else if is_congested {
            self.set_limit(limit / PROBE_GAIN);
        } else if load.is_overloaded {
            let target = limit * TARGET_GAIN * self.unloaded_latency / self.latency;
            self.set_limit(target.min(limit / PROBE_GAIN));
        } else if self.latency > PROBE_GAIN * MAX_BACKLOG_RATIO * self.unloaded_latency {
            // While no call is lost, the limit stays well above the one that may cost goodput.
            self.set_limit(limit / PROBE_GAIN);
        }
    }

    /// In seconds: the time to drain the backlog above which a limit is set.
    fn get_risk_latency(&self, timeout: f64) -> f64 {
        (RISK_RATIO * timeout).min(MAX_BACKLOG_RATIO * self.unloaded_latency)
    }

    fn set_limit(&mut self, limit: f64) {
        self.limit = limit.round().max(1.0);
        self.is_settling = true;
    }
}

impl Window {
    fn has_bypass(&self) -> bool {
        f64::from(self.bypass_count) > MAX_BYPASS_RATIO * f64::from(self.completion_count)
    }

    fn is_accurate(&self) -> bool {
        let count = f64::from(self.completion_count);
        let mean_square = self.latency_sum * self.latency_sum / count;
        // The squared coefficient of variation, with a prior of two calls for which it is 1.
        let variation = (self.latency_square_sum / mean_square - 1.0) + 2.0 / count;
        let success_ratio = f64::from(self.success_count) / count;
        let variation = variation + success_ratio * (1.0 - success_ratio);
        count >= f64::from(WINDOW_SAMPLE_COUNT) * variation.min(1.0)
    }
}

/// Whether the goodput of `higher` justifies its higher concurrency.
fn is_better(higher: Measurement, lower: Measurement) -> bool {
    higher.goodput
        > lower.goodput * (1.0 + MIN_ELASTICITY * (higher.concurrency / lower.concurrency - 1.0))
}
