use futures_util::future::join_all;
use keel_tests::{Backend, MockAction, call, ms, start};
use tower::Layer;
use tower_keel::breaker::BreakerState;
use tower_keel::{BulkheadLayer, BulkheadSettings, CircuitBreakerLayer, ErrorKind};

use crate::{error_kind, opens_after};

type Keyed = (u32, MockAction);

fn backend() -> Backend<Keyed, ()> {
    Backend::new(|_, (_, action): Keyed| action.run())
}

fn key(request: &Keyed) -> u32 {
    request.0
}

#[tokio::test(start_paused = true)]
async fn key_cap_preserves_active_open_breaker() {
    // With a failure threshold of 1, every generated key also has an open breaker.
    for threshold in [1, 2] {
        let layer =
            CircuitBreakerLayer::call().with(opens_after(threshold).max_keys(1000)).unwrap();
        let (service, handle) = (layer.clone().per_key(key).layer(backend()), layer.handle());
        join_all((0..2).map(|_| call(&service, (0, MockAction::Fail(0))))).await;

        for flood in 1..=100_000 {
            assert_eq!(
                error_kind(call(&service, (flood, MockAction::Fail(0))).await),
                ErrorKind::Inner
            );
            if flood % 100 == 0 {
                assert_eq!(
                    error_kind(call(&service, (0, MockAction::Succeed(0))).await),
                    ErrorKind::CircuitOpen
                );
            }
        }
        assert!(handle.snapshot().len() <= 1 + 1000);
    }
}

#[tokio::test(start_paused = true)]
async fn in_flight_key_not_evicted() {
    let layer =
        BulkheadLayer::call(0).with(BulkheadSettings::default().limit(1).max_keys(4)).unwrap();
    let service = layer.per_key(key).layer(backend());
    let _in_flight = start(&service, (0, MockAction::Hang)).await;
    for flood in 1..100 {
        call(&service, (flood, MockAction::Succeed(0))).await.unwrap();
    }
    assert_eq!(
        error_kind(call(&service, (0, MockAction::Succeed(0))).await),
        ErrorKind::BulkheadFull
    );
}

#[tokio::test(start_paused = true)]
async fn override_applies_per_key_or_globally() {
    let layer = CircuitBreakerLayer::call().per_key(key);
    let (service, handle) = (layer.layer(backend()), layer.handle());
    let admitted = async |key| call(&service, (key, MockAction::Succeed(0))).await.is_ok();

    handle.for_key("1").force_open();
    assert_eq!((admitted(1).await, admitted(2).await), (false, true));
    handle.force_open();
    tokio::time::sleep(ms(60_000)).await;
    assert_eq!((admitted(2).await, admitted(3).await), (false, false));
    handle.close();
    assert!(handle.snapshot().iter().all(|breaker| breaker.state == BreakerState::Closed));
}
