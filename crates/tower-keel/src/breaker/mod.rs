//! The circuit breaker, which rejects calls to a failing backend and probes it until it recovers.

mod aggregate;
mod circuit;
mod handle;
mod origin;
mod rules;
mod shared;
mod summary;

use std::error::Error as StdError;

pub use self::circuit::Circuit;
pub use self::handle::{BreakerHandle, BreakerSnapshot};
pub(crate) use self::origin::{BreakerPermit, OriginBreaker, RouteBreaker};
pub use self::rules::Faults;
use crate::gate::{GateLayer, Gated, NoQueue};
use crate::rules::{Always, Never, OnCause, Unpartitioned};
pub use crate::telemetry::{BreakerState, Score};
pub use tower_keel_core::breaker::{BreakerSettings, Window};

/// Rejects calls while too many recent ones have failed.
///
/// It is Resilience4j's state machine. By default it opens when 70% of the last 100 calls have
/// failed (at least 20), and sends three probes after 100 ms, a wait that grows to a tenth of the
/// outage's age. Only the backend's own faults count: not a rejection, and not a caller's short
/// deadline.
///
/// ```
/// # use std::io;
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::{ErrorKind, breaker::{BreakerState, CircuitBreakerLayer}};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// let dead = service_fn(|()| async { Err::<(), _>(io::Error::from(io::ErrorKind::TimedOut)) });
/// let breaker = CircuitBreakerLayer::when(|error: &io::Error| error.kind() != io::ErrorKind::NotFound);
///
/// for _ in 0..20 {
///     breaker.layer(dead).oneshot(()).await.unwrap_err();
/// }
/// assert_eq!(breaker.handle().state(), BreakerState::Open);
/// assert_eq!(breaker.layer(dead).oneshot(()).await.unwrap_err().kind(), ErrorKind::CircuitOpen);
/// # }
/// ```
pub type CircuitBreakerLayer<P = Faults, K = Unpartitioned> = GateLayer<Circuit, P, K, NoQueue>;

/// The service of a [`CircuitBreakerLayer`].
pub type CircuitBreaker<S, P, K = Unpartitioned> = Gated<S, Circuit, P, K, NoQueue>;

impl CircuitBreakerLayer {
    /// For a plain call, where every error is a failure.
    pub fn call() -> Self {
        Self::new(Faults { failure: Always, ignored: Never })
    }

    /// For a plain call, where an error is a failure if it is, or was caused by, an `E` that passes
    /// `is_failure`. Any other error shows a live backend, and counts as a success.
    pub fn when<E, F>(is_failure: F) -> CircuitBreakerLayer<Faults<OnCause<E, F>>>
    where
        E: StdError + 'static,
        F: Fn(&E) -> bool,
    {
        CircuitBreakerLayer::new(Faults { failure: OnCause::new(is_failure), ignored: Never })
    }
}

impl<T, I, K> CircuitBreakerLayer<Faults<T, I>, K> {
    /// Says which errors count as neither success nor failure.
    pub fn ignore<E, F>(self, is_ignored: F) -> CircuitBreakerLayer<Faults<T, OnCause<E, F>>, K>
    where
        E: StdError + 'static,
        F: Fn(&E) -> bool,
    {
        let ignored = OnCause::new(is_ignored);
        self.map(|Faults { failure, .. }, partition| (Faults { failure, ignored }, partition))
    }
}

impl<P> CircuitBreakerLayer<P> {
    named_constructors!(clients());

    /// With the given rules.
    pub fn new(rules: P) -> Self {
        Self::unchecked(rules, BreakerSettings::default())
    }

    /// Reports "not ready" while it would reject, so that a balancer picks another endpoint. By
    /// default an open breaker is ready at once, and rejects the call.
    #[must_use]
    pub fn unready_when_open(mut self) -> Self {
        self.unready_when_refusing = true;
        self
    }
}
