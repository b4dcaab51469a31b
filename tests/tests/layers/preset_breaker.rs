//! When a preset's breaker opens, how fast it rejects, and when it closes.

use std::ops::Range;
use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use http::Request;
use keel_tests::messages::{HttpBackend, request, response, scripted_backend};
use keel_tests::{Backend, call, ms};
use tokio::time::{Instant, sleep};
use tower_keel::breaker::BreakerState::{Closed, Open};
use tower_keel::{BreakerSettings, BulkheadSettings, Keel};

fn build_post() -> Request<Body> {
    request("POST", "http://backend.test/")
}

/// Answers 503 after `failure_latency` during `outage`, and otherwise 200 after 50 ms.
fn create_backend(outage: Range<Duration>, failure_latency: Duration) -> HttpBackend {
    let start = Instant::now();
    Backend::new(move |_, _: Request<Body>| {
        let is_down = outage.contains(&start.elapsed());
        async move {
            sleep(if is_down { failure_latency } else { ms(50) }).await;
            Ok(response(if is_down { "503" } else { "200" }))
        }
    })
}

#[tokio::test(start_paused = true)]
async fn failures_until_open() {
    let defaults = BreakerSettings::default;
    for (settings, interval, expected) in [
        (defaults(), 10, 101),
        (defaults(), 1000, 10),
        (defaults().failing_for(ms(300)), 10, 31),
        (defaults().failure_rate(0.7), 1000, 20),
        (defaults().failures_in_a_row(3), 0, 3),
        (defaults().failures_in_a_row(50), 1000, 50),
    ] {
        let keel = Keel::http().breaker(settings).build().unwrap();
        let backend = scripted_backend(["503"]).0;
        let client = keel.layer(backend.clone());
        while keel.handle().breaker().state() == Closed && backend.call_count() < 1000 {
            sleep(ms(interval)).await;
            call(&client, build_post()).await.unwrap();
        }
        assert_eq!(backend.call_count(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn fast_failures_before_first_success_stay_closed() {
    let backend: HttpBackend = Backend::new(async |call_index, _| {
        if call_index % 5 == 0 {
            return Ok(response("503"));
        }
        sleep(ms(5000)).await;
        Ok(response("200"))
    });
    let keel = Keel::http().build().unwrap();
    let client = keel.layer(backend);
    for _ in 0..400 {
        tokio::spawn(client.request(build_post()));
        sleep(ms(10)).await;
        assert_eq!(keel.handle().breaker().state(), Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn closed_loop_not_drained() {
    const WORKER_COUNT: u64 = 32;
    for (outage_ms, latency_ms) in [(300, 50), (5000, 50), (60_000, 5000)] {
        let bulkhead = BulkheadSettings::default().adaptive(false);
        let keel = Keel::http().bulkhead(bulkhead).build().unwrap();
        let client = keel.layer(create_backend(ms(1000)..ms(1000 + outage_ms), ms(latency_ms)));
        let end = Instant::now() + ms(2000 + 2 * outage_ms);
        let count_failures = async |_| {
            let mut failure_count = 0;
            while Instant::now() < end && failure_count < 1000 {
                let result = call(&client, build_post()).await;
                failure_count += u64::from(!result.is_ok_and(|response| response.status() == 200));
            }
            failure_count
        };
        let failures: u64 = join_all((0..WORKER_COUNT).map(count_failures)).await.iter().sum();
        let baseline = WORKER_COUNT * outage_ms / latency_ms;
        assert!(failures <= baseline * 115 / 100, "{failures} failures, baseline {baseline}");
    }
}

#[tokio::test(start_paused = true)]
async fn recovery_after_hung_calls() {
    let bulkhead = BulkheadSettings::default().adaptive(false);
    let keel = Keel::http().bulkhead(bulkhead).build().unwrap();
    let client = keel.layer(create_backend(ms(0)..ms(60_000), Duration::from_secs(3600)));
    let send_load = async |call_count| {
        for _ in 0..call_count {
            tokio::spawn(client.request(build_post()));
            sleep(ms(100)).await;
        }
        keel.handle().breaker().state()
    };
    assert_ne!(send_load(600).await, Closed);
    assert_eq!(send_load(60).await, Closed);
    for _ in 0..400 {
        assert_ne!(send_load(1).await, Open, "a probe that timed out late reopened the breaker");
    }
}
