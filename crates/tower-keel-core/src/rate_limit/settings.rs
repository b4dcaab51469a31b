//! How many calls a period may hold.

use std::time::Duration;

use crate::settings::DEFAULT_MAX_KEYS;
use crate::settings::{SettingsError, format_duration};

crate::settings! {
    /// Settings of a `RateLimitLayer`.
    pub struct RateLimitSettings {
        /// The most calls in any period. Default 100.
        calls: u32 = 100,
        /// The period. Default 1 s.
        per: Duration = Duration::from_secs(1),
        /// Calls that are admitted at once after an idle period. By default, `calls`. With a larger
        /// burst one period can exceed `calls`, while the average rate does not.
        burst: Option<u32> as u32 = None,
        /// The maximum wait for admission. Default 0: reject at once.
        max_wait: Duration = Duration::ZERO,
        /// The most keys that have a limit of their own. Default 10,000.
        max_keys: u32 = DEFAULT_MAX_KEYS,
    }
}

impl RateLimitSettings {
    /// Validates a section of a preset's settings, where `calls` must be explicit.
    #[doc(hidden)]
    pub fn validate_preset_section(&self) -> Result<(), SettingsError> {
        let has_calls = self.get_explicit_fields().contains("calls");
        SettingsError::require(has_calls, "calls", "must be set")?;
        SettingsError::require_value(
            self.max_keys == DEFAULT_MAX_KEYS,
            "max_keys",
            self.max_keys,
            "has no effect in a preset",
        )?;
        self.validate()
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), SettingsError> {
        SettingsError::require_some(self.calls, "calls")?;
        SettingsError::require_value(
            !self.per.is_zero() && self.per <= Duration::from_hours(366 * 24),
            "per",
            format_duration(self.per),
            "must be above zero and at most a year",
        )?;
        SettingsError::require_some(self.burst.unwrap_or(1), "burst")?;
        SettingsError::require_value(
            self.max_wait <= Duration::from_hours(1),
            "max_wait",
            format_duration(self.max_wait),
            "must be at most 1 h, as it bounds the queue",
        )?;
        SettingsError::require_some(self.max_keys, "max_keys")
    }
}
