use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use keel_tests::{
    Backend, Events, MockAction, MockError, call, measure_duration, ms, start, wait_until,
};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt};
use tower_keel::breaker::BreakerState::{Closed, HalfOpen, Open};
use tower_keel::breaker::{BreakerHandle, CircuitBreaker, Faults, Window};
use tower_keel::telemetry::Event;
use tower_keel::{BreakerSettings, CircuitBreakerLayer, ErrorKind, TimeoutLayer};

use crate::{error_kind, opens_after};

type BreakerService = CircuitBreaker<Backend<MockAction, ()>, Faults>;

fn breaker(settings: BreakerSettings) -> (BreakerService, BreakerHandle) {
    let layer = CircuitBreakerLayer::call().with(settings).unwrap();
    (layer.layer(Backend::from_requests()), layer.handle())
}

async fn fail(service: &BreakerService, times: usize) {
    for _ in 0..times {
        assert_eq!(error_kind(call(service, MockAction::Fail(0)).await), ErrorKind::Inner);
    }
}

/// Returns an open breaker whose open wait has elapsed.
async fn open_until_probe_due(settings: BreakerSettings) -> (BreakerService, BreakerHandle) {
    let (service, handle) = breaker(settings);
    while handle.state() != Open {
        fail(&service, 1).await;
    }
    sleep(ms(1001)).await;
    (service, handle)
}

