//! Invalid keys, callers and bodies, and requests that pass through.

use axum::Extension;
use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use futures_util::stream;
use tower_keel::idempotency::RequestKey;
use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

use crate::support::*;

fn build_unkeyed_request() -> Request {
    Request::post("/charges").header("caller", "ann").body(Body::empty()).unwrap()
}

fn build_pending_body() -> Body {
    Body::from_stream(stream::pending::<std::io::Result<Bytes>>())
}

#[tokio::test(start_paused = true)]
async fn quoted_and_bare_keys_are_equal() {
    let app = App::without_latency(build_layer());
    app.send(build_keyed_request(r#"1'; DROP TABLE "x" \ %s"#)).await.assert_ran(1);
    app.send(build_keyed_request(r#""1'; DROP TABLE \"x\" \\ %s""#)).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn malformed_key_returns_400() {
    let app = App::without_latency(build_layer());
    let long = "k".repeat(256);
    for (key, cause) in [("", "empty"), (&long, "255"), ("\"open", "quote"), ("clé", "ASCII")] {
        app.send(build_keyed_request(key)).await.assert_problem(400, cause);
    }
    let twice = start_request("ann", "a").header("idempotency-key", "b").body(Body::empty());
    app.send(twice.unwrap()).await.assert_problem(400, "more than one");
    assert_eq!(app.run_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn missing_key_rejected_if_required() {
    let optional = App::without_latency(build_layer());
    optional.send(build_unkeyed_request()).await.assert_ran(1);
    optional.send(build_unkeyed_request()).await.assert_ran(2);
    let required = App::without_latency(build_layer_with(|settings| settings.require_key(true)));
    required.send(build_unkeyed_request()).await.assert_problem(400, "needs an Idempotency-Key");
}

#[tokio::test(start_paused = true)]
async fn safe_methods_and_skipped_requests_pass_through() {
    let layer = build_layer_with(|settings| settings.require_key(true));
    let app = App::without_latency(layer.skip(|request| request.uri.path() == "/stream"));
    for round in [0, 2] {
        let get = start_request("ann", "k").method("GET").body(Body::empty());
        app.send(get.unwrap()).await.assert_ran(round + 1);
        let stream = start_request("ann", "k").uri("/stream").body(build_pending_body());
        app.send(stream.unwrap()).await.assert_ran(round + 2);
    }
}

#[tokio::test(start_paused = true)]
async fn unknown_caller_returns_403() {
    let by_extension = || IdempotencyLayer::new(MemoryStore::new(), Scope::extension::<u32>());
    App::without_latency(by_extension())
        .send(build_keyed_request("k"))
        .await
        .assert_problem(403, "caller");
    App::without_latency(build_layer())
        .send(build_request_from("", "k"))
        .await
        .assert_problem(403, "caller");
    let authenticated =
        App::without_latency(by_extension()).wrap(|router| router.layer(Extension(7_u32)));
    authenticated.send(build_keyed_request("k")).await.assert_ran(1);
}

#[tokio::test(start_paused = true)]
async fn oversized_request_returns_413() {
    let app = App::without_latency(build_layer_with(|settings| settings.max_request_bytes(100)));
    let declared =
        start_request("ann", "k").header("content-length", "101").body(build_pending_body());
    let endless = start_request("ann", "k").body(stream_chunks(std::iter::repeat(vec![0; 10])));
    let one_over = start_request("ann", "k").body(stream_chunks([vec![0; 100], vec![0]]));
    for request in [declared, endless, one_over] {
        app.send(request.unwrap()).await.assert_problem(413, "100 bytes");
    }
    app.send(start_request("ann", "k").body(stream_chunks([vec![0; 100]])).unwrap())
        .await
        .assert_ran(1);
}

#[tokio::test(start_paused = true)]
async fn incomplete_request_leaves_key_unused() {
    let app = App::without_latency(build_layer());
    let broken = Body::from_stream(stream::iter([Ok("12"), Err(std::io::Error::other("cut"))]));
    app.send(start_request("ann", "k").body(broken).unwrap()).await.assert_problem(400, "body");
    app.send(start_request("ann", "k").body(build_pending_body()).unwrap())
        .await
        .assert_problem(408, "body");
    app.send(build_keyed_request("k")).await.assert_ran(1);
}

#[tokio::test(start_paused = true)]
async fn debug_output_omits_key() {
    let app = App::new(build_layer(), async |_, request| {
        format!("{:?}", request.extensions().get::<RequestKey>().unwrap())
    });
    assert_eq!(app.send(build_keyed_request("secret")).await.body, "RequestKey { .. }");
}
