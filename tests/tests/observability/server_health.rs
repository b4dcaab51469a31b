//! One caller cannot turn a server's health to `Failing`.

use std::convert::Infallible;
use std::fmt::Debug;

use axum::Router;
use axum::body::Body;
use axum::routing::post;
use http::{Request, Response};
use keel_tests::messages::{RequestExt, request, scripted_backend};
use keel_tests::{call, ms};
use tokio::time::sleep;
use tower::{Layer, Service};
use tower_keel::breaker::BreakerState;
use tower_keel::http::Server;
use tower_keel::{
    BulkheadLayer, BulkheadSettings, CircuitBreakerLayer, Health, IdempotencyLayer, Keel,
    MemoryStore, RateLimitLayer, RateLimitSettings, RespondLayer, Scope,
};

fn create_request(tenant: &str) -> Request<Body> {
    request("POST", "/").with_header("x-tenant", tenant)
}

fn get_tenant(request: &Request<Body>) -> String {
    request.headers()["x-tenant"].to_str().unwrap().to_owned()
}

async fn handle_slowly() {
    sleep(ms(5000)).await;
}

/// Completes one request and leaves a second in flight. Its repeats must get `expected_status`.
async fn repeat_request<S, B>(app: S, create: impl Fn(&str) -> Request<Body>, expected_status: u16)
where
    S: Service<Request<Body>, Response = Response<B>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
    B: Send + 'static,
{
    assert_eq!(call(&app, create("quiet")).await.unwrap().status(), 200);
    tokio::spawn(call(&app, create("noisy")));
    sleep(ms(1)).await;
    for _ in 0..30 {
        assert_eq!(call(&app, create("noisy")).await.unwrap().status(), expected_status);
    }
}

#[tokio::test(start_paused = true)]
async fn concurrent_key_repeats() {
    let keel = Keel::server().build().unwrap();
    let breaker = CircuitBreakerLayer::new(Server::default());
    let app = Router::new()
        .route("/", post(handle_slowly))
        .layer(IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant()))
        .layer((keel.clone(), breaker.clone()));
    repeat_request(app, |key| request("POST", "/").with_header("idempotency-key", key), 409).await;
    assert_eq!(keel.handle().health(), Health::Working);
    assert_eq!(breaker.handle().state(), BreakerState::Closed);
    assert_eq!(breaker.handle().counts().failed, 0);
}

#[tokio::test(start_paused = true)]
async fn tenant_bulkhead_error() {
    let keel = Keel::server().build().unwrap();
    let bulkhead = BulkheadLayer::server(1).per_key(get_tenant);
    let app = Router::new().route("/", post(handle_slowly)).layer((keel.clone(), bulkhead));
    repeat_request(app, create_request, 503).await;
    assert_eq!(keel.handle().health(), Health::Working);
}

#[tokio::test(start_paused = true)]
async fn tenant_bulkhead_response() {
    let keel = Keel::server().build().unwrap();
    let bulkhead = BulkheadLayer::server(1).per_key(get_tenant);
    let route = post(handle_slowly).layer((RespondLayer::new(), bulkhead));
    repeat_request(Router::new().route("/", route).layer(keel.clone()), create_request, 503).await;
    assert_eq!(keel.handle().health(), Health::Working);
}

/// Sends a request every 200 ms for 15 s.
async fn send_steadily<S>(service: &S)
where
    S: Service<Request<Body>, Error: Debug> + Clone,
{
    for _ in 0..75 {
        let _ = call(service, create_request("noisy")).await;
        sleep(ms(200)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn tenant_rate_limit() {
    let keel = Keel::server().build().unwrap();
    let rate_limit = RateLimitLayer::new(1, ms(3_600_000)).unwrap().per_key(get_tenant);
    let (backend, request_log) = scripted_backend(["200"]);
    send_steadily(&keel.layer(rate_limit.layer(backend))).await;
    assert_eq!(request_log.all().len(), 1);
    assert_eq!(keel.handle().health(), Health::Working);
}

#[tokio::test(start_paused = true)]
async fn client_rate_limit() {
    let rate_limit = RateLimitSettings::default().calls(1).per(ms(3_600_000));
    let keel = Keel::http().rate_limit(rate_limit).build().unwrap();
    let (backend, request_log) = scripted_backend(["200"]);
    send_steadily(&keel.layer(backend)).await;
    assert_eq!(request_log.all().len(), 1);
    assert_eq!(keel.handle().health(), Health::Working);
}

#[tokio::test(start_paused = true)]
async fn short_caller_deadline() {
    let keel = Keel::server().build().unwrap();
    let app = Router::new().route("/", post(handle_slowly)).layer(keel.clone());
    let create = |tenant: &str| {
        let timeout_ms = if tenant == "noisy" { "5" } else { "9000" };
        request("POST", "/").with_header("x-envoy-expected-rq-timeout-ms", timeout_ms)
    };
    repeat_request(app, create, 504).await;
    assert_eq!(keel.handle().health(), Health::Working);
}

#[tokio::test(start_paused = true)]
async fn client_error_statuses() {
    for status in ["408", "421", "425", "400; should-retry: true"] {
        let keel = Keel::server().build().unwrap();
        call(&keel.layer(scripted_backend([status]).0), create_request("noisy")).await.unwrap();
        assert_eq!(keel.handle().health(), Health::Working, "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn server_faults_are_failing() {
    for answer in ["500", "503", "503; retry-after: 1", "close", "hang"] {
        let keel = Keel::server().route_timeout("/", ms(100)).build().unwrap();
        call(&keel.layer(scripted_backend([answer]).0), create_request("quiet")).await.unwrap();
        assert_eq!(keel.handle().health(), Health::Failing, "{answer}");
    }
}

#[tokio::test(start_paused = true)]
async fn rejecting_every_request_is_failing() {
    let keel = Keel::server().bulkhead(BulkheadSettings::default().limit(1)).build().unwrap();
    let server = keel.layer(scripted_backend(["hang"]).0);
    tokio::spawn(call(&server, create_request("quiet")));
    sleep(ms(1)).await;
    send_steadily(&server).await;
    assert_eq!(keel.handle().health(), Health::Failing);
}
