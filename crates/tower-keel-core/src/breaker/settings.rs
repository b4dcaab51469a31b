//! When a breaker opens, and for how long.

use std::time::Duration;

use crate::settings::DEFAULT_MAX_KEYS;
use crate::settings::{SettingsError, format_duration};

/// At a failure rate of 40%, this many consecutive failures have a probability of 1 in 10,000.
pub(super) const CONSECUTIVE_FAILURES: u32 = 10;
/// A preset's `failing_for`. It exceeds a reconnection or a call's backoffs, so that a fault which
/// retries can hide does not open the breaker.
const PRESET_FAILING_FOR: Duration = Duration::from_secs(1);

/// The sliding window over which a breaker computes its rates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Window {
    /// The most recent calls, up to this count.
    Calls(u32),
    /// The calls that ended in this much time, a whole number of seconds.
    Time(Duration),
}

crate::settings! {
    /// Settings of a `CircuitBreakerLayer`.
    pub struct BreakerSettings {
        /// The sliding window. Default: the last 100 calls.
        window: Window = Window::Calls(100),
        /// The fewest results that can open the breaker; never more than a count window holds.
        /// Default 20.
        minimum_calls: u32 = 20,
        /// The ratio of failures that opens the breaker. Default 0.7.
        failure_rate: f64 = 0.7,
        /// A call that takes longer than this is slow. A cancelled call counts only if it is
        /// already slow, and then as a slow failure. Default 5 s.
        slow_call: Duration = Duration::from_secs(5),
        /// The ratio of slow calls that opens the breaker. By default there is none, and completed
        /// calls are not timed.
        slow_call_rate: Option<f64> as f64 = None,
        /// The time from opening to the first probe. Default 100 ms.
        open_wait: Duration = Duration::from_millis(100),
        /// The wait grows to nearly a tenth of the outage's age, and at most to this. At or below
        /// `open_wait`, the wait is fixed. Default 30 s.
        max_open_wait: Duration = Duration::from_secs(30),
        /// Calls admitted while half-open. Default 3.
        probes: u32 = 3,
        /// The timeout of the half-open state, after which the breaker reopens. It must exceed a
        /// call's latency. Default 60 s.
        max_half_open: Duration = Duration::from_secs(60),
        /// Whether to confirm the failure rate on the next `minimum_calls` calls before opening,
        /// when the calls in flight could refute it. Failures often complete sooner than successes,
        /// and would otherwise fill the window after a start or in a burst. Timeouts need no
        /// confirmation. Default true, and false in a preset; Resilience4j does not do this.
        confirm: bool = true,
        /// Whether each route also has a breaker of its own. By default only in a preset.
        per_route: Option<bool> as bool = None,
        /// Opens the breaker when distinct calls have failed for this long with no success: at
        /// least `failures_in_a_row` of them, or 10. The rates then apply only if one of them,
        /// `window` or `minimum_calls` is set. By default 1 s in a preset that sets no other rule.
        failing_for: Option<Duration> as Duration = None,
        /// This many consecutive failures open the breaker, whatever its window holds; zero
        /// disables the rule. By default there is no such rule.
        failures_in_a_row: Option<u32> as u32 = None,
        /// Whether to close as soon as the result is certain, to send another probe while one is
        /// slow, and to send one probe at a time after reopening. By default only in a preset with
        /// the default `probes`.
        close_early: Option<bool> as bool = None,
        /// Whether a full bulkhead inside counts as a failure, as in Resilience4j. Default false.
        count_bulkhead_full: bool = false,
        /// The most keys that have a breaker of their own. Default 10,000.
        max_keys: u32 = DEFAULT_MAX_KEYS,
    }
    shorthands {
        fixed_open_wait: Duration,
    }
}

impl BreakerSettings {
    /// Stays open for exactly `wait` each time.
    #[must_use]
    pub fn fixed_open_wait(self, wait: Duration) -> Self {
        self.open_wait(wait).max_open_wait(wait)
    }

    /// Applies the presets' defaults where they contradict no other field.
    #[doc(hidden)]
    pub fn with_preset_defaults(mut self) -> Self {
        if !self.has_explicit_rate_rule() {
            match self.failures_in_a_row {
                None => self.failing_for = self.failing_for.or(Some(PRESET_FAILING_FOR)),
                Some(0) => {}
                Some(_) => self.failing_for = self.failing_for.or(Some(Duration::ZERO)),
            }
        }
        self.confirm &= self.get_explicit_fields().contains("confirm");
        self.per_route.get_or_insert(true);
        self.close_early.get_or_insert(self.probes == Self::default().probes);
        self
    }

    /// Whether `failure_rate` and `slow_call_rate` can open a closed breaker.
    #[doc(hidden)]
    pub fn has_rate_rule(&self) -> bool {
        self.failing_for.is_none() || self.has_explicit_rate_rule()
    }

    /// The consecutive failures that can open the breaker, if there is such a rule.
    #[doc(hidden)]
    pub fn get_min_run_length(&self) -> Option<u32> {
        let default = self.failing_for.map(|_| CONSECUTIVE_FAILURES);
        self.failures_in_a_row.filter(|&count| count > 0).or(default)
    }

    fn has_explicit_rate_rule(&self) -> bool {
        let explicit_fields = self.get_explicit_fields();
        ["window", "minimum_calls", "failure_rate", "slow_call_rate"]
            .iter()
            .any(|field| explicit_fields.contains(field))
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), SettingsError> {
        match self.window {
            Window::Calls(calls) => SettingsError::require_some(calls, "window")?,
            Window::Time(time) => SettingsError::require_value(
                time.subsec_nanos() == 0 && (1..=86_400).contains(&time.as_secs()),
                "window",
                format_duration(time),
                "must be a whole number of seconds, from 1 s to 24 h",
            )?,
        }
        SettingsError::require_some(self.minimum_calls, "minimum_calls")?;
        SettingsError::require_share(self.failure_rate, "failure_rate")?;
        SettingsError::require_share(self.slow_call_rate.unwrap_or(1.0), "slow_call_rate")?;
        SettingsError::require_some(self.probes, "probes")?;
        SettingsError::require_time(self.max_half_open, "max_half_open")?;
        SettingsError::require_some(self.max_keys, "max_keys")
    }
}
