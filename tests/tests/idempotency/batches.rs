//! Concurrent requests share a commit, and fail independently.

use futures_util::future::join_all;
use sqlx::{Executor, Sqlite};
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::Transaction;
use tower_keel::idempotency::store::Store;

use crate::servers::wait_until;
use crate::stores::{open_postgres, open_sqlite};
use crate::support::*;

/// The database rejects a large response, which one request in a hundred has.
async fn assert_rejected_record_fails_alone(store: impl Store + Clone) {
    let replica = || {
        App::new(IdempotencyLayer::new(store.clone(), scope_by_caller()), async |_, request| {
            vec![0_u8; if request.headers()["idempotency-key"] == "50" { 9000 } else { 1 }]
        })
    };
    let keys: Vec<_> = (0..100).map(|key| key.to_string()).collect();
    for (app, is_repeat) in [(replica(), false), (replica(), true)] {
        for (key, response) in keys
            .iter()
            .zip(join_all(keys.iter().map(|key| app.send(build_keyed_request(key)))).await)
        {
            assert_eq!(response.status, if is_repeat && key == "50" { 409 } else { 200 }, "{key}");
        }
        assert_eq!(app.run_count(), if is_repeat { 0 } else { 100 });
    }
}

#[tokio::test]
async fn sqlite_rejected_record_fails_alone() {
    let (store, _directory) = open_sqlite().await;
    let rule =
        "CREATE TRIGGER small BEFORE UPDATE ON keel_idempotency WHEN length(new.outcome) > 5000
                BEGIN SELECT raise(ABORT, 'too large'); END";
    store.pool().execute(rule).await.unwrap();
    assert_rejected_record_fails_alone(store).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_rejected_record_fails_alone() {
    let (store, ()) = open_postgres().await;
    store
        .pool()
        .execute("ALTER TABLE keel_idempotency ADD CHECK (length(outcome) < 5000)")
        .await
        .unwrap();
    assert_rejected_record_fails_alone(store).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn batch_skips_locked_record() {
    let (store, ()) = open_postgres().await;
    let app = App::with_latency(SECOND, IdempotencyLayer::new(store.clone(), scope_by_caller()));
    let locked = app.start(build_keyed_request("locked")).await;
    wait_until("its handler runs", async || app.run_count() == 1).await;
    let mut lock = store.pool().begin().await.unwrap();
    lock.execute("SELECT FROM keel_idempotency FOR UPDATE").await.unwrap();

    let keys: Vec<_> = (0..200).map(|key| key.to_string()).collect();
    for is_repeat in [false, true] {
        for response in join_all(keys.iter().map(|key| app.send(build_keyed_request(key)))).await {
            assert_eq!((response.status.as_u16(), response.is_replayed()), (201, is_repeat));
        }
    }
    let commits = lock.fetch_all("SELECT DISTINCT xmin::text FROM keel_idempotency").await.unwrap();
    assert!(commits.len() < 100, "{}", commits.len());
    lock.commit().await.unwrap();
    locked.await.unwrap().assert_ran(1);
    wait_until("it is recorded", async || {
        app.send(build_keyed_request("locked")).await.is_replayed()
    })
    .await;
}

#[tokio::test]
async fn transactions_are_fair_between_scopes() {
    let (store, _directory) = open_sqlite().await;
    let app =
        App::with_latency(SECOND / 50, IdempotencyLayer::transactional(store, scope_by_caller()));
    let busy = join_all(
        (0..100).map(async |key| app.start(build_request_from("busy", &key.to_string())).await),
    )
    .await;
    let before = app.run_count();
    assert_eq!(app.send(build_request_from("quiet", "k")).await.status, 201);
    assert!(app.run_count() < before + 8 && before < 80, "{before} then {}", app.run_count());
    for request in busy {
        request.abort();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn batch_skips_locked_expired_record() {
    let (store, ()) = open_postgres().await;
    let app = App::without_latency(IdempotencyLayer::new(store.clone(), scope_by_caller()));
    // The first request starts a sweep, which may remove the record before it is locked.
    let lock = loop {
        let run_count = app.run_count();
        app.send(build_keyed_request("0")).await.assert_ran(run_count + 1);
        store.pool().execute("UPDATE keel_idempotency SET expires = 0").await.unwrap();
        let mut lock = store.pool().begin().await.unwrap();
        if lock.execute("DELETE FROM keel_idempotency").await.unwrap().rows_affected() == 1 {
            break lock;
        }
    };
    let runs_before = app.run_count();
    let unlock = async {
        wait_until("the others have run", async || app.run_count() == runs_before + 20).await;
        lock.rollback().await.unwrap();
    };
    let (responses, ()) = tokio::join!(
        join_all((0..=20).map(|key| app.send(build_keyed_request(&key.to_string())))),
        unlock
    );
    assert!(responses.iter().all(|response| response.status == 201));
}

#[tokio::test]
async fn sqlite_no_autocommit_after_rollback() {
    let (store, _directory) = open_sqlite().await;
    let tables = "CREATE TABLE names (name UNIQUE ON CONFLICT ROLLBACK); INSERT INTO names VALUES (1); CREATE TABLE charges (amount)";
    store.pool().execute(tables).await.unwrap();
    let app = App::new(
        IdempotencyLayer::transactional(store.clone(), scope_by_caller()),
        async |_, request| {
            let mut transaction = Transaction::<Sqlite>::take(request.extensions()).unwrap();
            for statement in ["INSERT INTO names VALUES (1)", "INSERT INTO charges VALUES (120)"] {
                let _ignored = transaction.execute(statement).await;
            }
        },
    );
    app.send(build_keyed_request("k")).await.assert_problem(503, "commit");
    assert!(store.pool().fetch_all("SELECT * FROM charges").await.unwrap().is_empty());
}
