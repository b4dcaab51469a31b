use futures_util::future::join_all;
use keel_tests::{Backend, MockAction, call, measure_duration, ms};
use tower::{Layer, ServiceExt};
use tower_keel::{ErrorKind, RateLimitLayer, RateLimitSettings, TimeoutLayer};

fn ten_per_second() -> RateLimitSettings {
    RateLimitSettings::default().calls(10)
}

#[tokio::test(start_paused = true)]
async fn rate_enforced_across_clones() {
    let layer = RateLimitLayer::from_settings(ten_per_second().max_wait(ms(60_000))).unwrap();
    let send =
        |_| measure_duration(layer.layer(Backend::from_requests()).oneshot(MockAction::Succeed(0)));
    for (call_index, (result, admitted_at)) in (0u64..).zip(join_all((0..100).map(send)).await) {
        result.unwrap();
        assert_eq!(admitted_at, ms(call_index / 10 * 1000));
    }
}

#[tokio::test(start_paused = true)]
async fn excess_wait_rejected_with_retry_after() {
    let layer = RateLimitLayer::from_settings(ten_per_second().burst(1).max_wait(ms(150))).unwrap();
    let service = layer.layer(Backend::from_requests());
    let mut results = join_all((0..3).map(|_| call(&service, MockAction::Succeed(0)))).await;
    let rejection = results.pop().unwrap().unwrap_err();
    assert!(results.iter().all(Result::is_ok) && !rejection.may_have_run());
    assert_eq!(
        (rejection.kind(), rejection.retry_after()),
        (ErrorKind::RateLimited, Some(ms(200)))
    );
}

#[tokio::test(start_paused = true)]
async fn wait_respects_deadline() {
    let layer =
        RateLimitLayer::from_settings(ten_per_second().burst(1).max_wait(ms(60_000))).unwrap();
    let service = (TimeoutLayer::call(ms(150)), layer).layer(Backend::from_requests());
    call(&service, MockAction::Succeed(0)).await.unwrap();
    let (result, elapsed) = measure_duration(call(&service, MockAction::Succeed(0))).await;
    assert_eq!((crate::error_kind(result), elapsed), (ErrorKind::RateLimited, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn rate_increase_applies_immediately() {
    let layer = RateLimitLayer::new(1, ms(3_600_000)).unwrap();
    let service = layer.layer(Backend::from_requests());
    call(&service, MockAction::Succeed(0)).await.unwrap();
    call(&service, MockAction::Succeed(0)).await.unwrap_err();
    layer.handle().update(ten_per_second()).unwrap();
    let results = join_all((0..20).map(|_| call(&service, MockAction::Succeed(0)))).await;
    assert_eq!(results.iter().filter(|result| result.is_ok()).count(), 9);
}
