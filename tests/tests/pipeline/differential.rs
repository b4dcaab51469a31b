//! Seeded random scripts give the same results through a preset and through its single layers.

use std::collections::BTreeSet;
use std::time::Duration;

use keel_tests::{Backend, MockAction, MockError, call, ms};
use tower::limit::ConcurrencyLimit;
use tower::{BoxError, Layer};
use tower_keel::breaker::{BreakerSnapshot, Window};
use tower_keel::preset::{ClientBuilder, ClientSnapshot};
use tower_keel::{
    BreakerSettings, BulkheadLayer, BulkheadSettings, CircuitBreakerLayer, Keel, RetryLayer,
    RetrySettings, TimeoutLayer,
};

use crate::script::{AttemptLog, CallRecord, ScriptedCall, generate_script, run_script, send_http};

const SEED_COUNT: u64 = 100;
// Durations are long beside the timer's 1 ms, so that unrelated events do not coincide.
const DEADLINE: Duration = ms(90_001);
const ATTEMPT_TIMEOUT: Duration = ms(40_009);
const QUEUE_WAIT: Duration = ms(25_013);
const LIMIT: u32 = 3;
const QUEUE_LENGTH: u32 = 2;

fn create_retry_settings() -> RetrySettings {
    RetrySettings::default().backoff(ms(3001)).jitter(false).resend_stragglers(false)
}

/// Sets every field for which a preset has another default than the layer.
fn create_breaker_settings() -> BreakerSettings {
    BreakerSettings::default()
        .window(Window::Calls(8))
        .minimum_calls(5)
        .failure_rate(0.6)
        .fixed_open_wait(ms(30_011))
        .per_route(false)
        .failures_in_a_row(0)
        .close_early(false)
        .confirm(true)
}

fn configure_preset<P>(
    builder: ClientBuilder<P>,
    retry: RetrySettings,
    queue_length: u32,
) -> ClientBuilder<P> {
    let bulkhead = BulkheadSettings::default().adaptive(false).limit(LIMIT);
    builder
        .deadline(DEADLINE)
        .attempt_timeout(ATTEMPT_TIMEOUT)
        .retry(retry)
        .breaker(create_breaker_settings())
        .bulkhead(bulkhead.queue(queue_length).queue_wait(QUEUE_WAIT))
}

/// Compares the runs of each seed, and collects the outcomes that they covered.
#[derive(Default)]
struct Comparison {
    outcomes: BTreeSet<String>,
}

impl Comparison {
    fn compare_calls(&mut self, seed: u64, actual: Vec<CallRecord>, expected: Vec<CallRecord>) {
        let mut pairs: Vec<_> = actual.into_iter().zip(expected).enumerate().collect();
        pairs.sort_by_key(|(_, (actual, expected))| actual.end_time.min(expected.end_time));
        for (index, (actual, expected)) in pairs {
            assert_eq!(actual, expected, "seed {seed}, call {index}");
            self.outcomes.insert(actual.outcome);
        }
    }

    fn assert_coverage(&self, failure: &str) {
        let timeouts = ["Timeout(Attempt)", "Timeout(Deadline)"];
        let others = ["200", "404", failure, "cancelled", "CircuitOpen", "BulkheadFull"];
        for outcome in timeouts.into_iter().chain(others) {
            assert!(self.outcomes.contains(outcome), "no {outcome} in {:?}", self.outcomes);
        }
    }
}

fn compare_state(
    seed: u64,
    snapshot: ClientSnapshot,
    breaker: BreakerSnapshot,
    balance: Option<f64>,
) {
    let actual_breaker = BreakerSnapshot::clone(snapshot.breakers.last().unwrap());
    let get_counts = |it: BreakerSnapshot| (it.state, it.calls, it.failed, it.slow, it.refused);
    assert_eq!(get_counts(actual_breaker), get_counts(breaker), "seed {seed}");
    assert_eq!(snapshot.budgets.last().unwrap().balance, balance, "seed {seed}");
    for bulkhead in snapshot.bulkheads {
        assert_eq!((bulkhead.in_flight, bulkhead.queued), (0, 0), "seed {seed}");
    }
}

