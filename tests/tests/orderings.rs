//! Every order of the four layers, compared with recordings of Resilience4j.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use keel_tests::{Backend, Events, MockAction, call, measure_duration, ms, start};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::sleep;
use tower::util::BoxCloneService;
use tower::{Layer, ServiceBuilder};
use tower_keel::breaker::{BreakerState, Score, Window};
use tower_keel::retry::{Retryable, Specified};
use tower_keel::rules::Always;
use tower_keel::telemetry::Event;
use tower_keel::{
    BreakerSettings, Budget, BulkheadLayer, CircuitBreakerLayer, Error, ErrorKind, Limit,
    RetryLayer, RetrySettings, TimeoutLayer,
};

type Retries = RetryLayer<Retryable<Always, Specified<fn(&()) -> bool>>>;

fn retry(settings: RetrySettings) -> Retries {
    let always: fn(&()) -> bool = |()| true;
    RetryLayer::call().repeatable(always).paid_by(&Budget::unlimited()).with(settings).unwrap()
}

fn three_attempts() -> Retries {
    retry(RetrySettings::default().fixed_wait(ms(5)))
}

/// Opens for an hour when half of the last `window` calls have failed.
fn breaker_settings(window: u32) -> BreakerSettings {
    let settings = BreakerSettings::default().window(Window::Calls(window)).minimum_calls(window);
    settings.failure_rate(0.5).fixed_open_wait(ms(3_600_000))
}

fn breaker(window: u32) -> CircuitBreakerLayer {
    CircuitBreakerLayer::call().with(breaker_settings(window)).unwrap()
}

#[tokio::test(start_paused = true)]
async fn retry_outside_breaker_opens_after_12_attempts() {
    let run = run(["retry", "breaker", "timeout", "bulkhead"], "always_fails", true).await;
    assert_eq!((run.opened_at_call, run.backend_calls), (Some(4), 12));
}

#[tokio::test(start_paused = true)]
async fn breaker_outside_retry_opens_after_36_attempts() {
    let run = run(["breaker", "retry", "timeout", "bulkhead"], "always_fails", true).await;
    assert_eq!((run.opened_at_call, run.backend_calls), (Some(12), 36));
}

#[tokio::test(start_paused = true)]
async fn breaker_opening_stops_remaining_retries() {
    let backend = Backend::from_actions([MockAction::Fail(0)]);
    let ten_attempts = retry(RetrySettings::default().attempts(10).fixed_wait(ms(1000)));
    let service =
        ServiceBuilder::new().layer(ten_attempts).layer(breaker(2)).service(backend.clone());

    let (result, elapsed) = measure_duration(call(&service, ())).await;

    assert_eq!(result.unwrap_err().kind(), ErrorKind::CircuitOpen);
    assert_eq!((backend.call_count(), elapsed), (2, ms(1000)));
}

#[tokio::test(start_paused = true)]
async fn timeout_and_bulkhead_order() {
    let timeout = TimeoutLayer::call(ms(1000));
    let bulkhead = || BulkheadLayer::call(1).queue(1, ms(5000));
    // The second call waits for 400 ms, and then needs 800 ms.
    let actions = [MockAction::Succeed(400), MockAction::Succeed(800)];

    let outside = (&timeout, bulkhead()).layer(Backend::from_actions(actions));
    let (_, (result, elapsed)) =
        tokio::join!(call(&outside, ()), measure_duration(call(&outside, ())));
    assert_eq!(
        (result.unwrap_err().kind(), elapsed),
        (ErrorKind::Timeout(Limit::Attempt), ms(1000))
    );

    let inside = (bulkhead(), &timeout).layer(Backend::from_actions(actions));
    let (_, (result, elapsed)) =
        tokio::join!(call(&inside, ()), measure_duration(call(&inside, ())));
    assert_eq!((result.is_ok(), elapsed), (true, ms(1200)));
}

#[tokio::test(start_paused = true)]
async fn timeout_and_retry_order() {
    let timeout = TimeoutLayer::call(ms(1000));
    let retry = retry(RetrySettings::default().backoff(ms(500)).jitter(false));

    let outside = (&timeout, &retry).layer(Backend::from_actions([MockAction::Hang]));
    let (result, elapsed) = measure_duration(call(&outside, ())).await;
    assert_eq!((result.unwrap_err().attempts(), elapsed), (1, ms(1000)));

    let inside = (&retry, &timeout).layer(Backend::from_actions([MockAction::Hang]));
    let (result, elapsed) = measure_duration(call(&inside, ())).await;
    assert_eq!((result.unwrap_err().attempts(), elapsed), (3, ms(4500)));
}

