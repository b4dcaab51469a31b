//! The store crashes and restarts under load, while the replica keeps running.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::replica::*;
use crate::servers::{Server, wait_until};

const LEASE: Duration = Duration::from_secs(2);
const HANDLER_DELAY: Duration = Duration::from_millis(100);

/// Returns the count of orders whose stored response is a handler error.
async fn count_failures_after_outage(mut store: Server) -> usize {
    let _lock = lock_heavy_tests().await;
    let mut replica = Replica::start(&store.url, LEASE).await;
    let caller = Caller::new();
    let port = replica.port;
    let orders = Arc::new(AtomicU64::new(1));
    let done = Arc::new(AtomicBool::new(false));
    let workers = [(); 20].map(|()| {
        let caller = caller.clone();
        let orders = orders.clone();
        let done = done.clone();
        tokio::spawn(async move {
            let mut responses = Vec::new();
            while !done.load(SeqCst) {
                let number = orders.fetch_add(1, SeqCst);
                responses.push((number, send_until_final(&caller, port, number).await));
            }
            responses
        })
    });

    wait_until("100 orders have started", async || orders.load(SeqCst) > 100).await;
    store.stop();
    let rejection = caller.send(caller.create_order(port, 0, HANDLER_DELAY)).await;
    assert_eq!(
        (rejection.status().as_u16(), is_replayed(&rejection)),
        (503, false),
        "{rejection:?}"
    );
    sleep(LEASE * 3 / 2).await;
    store.start().await;
    let before = orders.load(SeqCst);
    wait_until("100 more orders have started", async || orders.load(SeqCst) > before + 100).await;
    done.store(true, SeqCst);

    let mut responses: BTreeMap<_, _> =
        join_all(workers).await.into_iter().flat_map(Result::unwrap).collect();
    responses.insert(
        0,
        Some(
            send_until_final(&caller, port, 0)
                .await
                .expect("order 0 was rejected, so it has no stored failure"),
        ),
    );
    // Each order is sent once more, after the store's restart.
    let repeats =
        join_all(responses.keys().map(|&number| send_until_final(&caller, port, number))).await;
    assert!(responses.values().eq(&repeats));

    let charges = caller.get_charge_ids(port).await;
    for (number, id) in &responses {
        assert!(id.is_none() || id.as_ref() == charges.get(number), "order {number}");
    }
    assert_eq!(replica.process.try_wait().unwrap(), None);
    responses.values().filter(|id| id.is_none()).count()
}

/// The charge's id, or `None` for a stored failure.
async fn send_until_final(caller: &Caller, port: u16, number: u64) -> Option<u64> {
    for _ in 0..600 {
        let response = caller.send(caller.create_order(port, number, HANDLER_DELAY)).await;
        match (response.status().as_u16(), is_replayed(&response)) {
            (201, _) => return Some(get_id(response.body())),
            (503, true) => return None,
            (409 | 503, false) => sleep(HANDLER_DELAY).await,
            _ => panic!("order {number}: {response:?}"),
        }
    }
    panic!("order {number} got no final response in 600 attempts");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_restarts() {
    assert_eq!(count_failures_after_outage(Server::postgres().await).await, 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Redis: use tests/run"]
async fn redis_restarts() {
    let server = Server::redis("--appendonly yes --appendfsync always").await;
    // The example's charges are on the same server, so each handler that was running may have failed.
    assert!(count_failures_after_outage(server).await <= 20);
}