/// `client_limit` is the concurrency at which the client's `poll_ready` is pending.
async fn compare_http(
    retry_settings: RetrySettings,
    client_limit: usize,
    queue_length: u32,
) -> Comparison {
    let mut comparison = Comparison::default();
    for seed in 0..SEED_COUNT {
        let script = generate_script(seed);

        let log = AttemptLog::new();
        let preset =
            configure_preset(Keel::http(), retry_settings.clone(), queue_length).build().unwrap();
        let client = preset.layer(ConcurrencyLimit::new(log.create_http_backend(), client_limit));
        let actual = run_script(&script, &log, async |it| send_http(&client, it).await).await;
        let snapshot = preset.handle().snapshot();

        let log = AttemptLog::new();
        let retry = RetryLayer::http().with(retry_settings.clone()).unwrap();
        let breaker = CircuitBreakerLayer::http().with(create_breaker_settings()).unwrap();
        let layers = (
            TimeoutLayer::http(DEADLINE).whole_call(),
            &retry,
            &breaker,
            TimeoutLayer::http(ATTEMPT_TIMEOUT),
            BulkheadLayer::http(LIMIT).queue(queue_length, QUEUE_WAIT),
        );
        let client = layers.layer(ConcurrencyLimit::new(log.create_http_backend(), client_limit));
        let expected = run_script(&script, &log, async |it| send_http(&client, it).await).await;

        comparison.compare_calls(seed, actual, expected);
        compare_state(seed, snapshot, breaker.handle().counts(), retry.budget().balance());
    }
    comparison
}

#[tokio::test(start_paused = true)]
async fn http_preset_matches_layers() {
    compare_http(create_retry_settings(), 1000, QUEUE_LENGTH).await.assert_coverage("503");
}

#[tokio::test(start_paused = true)]
async fn hedged_http_preset_matches_layers() {
    let settings = create_retry_settings().hedge_after(ms(15_013));
    // No queue: only a preset can see that a hedge is still queued, and cancel and refund it.
    compare_http(settings, 1000, 0).await.assert_coverage("503");
}

#[tokio::test(start_paused = true)]
async fn http_preset_matches_layers_under_backpressure() {
    compare_http(create_retry_settings(), LIMIT as usize + 1, QUEUE_LENGTH)
        .await
        .assert_coverage("503");
}

#[tokio::test(start_paused = true)]
async fn call_preset_matches_layers() {
    let mut comparison = Comparison::default();
    for seed in 0..SEED_COUNT {
        let script = generate_script(seed);

        let log = AttemptLog::new();
        let builder = Keel::call(|error: &BoxError| {
            error.downcast_ref().is_some_and(MockError::is_transient)
        });
        let preset =
            configure_preset(builder, create_retry_settings(), QUEUE_LENGTH).build().unwrap();
        let send = async |scripted: ScriptedCall| {
            let run_attempt = async || log.record_attempt(scripted).run().await;
            let result = if scripted.is_repeatable {
                preset.repeatable(run_attempt).await
            } else {
                preset.once(run_attempt()).await
            };
            match result {
                Err(error) if error.find() == Some(&MockError::NotFound) => Ok(404),
                result => result.map(|()| 200),
            }
        };
        let actual = run_script(&script, &log, send).await;
        let snapshot = preset.handle().snapshot();

        let log = AttemptLog::new();
        let retry = RetryLayer::when(MockError::is_transient)
            .repeatable(|scripted: &ScriptedCall| scripted.is_repeatable)
            .with(create_retry_settings())
            .unwrap();
        let breaker = CircuitBreakerLayer::when(MockError::is_transient);
        let breaker = breaker.with(create_breaker_settings()).unwrap();
        let layers = (
            TimeoutLayer::call(DEADLINE).whole_call(),
            &retry,
            &breaker,
            TimeoutLayer::call(ATTEMPT_TIMEOUT),
            BulkheadLayer::call(LIMIT).queue(QUEUE_LENGTH, QUEUE_WAIT),
        );
        let backend_log = log.clone();
        // The preset classifies a permanent error as a response, which a plain bulkhead cannot do.
        let service = layers.layer(Backend::new(move |_, scripted| {
            let action = backend_log.record_attempt(scripted);
            async move {
                match action.run().await {
                    Err(_) if matches!(action, MockAction::NotFound(_)) => Ok(404),
                    result => result.map(|()| 200),
                }
            }
        }));
        let send = async |scripted| call(&service, scripted).await;
        let expected = run_script(&script, &log, send).await;

        comparison.compare_calls(seed, actual, expected);
        compare_state(seed, snapshot, breaker.handle().counts(), retry.budget().balance());
    }
    comparison.assert_coverage("Inner");
}
