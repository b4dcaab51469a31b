//! Runs scripts of sqlx operations as transactional handlers. Whatever a script does, its writes
//! commit once with the stored response, or not at all.

use std::collections::BTreeSet;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::task::Poll;

use futures_util::future::BoxFuture;
use http::StatusCode;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, Connection, Database, Executor, PgPool, Postgres, Row, Sqlite};
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::{SqlStore, Transaction};

use crate::support::*;

const RANDOM_SCRIPT_COUNT: u64 = 200;
const MAX_NESTING: usize = 3;

/// One operation of a handler, which ignores its error and continues.
#[derive(Clone, Debug)]
enum Step {
    Insert,
    /// An insert that is cancelled after this many polls.
    CancelledInsert(usize),
    FailedStatement,
    /// A `begin` that is cancelled after this many polls.
    CancelledBegin(usize),
    /// A `begin_with`, which sqlx rejects inside a transaction.
    RejectedBegin,
    Savepoint(Vec<Step>, SavepointEnd),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum SavepointEnd {
    Commit,
    Rollback,
    Drop,
    Leak,
    CancelledCommit(usize),
    CancelledRollback(usize),
}

fn generate_steps(rng: &mut StdRng, nesting: usize) -> Vec<Step> {
    (0..rng.random_range(1..6)).map(|_| generate_step(rng, nesting)).collect()
}

fn generate_step(rng: &mut StdRng, nesting: usize) -> Step {
    let poll_count = rng.random_range(0..3);
    match rng.random_range(0..20) {
        0 => Step::CancelledInsert(poll_count),
        1 => Step::FailedStatement,
        2 | 3 => Step::CancelledBegin(poll_count),
        4 => Step::RejectedBegin,
        5..11 if nesting < MAX_NESTING => {
            let end = match rng.random_range(0..10) {
                0 => SavepointEnd::Leak,
                1 => SavepointEnd::CancelledCommit(poll_count),
                2 => SavepointEnd::CancelledRollback(poll_count),
                3 | 4 => SavepointEnd::Rollback,
                5 => SavepointEnd::Drop,
                _ => SavepointEnd::Commit,
            };
            Step::Savepoint(generate_steps(rng, nesting + 1), end)
        }
        _ => Step::Insert,
    }
}

/// What sqlx reported to one run of a handler.
#[derive(Debug, Default)]
struct RunLog {
    last_row: i32,
    /// Rows whose insert succeeded, as did the commit of each enclosing savepoint.
    confirmed_rows: Vec<i32>,
    /// Rows of savepoints that were rolled back or dropped.
    discarded_rows: Vec<i32>,
    has_fault: bool,
    has_leak: bool,
    has_failed_begin: bool,
    has_cancelled_commit: bool,
}

impl RunLog {
    /// In these two cases sqlx rolls back to the wrong savepoint and its depth is still correct.
    fn has_undetectable_rollback(&self) -> bool {
        self.has_cancelled_commit || self.has_leak && self.has_failed_begin
    }
}

/// Returns `None` if `future` is still pending after `poll_count` polls.
async fn cancel_after<F: Future>(mut poll_count: usize, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| {
        if poll_count == 0 {
            return Poll::Ready(None);
        }
        poll_count -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if poll_count > 0 => Poll::Pending,
            Poll::Pending => Poll::Ready(None),
            Poll::Ready(output) => Poll::Ready(Some(output)),
        }
    })
    .await
}

/// Holds one borrow of the connection for all of `steps`, as a handler's helper function does.
fn run_steps<'a, DB: Database>(
    connection: &'a mut DB::Connection,
    steps: &'a [Step],
    log: &'a mut RunLog,
) -> BoxFuture<'a, ()>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    Box::pin(async move {
        for step in steps {
            log.has_fault |= !matches!(step, Step::Insert | Step::Savepoint(..));
            match step {
                Step::Insert => insert_row::<DB>(connection, usize::MAX, log).await,
                Step::CancelledInsert(polls) => insert_row::<DB>(connection, *polls, log).await,
                Step::FailedStatement => {
                    assert!(connection.execute("INSERT INTO writes VALUES (NULL)").await.is_err());
                }
                Step::CancelledBegin(polls) => {
                    log.has_failed_begin = true;
                    cancel_after(*polls, connection.begin()).await;
                }
                Step::RejectedBegin => {
                    log.has_failed_begin = true;
                    let _ignored = connection.begin_with("BEGIN").await;
                }
                Step::Savepoint(steps, end) => {
                    run_savepoint::<DB>(connection, steps, *end, log).await;
                }
            }
        }
    })
}

async fn insert_row<DB: Database>(connection: &mut DB::Connection, polls: usize, log: &mut RunLog)
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    log.last_row += 1;
    let insert = AssertSqlSafe(format!("INSERT INTO writes VALUES ({})", log.last_row));
    if let Some(Ok(_)) = cancel_after(polls, connection.execute(insert)).await {
        log.confirmed_rows.push(log.last_row);
    }
}

async fn run_savepoint<DB: Database>(
    connection: &mut DB::Connection,
    steps: &[Step],
    end: SavepointEnd,
    log: &mut RunLog,
) where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
{
    let Ok(mut savepoint) = connection.begin().await else {
        log.has_failed_begin = true;
        return;
    };
    let outer_row_count = log.confirmed_rows.len();
    run_steps::<DB>(&mut savepoint, steps, log).await;
    let rows = log.confirmed_rows.split_off(outer_row_count);
    match end {
        SavepointEnd::Commit => {
            if savepoint.commit().await.is_ok() {
                log.confirmed_rows.extend(rows);
            }
        }
        SavepointEnd::Rollback => {
            let _ignored = savepoint.rollback().await;
            log.discarded_rows.extend(rows);
        }
        SavepointEnd::Drop => log.discarded_rows.extend(rows),
        SavepointEnd::Leak => {
            log.has_fault = true;
            log.has_leak = true;
            std::mem::forget(savepoint);
        }
        SavepointEnd::CancelledCommit(polls) => {
            log.has_fault = true;
            log.has_cancelled_commit = true;
            cancel_after(polls, savepoint.commit()).await;
        }
        SavepointEnd::CancelledRollback(polls) => {
            log.has_fault = true;
            cancel_after(polls, savepoint.rollback()).await;
            log.discarded_rows.extend(rows);
        }
    }
}

