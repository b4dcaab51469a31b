//! Requests, an instrumented handler and a fault-injecting store.

use std::future::pending;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::response::IntoResponse;
use axum::routing::any;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tower::ServiceExt;
use tower_keel::idempotency::IdempotencySettings;
use tower_keel::idempotency::store::{Claim, Outcome, Record, Store, StoreError};
use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

pub const SECOND: Duration = Duration::from_secs(1);
/// The default.
pub const LEASE: Duration = Duration::from_secs(15);

pub fn scope_by_caller() -> Scope {
    Scope::from_fn(|request| request.headers.get("caller").cloned())
}

pub fn build_layer() -> IdempotencyLayer {
    IdempotencyLayer::new(MemoryStore::new(), scope_by_caller())
}

pub fn build_layer_with(
    change: impl FnOnce(IdempotencySettings) -> IdempotencySettings,
) -> IdempotencyLayer {
    build_layer().with(change(IdempotencySettings::default())).unwrap()
}

pub fn start_request(caller: &str, key: &str) -> http::request::Builder {
    Request::post("/charges").header("caller", caller).header("idempotency-key", key.as_bytes())
}

pub fn build_keyed_request(key: &str) -> Request {
    build_request_from("ann", key)
}

pub fn build_request_from(caller: &str, key: &str) -> Request {
    start_request(caller, key).body("120".into()).unwrap()
}

/// A handler under a layer, with a count of its runs.
#[derive(Clone)]
pub struct App {
    pub router: Router,
    run_count: Arc<AtomicUsize>,
}

impl App {
    /// The handler also gets the number of its run, from 1.
    pub fn new<F>(
        layer: IdempotencyLayer,
        handler: impl Fn(usize, Request) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        Self::without_layer(handler).wrap(|router| router.layer(layer))
    }

