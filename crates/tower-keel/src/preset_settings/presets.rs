//! The presets' settings, and the ways in which they can contradict each other.

use std::time::Duration;

use super::{Routes, SettingsError, format_duration};
use crate::breaker::BreakerSettings;
use crate::bulkhead::BulkheadSettings;
use crate::code::{self, Codes};
use crate::rate_limit::RateLimitSettings;
use crate::retry::{BudgetSettings, RetrySettings};
use crate::time::scale;

const DEFAULT_DEADLINE: Duration = Duration::from_secs(30);
/// With no `attempt_timeout`, the liveness timeout is the deadline divided by this, so that a silent
/// connection is retired before a read is hedged at half of the deadline.
const LIVENESS_TIMEOUT_DIVISOR: u32 = 3;
/// A call that is dropped counts against the breaker after this share of an attempt's time at most.
const HUNG_AFTER: f64 = 0.75;

tower_keel_core::settings! {
    /// Settings of the HTTP and gRPC presets. All can be changed while they run.
    pub struct ClientSettings {
        /// The limit on a whole call, with its retries and its response body. By default 30 s, or a
        /// longer attempt limit of the preset or the call.
        deadline: Duration = DEFAULT_DEADLINE,
        /// The limit on each attempt. By default there is none, and an attempt may run until the
        /// deadline.
        attempt_timeout: Option<Duration> as Duration = None,
        /// The limit on getting a connection. Default 2 s.
        connect_timeout: Duration = Duration::from_secs(2),
        /// The limit on the wait for each frame of a response body. Default 60 s.
        idle_timeout: Duration = Duration::from_secs(60),
        /// The most bytes of a response body to read inside its attempt, so that a download that is
        /// cut off is retried. Default 0: none.
        buffered: usize = 0,
        /// Further HTTP statuses that are transient.
        transient_statuses: Vec<u16> = Vec::new(),
        /// Further gRPC codes that are transient. A file gives their names or numbers.
        transient_codes: Codes as Vec<u16> = Codes::default(),
        /// Whether calls are slowed while the backend throttles them. Default true.
        pacing: bool = true,
        /// How often to retry, and how long to wait.
        retry: RetrySettings = RetrySettings::default(),
        /// The share of calls that may be retries.
        budget: BudgetSettings = BudgetSettings::default(),
        /// When the breaker opens, and for how long.
        breaker: BreakerSettings = BreakerSettings::default(),
        /// How many calls may run and wait. Adaptive unless it says otherwise.
        bulkhead: BulkheadSettings = BulkheadSettings::get_preset_defaults(),
        /// A limit on the rate of attempts at each origin. By default there is none.
        rate_limit: Option<RateLimitSettings> as RateLimitSettings = None,
        /// Settings that some routes have in place of these.
        routes: Routes = Routes::default(),
    }
    shorthands {
        hedge: Duration,
        ride_out: Duration,
    }
    code_only {
        bearer_token, deadline_header, endpoints, fair_by, follow_redirects, idempotency_keys,
        idempotent, judge, keyed, listen, name, per_key, prepare, reads, replay_limit, replay_total, route_by,
        shared_store, span_urls, spans,
    }
}

tower_keel_core::settings! {
    /// Settings of the server preset. All can be changed while it runs.
    pub struct ServerSettings {
        /// The limit on the time to a response head. Default 30 s.
        timeout: Duration = Duration::from_secs(30),
        /// How many handlers may run and wait. Adaptive unless it says otherwise.
        bulkhead: BulkheadSettings = BulkheadSettings::get_preset_defaults(),
        /// A limit on the rate of all requests. By default there is none.
        rate_limit: Option<RateLimitSettings> as RateLimitSettings = None,
        /// Settings that some routes have in place of these.
        routes: Routes = Routes::default(),
    }
    shorthands {
        observe_only: bool,
    }
    code_only {
        deadline_header, fair_by, ignore_deadline_headers, listen, name, priority, route_by,
        span_urls, spans, timeout_status, trust_priority_header,
    }
}

impl ClientSettings {
    /// Sets `retry.hedge_after`.
    #[must_use]
    pub fn hedge(self, delay: Duration) -> Self {
        self.retry(RetrySettings::default().hedge_after(delay))
    }

    /// Sets `retry.ride_out`.
    #[must_use]
    pub fn ride_out(self, time: Duration) -> Self {
        self.retry(RetrySettings::default().ride_out(time))
    }

    /// Whether anyone has set `deadline`. If not, a longer limit on an attempt raises it.
    pub fn has_deadline(&self) -> bool {
        self.get_explicit_fields().contains("deadline")
    }

    /// Refuses a field that has been set for this very dependency, where it would have no effect.
    ///
    /// # Errors
    /// Names the field, and gives `advice`.
    pub fn require_unset(&self, field: &str, advice: &str) -> Result<(), SettingsError> {
        let problem = format!("has no effect here; {advice}");
        let fields = self.get_explicit_fields();
        SettingsError::require(
            !fields.contains(field) || fields.is_inherited(field),
            field,
            problem,
        )
    }

    #[cfg(feature = "serde")]
    pub(super) fn mark_all_inherited(&mut self) {
        self.explicit_fields.mark_all_inherited();
    }

    /// The deadline of a call that sets no limit of its own.
    pub fn deadline_in_force(&self) -> Duration {
        let attempt =
            self.attempt_timeout.filter(|&time| time != Duration::MAX && !self.has_deadline());
        self.deadline.max(attempt.unwrap_or_default())
    }