macro_rules! test_database {
    ($module:ident, $open:ident, $database:ty, $(#[$needs:meta])?) => {
        mod $module {
            use super::Step::*;
            use super::*;

            async fn open_store() -> (SqlStore<$database>, impl Sized) {
                let (store, directory) = crate::stores::$open().await;
                store.pool().execute("CREATE TABLE writes (id INTEGER NOT NULL)").await.unwrap();
                (store, directory)
            }

            /// Sends `key` up to three times to a handler that runs `steps` and returns `status`.
            pub async fn check_script(store: &SqlStore<$database>, key: &str, steps: Vec<Step>, status: StatusCode) {
                let script = format!("script {key}: {steps:?}");
                let latest_log = Arc::new(Mutex::new(RunLog::default()));
                let handler_log = latest_log.clone();
                let layer = IdempotencyLayer::transactional(store.clone(), scope_by_caller());
                let app = App::new(layer, move |_, request| {
                    let steps = steps.clone();
                    let handler_log = handler_log.clone();
                    let mut transaction = Transaction::<$database>::take(request.extensions()).unwrap();
                    async move {
                        let mut log = RunLog::default();
                        run_steps::<$database>(&mut transaction, &steps, &mut log).await;
                        *handler_log.lock().unwrap() = log;
                        status
                    }
                });
                for _ in 0..3 {
                    let response = app.send(build_keyed_request(key)).await;
                    let log = std::mem::take(&mut *latest_log.lock().unwrap());
                    // A write waits for SQLite's lock, so it also detects a transaction left open.
                    let rows = store.pool().fetch_all("DELETE FROM writes RETURNING id").await.expect(&script);
                    let rows: Vec<i32> = rows.iter().map(|row| row.get(0)).collect();
                    let context = format!("{script}, {response:?}, rows {rows:?}, {log:?}");
                    assert!(response.status == status || response.status == 503 && log.has_fault, "{context}");
                    if response.status != StatusCode::CREATED {
                        assert!(rows.is_empty(), "{context}");
                        continue;
                    }
                    assert_eq!(rows.len(), BTreeSet::from_iter(&rows).len(), "{context}");
                    if !log.has_undetectable_rollback() {
                        assert!(log.confirmed_rows.iter().all(|row| rows.contains(row)), "{context}");
                        assert!(!log.discarded_rows.iter().any(|row| rows.contains(row)), "{context}");
                    }
                    assert!(app.send(build_keyed_request(key)).await.is_replayed(), "{context}");
                    return;
                }
            }

            async fn check_steps(steps: Vec<Step>) {
                let (store, _directory) = open_store().await;
                check_script(&store, "faulty", steps, StatusCode::CREATED).await;
                check_script(&store, "next", vec![Insert], StatusCode::CREATED).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn cancelled_begin() {
                check_steps(vec![Insert, CancelledBegin(1), Insert]).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn begin_after_failed_statement() {
                let savepoint = Savepoint(vec![Insert], SavepointEnd::Commit);
                check_steps(vec![Insert, FailedStatement, savepoint, Insert, Insert, Insert]).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn leaked_savepoint() {
                check_steps(vec![Insert, Savepoint(vec![Insert], SavepointEnd::Leak)]).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn repeated_cancelled_begins() {
                check_steps(vec![vec![CancelledBegin(1), Insert]; 20].concat()).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn repeated_commits_after_cancelled_begins() {
                let savepoint = Savepoint(vec![Insert, CancelledBegin(1), Insert], SavepointEnd::Commit);
                check_steps(vec![vec![savepoint, Insert]; 20].concat()).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn random_scripts() {
                let (store, _directory) = open_store().await;
                for seed in 0..RANDOM_SCRIPT_COUNT {
                    let mut rng = StdRng::seed_from_u64(seed);
                    let steps = generate_steps(&mut rng, 0);
                    let status = match rng.random_range(0..8) {
                        0 => StatusCode::CONFLICT,
                        1 => StatusCode::INTERNAL_SERVER_ERROR,
                        _ => StatusCode::CREATED,
                    };
                    check_script(&store, &seed.to_string(), steps, status).await;
                }
            }
        }
    };
}

test_database!(sqlite, open_sqlite, Sqlite,);
test_database!(postgres, open_postgres, Postgres, #[ignore = "needs PostgreSQL: use tests/run"]);

#[tokio::test]
#[ignore = "needs PgBouncer: use tests/run"]
async fn pgbouncer_repeated_cancelled_begins() {
    let pooler = crate::servers::Server::pgbouncer("transaction").await;
    let options: PgConnectOptions = pooler.url.parse().unwrap();
    let pool = PgPool::connect_with(options.statement_cache_capacity(0)).await.unwrap();
    pool.execute("CREATE TABLE writes (id INTEGER NOT NULL)").await.unwrap();
    let store = crate::stores::open_postgres_on(pool).await;
    let steps = vec![vec![Step::CancelledBegin(1), Step::Insert]; 20].concat();
    postgres::check_script(&store, "faulty", steps, StatusCode::CREATED).await;
    postgres::check_script(&store, "next", vec![Step::Insert], StatusCode::CREATED).await;
}
