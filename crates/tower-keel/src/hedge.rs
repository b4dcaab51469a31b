//! Hedged requests: a second attempt that runs concurrently with a slow one.

use std::time::Duration;

use tower_layer::Layer;

use crate::retry::{Budget, Reads, Retry, RetryHandle, RetryLayer, RetrySettings, Retryable, Role};
use crate::rules::{Always, Never, Unpartitioned};
use crate::settings::SettingsError;
use crate::telemetry::{Event, Source};

/// Cuts tail latency: when a safe request has no response after a delay, it sends one hedge, and
/// returns the first good response. The other attempt is cancelled.
///
/// Each hedge withdraws a token from a [`Budget`]. When that is empty, no hedge is sent.
///
/// ```
/// # use std::{convert::Infallible, time::Duration, sync::{Arc, atomic::{AtomicU32, Ordering::SeqCst}}};
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::hedge::HedgeLayer;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// # let calls = Arc::new(AtomicU32::new(0));
/// # let hangs_once = service_fn(move |_: &'static str| {
/// #     let first = calls.fetch_add(1, SeqCst) == 0;
/// #     async move { if first { std::future::pending().await } else { Ok::<_, Infallible>(42) } }
/// # });
/// let is_read = |query: &&str| query.starts_with("SELECT");
/// let hedge = HedgeLayer::reads(is_read, Duration::from_millis(50));
///
/// assert_eq!(hedge.layer(hangs_once).oneshot("SELECT 42").await.unwrap(), 42);
/// # }
/// ```
#[derive(Clone)]
pub struct HedgeLayer<P = Retryable, K = Unpartitioned>(RetryLayer<P, K>);

/// The service of a [`HedgeLayer`].
pub type Hedge<S, P, K = Unpartitioned> = Retry<S, P, K>;

opaque_debug!(HedgeLayer<P, K>);

impl HedgeLayer {
    /// For plain calls that pass `is_read`, which must mean that they change nothing: the cancelled
    /// attempt may run after the call has returned.
    pub fn reads<Req, F>(is_read: F, delay: Duration) -> HedgeLayer<Retryable<Always, Reads<F>>>
    where
        F: Fn(&Req) -> bool,
    {
        HedgeLayer::new(
            Retryable { transient: Always, repeatable: Reads(is_read), unsent: Never },
            delay,
        )
    }
}

impl<P> HedgeLayer<P> {
    named_constructors!(clients(delay: Duration));

    /// With the given rules.
    pub fn new(rules: P, delay: Duration) -> Self {
        let mut layer = RetryLayer::new(rules);
        layer.role = Role { only_hedges: true, deposits_tokens: true };
        let layer = Self(layer);
        layer.handle().set_delay(delay);
        layer
    }
}

impl<P, K> HedgeLayer<P, K> {
    /// Hedges calls that exceed this percentile of their route's recent latency, such as 0.95. The
    /// fixed delay applies until 64 calls have been measured.
    ///
    /// # Errors
    /// If `percentile` is not above 0 and at most 1.
    pub fn at_percentile(self, percentile: f64) -> Result<Self, SettingsError> {
        SettingsError::require_share(percentile, "percentile")?;
        let settings = self.0.handle().settings().hedge_percentile(percentile);
        self.0.with(settings).map(Self)
    }

    /// Pays for hedges from a retry layer's budget, which that layer's calls fill, and not from one
    /// of its own.
    #[must_use]
    pub fn paid_by(mut self, budget: &Budget) -> Self {
        self.0.role.deposits_tokens = false;
        Self(self.0.paid_by(budget))
    }

    /// Uses the budget's balance for each key, and measures each key's calls apart.
    pub fn per_key<K2>(self, partition: K2) -> HedgeLayer<P, K2> {
        HedgeLayer(self.0.per_key(partition))
    }

    /// Sets the name that this layer's events carry.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        Self(self.0.name(name))
    }

    /// Adds a listener for this layer's events.
    #[must_use]
    pub fn listen(self, listener: impl Fn(&Source<'_>, &Event) + Send + Sync + 'static) -> Self {
        Self(self.0.listen(listener))
    }

    /// A handle that changes the delay of every service made from this layer.
    pub fn handle(&self) -> HedgeHandle {
        HedgeHandle(self.0.handle())
    }
}

/// Reads and changes a [`HedgeLayer`]'s delay while it runs.
#[derive(Clone, Debug)]
pub struct HedgeHandle(RetryHandle);

impl HedgeHandle {
    /// The fixed delay, or else that of the route that was measured last.
    pub fn delay(&self) -> Duration {
        self.0.hedge_delay()
    }

    /// Fixes the delay, and stops measuring. `Duration::MAX` turns hedging off.
    pub fn set_delay(&self, delay: Duration) {
        let settings = RetrySettings::default().attempts(1).hedge_after(delay);
        self.0.update(settings).expect("any delay is valid");
    }
}

impl<S: Clone, P: Clone, K: Clone> Layer<S> for HedgeLayer<P, K> {
    type Service = Hedge<S, P, K>;

    fn layer(&self, inner: S) -> Self::Service {
        self.0.layer(inner)
    }
}
