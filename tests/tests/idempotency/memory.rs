//! The memory store's bounds.

use tokio::time::sleep;
use tower_keel::idempotency::store::{Claim, Outcome, Record, Store, StoreError, conformance};
use tower_keel::idempotency::{IdempotencySettings, MemorySettings};
use tower_keel::{IdempotencyLayer, MemoryStore};

use crate::support::*;

fn build_limited_layer(settings: MemorySettings) -> (MemoryStore, IdempotencyLayer) {
    let store = MemoryStore::new().with(settings).unwrap();
    let settings = IdempotencySettings::default().retention(SECOND * 3600);
    (store.clone(), IdempotencyLayer::new(store, scope_by_caller()).with(settings).unwrap())
}

#[tokio::test(start_paused = true)]
async fn memory_conforms() {
    conformance::check(&MemoryStore::new()).await;
}

#[tokio::test(start_paused = true)]
#[should_panic = "another token must change nothing"]
async fn conformance_detects_ignored_token() {
    struct TokenIgnoringStore(MemoryStore);

    impl Store for TokenIgnoringStore {
        async fn claim(&self, claim: &Claim) -> Result<Record, StoreError> {
            self.0.claim(claim).await
        }

        async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
            self.0.renew(claim).await
        }

        async fn complete(&self, claim: &Claim, outcome: &Outcome) -> Result<bool, StoreError> {
            self.0.complete(claim, outcome).await
        }

        async fn release(&self, &(mut claim): &Claim) -> Result<bool, StoreError> {
            claim.token = self.0.claim(&claim).await?.token;
            self.0.release(&claim).await
        }
    }

    conformance::check(&TokenIgnoringStore(MemoryStore::new())).await;
}

#[tokio::test(start_paused = true)]
async fn full_store_rejects_without_eviction() {
    let app =
        App::with_latency(SECOND, build_limited_layer(MemorySettings::default().max_records(2)).1);
    app.send(build_keyed_request("finished")).await.assert_ran(1);
    let running = app.start(build_keyed_request("running")).await;
    app.send(build_keyed_request("new")).await.assert_problem(503, "full");
    running.await.unwrap().assert_ran(2);
    app.send(build_keyed_request("finished")).await.assert_replays(1);
    app.send(build_keyed_request("running")).await.assert_replays(2);
    sleep(SECOND * 3600).await;
    app.send(build_keyed_request("new")).await.assert_ran(3);
}

#[tokio::test(start_paused = true)]
async fn per_scope_quota() {
    let settings = MemorySettings::default;
    for quota in [settings().max_records_per_scope(5), settings().max_bytes_per_scope(3000)] {
        let app = App::without_latency(build_limited_layer(quota).1);
        for key in 0..10 {
            app.send(build_request_from("ann", &key.to_string())).await;
        }
        app.send(build_request_from("ann", "more")).await.assert_problem(503, "full");
        let run_count = app.run_count();
        app.send(build_request_from("bob", "1")).await.assert_ran(run_count + 1);
    }
}

#[tokio::test(start_paused = true)]
async fn admission_reserves_response_bytes() {
    let (store, layer) = build_limited_layer(MemorySettings::default().max_bytes(100_000));
    let app = App::new(layer, async |_, _| vec![0_u8; 26_000]);
    for key in ["1", "2", "3"] {
        app.send(build_keyed_request(key)).await;
        assert_eq!(app.send(build_keyed_request(key)).await.body.len(), 26_000);
    }
    app.send(build_keyed_request("4")).await.assert_problem(503, "full");
    assert!((78_000..=100_000).contains(&store.bytes()));
}

#[tokio::test(start_paused = true)]
async fn oversized_outcome_stored_as_marker() {
    let settings = MemorySettings::default;
    for limit in [settings().max_bytes(10_000), settings().max_bytes_per_scope(10_000)] {
        let (store, layer) = build_limited_layer(limit);
        let app = App::new(layer, async |_, _| vec![0_u8; 10_000]);
        assert_eq!(app.send(build_keyed_request("k")).await.body.len(), 10_000);
        app.send(build_keyed_request("k")).await.assert_problem(410, "completed");
        assert!(store.bytes() <= 10_000);
    }
}

#[tokio::test(start_paused = true)]
async fn expired_records_are_removed() {
    let (store, layer) = build_limited_layer(MemorySettings::default());
    let app = App::without_latency(layer);
    for key in 0..100_000 {
        app.send(build_request_from(&(key % 1000).to_string(), &key.to_string())).await;
    }
    assert_eq!(store.records(), 100_000);
    sleep(SECOND * 3600).await;
    for _ in 0..10 {
        app.send(build_keyed_request("other")).await;
    }
    assert_eq!(store.records(), 1);
    assert!(store.bytes() < 1000);
}

#[tokio::test(start_paused = true)]
async fn running_record_outlives_retention() {
    let store = MemoryStore::new();
    let settings = IdempotencySettings::default().retention(SECOND).lease(SECOND * 600);
    let app = App::with_latency(
        SECOND * 10,
        IdempotencyLayer::new(store.clone(), scope_by_caller()).with(settings).unwrap(),
    );
    let first = app.start(build_keyed_request("slow")).await;
    sleep(SECOND * 5).await;
    app.send(build_keyed_request("slow")).await.assert_in_progress();
    first.await.unwrap().assert_ran(1);
    sleep(SECOND).await;
    app.start(build_keyed_request("other")).await;
    assert_eq!(store.records(), 1);
}

#[test]
fn invalid_limit_error_names_field() {
    let settings = MemorySettings::default;
    let cases = [
        ("max_records", settings().max_records(0)),
        ("max_bytes", settings().max_bytes(100)),
        ("max_records_per_scope", settings().max_records_per_scope(0)),
        ("max_bytes_per_scope", settings().max_bytes_per_scope(0)),
    ];
    for (field, settings) in cases {
        assert_eq!(MemoryStore::new().with(settings).unwrap_err().field(), field);
    }
}

#[tokio::test(start_paused = true)]
async fn record_does_not_retain_handler_buffer() {
    for body_length in [100, 32 << 10, 512 << 10] {
        let buffer = bytes::Bytes::from(vec![7; 4 << 20]);
        let handler_buffer = buffer.clone();
        let store = MemoryStore::new();
        let layer = IdempotencyLayer::new(store.clone(), scope_by_caller());
        let app =
            App::new(layer, move |_, _| std::future::ready(handler_buffer.slice(..body_length)));
        app.send(build_keyed_request("k")).await;
        assert_eq!(app.send(build_keyed_request("k")).await.body.len(), body_length);
        drop(app);
        assert!(store.bytes() > body_length);
        assert!(buffer.is_unique(), "a body of {body_length} bytes retains its buffer");
    }
}