    pub fn without_layer<F>(
        handler: impl Fn(usize, Request) -> F + Clone + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output: IntoResponse> + Send + 'static,
    {
        let run_count = Arc::new(AtomicUsize::new(0));
        let count = run_count.clone();
        let counted = async move |request| {
            handler(count.fetch_add(1, SeqCst) + 1, request).await.into_response()
        };
        Self { router: Router::new().route("/{*path}", any(counted)), run_count }
    }

    /// Responds with 201 and the number of the run, after `latency`.
    pub fn with_latency(latency: Duration, layer: IdempotencyLayer) -> Self {
        Self::new(layer, move |run, _| charge(run, latency))
    }

    pub fn without_latency(layer: IdempotencyLayer) -> Self {
        Self::with_latency(Duration::ZERO, layer)
    }

    pub fn wrap(self, wrap: impl FnOnce(Router) -> Router) -> Self {
        Self { router: wrap(self.router), ..self }
    }

    pub fn run_count(&self) -> usize {
        self.run_count.load(SeqCst)
    }

    pub async fn send(&self, request: Request) -> CollectedResponse {
        let (head, body) = self.router.clone().oneshot(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().cloned();
        CollectedResponse {
            status: head.status,
            headers: head.headers,
            body: body.to_bytes(),
            trailers,
        }
    }

    /// Sends on another task, and waits 1 ms for the request to reach its handler.
    pub async fn start(&self, request: Request) -> JoinHandle<CollectedResponse> {
        let app = self.clone();
        let task = tokio::spawn(async move { app.send(request).await });
        sleep(Duration::from_millis(1)).await;
        task
    }
}

pub async fn charge(run: usize, latency: Duration) -> (StatusCode, String) {
    if !latency.is_zero() {
        sleep(latency).await;
    }
    (StatusCode::CREATED, format!("run {run}"))
}

/// A body of unknown length.
pub fn stream_chunks(chunks: impl IntoIterator<Item = Vec<u8>, IntoIter: Send + 'static>) -> Body {
    Body::from_stream(futures_util::stream::iter(chunks.into_iter().map(Ok::<_, std::io::Error>)))
}

#[derive(Debug)]
pub struct CollectedResponse {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl CollectedResponse {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn is_replayed(&self) -> bool {
        self.header("idempotent-replayed") == Some("true")
    }

    #[track_caller]
    pub fn assert_ran(&self, run: usize) {
        assert_eq!((self.status.as_u16(), self.is_replayed()), (201, false), "{self:?}");
        assert_eq!(self.body, format!("run {run}"));
    }

    #[track_caller]
    pub fn assert_replays(&self, run: usize) {
        assert_eq!((self.status.as_u16(), self.is_replayed()), (201, true), "{self:?}");
        assert_eq!(self.body, format!("run {run}"));
    }

    #[track_caller]
    pub fn assert_problem(&self, status: u16, expected_text: &str) {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/problem+json"));
        let problem: serde_json::Value = serde_json::from_slice(&self.body).unwrap();
        assert_eq!(problem["status"], status);
        assert!(problem.to_string().contains(expected_text), "{problem}");
    }

    #[track_caller]
    pub fn assert_in_progress(&self) {
        self.assert_problem(409, "still running");
        assert_eq!(
            (self.header("should-retry"), self.header("retry-after")),
            (Some("true"), Some("1"))
        );
    }

    #[track_caller]
    pub fn assert_outcome_unknown(&self) {
        self.assert_problem(500, "outcome unknown");
        assert_eq!(self.header("should-retry"), Some("false"));
    }
}

/// One replica's client for a shared memory store, with fault injection.
#[derive(Clone, Default)]
pub struct FaultyStore {
    store: MemoryStore,
    state: Arc<Mutex<StoreState>>,
    operation_count: Arc<AtomicUsize>,
}

#[derive(Clone, Copy, Default)]
pub enum StoreState {
    #[default]
    Up,
    /// Calls fail without reaching the store.
    Down,
    /// Calls reach the store, and their replies are dropped.
    DroppingReplies,
    /// Calls reach the store after this long, even if they are cancelled.
    Delaying(Duration),
}

impl FaultyStore {
    /// Returns another replica's client for the same store.
    pub fn connect_replica(&self) -> Self {
        Self { store: self.store.clone(), ..Self::default() }
    }

    pub fn build_layer(&self) -> IdempotencyLayer {
        IdempotencyLayer::new(self.clone(), scope_by_caller())
    }

    pub fn set_state(&self, state: StoreState) {
        *self.state.lock().unwrap() = state;
    }

    pub fn operation_count(&self) -> usize {
        self.operation_count.load(SeqCst)
    }

    async fn forward_operation<T: Send + 'static>(
        &self,
        call: impl Future<Output = Result<T, StoreError>> + Send + 'static,
    ) -> Result<T, StoreError> {
        self.operation_count.fetch_add(1, SeqCst);
        let state = *self.state.lock().unwrap();
        match state {
            StoreState::Up => call.await,
            StoreState::Down => Err(StoreError::failed("secret-host refused the connection")),
            StoreState::DroppingReplies => {
                call.await?;
                pending().await
            }
            StoreState::Delaying(time) => {
                let late = async move {
                    sleep(time).await;
                    call.await
                };
                tokio::spawn(late).await.unwrap()
            }
        }
    }
}

impl Store for FaultyStore {
    async fn claim(&self, &claim: &Claim) -> Result<Record, StoreError> {
        let store = self.store.clone();
        self.forward_operation(async move { store.claim(&claim).await }).await
    }

    async fn renew(&self, &claim: &Claim) -> Result<bool, StoreError> {
        let store = self.store.clone();
        self.forward_operation(async move { store.renew(&claim).await }).await
    }

    async fn complete(&self, &claim: &Claim, outcome: &Outcome) -> Result<bool, StoreError> {
        let store = self.store.clone();
        let outcome = outcome.clone();
        self.forward_operation(async move { store.complete(&claim, &outcome).await }).await
    }

    async fn release(&self, &claim: &Claim) -> Result<bool, StoreError> {
        let store = self.store.clone();
        self.forward_operation(async move { store.release(&claim).await }).await
    }
}