#[tokio::test(start_paused = true)]
async fn probe_drop_or_panic_releases_permit() {
    let (service, handle) = open_until_probe_due(opens_after(1)).await;
    drop(start(&service, MockAction::Hang).await);
    timeout(ms(10), call(&service, MockAction::Hang)).await.unwrap_err();
    assert!(tokio::spawn(call(&service, MockAction::Panic)).await.unwrap_err().is_panic());
    assert_eq!(handle.state(), HalfOpen);

    call(&service, MockAction::Succeed(0)).await.unwrap();
    assert_eq!(handle.state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn ignored_probe_releases_and_non_failure_closes() {
    let layer = CircuitBreakerLayer::when(MockError::is_transient).with(opens_after(1)).unwrap();
    let ignoring = layer.clone().ignore(|error: &MockError| *error == MockError::NotFound);
    layer.layer(Backend::from_requests()).oneshot(MockAction::Fail(0)).await.unwrap_err();
    sleep(ms(1001)).await;

    ignoring.layer(Backend::from_requests()).oneshot(MockAction::NotFound(0)).await.unwrap_err();
    assert_eq!(layer.handle().state(), HalfOpen);
    layer.layer(Backend::from_requests()).oneshot(MockAction::NotFound(0)).await.unwrap_err();
    assert_eq!(layer.handle().state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn stalled_probe_replaced() {
    let (service, handle) = open_until_probe_due(opens_after(1)).await;
    let stalled_probe = start(&service, MockAction::Fail(0)).await;
    sleep(ms(59_000)).await;
    assert_eq!(error_kind(call(&service, MockAction::Succeed(0)).await), ErrorKind::CircuitOpen);

    sleep(ms(2001)).await;
    call(&service, MockAction::Succeed(0)).await.unwrap();
    stalled_probe.await.unwrap_err();
    assert_eq!((handle.state(), handle.counts().calls), (Closed, 0));
}

#[tokio::test(start_paused = true)]
async fn early_cancellations_not_recorded() {
    let (service, handle) = breaker(opens_after(5));
    let cancelled_calls =
        (0..50).map(|_| timeout(ms(10), call(&service, MockAction::Succeed(100))));
    assert!(join_all(cancelled_calls).await.iter().all(Result::is_err));
    assert_eq!((handle.state(), handle.counts().calls), (Closed, 0));
}

#[tokio::test(start_paused = true)]
async fn stalled_backend_opens_in_either_timeout_order() {
    let breaker = || CircuitBreakerLayer::call().with(opens_after(5).slow_call(ms(500))).unwrap();
    let limit = TimeoutLayer::call(ms(1000));
    let inside = (breaker(), &limit).layer(Backend::from_requests()).boxed_clone();
    let outside = (&limit, breaker()).layer(Backend::from_requests()).boxed_clone();
    for service in [inside, outside] {
        for _ in 0..5 {
            assert!(call(&service, MockAction::Hang).await.unwrap_err().is_timeout());
        }
        assert_eq!(error_kind(call(&service, MockAction::Hang).await), ErrorKind::CircuitOpen);
    }
}

#[tokio::test(start_paused = true)]
async fn open_rejects_without_polling_inner() {
    let (layer, backend) = (CircuitBreakerLayer::call(), Backend::from_requests());
    backend.set_ready(false);
    layer.handle().force_open();
    let error =
        layer.layer(backend.clone()).oneshot(MockAction::Hang).now_or_never().unwrap().unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::CircuitOpen, false));
    assert_eq!(backend.readiness_poll_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn close_after_ready_respects_inner_readiness() {
    let (mut service, handle) = breaker(opens_after(1));
    handle.force_open();
    service.ready().await.unwrap();
    handle.close();
    assert_eq!(
        error_kind(tower::Service::call(&mut service, MockAction::Succeed(0)).await),
        ErrorKind::CircuitOpen
    );
}

#[tokio::test(start_paused = true)]
async fn unready_when_open() {
    let layer = CircuitBreakerLayer::call().unready_when_open().with(opens_after(1)).unwrap();
    let service = layer.layer(Backend::from_requests());
    fail(&service, 1).await;
    let (result, elapsed) = measure_duration(call(&service, MockAction::Succeed(0))).await;
    assert!(result.is_ok() && (ms(1000)..=ms(1050)).contains(&elapsed), "{elapsed:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn single_probe_across_clones() {
    let layer = CircuitBreakerLayer::call().with(opens_after(1).fixed_open_wait(ms(1))).unwrap();
    let backend = Backend::from_requests();
    let service = layer.layer(backend.clone());
    fail(&service, 1).await;
    sleep(ms(5)).await;

    let barrier = Arc::new(tokio::sync::Barrier::new(100));
    for _ in 0..100 {
        let (barrier, call) = (barrier.clone(), call(&service, MockAction::Hang));
        tokio::spawn(async move { (barrier.wait().await, call.await) });
    }
    wait_until("all calls are classified", || {
        layer.handle().counts().refused + backend.in_flight_count() as u64 == 100
    })
    .await;
    assert_eq!(backend.in_flight_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn spaced_probes_complete_for_any_window() {
    let settings = opens_after(1).window(Window::Time(ms(1000))).probes(3).failure_rate(0.3);
    for (last_probe, verdict) in [(MockAction::Succeed(0), Closed), (MockAction::Fail(0), Open)] {
        let (service, handle) = open_until_probe_due(settings.clone()).await;
        for probe in [MockAction::Succeed(0), MockAction::Succeed(0), last_probe] {
            sleep(ms(2000)).await;
            let _ = call(&service, probe).await;
        }
        assert_eq!(handle.state(), verdict);
    }
}

#[tokio::test(start_paused = true)]
async fn minimum_calls_gates_opening() {
    let (service, handle) = breaker(BreakerSettings::default().minimum_calls(5));
    fail(&service, 5).await;
    assert_eq!(handle.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn stale_results_ignored() {
    let events = Events::default();
    let layer = CircuitBreakerLayer::call()
        .with(opens_after(2).confirm(false))
        .unwrap()
        .listen(events.listener());
    let (service, handle) = (layer.layer(Backend::from_requests()), layer.handle());
    let mut stale = join_all((0..10).map(|_| start(&service, MockAction::Fail(0)))).await;
    fail(&service, 2).await;

    sleep(ms(900)).await;
    join_all(stale.drain(..3)).await;
    sleep(ms(101)).await;
    let probe = start(&service, MockAction::Succeed(0)).await;
    join_all(stale.drain(..3)).await;
    assert_eq!((handle.state(), handle.counts().calls), (HalfOpen, 0));
    probe.await.unwrap();
    join_all(stale).await;

    assert_eq!(handle.counts().calls, 0);
    let entered = events
        .filter_map(|e| if let Event::BreakerChanged { to, .. } = e { Some(to) } else { None });
    assert_eq!(entered, [Open, HalfOpen, Closed]);
}

#[tokio::test(start_paused = true)]
async fn fast_failures_among_slow_successes_stay_closed() {
    for (confirm, state) in [(true, Closed), (false, Open)] {
        let (service, handle) = breaker(BreakerSettings::default().confirm(confirm));
        let action = |call_index| {
            if call_index % 20 == 0 { MockAction::Fail(0) } else { MockAction::Succeed(100) }
        };
        let calls: Vec<_> =
            (0..4000).map(|call_index| tokio::spawn(call(&service, action(call_index)))).collect();
        join_all(calls).await;
        assert_eq!(handle.state(), state);
    }
}

#[tokio::test(start_paused = true)]
async fn in_flight_calls_delay_opening_by_one_sample() {
    let (service, handle) = breaker(BreakerSettings::default());
    let _long_polls = join_all((0..500).map(|_| start(&service, MockAction::Hang))).await;
    fail(&service, 20).await;
    for _ in 0..100 {
        drop(start(&service, MockAction::Hang).await);
    }
    for _ in 0..13 {
        sleep(ms(30_000)).await;
        fail(&service, 1).await;
    }
    assert_eq!(handle.state(), Closed);
    fail(&service, 1).await;
    assert_eq!(handle.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn open_wait_grows_and_resets() {
    let (service, _) = breaker(opens_after(1).open_wait(ms(100)).max_open_wait(ms(1000)));
    for _ in 0..2 {
        for (max_duration, then) in [(100, 5000), (450, 5000), (900, 50_000), (1000, 1001)] {
            fail(&service, 1).await;
            let wait = call(&service, MockAction::Hang).await.unwrap_err().retry_after().unwrap();
            assert!(
                (ms(max_duration * 2 / 3).max(ms(100))..=ms(max_duration)).contains(&wait),
                "{wait:?}"
            );
            sleep(ms(then)).await;
        }
        call(&service, MockAction::Succeed(0)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn lock_free_successes_counted() {
    for (window, counted) in [(Window::Calls(5000), 5000), (Window::Time(ms(2000)), 4001)] {
        let (service, handle) = breaker(BreakerSettings::default().window(window));
        for _ in 0..4 {
            sleep(ms(1000)).await;
            for _ in 0..2000 {
                call(&service, MockAction::Succeed(0)).await.unwrap();
            }
        }
        fail(&service, 1).await;
        assert_eq!((handle.counts().calls, handle.counts().failed), (counted, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn max_duration_waits() {
    let forever = Duration::MAX;
    let (service, _) =
        breaker(opens_after(1).fixed_open_wait(forever).max_half_open(forever).slow_call(forever));
    fail(&service, 1).await;
    sleep(ms(1_000_000_000)).await;
    assert_eq!(error_kind(call(&service, MockAction::Hang).await), ErrorKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn listener_reentrancy_and_panic() {
    let layer = CircuitBreakerLayer::call().with(opens_after(1)).unwrap();
    let handle = layer.handle();
    let layer =
        layer.listen(|_, _| std::panic::resume_unwind(Box::new(()))).listen(move |_, event| {
            if matches!(event, Event::BreakerChanged { .. }) && handle.state() == Open {
                handle.close();
            }
        });
    fail(&layer.layer(Backend::from_requests()), 3).await;
    assert_eq!(layer.handle().state(), Closed);
}
