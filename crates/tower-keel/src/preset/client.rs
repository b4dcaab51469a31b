//! The builder methods that all client presets share.

use std::time::Duration;

use super::{ClientSettings, Telemetry, builder_basics};
use crate::{BreakerSettings, BudgetSettings, BulkheadSettings, RateLimitSettings, RetrySettings};

/// Builds a client preset. Start with [`Keel::http`](super::Keel::http), `Keel::grpc` or
/// [`Keel::call`](super::Keel::call).
///
/// Each method changes only what it is given, so their order matters only where two set one field.
#[derive(Clone, Default)]
#[must_use]
pub struct ClientBuilder<Protocol> {
    pub(super) settings: ClientSettings,
    pub(super) telemetry: Telemetry,
    pub(super) protocol: Protocol,
}

opaque_debug!(ClientBuilder<Protocol>);
builder_basics!(ClientBuilder<Protocol>, Protocol);

/// Setters that merge their argument into one section of the settings.
macro_rules! sections {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(self, $field: $type) -> Self {
            Self { settings: self.settings.$field($field), ..self }
        }
    )*};
}

impl<Protocol> ClientBuilder<Protocol> {
    /// Limits a whole call, with its retries and any response body. Default 30 s.
    pub fn deadline(self, time: Duration) -> Self {
        Self { settings: self.settings.deadline(time), ..self }
    }

    /// Limits each attempt. By default an attempt may run until the deadline.
    pub fn attempt_timeout(self, time: Duration) -> Self {
        Self { settings: self.settings.attempt_timeout(time), ..self }
    }

    /// Lets calls keep retrying, within their deadlines, during an outage that has lasted less than
    /// `time`.
    pub fn ride_out(self, time: Duration) -> Self {
        Self { settings: self.settings.ride_out(time), ..self }
    }

    /// Sends a hedged attempt for any read that has had no response for `delay`.
    pub fn hedge(self, delay: Duration) -> Self {
        Self { settings: self.settings.hedge(delay), ..self }
    }

    sections! {
        /// Changes how often to retry, and how long to wait.
        retry: RetrySettings;
        /// Changes the retry budget: the ratio of retries to calls.
        budget: BudgetSettings;
        /// Changes when the breaker opens, and for how long.
        breaker: BreakerSettings;
        /// Changes how many calls may run and wait. It stays adaptive unless the settings disable
        /// that.
        bulkhead: BulkheadSettings;
        /// Limits the rate of attempts at each origin.
        rate_limit: RateLimitSettings;
    }

    /// Merges in the fields that `settings` sets. Apply a file that can change with
    /// [`reload`](super::ClientHandle::reload) instead, since what is given here stays under every reload.
    pub fn with(self, settings: ClientSettings) -> Self {
        Self { settings: self.settings.and(settings), ..self }
    }
}
