use std::time::Duration;

use keel_tests::{Backend, MockAction, call, measure_duration, ms};
use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt};
use tower_keel::{Deadline, ErrorKind, Limit, RetryLayer, RetrySettings, TimeoutLayer};

use crate::error_kind;

#[tokio::test(start_paused = true)]
async fn expiry_drops_inner_future() {
    let backend = Backend::from_requests();
    let mut service = TimeoutLayer::call(ms(1000)).layer(backend.clone());
    let mut call = Box::pin(service.ready().await.unwrap().call(MockAction::Hang));
    let error = (&mut call).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Timeout(Limit::Attempt), true));
    assert_eq!(backend.in_flight_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn readiness_timeout_and_recovery() {
    let backend = Backend::from_requests();
    let mut service = TimeoutLayer::call(ms(1000)).layer(backend.clone());
    backend.set_ready(false);

    let (ready, elapsed) = measure_duration(service.ready()).await;
    let error = ready.unwrap().call(MockAction::Succeed(0)).await.unwrap_err();
    assert_eq!((error.kind(), elapsed), (ErrorKind::Timeout(Limit::Attempt), ms(1000)));
    assert!(!error.may_have_run());

    backend.set_ready(true);
    service.oneshot(MockAction::Succeed(999)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn readiness_wait_counts_toward_timeout() {
    let backend = Backend::from_requests();
    let service = TimeoutLayer::call(ms(1000)).layer(backend.clone());
    backend.set_ready(false);
    let recover = async {
        sleep(ms(600)).await;
        backend.set_ready(true);
    };
    let ((result, elapsed), ()) =
        tokio::join!(measure_duration(service.oneshot(MockAction::Succeed(600))), recover);
    assert_eq!((error_kind(result), elapsed), (ErrorKind::Timeout(Limit::Attempt), ms(1000)));
}

#[tokio::test(start_paused = true)]
async fn cancelled_readiness_wait_excluded() {
    let backend = Backend::from_requests();
    let mut service = TimeoutLayer::call(ms(1000)).layer(backend.clone());
    backend.set_ready(false);
    tokio::time::timeout(ms(10), service.ready()).await.unwrap_err();
    sleep(ms(60_000)).await;
    backend.set_ready(true);
    service.oneshot(MockAction::Succeed(999)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn max_and_zero_timeouts() {
    let backend = Backend::from_requests();
    let forever = TimeoutLayer::call(Duration::MAX).layer(backend.clone());
    forever.oneshot(MockAction::Succeed(1_000_000_000)).await.unwrap();

    let error = TimeoutLayer::call(Duration::ZERO)
        .layer(backend.clone())
        .oneshot(MockAction::Succeed(0))
        .await;
    assert!(!error.unwrap_err().may_have_run());
    assert_eq!(backend.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn expires_with_exhausted_coop_budget() {
    let busy = Backend::<(), ()>::new(async |_, ()| {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    });
    let call = tokio::spawn(TimeoutLayer::call(ms(10)).layer(busy).oneshot(()));
    for _ in 0..100 {
        tokio::time::advance(ms(1)).await;
    }
    assert!(call.is_finished());
}

#[tokio::test(start_paused = true)]
async fn deadline_inheritance_and_task_propagation() {
    let service = TimeoutLayer::call(ms(1000)).layer(Backend::from_requests());
    let times = Deadline::after(ms(200)).scope(async {
        let inherited = measure_duration(call(&service, MockAction::Hang));
        let carried = tokio::spawn(
            Deadline::current().scope(measure_duration(call(&service, MockAction::Hang))),
        );
        let lenient = tokio::spawn(measure_duration(call(&service, MockAction::Hang)));
        [inherited.await, carried.await.unwrap(), lenient.await.unwrap()]
    });
    let deadline = (ErrorKind::Timeout(Limit::Deadline), ms(200));
    let own_limit = (ErrorKind::Timeout(Limit::Attempt), ms(1000));
    assert_eq!(
        times.await.map(|(result, elapsed)| (error_kind(result), elapsed)),
        [deadline, deadline, own_limit]
    );
    assert_eq!(Deadline::current(), Deadline::NEVER);
}

#[tokio::test(start_paused = true)]
async fn outer_deadline_reports_attempts() {
    let retry = RetryLayer::call().repeatable(|(): &()| true);
    let retry = retry.with(RetrySettings::default().fixed_wait(ms(100))).unwrap();
    let stack = (TimeoutLayer::call(ms(1000)).whole_call(), retry);
    let error = stack
        .layer(Backend::from_actions([MockAction::Fail(0), MockAction::Hang]))
        .oneshot(())
        .await
        .unwrap_err();
    assert_eq!(error.to_string(), "the deadline passed (after 2 attempts)");
    assert_eq!(
        error.history().iter().map(|attempt| attempt.took).collect::<Vec<_>>(),
        [ms(0), ms(900)]
    );
}
