//! A concurrency limit: a semaphore, and optionally an adaptive limit.

mod adaptive;
mod gate;
mod origin;
mod semaphore;
mod settings;
mod snapshot;

use std::time::Duration;

pub(crate) use self::adaptive::RouteLimiter;
pub use self::gate::BulkheadState;
pub(crate) use self::origin::{BulkheadPermit, OriginBulkhead};
pub use self::settings::BulkheadSettings;
pub use self::snapshot::{BulkheadSnapshot, RouteSnapshot, RouteState};
use crate::gate::{GateHandle, GateLayer, Gated, NoQueue, Queue, Queued};
use crate::rules::{Plain, Unpartitioned};

/// Limits the calls in flight, so that one slow dependency cannot use up the whole process.
///
/// A call over the limit is rejected at once, unless a queue is set. A limit of zero rejects every
/// call. On a client a permit is held to the end of the response body. On a server it is held to the
/// response head, and open streams have a bound of their own.
///
/// ```
/// # use std::{convert::Infallible, future::pending};
/// # use tower::{Layer, Service, ServiceExt, service_fn};
/// # use tower_keel::{ErrorKind, bulkhead::BulkheadLayer};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let hung = service_fn(|()| pending::<Result<(), Infallible>>());
/// let mut service = BulkheadLayer::call(1).layer(hung);
///
/// let _in_flight = service.ready().await.unwrap().call(());
/// assert_eq!(service.oneshot(()).await.unwrap_err().kind(), ErrorKind::BulkheadFull);
/// # }
/// ```
pub type BulkheadLayer<P = Plain, K = Unpartitioned, Q = NoQueue> =
    GateLayer<BulkheadState, P, K, Q>;

/// The service of a [`BulkheadLayer`].
pub type Bulkhead<S, P, K = Unpartitioned, Q = NoQueue> = Gated<S, BulkheadState, P, K, Q>;

/// Reads and changes the limits of a [`BulkheadLayer`] while it runs.
pub type BulkheadHandle = GateHandle<BulkheadState>;

impl BulkheadLayer {
    /// For a plain call.
    pub fn call(limit: u32) -> Self {
        Self::new(Plain, limit)
    }
}

impl<P> BulkheadLayer<P> {
    named_constructors!(clients(limit: u32));
    named_constructors!(server(limit: u32));

    /// With the given rules.
    pub fn new(rules: P, limit: u32) -> Self {
        Self::unchecked(rules, BulkheadSettings::default().limit(limit))
    }
}

impl<P, K, Q: Queue> BulkheadLayer<P, K, Q> {
    /// Lets up to `length` calls wait in order, each for at most `wait`. The inner service must
    /// then be `Clone`.
    ///
    /// A call leaves the queue, rejected, while half of its time is still left, or sooner if calls
    /// have been taking longer than that.
    pub fn queue(self, length: u32, wait: Duration) -> BulkheadLayer<P, K, Queued> {
        let settings = self.handle().settings().queue(length).queue_wait(wait);
        self.with(settings).expect("any queue is valid")
    }

    /// Gives a route a limit of its own while the backend is overloaded. Calls over that
    /// limit wait, so the inner service must be `Clone`.
    pub fn adaptive(self) -> BulkheadLayer<P, K, Queued> {
        let settings = self.handle().settings().adaptive(true);
        self.with(settings).expect("any bulkhead can adapt")
    }
}

impl BulkheadHandle {
    /// The load on this handle's bulkhead. Of several, it gives the busiest.
    pub fn counts(&self) -> BulkheadSnapshot {
        let load = |bulkhead: &BulkheadSnapshot| (bulkhead.queued, bulkhead.in_flight);
        self.snapshot().into_iter().max_by_key(load).expect("there is always one")
    }
}
