//! A preset's `endpoints`, with its admission and its redirects.

use axum::body::Body;
use http::Request;
use keel_tests::messages::{HttpBackend, RequestExt, request, response, scripted_backend};
use keel_tests::{Backend, call, ms, start};
use tower::Layer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_keel::breaker::BreakerState;
use tower_keel::preset::{ClientBuilder, ClientHandle, HttpOptions};
use tower_keel::{
    BreakerSettings, BulkheadSettings, ErrorKind, Keel, RateLimitSettings, RetrySettings,
};

fn create_builder() -> ClientBuilder<HttpOptions> {
    let builder = Keel::http().endpoints(["http://a.test", "http://b.test"]);
    builder.idempotency_keys().retry(RetrySettings::default().attempts(1))
}

fn create_write(key: &str) -> Request<Body> {
    request("POST", "/charges").with_header("idempotency-key", key)
}

#[tokio::test(start_paused = true)]
async fn rejected_repeat_may_have_run() {
    let bulkhead = BulkheadSettings::default().limit(1);
    let rate_limit = RateLimitSettings::default().calls(2).per(ms(60_000));
    for (builder, expected_kind) in [
        (create_builder(), ErrorKind::CircuitOpen),
        (create_builder().bulkhead(bulkhead), ErrorKind::BulkheadFull),
        (create_builder().rate_limit(rate_limit), ErrorKind::RateLimited),
    ] {
        let preset = builder.build().unwrap();
        let client = preset.layer(scripted_backend(["200", "hang"]).0);
        call(&client, create_write("completed")).await.unwrap();
        let _pending_call = start(&client, create_write("pending")).await;
        if expected_kind == ErrorKind::CircuitOpen {
            preset.handle().breaker().force_open();
        }
        for (key, may_have_run) in [("completed", true), ("pending", true), ("new", false)] {
            let error = call(&client, create_write(key)).await.unwrap_err();
            assert_eq!(
                (error.kind(), error.may_have_run()),
                (expected_kind, may_have_run),
                "{key}"
            );
        }
    }
}

/// The replicas redirect `/export` to another origin, which fails.
fn create_redirecting_backend() -> HttpBackend {
    Backend::new(async |_, sent: Request<Body>| {
        Ok(response(match sent.uri().host() {
            Some("storage.test") => "503",
            _ => "302; location: http://storage.test/file",
        }))
    })
}

fn create_origin_breaker() -> BreakerSettings {
    BreakerSettings::default().failures_in_a_row(10).per_route(false)
}

fn assert_only_storage_breaker_is_open(handle: &ClientHandle) {
    let breakers = handle.breaker().snapshot();
    let states: Vec<_> = breakers.iter().map(|it| (it.key.as_deref(), it.state)).collect();
    assert_eq!(
        states,
        [(None, BreakerState::Closed), (Some("http://storage.test"), BreakerState::Open)]
    );
    assert_eq!(breakers[0].failed, 0);
}

#[tokio::test(start_paused = true)]
async fn cross_origin_hop_uses_own_breaker() {
    let preset =
        create_builder().breaker(create_origin_breaker()).follow_redirects(3).build().unwrap();
    let client = preset.layer(create_redirecting_backend());
    for _ in 0..30 {
        let _ = call(&client, request("GET", "http://orders.test/export")).await;
    }
    assert_only_storage_breaker_is_open(&preset.handle());
}

#[tokio::test(start_paused = true)]
async fn outer_follower_hop_uses_own_breaker() {
    let preset = create_builder().breaker(create_origin_breaker()).build().unwrap();
    let client = FollowRedirectLayer::new().layer(preset.layer(create_redirecting_backend()));
    for _ in 0..30 {
        let _ = call(&client, request("GET", "http://orders.test/export")).await;
    }
    assert_only_storage_breaker_is_open(&preset.handle());
}
