//! The stores' settings, which validate and deserialize by the same rules as the layers' settings.

use crate::SettingsError;
use tower_keel_store::MemoryLimits;
#[cfg(feature = "redis")]
use tower_keel_store::RedisOptions;

tower_keel_core::settings! {
    /// The limits of a [`MemoryStore`](crate::idempotency::MemoryStore). A record counts as its stored response
    /// plus 384 bytes.
    ///
    /// New keys are rejected slightly below a limit in bytes, to reserve capacity for the responses
    /// of running handlers. A response that still does not fit is recorded as too large.
    ///
    /// One caller may fill three quarters of the store. The last quarter is reserved for callers
    /// with low usage.
    pub struct MemorySettings {
        /// The total record count. Default 1,000,000.
        max_records: usize = MemoryLimits::default().max_records,
        /// The total size. Default 512 MiB.
        max_bytes: usize = MemoryLimits::default().max_bytes,
        /// The record count of one caller, even while there is free capacity. Default no limit.
        max_records_per_scope: usize = MemoryLimits::default().max_records_per_scope,
        /// The size of one caller's records, even while there is free capacity. Default no limit.
        max_bytes_per_scope: usize = MemoryLimits::default().max_bytes_per_scope,
    }
}

impl TryFrom<MemorySettings> for MemoryLimits {
    type Error = SettingsError;

    fn try_from(settings: MemorySettings) -> Result<Self, SettingsError> {
        let MemorySettings {
            max_records,
            max_bytes,
            max_records_per_scope,
            max_bytes_per_scope,
            ..
        } = settings;
        let minimums = [
            ("max_records", max_records, 1),
            ("max_bytes", max_bytes, Self::MIN_BYTES),
            ("max_records_per_scope", max_records_per_scope, 1),
            ("max_bytes_per_scope", max_bytes_per_scope, Self::MIN_BYTES),
        ];
        for (field, value, minimum) in minimums {
            let problem = format!("must be at least {minimum}, and is {value}");
            SettingsError::require(value >= minimum, field, problem)?;
        }
        Ok(Self { max_records, max_bytes, max_records_per_scope, max_bytes_per_scope })
    }
}

#[cfg(feature = "redis")]
tower_keel_core::settings! {
    /// The settings of a [`RedisStore`](crate::idempotency::RedisStore).
    pub struct RedisSettings {
        /// The prefix of each record's key. Services that share a server need different prefixes.
        /// Default `keel:idempotency:`.
        prefix: String as &str = RedisOptions::default().prefix,
        /// Connects even if the server may evict records, which lets their handlers run again.
        /// Default false.
        allow_eviction: bool = RedisOptions::default().allow_eviction,
    }
}

#[cfg(feature = "redis")]
impl From<RedisSettings> for RedisOptions {
    fn from(settings: RedisSettings) -> Self {
        Self { prefix: settings.prefix, allow_eviction: settings.allow_eviction }
    }
}
