//! Pacing delays only the calls that share a quota.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use axum::body::Body;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::Request;
use keel_tests::messages::{HttpBackend, RequestExt, get, request, response};
use keel_tests::{Backend, call, ms};
use tokio::time::{Instant, sleep};
use tower_keel::{ErrorKind, Keel};

fn signed_request(url: &str, token: &str) -> Request<Body> {
    request("POST", url).with_header("authorization", token)
}

/// Throttles requests that have a `spent` header, with a `retry-after` of one hour.
fn throttling_backend() -> HttpBackend {
    Backend::new(async |_, sent: Request<Body>| {
        Ok(response(if sent.headers().contains_key("spent") {
            "429; retry-after: 3600"
        } else {
            "200"
        }))
    })
}

#[tokio::test(start_paused = true)]
async fn shared_retry_after_delays_all_but_probes() {
    let (keel, backend) = (Keel::http().build().unwrap(), throttling_backend());
    let client = keel.layer(backend.clone());
    let exhausted_quota =
        || signed_request("http://a.test/search", "Bearer secret").with_header("spent", "1");
    let mut rejection = None;
    for _ in 0..200 {
        rejection = call(&client, exhausted_quota()).await.err().or(rejection);
    }
    let rejection = rejection.unwrap();
    assert_eq!(
        (rejection.kind(), rejection.retry_after()),
        (ErrorKind::RateLimited, Some(ms(3_600_000)))
    );
    assert!((20..40).contains(&backend.call_count()), "{}", backend.call_count());
    let snapshot = keel.handle().snapshot();
    assert!(snapshot.pacing.held == 1 && !format!("{snapshot:?} {keel:?}").contains("secret"));

    for (url, token) in [
        ("http://a.test/search", "Bearer other"),
        ("http://a.test/orders", "Bearer secret"),
        ("http://b.test/search", "Bearer secret"),
    ] {
        for _ in 0..5 {
            call(&client, signed_request(url, token)).await.unwrap();
        }
    }
    sleep(ms(1000)).await;
    for _ in 0..20 {
        call(&client, signed_request("http://a.test/search", "Bearer secret")).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn throttled_user_does_not_delay_others() {
    let client = Keel::http().deadline(ms(2000)).build().unwrap().layer(throttling_backend());
    let mut others = Vec::new();
    for _ in 0..2000 {
        tokio::spawn(call(&client, signed_request("/", "shared").with_header("spent", "1")));
        others.push(tokio::spawn(call(&client, signed_request("/", "shared"))));
        sleep(ms(20)).await;
    }
    for other in others {
        other.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn batch_paced_with_few_failures() {
    // 50 calls per second, with a burst of 10.
    let theoretical_arrival_time = Mutex::new(Instant::now());
    let backend = Backend::new(move |_, _: Request<Body>| {
        let mut theoretical_arrival_time = theoretical_arrival_time.lock().unwrap();
        let passes = *theoretical_arrival_time <= Instant::now() + ms(200);
        if passes {
            *theoretical_arrival_time = Instant::now().max(*theoretical_arrival_time) + ms(20);
        }
        async move { Ok((sleep(ms(50)).await, response(if passes { "200" } else { "429" })).1) }
    });
    let client = Keel::http().build().unwrap().layer(backend);
    let calls =
        stream::iter(0..3000).map(|_| call(&client, request("GET", "/"))).buffer_unordered(32);
    let results: Vec<_> = calls.collect().await;
    let lost = results.iter().filter(|result| !result.as_ref().is_ok_and(|r| r.status() == 200));
    assert!(lost.clone().count() < 150, "{}", lost.count());
}

/// Admits one call per `interval` milliseconds, with a burst of 5, and counts throttled calls.
fn rate_limited_backend(interval: u64) -> (HttpBackend, Arc<AtomicUsize>) {
    let (theoretical_arrival_time, throttled) =
        (Mutex::new(Instant::now()), Arc::new(AtomicUsize::new(0)));
    let count = throttled.clone();
    let backend = Backend::new(move |_, _| {
        let (now, mut theoretical_arrival_time) =
            (Instant::now(), theoretical_arrival_time.lock().unwrap());
        let passes = *theoretical_arrival_time <= now + ms(4 * interval);
        if passes {
            *theoretical_arrival_time = now.max(*theoretical_arrival_time) + ms(interval);
        } else {
            count.fetch_add(1, SeqCst);
        }
        async move { Ok((sleep(ms(30)).await, response(if passes { "200" } else { "429" })).1) }
    });
    (backend, throttled)
}

#[tokio::test(start_paused = true)]
async fn workers_converge_on_small_quota() {
    for (interval, workers, idle_millis) in [(200, 2, 200), (1000, 4, 10)] {
        let (backend, throttled) = rate_limited_backend(interval);
        let client = Keel::http().build().unwrap().layer(backend.clone());
        let work = async |_| {
            loop {
                let _ = call(&client, get()).await;
                sleep(ms(idle_millis)).await;
            }
        };
        let counts_after = async |seconds: u64| {
            sleep(ms(1000 * seconds)).await;
            (throttled.load(SeqCst), backend.call_count())
        };
        let (early, late) = tokio::select! {
            _ = join_all((0..workers).map(work)) => unreachable!(),
            counts = async { (counts_after(100).await, counts_after(200).await) } => counts,
        };
        let (throttled, all) = (late.0 - early.0, late.1 - early.1);
        assert!(
            throttled * 100 < all * 18,
            "{throttled} of {all} calls throttled at an interval of {interval} ms"
        );
    }
}
