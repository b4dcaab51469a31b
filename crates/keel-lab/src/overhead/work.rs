//! The workloads that can be timed.

use std::hint::black_box;

use tower::{Service, ServiceExt};

pub trait Work: Send + 'static {
    fn run_once(&mut self) -> impl Future<Output = ()> + Send;
}

/// Waits for a service to be ready and calls it.
#[derive(Clone)]
pub struct Calls<S, F> {
    service: S,
    request: F,
    succeeds: bool,
}

/// Calls with a trivial request.
pub fn calls<S: Service<u64>>(service: S) -> Calls<S, impl FnMut() -> u64 + Clone> {
    calls_with(service, || 1)
}

pub fn calls_with<S: Service<Req>, F: FnMut() -> Req, Req>(service: S, request: F) -> Calls<S, F> {
    Calls { service, request, succeeds: true }
}

impl<S, F> Calls<S, F> {
    /// Expects every call to fail.
    pub fn expect_failure(self) -> Self {
        Self { succeeds: false, ..self }
    }
}

impl<S, F, Req> Work for Calls<S, F>
where
    S: Service<Req, Future: Send> + Send + 'static,
    F: FnMut() -> Req + Send + 'static,
{
    async fn run_once(&mut self) {
        assert!(self.service.ready().await.is_ok());
        let call = self.service.call(black_box((self.request)()));
        assert_eq!(black_box(call.await).is_ok(), self.succeeds);
    }
}

/// Clones a service and drops the clone, as axum does for each request.
pub struct Clones<S>(pub S);

impl<S: Clone + Send + 'static> Work for Clones<S> {
    async fn run_once(&mut self) {
        black_box(self.0.clone());
    }
}

/// Gives a clone of the work to a new task each time, so it also pays for the scheduler.
pub struct Spawned<W>(pub W);

impl<W: Work + Clone> Work for Spawned<W> {
    async fn run_once(&mut self) {
        let mut work = self.0.clone();
        tokio::spawn(async move { work.run_once().await }).await.expect("the work does not panic");
    }
}
