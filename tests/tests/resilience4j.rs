//! Replays recordings of Resilience4j's breaker through the public layer.
//!
//! `KEEL_TRACES=FILE` replays another recording. `recordings/FORMAT.md` gives the format.

use std::collections::HashMap;
use std::path::Path;
use std::time::Duration;

use keel_tests::{Backend, MockAction, MockError, ms, start};
use serde::Deserialize;
use tokio::sync::oneshot;
use tower::Layer;
use tower_keel::breaker::Window;
use tower_keel::{BreakerSettings, CircuitBreakerLayer, ErrorKind};

#[derive(Deserialize)]
struct Scenario {
    name: String,
    config: Config,
    steps: Vec<Step>,
}

#[derive(Deserialize)]
struct Config {
    window: String,
    window_size: u32,
    minimum_calls: u32,
    failure_rate_threshold: f64,
    slow_call_rate_threshold: f64,
    slow_call_duration_ms: u64,
    wait_in_open_ms: u64,
    half_open_calls: u32,
    max_wait_in_half_open_ms: u64,
}

#[derive(Deserialize)]
struct Step {
    #[serde(flatten)]
    op: Op,
    state: String,
    counts: [u64; 4],
    #[serde(default)]
    stale: bool,
}

#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case")]
enum Op {
    Advance { ms: u64 },
    Start { id: u64, admitted: bool },
    Finish { id: u64, outcome: Ending },
    ForceOpen,
    Disable,
    MetricsOnly,
    Reset,
    Close,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ending {
    Success,
    Failure,
    Ignored,
}

impl Config {
    fn settings(&self) -> BreakerSettings {
        BreakerSettings::default()
            .window(match self.window.as_str() {
                "count" => Window::Calls(self.window_size),
                _ => Window::Time(Duration::from_secs(self.window_size.into())),
            })
            .minimum_calls(self.minimum_calls)
            .failure_rate(self.failure_rate_threshold / 100.0)
            .slow_call_rate(self.slow_call_rate_threshold / 100.0)
            .slow_call(ms(self.slow_call_duration_ms))
            .fixed_open_wait(ms(self.wait_in_open_ms))
            .confirm(false)
            .probes(self.half_open_calls)
            .max_half_open(match self.max_wait_in_half_open_ms {
                0 => Duration::MAX,
                wait => ms(wait),
            })
    }
}

#[tokio::test(start_paused = true)]
async fn breaker_matches_recordings() {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let file = std::env::var_os("KEEL_TRACES").unwrap_or("tests/recordings/breaker.jsonl".into());
    let file = workspace.join(file);
    let recording =
        std::fs::read_to_string(&file).unwrap_or_else(|e| panic!("{}: {e}", file.display()));

    let mut steps = 0;
    for scenario in serde_json::Deserializer::from_str(&recording).into_iter() {
        steps += replay(scenario.unwrap()).await;
    }
    assert!(steps > 0, "{} has no steps", file.display());
    println!("{steps} steps agree");
}

/// Returns the number of steps checked: those before the first stale result, which we discard and
/// Resilience4j counts.
async fn replay(Scenario { name, config, steps }: Scenario) -> usize {
    let layer = CircuitBreakerLayer::call().ignore(|error: &MockError| !error.is_transient());
    let layer = layer.with(config.settings()).unwrap();
    let backend =
        Backend::new(async |_, action: oneshot::Receiver<MockAction>| action.await?.run().await);
    let (service, handle) = (layer.layer(backend.clone()), layer.handle());
    let mut in_flight = HashMap::new();

    let mut checked = 0;
    for step in steps.into_iter().take_while(|step| !step.stale) {
        let at = format!("{name}, step {checked}");
        match step.op {
            Op::Advance { ms: millis } => tokio::time::advance(ms(millis)).await,
            Op::Start { id, admitted } => {
                let (calls_before, (finish, action)) = (backend.call_count(), oneshot::channel());
                let call = start(&service, action).await;
                assert_eq!(backend.call_count() > calls_before, admitted, "{at}");
                if admitted {
                    in_flight.insert(id, (finish, call));
                } else {
                    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::CircuitOpen, "{at}");
                }
            }
            Op::Finish { id, outcome } => {
                let (finish, call) = in_flight.remove(&id).expect(&at);
                let action = match outcome {
                    Ending::Success => MockAction::Succeed(0),
                    Ending::Failure => MockAction::Fail(0),
                    Ending::Ignored => MockAction::NotFound(0),
                };
                finish.send(action).unwrap();
                assert_eq!(call.await.is_ok(), action == MockAction::Succeed(0), "{at}");
            }
            Op::ForceOpen => handle.force_open(),
            Op::Disable => handle.disable(),
            Op::MetricsOnly => handle.metrics_only(),
            Op::Reset | Op::Close => handle.close(),
        }
        let actual = handle.counts();
        let counts = [actual.calls, actual.failed, actual.slow, actual.refused];
        assert_eq!((actual.state.as_str(), counts), (step.state.as_str(), step.counts), "{at}");
        checked += 1;
    }
    checked
}
