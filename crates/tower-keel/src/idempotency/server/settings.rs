//! The settings of the server layer.

use std::time::Duration;

use crate::SettingsError;

/// A lease is renewed three times in its duration, and timers are not finer than a millisecond.
const MIN_LEASE: Duration = Duration::from_millis(10);

/// Half of the largest value that Redis accepts.
const MAX_RESPONSE_BYTES: usize = 256 << 20;

tower_keel_core::settings! {
    /// The settings of an [`IdempotencyLayer`](crate::idempotency::IdempotencyLayer).
    pub struct IdempotencySettings {
        /// Responds with 400 to a request with no key, instead of passing it through. A transactional route
        /// always does. Default false.
        require_key: bool = false,
        /// How long a record is kept after its handler has finished. Default 24 hours.
        retention: Duration = Duration::from_secs(24 * 60 * 60),
        /// How long after its last renewal a handler is presumed dead. It is renewed while the
        /// handler runs, so it need not be as long as the handler. Default 15 s.
        lease: Duration = Duration::from_secs(15),
        /// How long a handler may run, whether or not its caller waits. Reading the request and
        /// waiting for a transaction each have the same timeout. Default 60 s.
        handler_timeout: Duration = Duration::from_secs(60),
        /// The timeout of one store operation. Default 5 s.
        store_timeout: Duration = Duration::from_secs(5),
        /// How long to retry recording a result after the store fails. Default 5 minutes.
        store_retry_time: Duration = Duration::from_secs(5 * 60),
        /// A keyed request with a larger body gets 413. Default 2 MiB.
        max_request_bytes: usize = 2 << 20,
        /// Bytes of all the keyed requests that are being read or wait for their handlers. Further
        /// ones get 503, those of the callers that hold most first. Default 256 MiB.
        max_upload_bytes: usize = 256 << 20,
        /// A larger response body is delivered but not stored. Default 1 MiB.
        max_response_bytes: usize = 1 << 20,
        /// Handlers that may run at once. Further new keys get 503. Default 4,096.
        max_running: usize = 4096,
        /// Handlers that may run at once for one caller. Default 1,024.
        max_running_per_scope: usize = 1024,
        /// Keyed requests that may be in flight at once, including repeats and results that wait for the
        /// store. Further ones get 503. Default 16,384.
        max_pending: usize = 16_384,
    }
}

impl IdempotencySettings {
    pub(super) fn validate(&self) -> Result<(), SettingsError> {
        let durations = [
            ("retention", self.retention),
            ("handler_timeout", self.handler_timeout),
            ("store_timeout", self.store_timeout),
        ];
        for (field, duration) in durations {
            SettingsError::require(!duration.is_zero(), field, "must be above zero")?;
        }
        let counts = [
            ("max_running", self.max_running),
            ("max_running_per_scope", self.max_running_per_scope),
            ("max_pending", self.max_pending),
        ];
        for (field, count) in counts {
            SettingsError::require(count > 0, field, "must be at least 1")?;
        }
        let problem = format!("must be at least {MIN_LEASE:?}, and is {:?}", self.lease);
        SettingsError::require(self.lease >= MIN_LEASE, "lease", problem)?;
        let is_storable = self.max_response_bytes <= MAX_RESPONSE_BYTES;
        let problem = format!("must be at most 256 MiB, and is {}", self.max_response_bytes);
        SettingsError::require(is_storable, "max_response_bytes", problem)
    }
}
