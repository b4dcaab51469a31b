use std::time::Duration;

use keel_tests::{Backend, Events, MockAction, MockError, call, measure_duration, ms};
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_keel::retry::{GiveUp, Retryable, Specified};
use tower_keel::rules::Always;
use tower_keel::telemetry::Event;
use tower_keel::{Budget, BudgetSettings, Deadline, RetryLayer, RetrySettings};

fn retry<Req>() -> RetryLayer<Retryable<Always, Specified<impl Fn(&Req) -> bool + Clone>>> {
    RetryLayer::call().repeatable(|_: &Req| true)
}

#[tokio::test(start_paused = true)]
async fn retries_only_transient_and_idempotent() {
    let layer = RetryLayer::when(MockError::is_transient)
        .repeatable(|action: &MockAction| *action != MockAction::Fail(2));
    for (action, attempts) in
        [(MockAction::Fail(1), 3), (MockAction::Fail(2), 1), (MockAction::NotFound(1), 1)]
    {
        let backend = Backend::from_requests();
        let error = layer.layer(backend.clone()).oneshot(action).await.unwrap_err();
        assert_eq!(
            (backend.call_count(), error.attempts()),
            (attempts, attempts as u32),
            "{action:?}"
        );
        assert!(error.find::<MockError>().is_some() && error.may_have_run());
    }
}

#[tokio::test(start_paused = true)]
async fn default_retries_only_unsent() {
    let layer = RetryLayer::call().unsent(|error: &MockError| *error == MockError::NotFound);
    let unsent =
        layer.layer(Backend::from_requests()).oneshot(MockAction::NotFound(0)).await.unwrap_err();
    assert_eq!((unsent.attempts(), unsent.may_have_run()), (3, false));
    let sent =
        layer.layer(Backend::from_requests()).oneshot(MockAction::Fail(0)).await.unwrap_err();
    assert_eq!((sent.attempts(), sent.may_have_run()), (1, true));
}

#[tokio::test(start_paused = true)]
async fn attempts_and_backoff_are_per_call() {
    let backend = Backend::from_requests();
    let service =
        retry().with(RetrySettings::default().jitter(false)).unwrap().layer(backend.clone());
    let measure_call = async || measure_duration(call(&service, MockAction::Fail(0))).await.1;
    assert_eq!((measure_call().await, measure_call().await), (ms(300), ms(300)));
    assert_eq!(tokio::join!(measure_call(), measure_call()), (ms(300), ms(300)));
    assert_eq!(backend.call_count(), 12);
}

#[tokio::test(start_paused = true)]
async fn custom_schedule_replaces_backoff() {
    let service =
        retry().schedule(|retry| ms(7 * u64::from(retry))).layer(Backend::from_requests());
    let error = service.oneshot(MockAction::Fail(1)).await.unwrap_err();
    let history: Vec<_> = error.history().iter().map(|a| (a.number, a.took, a.wait)).collect();
    assert_eq!(history, [(1, ms(1), Some(ms(7))), (2, ms(1), Some(ms(14))), (3, ms(1), None)]);
}

#[tokio::test(start_paused = true)]
async fn large_attempts_and_delay_do_not_overflow() {
    let settings = RetrySettings::default().attempts(2000).backoff(ms(1000)).jitter(false);
    let service = retry()
        .paid_by(&Budget::unlimited())
        .with(settings)
        .unwrap()
        .layer(Backend::from_requests());
    assert_eq!(
        measure_duration(service.oneshot(MockAction::Fail(0))).await.1,
        ms(15_000 + 1995 * 10_000)
    );

    let infinite_backoff =
        retry().with(RetrySettings::default().fixed_wait(Duration::MAX)).unwrap();
    assert_eq!(
        infinite_backoff
            .layer(Backend::from_requests())
            .oneshot(MockAction::Fail(0))
            .await
            .unwrap_err()
            .attempts(),
        1
    );
}

#[tokio::test]
async fn tiny_jittered_backoff_on_real_clock() {
    for backoff in [Duration::ZERO, Duration::from_nanos(1)] {
        let layer =
            retry().paid_by(&Budget::unlimited()).with(RetrySettings::default().backoff(backoff));
        let fails_once = Backend::new(|call_index, ()| {
            if call_index % 2 == 0 { MockAction::Fail(0) } else { MockAction::Succeed(0) }.run()
        });
        let service = layer.unwrap().layer(fails_once);
        for _ in 0..10_000 {
            call(&service, ()).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn default_budget_ratio_and_refill() {
    let (backend, events) = (Backend::from_requests(), Events::default());
    let layer = retry().listen(events.listener());
    // axum creates a new service for each call.
    let send = |action| layer.layer(backend.clone()).oneshot(action);

    for _ in 0..1000 {
        send(MockAction::Fail(0)).await.unwrap_err();
    }
    assert_eq!(backend.call_count(), 1000 + 200 + 10);
    assert!(events.count(|e| matches!(e, Event::GaveUp { reason: GiveUp::Budget, .. })) > 900);

    for _ in 0..500 {
        send(MockAction::Succeed(0)).await.unwrap();
    }
    assert_eq!(layer.budget().balance(), Some(50.0));
    assert_eq!(send(MockAction::Fail(0)).await.unwrap_err().attempts(), 3);
}

#[tokio::test(start_paused = true)]
async fn budget_shared_between_layers() {
    let budget = Budget::new(BudgetSettings::default().ratio(0.0).reserve(3)).unwrap();
    let mut attempts = Vec::new();
    for _ in 0..3 {
        let service = retry().paid_by(&budget).layer(Backend::from_requests());
        attempts.push(service.oneshot(MockAction::Fail(0)).await.unwrap_err().attempts());
    }
    assert_eq!(attempts, [3, 2, 1]);
}

#[tokio::test(start_paused = true)]
async fn nested_retries_do_not_multiply() {
    let backend = Backend::from_requests();
    let error =
        (retry(), retry()).layer(backend.clone()).oneshot(MockAction::Fail(0)).await.unwrap_err();
    assert_eq!((backend.call_count(), error.attempts()), (3, 3));
}

#[tokio::test(start_paused = true)]
async fn completed_call_drops_attempt() {
    let backend = tower::service_fn(async |()| Ok::<_, std::convert::Infallible>(()));
    let mut service =
        RetryLayer::call().only_unsent().layer(tower::limit::ConcurrencyLimit::new(backend, 1));
    let mut call = std::pin::pin!(tower::Service::call(service.ready().await.unwrap(), ()));
    call.as_mut().await.unwrap();
    assert!(futures_util::FutureExt::now_or_never(service.ready()).is_some());
}

#[tokio::test(start_paused = true)]
async fn retry_ready_after_deadline_not_sent() {
    let backend = Backend::from_actions([MockAction::Fail(10), MockAction::Succeed(0)]);
    let service = retry().schedule(|_| ms(10)).layer(backend.clone());
    let (result, ()) = tokio::join!(Deadline::after(ms(100)).scope(call(&service, ())), async {
        sleep(ms(5)).await;
        backend.set_ready(false);
        sleep(ms(200)).await;
        backend.set_ready(true);
    });
    assert_eq!((result.unwrap_err().is_timeout(), backend.call_count()), (true, 1));
}
