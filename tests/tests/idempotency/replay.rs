//! Replays and conflicts when nothing fails.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use axum::middleware::{Next, from_fn};
use axum::response::{AppendHeaders, IntoResponse};
use axum::routing::post;
use futures_util::future::join_all;
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower_keel::idempotency::RequestKey;
use tower_keel::telemetry::Event;
use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

use crate::support::*;

fn add_trailer(body: Body) -> Body {
    let trailers = HeaderMap::from_iter([("checksum".parse().unwrap(), "abc".parse().unwrap())]);
    Body::new(body.with_trailers(async { Some(Ok(trailers)) }))
}

#[tokio::test(start_paused = true)]
async fn replay_preserves_response() {
    let app = App::new(build_layer(), async |_, _| {
        let headers = AppendHeaders([("link", "</a>"), ("link", "</b>"), ("location", "/1")]);
        (StatusCode::CREATED, headers, add_trailer(stream_chunks([vec![0, 255], vec![], vec![7]])))
    });
    let first = app.send(build_keyed_request("k")).await;
    let mut repeat = app.send(build_keyed_request("k")).await;

    assert_eq!((&first.body[..], first.is_replayed()), (&[0, 255, 7][..], false));
    assert_eq!(first.trailers.as_ref().unwrap()["checksum"], "abc");
    assert_eq!(repeat.headers.remove("idempotent-replayed").unwrap(), "true");
    assert_eq!(
        (repeat.status, repeat.headers, repeat.body, repeat.trailers),
        (first.status, first.headers, first.body, first.trailers)
    );
    assert_eq!(app.run_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn handler_receives_full_request() {
    let app = App::new(build_layer(), async |_, request: Request| request.into_body());
    let body = add_trailer(stream_chunks([b"ab".to_vec(), b"cd".to_vec(), b"e".to_vec()]));
    let echo = app.send(start_request("ann", "k").body(body).unwrap()).await;
    assert_eq!(echo.body, "abcde");
    assert_eq!(echo.trailers.unwrap()["checksum"], "abc");
}

#[tokio::test(start_paused = true)]
async fn hop_by_hop_and_retry_headers_not_stored() {
    let headers = [
        ("connection", "close, x-hop"),
        ("x-hop", "1"),
        ("keep-alive", "5"),
        ("should-retry", "true"),
    ];
    let app = App::new(build_layer(), move |_, _| async move { (headers, [("x-kept", "1")]) });
    let first = app.send(build_keyed_request("k")).await;
    let repeat = app.send(build_keyed_request("k")).await;
    for (name, value) in headers {
        assert_eq!((first.header(name), repeat.header(name)), (Some(value), None));
    }
    assert_eq!(repeat.header("x-kept"), Some("1"));
}

#[tokio::test(start_paused = true)]
async fn concurrent_repeat_returns_409() {
    let app = App::with_latency(SECOND, build_layer());
    let first = app.start(build_keyed_request("k")).await;
    app.send(build_keyed_request("k")).await.assert_in_progress();
    first.await.unwrap().assert_ran(1);
    app.send(build_keyed_request("k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn reused_key_returns_422() {
    let app = App::with_latency(SECOND, build_layer());
    let others = || {
        [
            start_request("ann", "k").method("PUT").body("120".into()),
            start_request("ann", "k").uri("/refunds").body("120".into()),
            start_request("ann", "k").uri("/charges?live").body("120".into()),
            start_request("ann", "k").body("121".into()),
        ]
    };
    app.start(build_keyed_request("k")).await;
    for _running_then_finished in 0..2 {
        for other in others() {
            app.send(other.unwrap()).await.assert_problem(422, "another request");
        }
        sleep(SECOND * 2).await;
    }
    let rechunked = start_request("ann", "k").body(stream_chunks([b"1".to_vec(), b"20".to_vec()]));
    app.send(rechunked.unwrap()).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn fingerprint_includes_router_prefix() {
    let app = App::without_latency(build_layer())
        .wrap(|router| Router::new().nest("/accounts/{id}", router));
    let to = |path| start_request("ann", "k").uri(path).body(Body::empty()).unwrap();
    app.send(to("/accounts/1/charges")).await.assert_ran(1);
    app.send(to("/accounts/2/charges")).await.assert_problem(422, "another request");
}

#[tokio::test(start_paused = true)]
async fn scopes_are_isolated() {
    let app = App::without_latency(build_layer());
    let callers = [("ann", "1"), ("bob", "1"), ("an", "n1"), ("ann1", "1"), ("ann", "11")];
    for (run, (caller, key)) in (1..).zip(callers) {
        app.send(build_request_from(caller, key)).await.assert_ran(run);
    }
    for (run, (caller, key)) in (1..).zip(callers) {
        app.send(build_request_from(caller, key)).await.assert_replays(run);
    }
}

#[tokio::test(start_paused = true)]
async fn derived_keys_stable_and_distinct() {
    let derive = async |caller, key, step: &'static str| {
        let handler = post(async move |key: RequestKey| key.derive(step));
        let app = App::without_latency(build_layer())
            .wrap(|_| Router::new().route("/charges", handler.layer(build_layer())));
        app.send(build_request_from(caller, key)).await.body
    };
    let key = derive("ann", "1", "bank").await;
    // Other services keep these, so they must not change between releases.
    assert_eq!(key, "e7cf9024-221a-8444-b553-148ed2d9eb35");
    assert_ne!(key, derive("bob", "1", "bank").await);
    assert_ne!(key, derive("ann", "2", "bank").await);
    assert_ne!(key, derive("ann", "1", "mail").await);
}

#[tokio::test(start_paused = true)]
async fn key_expires_after_retention() {
    let app = App::without_latency(build_layer());
    app.send(build_keyed_request("k")).await.assert_ran(1);
    sleep(SECOND * (24 * 60 * 60 - 1)).await;
    app.send(build_keyed_request("k")).await.assert_replays(1);
    sleep(SECOND).await;
    app.send(build_keyed_request("k")).await.assert_ran(2);
}

#[tokio::test(start_paused = true)]
async fn renewed_claim_stays_in_progress() {
    let store_client = FaultyStore::default();
    let replicas = [store_client.build_layer(), store_client.connect_replica().build_layer()]
        .map(|layer| App::with_latency(LEASE * 3, layer));
    let requests = (0..100).map(async |index| {
        sleep(SECOND * (index / 4 * 2).min(44)).await;
        replicas[index as usize % 2].send(build_keyed_request("k")).await
    });
    let responses = join_all(requests).await;
    responses[0].assert_ran(1);
    for response in &responses[1..] {
        response.assert_in_progress();
    }
    assert_eq!(replicas[0].run_count() + replicas[1].run_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn store_operation_counts() {
    let store_client = FaultyStore::default();
    let app = App::with_latency(SECOND, store_client.build_layer());
    app.send(build_keyed_request("k")).await.assert_ran(1);
    assert_eq!(store_client.operation_count(), 2);
    app.send(build_keyed_request("k")).await.assert_replays(1);
    sleep(LEASE * 2).await;
    assert_eq!(store_client.operation_count(), 3);
}

#[tokio::test(start_paused = true)]
async fn nested_layers_and_from_fn() {
    let passthrough = || from_fn(async |request: Request, next: Next| next.run(request).await);
    let store = MemoryStore::new();
    let once = || IdempotencyLayer::new(store.clone(), Scope::single_tenant());
    let app = App::without_layer(async |run, _| charge(run, SECOND).await.into_response())
        .wrap(|router| router.route_layer((passthrough(), once(), passthrough())).layer(once()));
    app.send(build_request_from("ann", "k")).await.assert_ran(1);
    app.send(build_request_from("bob", "k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn calls_only_ready_instance() {
    use tower::{ServiceBuilder, ServiceExt};
    // ConcurrencyLimit panics if it is called without its own permit.
    let service = ServiceBuilder::new()
        .layer(build_layer())
        .concurrency_limit(1)
        .service_fn(async |_: Request| Ok::<_, Infallible>(http::Response::new(Body::empty())));
    for key in ["a", "a", "b"] {
        assert_eq!(service.clone().oneshot(build_keyed_request(key)).await.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn one_event_per_keyed_request() {
    let store_client = FaultyStore::default();
    let events = Arc::new(Mutex::new(Vec::new()));
    let listener_events = events.clone();
    let layer = store_client.build_layer().name("charges").listen(move |source, event| {
        let Event::Idempotency { result, .. } = event else { panic!("{event:?}") };
        listener_events.lock().unwrap().push(format!("{} {}", source.name, result.as_str()));
    });
    let app = App::with_latency(SECOND, layer);
    app.start(build_keyed_request("k")).await.abort();
    app.send(build_keyed_request("k")).await;
    sleep(SECOND).await;
    app.send(build_keyed_request("k")).await;
    app.send(start_request("ann", "k").body(Body::empty()).unwrap()).await;
    app.send(build_keyed_request("")).await;
    app.send(Request::post("/charges").body(Body::empty()).unwrap()).await;
    store_client.set_state(StoreState::Down);
    app.send(build_keyed_request("k")).await;

    let results = ["in_progress", "executed", "replayed", "mismatch", "invalid", "unavailable"];
    assert_eq!(*events.lock().unwrap(), results.map(|result| format!("charges {result}")));
}