#[tokio::test(start_paused = true)]
async fn all_240_recorded_cells_match() {
    let recording: Value =
        serde_json::from_str(include_str!("../recordings/orderings.json")).unwrap();
    let cells = recording["cells"].as_array().unwrap();
    assert_eq!(cells.len(), 240);
    for cell in cells {
        let order = [0, 1, 2, 3].map(|place| cell["order"][place].as_str().unwrap());
        let scenario = cell["scenario"].as_str().unwrap();
        let ignores_full = cell["breaker_ignores_bulkhead_full"].as_bool().unwrap();
        // Our timeout drops the work inside it, where Resilience4j's leaves it running.
        let recorded = cell.get("if_inner_work_never_finishes").unwrap_or(cell);
        assert_eq!(
            run(order, scenario, ignores_full).await,
            Run::deserialize(recorded).unwrap(),
            "{order:?} {scenario}, ignoring a full bulkhead: {ignores_full}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn docs_table_matches_behavior() {
    let rows = include_str!("../../docs/ordering.md").lines().filter(|line| line.contains(" > "));
    let mut checked = 0;
    for row in rows {
        let written = row.split('`').nth(1).unwrap();
        let order: Vec<_> = written.split(" > ").collect();
        let mut expected = format!("| `{written}` |");
        for scenario in ["always_fails", "fails_twice", "too_slow"] {
            let run = run(order.clone().try_into().unwrap(), scenario, true).await;
            let opens = run
                .opened_at_call
                .map_or("never opens".into(), |call| format!("opens on call {call}"));
            expected += &format!(" {} sent, {opens} |", run.backend_calls);
        }
        assert_eq!(row, expected);
        checked += 1;
    }
    assert_eq!(checked, 6);
}

/// The results of 20 sequential calls.
#[derive(Debug, PartialEq, Deserialize)]
struct Run {
    backend_calls: usize,
    breaker_failures: usize,
    breaker_successes: usize,
    breaker_ignored: usize,
    not_permitted: usize,
    bulkhead_rejections: usize,
    retries: usize,
    opened_at_call: Option<usize>,
    final_state: String,
    outcomes: Vec<String>,
}

struct Layers {
    retry: Retries,
    breaker: CircuitBreakerLayer,
    timeout: TimeoutLayer,
    bulkhead: BulkheadLayer,
}

impl Layers {
    /// Each of the 24 orders is a distinct type, with no adapter between the layers.
    fn stack(&self, order: [&str; 4], backend: Backend<(), ()>) -> BoxCloneService<(), (), Error> {
        macro_rules! each_order {
            ([$($placed:ident)*] [] []) => {
                if order == [$(stringify!($placed)),*] {
                    return BoxCloneService::new(($(&self.$placed),*).layer(backend));
                }
            };
            ($placed:tt $passed_over:tt []) => {};
            ([$($placed:ident)*] [$($passed_over:ident)*] [$next:ident $($rest:ident)*]) => {
                each_order!([$($placed)* $next] [] [$($passed_over)* $($rest)*]);
                each_order!([$($placed)*] [$($passed_over)* $next] [$($rest)*]);
            };
        }
        each_order!([] [] [retry breaker timeout bulkhead]);
        panic!("{order:?} is not an order of the four layers")
    }
}

async fn run(order: [&str; 4], scenario: &str, breaker_ignores_bulkhead_full: bool) -> Run {
    let events = Events::default();
    let settings = breaker_settings(12).slow_call(ms(60_000)).slow_call_rate(1.0).probes(10);
    let settings = settings.count_bulkhead_full(!breaker_ignores_bulkhead_full);
    let is_full = scenario == "bulkhead_full";
    let layers = Layers {
        retry: three_attempts().listen(events.listener()),
        breaker: CircuitBreakerLayer::call().with(settings).unwrap().listen(events.listener()),
        timeout: TimeoutLayer::call(ms(100)),
        bulkhead: BulkheadLayer::call(if is_full { 1 } else { 100 }).listen(events.listener()),
    };
    let permit_holder = layers.bulkhead.layer(Backend::from_actions([MockAction::Hang]));
    let _permit = if is_full { Some(start(&permit_holder, ()).await) } else { None };

    let actions = match scenario {
        "always_fails" => [MockAction::Fail(0); 3],
        "fails_twice" => [MockAction::Fail(0), MockAction::Fail(0), MockAction::Succeed(0)],
        "too_slow" => [MockAction::Succeed(600); 3],
        "too_slow_then_fails" => [MockAction::Fail(600); 3],
        "bulkhead_full" => [MockAction::Succeed(0); 3],
        unknown => panic!("no scenario {unknown}"),
    };
    let attempt = Arc::new(AtomicUsize::new(0));
    let counter = attempt.clone();
    let backend = Backend::new(move |_, ()| actions[counter.fetch_add(1, SeqCst)].run());
    let service = layers.stack(order, backend.clone());

    let (mut outcomes, mut opened_at_call) = (Vec::new(), None);
    for number in 1..=20 {
        attempt.store(0, SeqCst);
        outcomes.push(String::from(match call(&service, ()).await.map_err(|error| error.kind()) {
            Ok(()) => "success",
            Err(ErrorKind::Timeout(_)) => "timeout",
            Err(ErrorKind::CircuitOpen) => "not_permitted",
            Err(ErrorKind::BulkheadFull) => "bulkhead_full",
            Err(_) => "backend_error",
        }));
        sleep(ms(2000)).await;
        if layers.breaker.handle().state() == BreakerState::Open {
            opened_at_call.get_or_insert(number);
        }
    }

    let recorded =
        |as_| events.count(|e| matches!(e, Event::BreakerRecorded { score, .. } if score == as_));
    let refused = |by| events.count(|e| matches!(e, Event::Refused { kind, .. } if kind == by));
    Run {
        backend_calls: backend.call_count(),
        breaker_failures: recorded(Score::Failure),
        breaker_successes: recorded(Score::Success),
        breaker_ignored: recorded(Score::Ignored),
        not_permitted: refused(ErrorKind::CircuitOpen),
        bulkhead_rejections: refused(ErrorKind::BulkheadFull),
        retries: events
            .count(|e| matches!(e, Event::Attempted { attempt, .. } if attempt.wait.is_some())),
        opened_at_call,
        final_state: layers.breaker.handle().state().as_str().into(),
        outcomes,
    }
}
