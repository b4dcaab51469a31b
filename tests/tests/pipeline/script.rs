//! Seeded random scripts of concurrent calls, and a runner that records what became of each.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use keel_tests::messages::{HttpBackend, RequestExt, request, response};
use keel_tests::{Backend, MockAction, call, ms};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, timeout};
use tower::Service;
use tower_keel::Error;

const CALL_COUNT: usize = 40;

#[derive(Clone, Copy, Debug)]
pub struct ScriptedCall {
    index: usize,
    start_delay: Duration,
    cancel_after: Duration,
    pub is_repeatable: bool,
    /// What the backend does at each attempt. A hedge may add a fourth.
    actions: [MockAction; 4],
}

pub fn generate_script(seed: u64) -> Vec<ScriptedCall> {
    let mut rng = StdRng::seed_from_u64(seed);
    let failure_rate = rng.random_range(0.1..0.8);
    let script_millis = rng.random_range(200_000..1_500_000);
    let generate_call = |index| ScriptedCall {
        index,
        start_delay: ms(rng.random_range(0..script_millis)),
        cancel_after: ms(if rng.random_bool(0.2) { rng.random_range(1..60_000) } else { 999_999 }),
        is_repeatable: rng.random_bool(0.7),
        actions: std::array::from_fn(|_| generate_action(&mut rng, failure_rate)),
    };
    (0..CALL_COUNT).map(generate_call).collect()
}

fn generate_action(rng: &mut StdRng, failure_rate: f64) -> MockAction {
    let latency_millis = if rng.random_bool(0.2) { 0 } else { rng.random_range(1..30_000) };
    match (rng.random_bool(failure_rate), rng.random_bool(0.25)) {
        (true, true) => MockAction::Hang,
        (true, false) => MockAction::Fail(latency_millis),
        (false, true) => MockAction::NotFound(latency_millis),
        (false, false) => MockAction::Succeed(latency_millis),
    }
}

/// When each call's attempts reached the backend.
#[derive(Clone)]
pub struct AttemptLog {
    start: Instant,
    times_by_call: Arc<Mutex<Vec<Vec<Duration>>>>,
}

impl AttemptLog {
    pub fn new() -> Self {
        let times_by_call = Arc::new(Mutex::new(vec![Vec::new(); CALL_COUNT]));
        Self { start: Instant::now(), times_by_call }
    }

    pub fn record_attempt(&self, scripted: ScriptedCall) -> MockAction {
        let times = &mut self.times_by_call.lock().unwrap()[scripted.index];
        times.push(self.start.elapsed());
        scripted.actions[times.len() - 1]
    }

    pub fn create_http_backend(&self) -> HttpBackend {
        let log = self.clone();
        Backend::new(move |_, sent: Request<Body>| {
            let action = log.record_attempt(*sent.extensions().get().unwrap());
            async move {
                let _ = action.run().await;
                Ok(response(match action {
                    MockAction::Fail(_) => "503",
                    MockAction::NotFound(_) => "404",
                    _ => "200",
                }))
            }
        })
    }
}

#[derive(Debug, PartialEq)]
pub struct CallRecord {
    pub outcome: String,
    may_have_run: bool,
    pub end_time: Duration,
    attempt_times: Vec<Duration>,
}

pub async fn run_script(
    script: &[ScriptedCall],
    log: &AttemptLog,
    send: impl AsyncFn(ScriptedCall) -> Result<u16, Error>,
) -> Vec<CallRecord> {
    let run_call = async |&scripted: &ScriptedCall| {
        sleep(scripted.start_delay).await;
        let (outcome, may_have_run) = match timeout(scripted.cancel_after, send(scripted)).await {
            Ok(Ok(status)) => (status.to_string(), true),
            Ok(Err(error)) => (format!("{:?}", error.kind()), error.may_have_run()),
            Err(_) => ("cancelled".into(), true),
        };
        let attempt_times = log.times_by_call.lock().unwrap()[scripted.index].clone();
        assert!(may_have_run || attempt_times.is_empty(), "reported as unsent: {scripted:?}");
        assert!(scripted.is_repeatable || attempt_times.len() <= 1, "repeated: {scripted:?}");
        CallRecord { outcome, may_have_run, end_time: log.start.elapsed(), attempt_times }
    };
    join_all(script.iter().map(run_call)).await
}

pub async fn send_http<S, R>(client: &S, scripted: ScriptedCall) -> Result<u16, Error>
where
    S: Service<Request<Body>, Response = Response<R>, Error = Error> + Clone,
{
    let method = if scripted.is_repeatable { "GET" } else { "POST" };
    let response = call(client, request(method, "http://a.test/").with(scripted)).await?;
    Ok(response.status().as_u16())
}
