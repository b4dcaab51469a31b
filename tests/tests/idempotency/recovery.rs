//! Once a store has recovered, requests succeed within `store_timeout` and a second.

use std::collections::HashSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::Request;
use futures_util::future::join_all;
use http::StatusCode;
use sqlx::postgres::PgPoolOptions;
use sqlx::sqlite::SqlitePoolOptions;
use sqlx::{Connection, Executor, PgConnection, PgPool, Postgres};
use tokio::time::sleep;
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::{IdempotencySettings, RedisStore, SqliteStore, Transaction};

use crate::proxy::{Fault, FaultProxy};
use crate::servers::{Server, postgres_url, redis_url, unique_name, wait_until};
use crate::stores::{open_postgres_on, open_sqlite, run_command};
use crate::support::*;

const STORE_TIMEOUT: Duration = SECOND;

/// Responds with 500 if it runs a second time for a key, except where the first run was rolled back.
fn build_app(layer: IdempotencyLayer) -> App {
    let layer = layer.with(IdempotencySettings::default().store_timeout(STORE_TIMEOUT)).unwrap();
    let keys = Arc::new(Mutex::new(HashSet::new()));
    App::new(layer, move |_, request: Request| {
        let is_first = keys.lock().unwrap().insert(request.headers()["idempotency-key"].clone());
        async move {
            match Transaction::<Postgres>::take(request.extensions()) {
                Some(mut transaction) => match transaction.execute("SELECT pg_sleep(0.02)").await {
                    Ok(_) => StatusCode::CREATED,
                    Err(_) => StatusCode::SERVICE_UNAVAILABLE,
                },
                None if is_first => StatusCode::CREATED,
                None => StatusCode::INTERNAL_SERVER_ERROR,
            }
        }
    })
}

/// Runs `outage` under load. Then new keys must succeed, and so must every key that was rejected.
async fn assert_recovers_from(app: App, outage: impl Future<Output = ()>) {
    let is_over = AtomicBool::new(false);
    let caller = async |_| {
        let mut rejected_keys = Vec::new();
        while !is_over.load(SeqCst) {
            let key = unique_name();
            let response = app.send(build_keyed_request(&key)).await;
            if response.status != 201 {
                assert_eq!(response.status, 503, "{response:?}");
                rejected_keys.push(key);
            }
            sleep(SECOND / 100).await;
        }
        rejected_keys
    };
    let events = async {
        wait_until("the load is running", async || app.run_count() > 50).await;
        outage.await;
        // More requests than a pool has connections, so that a dead one would be used.
        let all_succeed = async || {
            for _ in 0..20 {
                if app.send(build_keyed_request(&unique_name())).await.status != 201 {
                    return false;
                }
            }
            true
        };
        wait_until("20 new keys in a row succeed", all_succeed).await;
        is_over.store(true, SeqCst);
    };
    let (rejected_keys, ()) = tokio::join!(join_all((0..12).map(caller)), events);
    assert!(!rejected_keys.concat().is_empty(), "the outage had no effect");
    for key in rejected_keys.concat().iter().take(200) {
        let has_run = async || match app.send(build_keyed_request(key)).await {
            response if [409, 503].contains(&response.status.as_u16()) => false,
            response => response.status == 201 || panic!("{response:?}"),
        };
        wait_until("a rejected request has run", has_run).await;
    }
}

async fn inject_fault(proxy: &FaultProxy, fault: Fault) {
    proxy.set_fault(Some(fault));
    sleep(STORE_TIMEOUT * 3 / 2).await;
    proxy.set_fault(None);
}

async fn assert_postgres_recovers(fault: Fault, test_before_acquire: bool, is_transactional: bool) {
    let proxy = FaultProxy::start(&postgres_url().await).await;
    let pool = PgPoolOptions::new()
        .test_before_acquire(test_before_acquire)
        .connect(&proxy.url)
        .await
        .unwrap();
    // Fills the pool, so that there are idle connections to blackhole.
    drop(join_all((0..10).map(|_| pool.acquire())).await);
    let store = open_postgres_on(pool.clone()).await;
    let layer =
        if is_transactional { IdempotencyLayer::transactional } else { IdempotencyLayer::new };
    assert_recovers_from(build_app(layer(store, scope_by_caller())), inject_fault(&proxy, fault))
        .await;
    wait_until("no connection is stuck", async || pool.num_idle() == pool.size() as usize).await;
}

