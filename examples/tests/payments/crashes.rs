//! Replicas are killed at random times while a tower-keel client retries.
//!
//! `KEEL_CRASH_ORDERS` sets the order count, and `KEEL_CRASH_SEED` the seed of the crash times.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::Response;
use hyper_util::rt::TokioExecutor;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::Value;
use tokio::time::timeout;
use tower::{ServiceBuilder, ServiceExt};
use tower_keel::{Budget, IdempotencyKeyLayer, RetryLayer, RetrySettings};

use crate::replica::*;
use crate::servers::{postgres_url, redis_url};

const LEASE: Duration = Duration::from_millis(500);

fn read_env_number(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Checks that no order is charged twice and each confirmed one is charged. Returns the final
/// responses of the unconfirmed orders.
async fn run_with_crashes(store: &str, max_delay_ms: u64) -> Vec<Response<Value>> {
    let _lock = lock_heavy_tests().await;
    let orders = read_env_number("KEEL_CRASH_ORDERS", 2000);
    let seed = read_env_number("KEEL_CRASH_SEED", 1);
    let mut rng = StdRng::seed_from_u64(seed);
    let mut replicas = Replica::start_pair(store, LEASE).await;
    let caller = Caller::new();
    let ports = replicas.each_ref().map(|replica| replica.port);
    // Like a load balancer, it sends each attempt to the next replica.
    let attempts = AtomicUsize::new(0);
    let balance = std::sync::Arc::new(move |mut request: http::Request<_>| {
        let port = ports[attempts.fetch_add(1, Ordering::Relaxed) % 2];
        *request.uri_mut() = format!("http://127.0.0.1:{port}/charges").parse().unwrap();
        request
    });
    let retry_settings = RetrySettings::default()
        .attempts(200)
        .backoff(Duration::from_millis(20))
        .max_wait(Duration::from_secs(1));
    let transport = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http();
    let client = ServiceBuilder::new()
        .layer(IdempotencyKeyLayer::http())
        .layer(RetryLayer::http().with(retry_settings).unwrap().paid_by(&Budget::unlimited()))
        .map_request(move |request| balance(request))
        .service(transport);

    let delays: Vec<_> = (0..orders).map(|_| rng.random_range(0..=max_delay_ms)).collect();
    let responses = stream::iter((0..).zip(delays)).map(async |(number, delay)| {
        let order = caller.create_order(ports[0], number, Duration::from_millis(delay));
        let response = client.clone().oneshot(order).await.unwrap();
        (number, read_response(response).await.unwrap())
    });
    let mut responses = pin!(responses.buffer_unordered(32).collect::<Vec<_>>());

    let mut kill_count = 0;
    let responses = loop {
        let wait = rng.random_range(50..500);
        let replica_index = rng.random_range(0..2);
        if let Ok(responses) = timeout(Duration::from_millis(wait), &mut responses).await {
            break responses;
        }
        replicas[replica_index].restart().await;
        kill_count += 1;
    };

    let charges =
        Caller { http: create_http_client(), ..caller.clone() }.get_charge_ids(ports[0]).await;
    let (confirmed, unconfirmed): (Vec<_>, Vec<_>) =
        responses.into_iter().partition(|(_, response)| response.status() == 201);
    for (number, response) in &confirmed {
        assert_eq!(
            charges.get(number),
            Some(&get_id(response.body())),
            "order {number}, seed {seed}"
        );
    }
    println!(
        "{kill_count} kills, {} of {orders} confirmed, {} charged",
        confirmed.len(),
        charges.len()
    );
    assert!(kill_count >= 2, "the orders finished before the crashes began");
    unconfirmed.into_iter().map(|(_, response)| response).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_exactly_once() {
    let (store, _directory) = create_sqlite_url();
    let unconfirmed = run_with_crashes(&store, 1).await;
    assert!(unconfirmed.is_empty(), "{unconfirmed:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_exactly_once() {
    let unconfirmed = run_with_crashes(&postgres_url().await, 40).await;
    assert!(unconfirmed.is_empty(), "{unconfirmed:?}");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis: use tests/run"]
async fn redis_at_most_once() {
    let unconfirmed = run_with_crashes(&redis_url(), 40).await;
    assert!(!unconfirmed.is_empty(), "no crash hit a running handler");
    assert!(unconfirmed.iter().all(is_outcome_unknown), "{unconfirmed:?}");
}
