//! Mocks and loopback servers for the tests.

mod backend;
mod events;
pub mod loopback;
#[cfg(doctest)]
mod manual;
pub mod messages;

use std::time::Duration;

use tokio::time::Instant;
use tower::{Service, ServiceExt};

pub use backend::{Backend, MockAction, MockError};
pub use events::Events;

/// Converts `millis` to a `Duration`.
pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Calls a ready clone of `service`, and returns the future without polling it.
pub async fn start<S, Req>(service: &S, request: Req) -> S::Future
where
    S: Service<Req, Error: std::fmt::Debug> + Clone,
{
    service.clone().ready().await.unwrap().call(request)
}

/// Calls a clone of `service`.
pub fn call<S: Service<Req> + Clone, Req>(
    service: &S,
    request: Req,
) -> tower::util::Oneshot<S, Req> {
    service.clone().oneshot(request)
}

/// Returns the output of `future` and the elapsed time.
pub async fn measure_duration<T>(future: impl Future<Output = T>) -> (T, Duration) {
    let start = Instant::now();
    (future.await, start.elapsed())
}

/// Polls `condition` until it is true. Panics with `description` after 10 s.
pub async fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < ms(10_000), "timed out after 10 s waiting until {description}");
        tokio::time::sleep(ms(2)).await;
    }
}
