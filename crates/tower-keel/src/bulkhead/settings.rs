//! How many calls may run and wait.

use std::time::Duration;

use crate::registry::DEFAULT_MAX_KEYS;
use crate::settings::{ExplicitFields, SettingsError};

tower_keel_core::settings! {
    /// Settings of a [`BulkheadLayer`](super::BulkheadLayer).
    pub struct BulkheadSettings {
        /// The most calls in flight; zero rejects all. Default 100,000.
        limit: u32 = 100_000,
        /// The part of `limit` that only [critical](crate::Priority) calls may use. Default 0.
        reserved: u32 = 0,
        /// Whether a route gets a limit of its own while it is overloaded. Default false, and true
        /// in the presets.
        adaptive: bool = false,
        /// Whether the adaptive limit only reports what it would reject. Default false.
        observe_only: bool = false,
        /// The adaptive limit rejects a call that it cannot complete in this time, even if the call's
        /// deadline is later. It cancels no call. By default only the deadline counts.
        target_latency: Option<Duration> as Duration = None,
        /// The most calls that wait for a permit. Default 0: reject at once.
        queue: u32 = 0,
        /// The longest wait in the queue. Default 1 s.
        queue_wait: Duration = Duration::from_secs(1),
        /// On a server, the most response streams that stay open without a permit. Default 10,000.
        streams: u32 = 10_000,
        /// The most keys that have a limit of their own. Default 10,000.
        max_keys: u32 = DEFAULT_MAX_KEYS,
    }
}

impl BulkheadSettings {
    /// The defaults of a preset, where `adaptive` is true without being explicit.
    pub(crate) fn get_preset_defaults() -> Self {
        let explicit_fields = ExplicitFields::new(Self::get_preset_defaults);
        Self { adaptive: true, explicit_fields, ..Self::default() }
    }

    pub(crate) fn validate(&self) -> Result<(), SettingsError> {
        SettingsError::require_value(
            self.reserved == 0 || self.reserved < self.limit,
            "reserved",
            self.reserved,
            format!("must be under `limit`, which is {}", self.limit),
        )?;
        SettingsError::require_value(
            self.adaptive || !self.observe_only,
            "observe_only",
            self.observe_only,
            "needs `adaptive`, which is false",
        )?;
        if let Some(target_latency) = self.target_latency {
            SettingsError::require_time(target_latency, "target_latency")?;
            SettingsError::require_value(
                self.adaptive || target_latency == Duration::MAX,
                "target_latency",
                target_latency,
                "needs `adaptive`, which is false",
            )?;
        }
        SettingsError::require_some(self.max_keys, "max_keys")
    }
}
