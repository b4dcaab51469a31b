//! Limits on responses, on running handlers and on settings.

use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tower_keel::idempotency::IdempotencySettings;
use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn oversized_response_delivered_not_stored() {
    for (length, stored) in [(99, true), (100, true), (101, false), (250, false)] {
        let bytes: Vec<u8> = (0..length).collect();
        let chunks: Vec<_> = bytes.chunks(7).map(<[u8]>::to_vec).collect();
        let layer = build_layer_with(|settings| settings.max_response_bytes(100));
        let app = App::new(layer, move |_, _| std::future::ready(stream_chunks(chunks.clone())));
        assert_eq!(app.send(build_keyed_request("k")).await.body, bytes);
        let repeat = app.send(build_keyed_request("k")).await;
        if stored {
            assert_eq!(repeat.body, bytes);
        } else {
            repeat.assert_problem(410, "completed with status 200");
        }
        assert_eq!((repeat.is_replayed(), app.run_count()), (true, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn slow_response_delivered_not_stored() {
    let app = App::new(build_layer(), async |_, _| {
        Body::from_stream(stream::iter(["a", "b", "c"]).then(async |chunk| {
            sleep(SECOND * 25).await;
            Ok::<_, std::io::Error>(chunk)
        }))
    });
    assert_eq!(app.send(build_keyed_request("k")).await.body, "abc");
    app.send(build_keyed_request("k")).await.assert_problem(410, "completed");
}

#[tokio::test(start_paused = true)]
async fn max_running_limits() {
    let app = App::with_latency(
        SECOND,
        build_layer_with(|settings| settings.max_running(3).max_running_per_scope(2)),
    );
    app.send(build_request_from("ann", "done")).await.assert_ran(1);
    for (caller, key) in [("ann", "1"), ("ann", "2")] {
        app.start(build_request_from(caller, key)).await.abort();
    }
    app.send(build_request_from("ann", "3")).await.assert_problem(503, "Too many");
    app.start(build_request_from("bob", "1")).await.abort();
    app.send(build_request_from("cat", "1")).await.assert_problem(503, "Too many");
    app.send(build_request_from("ann", "done")).await.assert_replays(1);

    sleep(SECOND * 2).await;
    app.send(build_request_from("ann", "3")).await.assert_ran(5);
}

#[tokio::test(start_paused = true)]
async fn single_tenant_has_no_quota() {
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant());
    let app = App::with_latency(
        SECOND,
        layer.with(IdempotencySettings::default().max_running_per_scope(1)).unwrap(),
    );
    app.start(build_keyed_request("1")).await;
    app.send(build_keyed_request("2")).await.assert_ran(2);
}

#[test]
fn invalid_setting_error_names_field() {
    let settings = IdempotencySettings::default;
    let cases = [
        ("retention", settings().retention(Duration::ZERO)),
        ("lease", settings().lease(Duration::from_nanos(1))),
        ("handler_timeout", settings().handler_timeout(Duration::ZERO)),
        ("store_timeout", settings().store_timeout(Duration::ZERO)),
        ("max_response_bytes", settings().max_response_bytes(usize::MAX)),
        ("max_running", settings().max_running(0)),
        ("max_running_per_scope", settings().max_running_per_scope(0)),
        ("max_pending", settings().max_pending(0)),
    ];
    for (field, settings) in cases {
        assert_eq!(build_layer().with(settings).unwrap_err().field(), field);
    }
}

#[tokio::test(start_paused = true)]
async fn maximum_settings_disable_limits() {
    let never = Duration::MAX;
    let store_client = FaultyStore::default();
    let settings = IdempotencySettings::default()
        .retention(never)
        .lease(never)
        .handler_timeout(never)
        .store_timeout(never)
        .store_retry_time(never)
        .max_request_bytes(usize::MAX)
        .max_running(usize::MAX)
        .max_running_per_scope(usize::MAX)
        .max_pending(usize::MAX);
    let app = App::with_latency(SECOND, store_client.build_layer().with(settings).unwrap());
    store_client.set_state(StoreState::Down);
    app.send(build_keyed_request("k")).await.assert_problem(503, "store");
    store_client.set_state(StoreState::Up);
    app.send(build_keyed_request("k")).await.assert_ran(1);
    app.send(build_keyed_request("k")).await.assert_replays(1);
}
