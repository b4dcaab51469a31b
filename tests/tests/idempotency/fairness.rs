//! One caller cannot starve the others, and releases after an outage do not delay new requests.

use axum::body::Body;
use futures_util::{StreamExt, stream};
use tokio::time::sleep;
use tower_keel::idempotency::MemorySettings;
use tower_keel::{IdempotencyLayer, MemoryStore};

use crate::support::*;

/// Returns how many keys `caller` stores before it is rejected.
async fn fill_store(app: &App, caller: &str) -> usize {
    let mut keys = 0;
    while app.send(build_request_from(caller, &keys.to_string())).await.status == 200 {
        keys += 1;
    }
    keys
}

#[tokio::test(start_paused = true)]
async fn large_scopes_leave_byte_reserve() {
    let store = MemoryStore::new();
    let large = bytes::Bytes::from(vec![0; 1_000_000]);
    let app = App::new(IdempotencyLayer::new(store.clone(), scope_by_caller()), move |_, _| {
        std::future::ready(large.clone())
    });
    assert!(fill_store(&app, "first").await > 330);
    for caller in 0..7 {
        assert!(fill_store(&app, &caller.to_string()).await > 0);
    }
    assert!(fill_store(&app, "newcomer").await >= 4);
    assert_eq!(app.send(build_request_from("first", "0")).await.body.len(), 1_000_000);
    assert!(store.bytes() <= MemorySettings::default().max_bytes);
}

#[tokio::test(start_paused = true)]
async fn large_scopes_leave_record_reserve() {
    let store = MemoryStore::new().with(MemorySettings::default().max_records(1000)).unwrap();
    let app = App::new(IdempotencyLayer::new(store, scope_by_caller()), async |_, _| ());
    assert_eq!((fill_store(&app, "first").await, fill_store(&app, "second").await), (750, 50));
}

#[tokio::test(start_paused = true)]
async fn stalled_uploads_bounded_per_scope() {
    const MEGABYTE: usize = 1 << 20;
    let app =
        App::without_latency(build_layer_with(|settings| settings.max_upload_bytes(16 * MEGABYTE)));
    let mut uploads = Vec::new();
    for key in 0..20 {
        let stalled =
            stream::iter([Ok::<_, std::io::Error>(vec![0; MEGABYTE])]).chain(stream::pending());
        uploads.push(
            app.start(
                start_request("ann", &key.to_string()).body(Body::from_stream(stalled)).unwrap(),
            )
            .await,
        );
    }
    assert_eq!(uploads.iter().filter(|upload| !upload.is_finished()).count(), 12);
    uploads.pop().unwrap().await.unwrap().assert_problem(503, "busy");
    let whole = |caller| start_request(caller, "whole").body(vec![0; MEGABYTE].into()).unwrap();
    app.send(whole("bob")).await.assert_ran(1);
    app.send(build_request_from("ann", "small")).await.assert_ran(2);
    sleep(SECOND * 60).await;
    app.send(whole("ann")).await.assert_ran(3);
}

#[tokio::test(start_paused = true)]
async fn immediate_recovery_after_outage() {
    let store_client = FaultyStore::default();
    let settings = tower_keel::idempotency::IdempotencySettings::default().max_pending(100);
    let app = App::without_latency(store_client.build_layer().with(settings).unwrap());
    store_client.set_state(StoreState::Down);
    for key in 0..200 {
        assert_eq!(app.send(build_keyed_request(&key.to_string())).await.status, 503);
    }
    store_client.set_state(StoreState::Up);
    sleep(SECOND / 2).await;
    app.send(build_keyed_request("new")).await.assert_ran(1);
}
