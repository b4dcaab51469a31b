//! A rate limit, by the generic cell rate algorithm (GCRA).

mod rate;

use std::time::Duration;

pub(crate) use self::rate::reserve_common_slot;
pub use self::rate::{Rate, RateLimitSnapshot};
use crate::gate::{GateHandle, GateLayer, Gated};
use crate::rules::{Plain, Unpartitioned};
use crate::settings::SettingsError;
pub(crate) use tower_keel_core::rate_limit::Gcra;
pub use tower_keel_core::rate_limit::RateLimitSettings;

/// Limits the rate of calls across all clones. A call over the rate waits for at most `max_wait`,
/// or is rejected with [`Error::retry_after`](crate::Error::retry_after), which a server sends as 429.
///
/// It counts calls and looks at nothing in them, so one constructor serves every protocol. A call
/// never waits for more than half of the time that it has left.
///
/// ```
/// # use std::{convert::Infallible, time::Duration};
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::rate_limit::RateLimitLayer;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), tower::BoxError> {
/// let limit = RateLimitLayer::new(1, Duration::from_secs(1))?.per_key(|user: &u32| *user);
/// let service = limit.layer(service_fn(|_: u32| async { Ok::<_, Infallible>(()) }));
///
/// service.clone().oneshot(7).await?;
/// service.clone().oneshot(8).await?;
/// assert_eq!(service.oneshot(7).await.unwrap_err().retry_after(), Some(Duration::from_secs(1)));
/// # Ok(()) }
/// ```
pub type RateLimitLayer<K = Unpartitioned> = GateLayer<Rate, Plain, K>;

/// The service of a [`RateLimitLayer`].
pub type RateLimit<S, K = Unpartitioned> = Gated<S, Rate, Plain, K>;

/// Reads and changes a [`RateLimitLayer`] while it runs. Calls that are waiting keep their slots.
pub type RateLimitHandle = GateHandle<Rate>;

impl RateLimitLayer {
    /// Allows `calls` in each period, and rejects the rest at once.
    ///
    /// # Errors
    /// Names an argument that is out of range.
    pub fn new(calls: u32, per: Duration) -> Result<Self, SettingsError> {
        Self::from_settings(RateLimitSettings::default().calls(calls).per(per))
    }
}
