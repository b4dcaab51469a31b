//! Client-side load balancing over replicas, with outlier detection.

mod balancer;
mod lease;

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use parking_lot::Mutex;
pub use tower_keel_core::endpoints::pool::{EndpointId, PreviousAttempt};
use tower_keel_core::endpoints::pool::{Member, Pool};

pub use self::balancer::{Balancer, BalancerFuture, BalancerRules, ClassifyAttempt};
pub use self::lease::Lease;
use self::lease::RouteStatistics;
use crate::key::Key;
use crate::route::RouteTable;
use crate::rules::Plain;
use crate::settings::SettingsError;
use crate::telemetry::Listeners;
use crate::time::Moment;

/// Selection takes time linear in the number of members.
const MAX_ENDPOINTS: usize = 1000;

/// A set of replicas, each with a name and a `T` by which to reach it. Clones share the set.
///
/// A call goes to a healthy, lightly loaded one, and its retry or hedge to another. A slow one gets fewer
/// calls. One that fails or hangs on a route is ejected for that route, until a probe succeeds.
/// A fault that they all share ejects none, and is left to a breaker outside.
///
/// ```
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::{endpoints::Endpoints, retry::RetryLayer};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() -> Result<(), tower::BoxError> {
/// let replica = |is_up: bool| service_fn(move |()| async move { is_up.then_some(42).ok_or("down") });
/// let replicas = Endpoints::new([("east", replica(false)), ("west", replica(true))])?;
/// let service = RetryLayer::call().repeatable(|(): &()| true).layer(replicas.balancer());
///
/// assert_eq!(service.oneshot(()).await?, 42);
/// # Ok(()) }
/// ```
pub struct Endpoints<T> {
    shared: Arc<Shared<T>>,
}

struct Shared<T> {
    pool: Mutex<Pool<Key<'static>, T>>,
    routes: RouteTable<Mutex<RouteStatistics>>,
    listeners: Listeners,
}

opaque_debug!(Endpoints<T>);

/// The state of one replica.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct EndpointSnapshot {
    /// Its name.
    pub name: String,
    /// Its calls that have no response yet.
    pub in_flight: u32,
    /// 1 in service, and 0 while it is ejected and waits for a probe, on one route or on all.
    pub weight: f64,
    /// The failure rate of its recent calls.
    pub failing: f64,
}

impl<T> Endpoints<T> {
    /// From each replica's name and target. A name that is given twice counts once.
    ///
    /// # Errors
    /// If there are none, or more than a thousand.
    pub fn new(
        replicas: impl IntoIterator<Item = (impl Into<String>, T)>,
    ) -> Result<Self, SettingsError> {
        Self::with_listeners(replicas, Listeners::default())
    }

    pub(crate) fn with_listeners(
        replicas: impl IntoIterator<Item = (impl Into<String>, T)>,
        listeners: Listeners,
    ) -> Result<Self, SettingsError> {
        static NEXT_SET_ID: AtomicU16 = AtomicU16::new(0);
        let pool = Mutex::new(Pool::new(NEXT_SET_ID.fetch_add(1, Relaxed)));
        let endpoints =
            Self { shared: Arc::new(Shared { pool, routes: RouteTable::new(), listeners }) };
        endpoints.set(replicas)?;
        Ok(endpoints)
    }

    /// Says that the replicas share one idempotency store, so that a keyed write may be repeated at
    /// any of them. Otherwise it stays with the one where it may have run.
    #[must_use]
    pub fn shared_store(self) -> Self {
        self.shared.pool.lock().is_store_shared = true;
        self
    }

    listener_methods!(shared.listeners);

    /// A service over the set, for a plain call, where every error is a failure.
    pub fn balancer(&self) -> Balancer<T> {
        self.balancer_with(Plain)
    }

    /// The same with a protocol's rules, such as `Http::default()`.
    pub fn balancer_with<P>(&self, rules: P) -> Balancer<T, P> {
        Balancer { endpoints: self.clone(), rules }
    }

    /// Replaces the set. A replica that keeps its name keeps its statistics, and calls in flight continue.
    ///
    /// # Errors
    /// If there are none, or more than a thousand. Nothing is then changed.
    pub fn set(
        &self,
        replicas: impl IntoIterator<Item = (impl Into<String>, T)>,
    ) -> Result<(), SettingsError> {
        let targets = replicas.into_iter().map(|(name, target)| (Key::new(name.into()), target));
        let targets: Vec<_> = targets.collect();
        let problem =
            format!("must name from 1 to {MAX_ENDPOINTS} replicas, and names {}", targets.len());
        SettingsError::require((1..=MAX_ENDPOINTS).contains(&targets.len()), "endpoints", problem)?;
        self.shared.pool.lock().replace_members(targets);
        Ok(())
    }

    /// The state of each replica.
    pub fn snapshot(&self) -> Vec<EndpointSnapshot> {
        let pool = self.shared.pool.lock();
        let now = Moment::now();
        let create_snapshot = |member: &Member<Key<'_>, T>| EndpointSnapshot {
            name: member.name.to_string(),
            in_flight: member.in_flight,
            weight: if member.is_awaiting_probe(now) { 0.0 } else { 1.0 },
            failing: member.failure_rate,
        };
        pool.members.iter().map(create_snapshot).collect()
    }
}

impl<T> Clone for Endpoints<T> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone() }
    }
}
