//! Two replicas on one store, with concurrent duplicates of each request.
//!
//! A replica that gets no CPU time for a whole lease loses its claim, and the other replica then
//! correctly takes the key over. So no test here requires a renewal to meet one fixed deadline.

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use http::Response;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use crate::replica::*;
use crate::servers::{postgres_url, redis_url};

const DUPLICATE_COUNT: usize = 100;
/// The duplicates that are resent until they get a final response: two for each replica.
const RETRIED_DUPLICATE_COUNT: usize = 4;
/// Bounds the queue in front of the store, so that a commit stays far below `store_timeout`.
const MAX_CONCURRENT_ORDERS: usize = 4;
/// Longer than any test run, so that no claim expires.
const LONG_LEASE: Duration = Duration::from_secs(3600);
const HANDLER_DELAY: Duration = Duration::from_millis(200);
const RETRY_DELAY: Duration = Duration::from_millis(50);
const ORDER_TIMEOUT: Duration = Duration::from_secs(120);

/// Asserts that the handler runs once for each order while its claim is held.
async fn assert_single_execution(store_url: &str, order_count: u64) {
    let _lock = lock_heavy_tests().await;
    let replicas = Replica::start_pair(store_url, LONG_LEASE).await;
    let ports = replicas.each_ref().map(|replica| replica.port);
    let caller = Caller::new();
    let orders = stream::iter(0..order_count).map(|number| send_duplicates(&caller, ports, number));
    let responses_by_order: Vec<_> = orders.buffered(MAX_CONCURRENT_ORDERS).collect().await;

    let charge_ids = caller.get_charge_ids(ports[0]).await;
    for (number, mut responses) in (0..).zip(responses_by_order) {
        responses.retain(|response| !is_retryable(response));
        for response in &responses {
            assert_eq!(response.status(), 201, "order {number}: {response:?}");
            assert_eq!(get_id(response.body()), charge_ids[&number], "order {number}");
        }
        let original_count = responses.iter().filter(|response| !is_replayed(response)).count();
        assert_eq!(original_count, 1, "order {number}");
    }
    assert_eq!(charge_ids.len() as u64, order_count);
    // On PostgreSQL an execution that was rolled back also consumes an id.
    let id_count = charge_ids.values().max().unwrap() - charge_ids.values().min().unwrap() + 1;
    assert_eq!(id_count, order_count, "the handler ran more than once for an order");
}

/// Sends `DUPLICATE_COUNT` requests for order `number` concurrently, alternating between `ports`.
async fn send_duplicates(caller: &Caller, ports: [u16; 2], number: u64) -> Vec<Response<Value>> {
    // One connection for each order, since a server limits the streams of a connection.
    let caller = caller.clone().with_http2();
    let duplicates = (0..DUPLICATE_COUNT).map(async |index| {
        let port = ports[index % 2];
        if index < RETRIED_DUPLICATE_COUNT {
            send_until_final(&caller, port, number, HANDLER_DELAY).await
        } else {
            caller.send(caller.create_order(port, number, HANDLER_DELAY)).await
        }
    });
    join_all(duplicates).await
}

/// Asserts that a handler keeps its claim for three leases while the other replica gets duplicates.
///
/// The lease doubles after each lost claim. A replica that does not renew loses its claim with every
/// lease, and a replica on a busy machine only with the short ones.
async fn assert_claim_outlasts_lease(store_url: &str) {
    let _lock = lock_heavy_tests().await;
    // Three times the longest lease is below `handler_timeout`.
    for lease in [500, 1000, 2000, 4000, 8000, 16_000].map(Duration::from_millis) {
        let replicas = Replica::start_pair(store_url, lease).await;
        let ports = replicas.each_ref().map(|replica| replica.port);
        let caller = Caller::new();
        let requests = ports.map(|port| send_until_final(&caller, port, 1, lease * 3));
        let responses = join_all(requests).await;
        // This panics on a duplicate charge, which is an error even after a lost claim.
        let charge_ids = caller.get_charge_ids(ports[0]).await;
        if responses.iter().any(is_claim_lost) {
            println!("the claim was lost with a lease of {lease:?}: {responses:?}");
            continue;
        }
        for response in &responses {
            assert_eq!(response.status(), 201, "{response:?}");
            assert_eq!(get_id(response.body()), charge_ids[&1]);
        }
        assert_eq!(responses.iter().filter(|response| !is_replayed(response)).count(), 1);
        return;
    }
    panic!("the claim was lost with every lease");
}

/// Resends order `number` to `port` until the response is not retryable.
async fn send_until_final(
    caller: &Caller,
    port: u16,
    number: u64,
    handler_delay: Duration,
) -> Response<Value> {
    let attempts = async {
        loop {
            let response = caller.send(caller.create_order(port, number, handler_delay)).await;
            if !is_retryable(&response) {
                return response;
            }
            sleep(RETRY_DELAY).await;
        }
    };
    timeout(ORDER_TIMEOUT, attempts)
        .await
        .unwrap_or_else(|_| panic!("order {number} got no final response within {ORDER_TIMEOUT:?}"))
}

fn is_retryable(response: &Response<Value>) -> bool {
    matches!(response.status().as_u16(), 409 | 503) && !is_claim_lost(response)
}

/// After a lost claim a transactional owner cannot commit. On Redis the duplicate is rejected.
fn is_claim_lost(response: &Response<Value>) -> bool {
    is_outcome_unknown(response) || response.body().to_string().contains("commit_unconfirmed")
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_single_execution() {
    let (store_url, _directory) = create_sqlite_url();
    assert_single_execution(&store_url, 10).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_single_execution() {
    assert_single_execution(&postgres_url().await, 100).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis: use tests/run"]
async fn redis_single_execution() {
    assert_single_execution(&redis_url(), 100).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_claim_outlasts_lease() {
    let (store_url, _directory) = create_sqlite_url();
    assert_claim_outlasts_lease(&store_url).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_claim_outlasts_lease() {
    assert_claim_outlasts_lease(&postgres_url().await).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis: use tests/run"]
async fn redis_claim_outlasts_lease() {
    assert_claim_outlasts_lease(&redis_url()).await;
}
