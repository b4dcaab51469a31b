use keel_tests::messages::{request, scripted_backend};
use keel_tests::{Backend, MockAction, MockError, call, measure_duration, ms, start};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower::{Layer, ServiceExt};
use tower_keel::{Budget, BudgetSettings, BulkheadLayer, HedgeLayer, TimeoutLayer};

fn always_repeatable(_: &()) -> bool {
    true
}

#[tokio::test(start_paused = true)]
async fn first_success_cancels_other_attempt() {
    for (actions, expected) in [
        ([MockAction::Hang, MockAction::Succeed(10)], 60),
        ([MockAction::Succeed(70), MockAction::Hang], 70),
        ([MockAction::Fail(60), MockAction::Succeed(100)], 150),
        ([MockAction::Succeed(200), MockAction::Fail(0)], 200),
    ] {
        let backend = Backend::from_actions(actions);
        let (result, elapsed) = measure_duration(
            HedgeLayer::reads(always_repeatable, ms(50)).layer(backend.clone()).oneshot(()),
        )
        .await;
        assert_eq!((result.is_ok(), elapsed), (true, ms(expected)), "{actions:?}");
        assert_eq!((backend.call_count(), backend.in_flight_count()), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn empty_budget_skips_hedge() {
    let empty = Budget::new(BudgetSettings::default().reserve(0)).unwrap();
    let backend = Backend::from_actions([MockAction::Succeed(200)]);
    HedgeLayer::reads(always_repeatable, ms(50))
        .paid_by(&empty)
        .layer(backend.clone())
        .oneshot(())
        .await
        .unwrap();
    assert_eq!(backend.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn rejected_hedge_refunded_and_keeps_original_error() {
    let budget = Budget::default();
    let stack =
        (HedgeLayer::reads(always_repeatable, ms(50)).paid_by(&budget), BulkheadLayer::call(1));
    let error =
        stack.layer(Backend::from_actions([MockAction::Fail(200)])).oneshot(()).await.unwrap_err();
    assert!(error.find::<MockError>().is_some() && error.may_have_run());
    assert_eq!(budget.balance(), Some(10.0));
}

#[tokio::test(start_paused = true)]
async fn http_hedges_only_reads() {
    for (method, copies) in [("GET", 2), ("PUT", 1), ("DELETE", 1), ("POST", 1)] {
        let (backend, _) = scripted_backend(["hang", "200"]);
        let call = HedgeLayer::http(ms(50)).layer(backend.clone()).oneshot(request(method, "/"));
        let _ = tokio::time::timeout(ms(1000), call).await;
        assert_eq!(backend.call_count(), copies, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn p99_reduction_and_load_overhead() {
    const CALLS: usize = 5000;
    let variable_latency_backend = || {
        Backend::new(|call_index, ()| {
            let mut rng = StdRng::seed_from_u64(call_index as u64);
            MockAction::Succeed(
                rng.random_range(15..=25) * if rng.random_bool(0.02) { 50 } else { 1 },
            )
            .run()
        })
    };
    let disabled_hedge = || HedgeLayer::reads(always_repeatable, std::time::Duration::MAX);
    let mut p99s = Vec::new();
    for layer in [
        disabled_hedge(),
        HedgeLayer::reads(always_repeatable, ms(40)),
        disabled_hedge().at_percentile(0.95).unwrap(),
    ] {
        let backend = variable_latency_backend();
        let service = layer.layer(backend.clone());
        let mut times = Vec::new();
        for _ in 0..CALLS {
            times.push(measure_duration(call(&service, ())).await.1);
        }
        times.sort();
        println!("p99 {:?} for {} backend calls", times[CALLS * 99 / 100], backend.call_count());
        assert!(backend.call_count() <= CALLS * 11 / 10);
        p99s.push(times[CALLS * 99 / 100]);
    }
    assert!(p99s[1] * 5 <= p99s[0] && p99s[2] * 5 <= p99s[0], "{p99s:?}");
}

#[tokio::test(start_paused = true)]
async fn delay_update() {
    let layer = HedgeLayer::reads(always_repeatable, ms(50));
    let service = layer.layer(Backend::from_actions([MockAction::Hang, MockAction::Succeed(0)]));
    layer.handle().set_delay(ms(7));
    assert_eq!(measure_duration(service.oneshot(())).await.1, ms(7));
}

#[tokio::test(start_paused = true)]
async fn unready_hedge_not_reported_unsent() {
    let backend = Backend::from_actions([MockAction::Hang]);
    let layers = (TimeoutLayer::call(ms(200)), HedgeLayer::reads(always_repeatable, ms(50)));
    let first = start(&layers.layer(backend.clone()), ()).await;
    backend.set_ready(false);
    assert!(first.await.unwrap_err().may_have_run());
}
