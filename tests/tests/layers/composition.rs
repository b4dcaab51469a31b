use futures_util::future::join_all;
use keel_tests::{Backend, MockAction, MockError, call, ms, start};
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_keel::breaker::BreakerState;
use tower_keel::{
    BulkheadLayer, CircuitBreakerLayer, Deadline, Error, ErrorKind, FallbackLayer, HedgeLayer,
    RateLimitLayer, RateLimitSettings, RetryLayer, RetrySettings, TimeoutLayer,
};

use crate::{error_kind, opens_after};

fn always_repeatable<Req>(_: &Req) -> bool {
    true
}

#[tokio::test(start_paused = true)]
async fn readiness_contract_and_send_futures() {
    let backend = Backend::from_actions([
        MockAction::Fail(30),
        MockAction::Fail(30),
        MockAction::Hang,
        MockAction::Succeed(30),
    ]);
    let rate_settings = RateLimitSettings::default().burst(1).max_wait(ms(1000));
    let service = ServiceBuilder::new()
        .layer(FallbackLayer::when(Error::is_refusal, |(): &()| (), async |(), error| Err(error)))
        .layer(RetryLayer::when(MockError::is_transient).repeatable(always_repeatable))
        .layer(HedgeLayer::reads(always_repeatable, ms(20)))
        .layer(RateLimitLayer::from_settings(rate_settings).unwrap())
        .layer(CircuitBreakerLayer::when(MockError::is_transient))
        .layer(TimeoutLayer::call(ms(2000)))
        .layer(BulkheadLayer::call(2).queue(10, ms(1000)))
        .service(backend.clone());

    let spawn = |_| {
        let mut service = service.clone();
        tokio::spawn(async move { tower::Service::call(service.ready().await?, ()).await })
    };
    for result in join_all((0..3).map(spawn)).await {
        result.unwrap().unwrap();
    }
    assert!(backend.call_count() > 5);
}

#[tokio::test(start_paused = true)]
async fn bulkhead_rejection_skips_retry_budget_and_breaker() {
    let (retry, backend) =
        (RetryLayer::call().repeatable(always_repeatable), Backend::from_requests());
    let breaker = CircuitBreakerLayer::call().with(opens_after(2)).unwrap();
    let service = (&retry, &breaker, BulkheadLayer::call(1)).layer(backend.clone());

    let results = join_all((0..100).map(|_| call(&service, MockAction::Succeed(10)))).await;

    for rejection in results.into_iter().skip(1).map(Result::unwrap_err) {
        assert_eq!((rejection.kind(), rejection.attempts()), (ErrorKind::BulkheadFull, 1));
    }
    assert_eq!((backend.call_count(), breaker.handle().counts().failed), (1, 0));
    assert_eq!(retry.budget().balance(), Some(30.0));
}

#[tokio::test(start_paused = true)]
async fn burst_keeps_healthy_breaker_closed() {
    for queue in [0, 1000] {
        let breaker = CircuitBreakerLayer::call();
        let bulkhead = BulkheadLayer::call(5).queue(queue, ms(10_000));
        let stack = (
            RetryLayer::call().repeatable(always_repeatable),
            &breaker,
            TimeoutLayer::call(ms(300)),
            bulkhead,
        );
        let service = stack.layer(Backend::from_requests());

        let mut calls: Vec<_> =
            (0..300).map(|_| tokio::spawn(call(&service, MockAction::Succeed(100)))).collect();
        for _ in 0..2000 {
            sleep(ms(5)).await;
            calls.push(tokio::spawn(call(&service, MockAction::Succeed(100))));
        }
        let served =
            join_all(calls).await.into_iter().filter(|result| matches!(result, Ok(Ok(())))).count();

        assert!(
            (470..=515).contains(&served),
            "served {served} calls in 10 s with a queue of {queue}"
        );
        assert_eq!(
            (breaker.handle().state(), breaker.handle().counts().failed),
            (BreakerState::Closed, 0)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn short_caller_deadline_not_a_failure() {
    let breaker = CircuitBreakerLayer::call().with(opens_after(1)).unwrap();
    let service = (&breaker, TimeoutLayer::call(ms(1000))).layer(Backend::from_requests());
    for _ in 0..1000 {
        let short_deadline = Deadline::after(ms(1)).scope(call(&service, MockAction::Succeed(20)));
        assert!(short_deadline.await.unwrap_err().is_timeout());
    }
    assert_eq!(breaker.handle().counts().calls, 0);
}

#[tokio::test(start_paused = true)]
async fn rejection_after_timeout_may_have_run_and_refunds() {
    let retry = RetryLayer::call()
        .repeatable(always_repeatable)
        .with(RetrySettings::default().fixed_wait(ms(10)))
        .unwrap();
    let breaker = CircuitBreakerLayer::call().with(opens_after(1)).unwrap();
    let service = (&retry, breaker, TimeoutLayer::call(ms(100))).layer(Backend::from_requests());

    let error = call(&service, MockAction::Hang).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.attempts(), error.may_have_run()),
        (ErrorKind::CircuitOpen, 2, true)
    );
    assert_eq!(retry.budget().balance(), Some(10.2));
    assert!(!call(&service, MockAction::Hang).await.unwrap_err().may_have_run());
}

#[tokio::test(start_paused = true)]
async fn nested_stack_not_sent_ignored() {
    let never_ready = Backend::from_requests();
    never_ready.set_ready(false);
    let nested = TimeoutLayer::call(ms(10)).layer(never_ready);
    assert_eq!(
        RetryLayer::call()
            .only_unsent()
            .layer(nested.clone())
            .oneshot(MockAction::Hang)
            .await
            .unwrap_err()
            .attempts(),
        3
    );

    // The handler may have had side effects before this nested call.
    let handler = service_fn(move |action| call(&nested, action));
    let error = RetryLayer::call()
        .only_unsent()
        .layer(handler)
        .oneshot(MockAction::Hang)
        .await
        .unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn fallback_handles_only_selected_failures() {
    let fallback = FallbackLayer::when(
        Error::is_refusal,
        |action: &MockAction| *action,
        async |action, error| {
            if action == MockAction::Succeed(0) { Ok(()) } else { Err(error) }
        },
    );
    let service = (fallback, BulkheadLayer::call(1)).layer(Backend::from_requests());
    assert_eq!(error_kind(call(&service, MockAction::Fail(0)).await), ErrorKind::Inner);

    let _in_flight = start(&service, MockAction::Hang).await;
    call(&service, MockAction::Succeed(0)).await.unwrap();
    assert_eq!(error_kind(call(&service, MockAction::Fail(0)).await), ErrorKind::BulkheadFull);
}
