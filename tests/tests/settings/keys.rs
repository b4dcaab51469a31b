//! Settings of a single key.

use keel_tests::{Backend, MockAction, call, ms};
use tower::Layer;
use tower_keel::{BulkheadLayer, BulkheadSettings, ErrorKind, Keel, RateLimitLayer};

fn create_backend() -> Backend<u32, ()> {
    Backend::new(|_, _: u32| MockAction::Succeed(0).run())
}

#[tokio::test(start_paused = true)]
async fn update_changes_one_key() {
    let layer = BulkheadLayer::call(8).per_key(|key: &u32| *key);
    let service = layer.layer(create_backend());
    let handle = layer.handle();
    call(&service, 1).await.unwrap();
    call(&service, 2).await.unwrap();

    // Key 1 has a state already, and key 3 has none.
    for key in ["1", "3"] {
        handle.for_key(key).update(handle.settings().limit(0)).unwrap();
    }
    for (key, is_admitted) in [(1, false), (2, true), (3, false), (4, true)] {
        assert_eq!(call(&service, key).await.is_ok(), is_admitted, "key {key}");
    }
    assert_eq!(handle.settings().limit, 8);
    assert_eq!(handle.for_key("1").settings().limit, 0);
    assert_eq!(handle.for_key("2").settings().limit, 8);
}

#[tokio::test(start_paused = true)]
async fn override_survives_eviction_and_global_update() {
    let layer = BulkheadLayer::call(8).with(BulkheadSettings::default().max_keys(4)).unwrap();
    let layer = layer.per_key(|key: &u32| *key);
    let service = layer.layer(create_backend());
    let handle = layer.handle();
    for key in 0..4 {
        handle.for_key(key.to_string()).update(handle.settings().limit(0)).unwrap();
    }
    handle.update(handle.settings().limit(16)).unwrap();
    handle.control(|_| {});
    for key in 4..100 {
        call(&service, key).await.unwrap();
    }

    assert_eq!(call(&service, 0).await.unwrap_err().kind(), ErrorKind::BulkheadFull);
    // The keyless state, four overrides, and `max_keys` other keys.
    assert_eq!(handle.snapshot().len(), 1 + 4 + 4);
}

#[tokio::test(start_paused = true)]
async fn rate_override() {
    let layer = RateLimitLayer::new(1, ms(1000)).unwrap().per_key(|key: &u32| *key);
    let service = layer.layer(create_backend());
    layer.handle().for_key("1").update(layer.handle().settings().calls(5)).unwrap();
    for (key, expected_count) in [(1, 5), (2, 1)] {
        let mut admitted_count = 0;
        for _ in 0..10 {
            admitted_count += u32::from(call(&service, key).await.is_ok());
        }
        assert_eq!(admitted_count, expected_count);
    }
}

#[test]
fn preset_breaker_override() {
    let handle = Keel::http().build().unwrap().handle();
    let origin = handle.breaker().for_key("https://pay.example");
    origin.update(origin.settings().probes(9)).unwrap();
    assert_eq!(origin.update(origin.settings().probes(0)).unwrap_err().field(), "probes");
    handle.update(handle.settings().deadline(ms(2000))).unwrap();
    assert_eq!((origin.settings().probes, handle.breaker().settings().probes), (9, 3));
}

#[tokio::test(start_paused = true)]
async fn remove_overrides() {
    let layer = BulkheadLayer::call(8).per_key(|key: &u32| *key);
    let service = layer.layer(create_backend());
    let handle = layer.handle();
    for key in ["1", "2"] {
        handle.for_key(key).update(handle.settings().limit(0)).unwrap();
    }

    handle.for_key("1").remove_overrides();
    call(&service, 1).await.unwrap();
    assert_eq!(call(&service, 2).await.unwrap_err().kind(), ErrorKind::BulkheadFull);
    handle.remove_overrides();
    call(&service, 2).await.unwrap();
    handle.update(handle.settings().limit(0)).unwrap();
    assert_eq!(call(&service, 2).await.unwrap_err().kind(), ErrorKind::BulkheadFull);
}
