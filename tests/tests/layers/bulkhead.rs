use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use keel_tests::{Backend, MockAction, call, measure_duration, ms, start};
use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use tokio::time::timeout;
use tower::{Layer, ServiceExt};
use tower_keel::{BulkheadLayer, ErrorKind, TimeoutLayer};

use crate::error_kind;

#[tokio::test(start_paused = true)]
async fn fifo_order_and_full_queue_rejection() {
    let service = BulkheadLayer::call(1).queue(3, ms(1000)).layer(Backend::from_requests());
    let calls =
        join_all((0..5).map(|_| measure_duration(call(&service, MockAction::Succeed(100))))).await;
    let ends: Vec<_> =
        calls.into_iter().map(|(result, elapsed)| (result.is_ok(), elapsed.as_millis())).collect();
    assert_eq!(ends, [(true, 100), (true, 200), (true, 300), (true, 400), (false, 0)]);
}

#[tokio::test(start_paused = true)]
async fn cancelled_waiter_leaks_no_permit() {
    let layer = BulkheadLayer::call(1).queue(10, ms(100));
    let service = layer.layer(Backend::from_requests());
    let running = start(&service, MockAction::Succeed(0)).await;

    let (timed_out, elapsed) = measure_duration(call(&service, MockAction::Hang)).await;
    assert_eq!((error_kind(timed_out), elapsed), (ErrorKind::BulkheadFull, ms(100)));
    timeout(ms(10), call(&service, MockAction::Hang)).await.unwrap_err();
    let mut woken = Box::pin(call(&service, MockAction::Hang));
    assert!((&mut woken).now_or_never().is_none());
    running.await.unwrap();
    drop(woken);

    call(&service, MockAction::Succeed(0)).now_or_never().unwrap().unwrap();
    let counts = layer.handle().counts();
    assert_eq!((counts.in_flight, counts.queued), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn permit_released_exactly_once() {
    let service = BulkheadLayer::call(2).layer(Backend::from_requests());
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..1000 {
        let action =
            *[MockAction::Succeed(1), MockAction::Fail(1), MockAction::Panic, MockAction::Hang]
                .choose(&mut rng)
                .unwrap();
        let _ = tokio::spawn(timeout(ms(5), call(&service, action))).await;
    }
    let results = join_all((0..3).map(|_| call(&service, MockAction::Succeed(10)))).await;
    assert_eq!(results.iter().map(Result::is_ok).collect::<Vec<_>>(), [true, true, false]);
}

#[tokio::test(start_paused = true)]
async fn ready_clones_hold_no_permits() {
    let service = BulkheadLayer::call(2).layer(Backend::from_requests());
    let _idle = join_all([service.clone().ready_oneshot(), service.clone().ready_oneshot()]).await;
    service.oneshot(MockAction::Succeed(0)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn queueless_accepts_non_clone_service() {
    let unclonable = Backend::from_requests().boxed();
    (TimeoutLayer::call(ms(10)), BulkheadLayer::call(1))
        .layer(unclonable)
        .oneshot(MockAction::Succeed(1))
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn queue_wait_reserves_execution_time() {
    let stack = (TimeoutLayer::call(ms(1000)), BulkheadLayer::call(1).queue(1, Duration::MAX));
    let service = stack.layer(Backend::from_requests());
    let rejected_after = async || {
        let (_, (result, elapsed)) = tokio::join!(
            call(&service, MockAction::Succeed(600)),
            measure_duration(call(&service, MockAction::Succeed(600)))
        );
        assert!(!result.unwrap_err().may_have_run());
        elapsed
    };
    assert_eq!(rejected_after().await, ms(500));
    // The latency estimate is now 600 ms, and the queue reserves 1.5 times that.
    assert_eq!(rejected_after().await, ms(100));
}

#[tokio::test(start_paused = true)]
async fn limit_increase_and_decrease() {
    let layer = BulkheadLayer::call(1).queue(5, Duration::MAX);
    let (backend, handle) = (Backend::from_requests(), layer.handle());
    let calls: Vec<_> = (0..4)
        .map(|_| tokio::spawn(call(&layer.layer(backend.clone()), MockAction::Succeed(100))))
        .collect();
    tokio::time::sleep(ms(10)).await;
    handle.update(handle.settings().limit(3)).unwrap();
    tokio::time::sleep(ms(10)).await;
    assert_eq!(backend.in_flight_count(), 3);

    handle.update(handle.settings().limit(1)).unwrap();
    let (results, elapsed) = measure_duration(join_all(calls)).await;
    assert!(results.into_iter().all(|result| result.unwrap().is_ok()));
    assert_eq!(elapsed, ms(190));
}

#[test]
fn queue_update_rejected_when_queueless() {
    let handle = BulkheadLayer::call(1).handle();
    assert_eq!(handle.update(handle.settings().queue(1)).unwrap_err().field(), "queue");
}
