//! Fetching and renewing a bearer token.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::body::Body;
use http::Request;
use keel_tests::messages::{HttpBackend, request, response};
use keel_tests::{Backend, call, measure_duration, ms};
use tokio::time::{Instant, sleep};
use tower_keel::preset::HttpService;
use tower_keel::{BearerToken, Keel};

enum FetchResult {
    Token,
    Error,
    Hang,
}

/// An issuer whose tokens are the indexes of its fetches, and a server that checks them.
struct Scenario {
    client: HttpService<HttpBackend>,
    fetch_times: Arc<Mutex<Vec<Instant>>>,
    /// The server rejects every token below this index. `/forbidden` rejects all tokens.
    first_valid_token: Arc<AtomicUsize>,
}

impl Scenario {
    /// `issue` receives the times of all earlier fetches.
    fn new(issue: impl Fn(&[Instant]) -> FetchResult + Send + Sync + 'static) -> Self {
        let fetch_times = Arc::new(Mutex::new(Vec::new()));
        let shared_times = fetch_times.clone();
        let token = BearerToken::new(move || {
            let mut times = shared_times.lock().unwrap();
            let result = issue(&times);
            let index = times.len();
            times.push(Instant::now());
            async move {
                match result {
                    FetchResult::Token => Ok((index.to_string(), Duration::MAX)),
                    FetchResult::Error => Err("the issuer is unavailable".into()),
                    FetchResult::Hang => std::future::pending().await,
                }
            }
        });
        let first_valid_token = Arc::new(AtomicUsize::new(0));
        let first_valid = first_valid_token.clone();
        let backend = Backend::new(move |_, sent: Request<Body>| {
            let header = sent.headers()["authorization"].to_str().unwrap();
            let index: usize = header.strip_prefix("Bearer ").unwrap().parse().unwrap();
            let is_valid = index >= first_valid.load(SeqCst) && sent.uri().path() != "/forbidden";
            async move { Ok(response(if is_valid { "200" } else { "401" })) }
        });
        let token = token.for_origin("http://api.test").retry_unauthorized();
        let client = Keel::http().bearer_token(token).build().unwrap().layer(backend);
        Self { client, fetch_times, first_valid_token }
    }

    /// Returns the status, or `None` for an error.
    async fn post(&self, path: &str) -> Option<u16> {
        let result = call(&self.client, request("POST", &format!("http://api.test{path}"))).await;
        result.ok().map(|response| response.status().as_u16())
    }

    fn count_fetches(&self) -> usize {
        self.fetch_times.lock().unwrap().len()
    }

    fn revoke_tokens(&self) {
        self.first_valid_token.store(self.count_fetches(), SeqCst);
    }
}

#[tokio::test(start_paused = true)]
async fn forbidden_route_keeps_working_token() {
    let scenario = Scenario::new(|times| {
        let recent_count = times.iter().filter(|time| time.elapsed() < ms(60_000)).count();
        if recent_count < 10 { FetchResult::Token } else { FetchResult::Error }
    });
    let mut failure_count = 0;
    for index in 1..=6000 {
        if index % 50 == 0 {
            scenario.post("/forbidden").await;
        } else if scenario.post("/orders").await != Some(200) {
            failure_count += 1;
        }
        sleep(ms(20)).await;
    }
    assert_eq!(failure_count, 0);
    assert!(scenario.count_fetches() <= 4, "{} fetches", scenario.count_fetches());
}

#[tokio::test(start_paused = true)]
async fn failed_renewal_keeps_token() {
    for is_hanging in [false, true] {
        let scenario = Scenario::new(move |times| match times {
            [] => FetchResult::Token,
            _ if is_hanging => FetchResult::Hang,
            _ => FetchResult::Error,
        });
        scenario.post("/orders").await;
        assert_eq!(scenario.post("/forbidden").await, Some(401));
        for _ in 0..100 {
            assert_eq!(scenario.post("/orders").await, Some(200));
            sleep(ms(1000)).await;
        }
        assert_eq!(measure_duration(scenario.post("/orders")).await, (Some(200), Duration::ZERO));
    }
}

#[tokio::test(start_paused = true)]
async fn revoked_token_is_renewed() {
    let scenario = Scenario::new(|_| FetchResult::Token);
    scenario.post("/orders").await;
    for _ in 0..3 {
        scenario.revoke_tokens();
        assert_eq!(scenario.post("/orders").await, Some(200));
        sleep(ms(61_000)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn revocation_after_renewal_is_detected() {
    let scenario = Scenario::new(|_| FetchResult::Token);
    scenario.post("/forbidden").await;
    sleep(ms(10_000)).await;
    assert_eq!(scenario.post("/orders").await, Some(200));
    scenario.revoke_tokens();
    scenario.post("/orders").await;
    scenario.post("/orders").await;
    assert_eq!(scenario.post("/orders").await, Some(200));
}

#[tokio::test(start_paused = true)]
async fn fetch_is_retried() {
    let scenario = Scenario::new(|times| match times.len() {
        0 | 1 => FetchResult::Error,
        _ => FetchResult::Token,
    });
    assert_eq!(scenario.post("/orders").await, Some(200));
    assert_eq!(scenario.count_fetches(), 3);
}

#[tokio::test(start_paused = true)]
async fn fetch_backoff_grows_to_limit() {
    let recovery_time = Instant::now() + ms(120_000);
    let scenario = Scenario::new(move |_| {
        if Instant::now() < recovery_time { FetchResult::Error } else { FetchResult::Token }
    });
    while scenario.post("/orders").await.is_none() {
        sleep(ms(100)).await;
    }
    let times = scenario.fetch_times.lock().unwrap();
    let intervals: Vec<_> = times.array_windows().map(|[start, end]| *end - *start).collect();
    assert!((ms(250)..ms(510)).contains(&intervals[0]), "{intervals:?}");
    let at_limit = ms(5000)..ms(10_200);
    assert!(intervals[5..].iter().all(|interval| at_limit.contains(interval)), "{intervals:?}");
}