macro_rules! postgres_outages {
    ($($name:ident: $fault:ident, $test_before_acquire:literal, $is_transactional:literal;)*) => {$(
        #[tokio::test]
        #[ignore = "needs PostgreSQL: use tests/run"]
        async fn $name() {
            assert_postgres_recovers(Fault::$fault, $test_before_acquire, $is_transactional).await;
        }
    )*};
}

postgres_outages! {
    postgres_blackhole: Blackhole, true, false;
    postgres_blackhole_without_ping: Blackhole, false, false;
    postgres_blackhole_transactional: Blackhole, false, true;
    postgres_disconnect: Disconnect, false, false;
    postgres_disconnect_transactional: Disconnect, true, true;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn lost_connections_release_transaction_permits() {
    for fault in [Fault::Blackhole, Fault::Moved] {
        let proxy = FaultProxy::start(&postgres_url().await).await;
        let pool =
            PgPoolOptions::new().test_before_acquire(false).connect(&proxy.url).await.unwrap();
        let settings = IdempotencySettings::default().store_timeout(SECOND * 3);
        let layer =
            IdempotencyLayer::transactional(open_postgres_on(pool).await, scope_by_caller())
                .with(settings)
                .unwrap();
        let blocked_app = App::new(layer.clone(), async |_, request| {
            let mut transaction = Transaction::<Postgres>::take(request.extensions()).unwrap();
            transaction.execute("SELECT pg_sleep(20)").await.is_ok().to_string()
        });
        for key in 0..7 {
            blocked_app.start(build_keyed_request(&key.to_string())).await;
        }
        wait_until("every transaction permit is taken", async || blocked_app.run_count() == 7)
            .await;
        sleep(SECOND / 5).await;
        proxy.set_fault(Some(fault));
        sleep(SECOND / 10).await;
        proxy.set_fault(None);

        let app = App::without_latency(layer);
        app.start(build_keyed_request("finds the fault")).await;
        sleep(SECOND * 4).await;
        let response =
            tokio::time::timeout(SECOND * 3 / 2, app.send(build_keyed_request("k"))).await;
        assert_eq!(response.unwrap().status, 201, "{fault:?}");
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_lock_and_auth_failure() {
    let server = Server::postgres().await;
    let mut admin = PgConnection::connect(&server.url).await.unwrap();
    let store = open_postgres_on(PgPool::connect(&server.url).await.unwrap()).await;
    let expire_password = "ALTER ROLE keel VALID UNTIL '2000-01-01'";
    let terminate_sessions = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND datname IS NOT NULL";
    for (steps, end) in [
        (["BEGIN", "LOCK keel_idempotency"], "COMMIT"),
        ([expire_password, terminate_sessions], "ALTER ROLE keel VALID UNTIL 'infinity'"),
    ] {
        assert_recovers_from(
            build_app(IdempotencyLayer::new(store.clone(), scope_by_caller())),
            async {
                for step in steps {
                    admin.execute(step).await.unwrap();
                }
                sleep(STORE_TIMEOUT * 4).await;
                let waiting =
                    admin.fetch_all("SELECT FROM pg_locks WHERE NOT granted").await.unwrap();
                assert!(waiting.len() <= 6, "{} sessions are waiting for a lock", waiting.len());
                admin.execute(end).await.unwrap();
            },
        )
        .await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_failover() {
    let primary = Server::postgres().await;
    let proxy = FaultProxy::start(&primary.url).await;
    let store = open_postgres_on(PgPool::connect(&proxy.url).await.unwrap()).await;
    let standby = primary.standby().await;
    assert_recovers_from(build_app(IdempotencyLayer::new(store, scope_by_caller())), async {
        let mut old = PgConnection::connect(&primary.url).await.unwrap();
        old.execute("ALTER SYSTEM SET default_transaction_read_only = on").await.unwrap();
        old.execute("SELECT pg_reload_conf()").await.unwrap();
        sleep(SECOND / 2).await;
        let caught_up = "SELECT FROM pg_stat_replication WHERE replay_lsn >= pg_current_wal_lsn()";
        wait_until("the standby has caught up", async || {
            old.fetch_all(caught_up).await.unwrap().len() == 1
        })
        .await;
        PgConnection::connect(&standby.url)
            .await
            .unwrap()
            .execute("SELECT pg_promote()")
            .await
            .unwrap();
        proxy.set_target_port(standby.port);
    })
    .await;
}

async fn build_redis_app(url: &str) -> App {
    build_app(IdempotencyLayer::new(RedisStore::connect(url).await.unwrap(), scope_by_caller()))
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_blackhole_and_disconnect() {
    let proxy = FaultProxy::start(&redis_url()).await;
    for fault in [Fault::Blackhole, Fault::Disconnect] {
        assert_recovers_from(build_redis_app(&proxy.url).await, inject_fault(&proxy, fault)).await;
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_failover() {
    let primary = Server::redis("--repl-diskless-sync-delay 0").await;
    let replica = Server::redis(&format!("--replicaof 127.0.0.1 {}", primary.port)).await;
    let has_role =
        async |role| run_command::<String>(&replica, "INFO replication").await.contains(role);
    wait_until("the replica follows", async || has_role("master_link_status:up").await).await;
    let proxy = FaultProxy::start(&primary.url).await;
    assert_recovers_from(build_redis_app(&proxy.url).await, async {
        // This waits for the replica to catch up.
        let () = run_command(&primary, "FAILOVER").await;
        wait_until("the replica is promoted", async || has_role("role:master").await).await;
        sleep(SECOND / 2).await;
        proxy.set_target_port(replica.port);
    })
    .await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_auth_failure_and_oom() {
    let server = Server::redis("").await;
    let () = run_command(&server, "ACL SETUSER shop on >secret ~* +@all").await;
    let url = server.url.replace("//", "//shop:secret@");
    let outages = [
        (&["ACL SETUSER shop off", "CLIENT KILL USER shop"][..], "ACL SETUSER shop on"),
        (&["CONFIG SET maxmemory 1"], "CONFIG SET maxmemory 0"),
    ];
    for (steps, end) in outages {
        assert_recovers_from(build_redis_app(&url).await, async {
            for step in steps {
                let () = run_command(&server, step).await;
            }
            sleep(SECOND).await;
            let () = run_command(&server, end).await;
        })
        .await;
    }
}

#[tokio::test]
async fn sqlite_lock() {
    let (store, _directory) = open_sqlite().await;
    let mut other = store.pool().acquire().await.unwrap();
    assert_recovers_from(build_app(IdempotencyLayer::new(store, scope_by_caller())), async {
        other.execute("BEGIN IMMEDIATE").await.unwrap();
        sleep(STORE_TIMEOUT * 2).await;
        other.execute("COMMIT").await.unwrap();
    })
    .await;
}

#[tokio::test]
async fn sqlite_disk_full() {
    let pool =
        SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await.unwrap();
    let store = SqliteStore::new(pool.clone());
    store.create_schema().await.unwrap();
    let app = build_app(IdempotencyLayer::new(store, scope_by_caller()));
    assert_recovers_from(app.clone(), async {
        pool.execute("PRAGMA max_page_count = 1").await.unwrap();
        let is_full = async || {
            app.send(build_keyed_request(&unique_name()))
                .await
                .body
                .escape_ascii()
                .to_string()
                .contains("store_full")
        };
        wait_until("the disk is full", is_full).await;
        sleep(SECOND / 2).await;
        pool.execute("PRAGMA max_page_count = 100000").await.unwrap();
    })
    .await;
}
