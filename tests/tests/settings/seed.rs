//! `seed_thread_rng` makes a run on the paused clock repeatable.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use keel_tests::ms;
use tokio::time::{Instant, sleep};
use tower::{ServiceExt, service_fn};
use tower_keel::Keel;
use tower_keel::breaker::BreakerState;
use tower_keel::telemetry::Event;

const CALL_COUNT: usize = 400;

/// Returns the time and the URI of each attempt, in a run where every endpoint fails for 2 s.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn record_attempts(seed: u64) -> Vec<(Duration, String)> {
    tower_keel::seed_thread_rng(seed);
    let start = Instant::now();
    let attempts = Arc::new(Mutex::new(Vec::new()));
    let backend_attempts = attempts.clone();
    let backend = service_fn(move |request: Request<_>| {
        let elapsed = start.elapsed();
        let mut attempts = backend_attempts.lock().unwrap();
        attempts.push((elapsed, request.uri().to_string()));
        let is_failure = (ms(500)..ms(2500)).contains(&elapsed) || attempts.len() % 7 == 0;
        let response = Response::builder().status(if is_failure { 503 } else { 200 });
        async move {
            sleep(ms(15)).await;
            Ok::<_, Infallible>(response.body(String::new()).unwrap())
        }
    });
    let has_opened = Arc::new(AtomicBool::new(false));
    let listener_has_opened = has_opened.clone();
    let preset = Keel::http().endpoints(["http://a.test", "http://b.test", "http://c.test"]);
    let preset = preset.listen(move |_, event| {
        if matches!(event, Event::BreakerChanged { to: BreakerState::Open, .. }) {
            listener_has_opened.store(true, Relaxed);
        }
    });
    let client = preset.build().unwrap().layer(backend);

    let mut calls = Vec::new();
    for index in 0..CALL_COUNT {
        let request = Request::get(format!("http://a.test/items/{index}"));
        let call = client.clone().oneshot(request.body(String::new()).unwrap());
        calls.push(tokio::spawn(async move { call.await.is_ok() }));
        sleep(ms(10)).await;
    }
    for call in calls {
        call.await.unwrap();
    }
    assert!(has_opened.load(Relaxed), "the breaker never opened");
    attempts.lock().unwrap().clone()
}

#[test]
fn same_seed_same_attempts() {
    let attempts = record_attempts(1);
    assert!(attempts.iter().any(|(_, uri)| uri.contains("c.test")));
    assert!(attempts.iter().filter(|(_, uri)| uri.ends_with("/items/6")).count() > 1);
    assert_eq!(attempts, record_attempts(1));
    assert_ne!(attempts, record_attempts(2));
}
