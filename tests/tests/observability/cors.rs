//! The axum guide's layer order for CORS.

use axum::Router;
use axum::routing::get;
use http::header::{ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, RETRY_AFTER};
use http::{HeaderValue, Method};
use keel_tests::messages::{RequestExt, request};
use keel_tests::{call, ms};
use tower_http::cors::CorsLayer;
use tower_keel::{Keel, RateLimitSettings};

const ORIGIN: &str = "https://shop.example";

/// Admits one request an hour, which times out.
fn build_app() -> Router {
    let rate_limit = RateLimitSettings::default().calls(1).per(ms(3_600_000));
    let keel = Keel::server().timeout(ms(100)).rate_limit(rate_limit).build().unwrap();
    let cors = CorsLayer::new()
        .allow_origin(HeaderValue::from_static(ORIGIN))
        .allow_methods([Method::GET])
        .expose_headers([RETRY_AFTER]);
    Router::new().route("/", get(std::future::pending::<()>)).layer(keel).layer(cors)
}

#[tokio::test(start_paused = true)]
async fn rejections_have_cors_headers() {
    let app = build_app();
    for expected_status in [504, 429] {
        let response = call(&app, request("GET", "/").with_header("origin", ORIGIN)).await.unwrap();
        assert_eq!(response.status(), expected_status);
        assert_eq!(response.headers()[ACCESS_CONTROL_ALLOW_ORIGIN], ORIGIN);
        assert_eq!(response.headers()[ACCESS_CONTROL_EXPOSE_HEADERS], "retry-after");
    }
}

#[tokio::test(start_paused = true)]
async fn preflight_bypasses_rate_limit() {
    let app = build_app();
    for _ in 0..3 {
        let preflight = request("OPTIONS", "/")
            .with_header("origin", ORIGIN)
            .with_header("access-control-request-method", "GET");
        assert_eq!(call(&app, preflight).await.unwrap().status(), 200);
    }
}