    /// The soonest that one of these limits ends an attempt that gets no answer.
    pub fn attempt_limit(&self) -> Duration {
        let deadline = self.deadline_in_force();
        self.attempt_timeout.unwrap_or(deadline).min(deadline)
    }

    /// The time from which the checks for a silent connection are scaled. It ends no attempt.
    pub(crate) fn get_liveness_timeout(&self) -> Duration {
        let deadline = self.deadline_in_force();
        self.attempt_timeout.unwrap_or(deadline / LIVENESS_TIMEOUT_DIVISOR).min(deadline)
    }

    /// The breaker's settings, fitted to the attempt limit.
    pub fn breaker_in_force(&self) -> BreakerSettings {
        let (mut breaker, attempt) =
            (self.breaker.clone().with_preset_defaults(), self.attempt_limit());
        // Half-open must last at least one attempt, or a slow backend's probes could never close it.
        breaker.max_half_open = breaker.max_half_open.max(attempt);
        // Where every hop has the same limit, the caller's deadline always comes a little first.
        // A hung backend must still count.
        if breaker.slow_call_rate.is_none() {
            breaker.slow_call = breaker.slow_call.min(scale(attempt, HUNG_AFTER));
        }
        breaker
    }

    /// Checks each setting, and that they agree.
    ///
    /// # Errors
    /// Names a field that is out of range or contradicts another.
    pub fn validate(&self) -> Result<(), SettingsError> {
        self.retry.validate().map_err(|error| error.within("retry"))?;
        self.budget.validate().map_err(|error| error.within("budget"))?;
        self.breaker.validate().map_err(|error| error.within("breaker"))?;
        validate_bulkhead(&self.bulkhead)?;
        validate_rate(self.rate_limit.as_ref())?;
        self.routes.validate(false, self.has_deadline().then_some(self.deadline))?;
        SettingsError::require_time(self.deadline_in_force(), "deadline")?;
        SettingsError::require_time(self.attempt_limit(), "attempt_timeout")?;
        SettingsError::require_time(self.connect_timeout, "connect_timeout")?;
        SettingsError::require_time(self.idle_timeout, "idle_timeout")?;

        let statuses = &self.transient_statuses;
        SettingsError::require_value(
            statuses.iter().all(|status| (400..600).contains(status)),
            "transient_statuses",
            statuses,
            "must hold only statuses from 400 to 599",
        )?;
        let codes = &self.transient_codes.0;
        SettingsError::require_value(
            codes.iter().all(|number| (code::CANCELLED..=code::UNAUTHENTICATED).contains(number)),
            "transient_codes",
            codes,
            "must hold only gRPC codes from 1 to 16",
        )?;

        let deadline = self.deadline_in_force();
        if let Some(timeout) = self.attempt_timeout {
            validate_attempt_timeout(timeout, deadline)?;
        }
        SettingsError::require_value(
            self.retry.attempts == 1 || self.retry.jitter || self.retry.backoff < deadline,
            "retry.backoff",
            format_duration(self.retry.backoff),
            format!(
                "must be under `deadline`, which is {}, or no retry can be made",
                format_duration(deadline)
            ),
        )?;
        SettingsError::require_value(
            self.breaker.slow_call_rate.is_none() || self.breaker.slow_call < self.attempt_limit(),
            "breaker.slow_call",
            format_duration(self.breaker.slow_call),
            format!(
                "must be under the attempt timeout, which is {}, or no call can be slow",
                format_duration(self.attempt_limit())
            ),
        )
    }
}

impl ServerSettings {
    /// Sets `bulkhead.observe_only`.
    #[must_use]
    pub fn observe_only(self, observe_only: bool) -> Self {
        self.bulkhead(BulkheadSettings::default().observe_only(observe_only))
    }

    /// Checks each setting, and that they agree.
    ///
    /// # Errors
    /// Names a field that is out of range or contradicts another.
    pub fn validate(&self) -> Result<(), SettingsError> {
        SettingsError::require_time(self.timeout, "timeout")?;
        validate_rate(self.rate_limit.as_ref())?;
        self.routes.validate(true, None)?;
        validate_bulkhead(&self.bulkhead)
    }
}

pub(super) fn validate_attempt_timeout(
    timeout: Duration,
    deadline: Duration,
) -> Result<(), SettingsError> {
    SettingsError::require_value(
        timeout <= deadline || timeout == Duration::MAX,
        "attempt_timeout",
        timeout,
        format!("must not exceed `deadline`, which is {deadline:?}"),
    )
}

pub(super) fn validate_rate(rate: Option<&RateLimitSettings>) -> Result<(), SettingsError> {
    rate.map_or(Ok(()), RateLimitSettings::validate_preset_section)
        .map_err(|error| error.within("rate_limit"))
}

fn validate_bulkhead(bulkhead: &BulkheadSettings) -> Result<(), SettingsError> {
    bulkhead.validate().map_err(|error| error.within("bulkhead"))?;
    SettingsError::require_some(bulkhead.limit, "bulkhead.limit")?;
    let can_wait = bulkhead.queue == 0 || !bulkhead.queue_wait.is_zero();
    SettingsError::require_value(
        can_wait,
        "bulkhead.queue_wait",
        bulkhead.queue_wait,
        format!("must be above zero when `queue` is {}", bulkhead.queue),
    )
}
