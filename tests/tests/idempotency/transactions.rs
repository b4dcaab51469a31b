//! A handler's writes and its stored response commit together or not at all.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use futures_util::future::join_all;
use http::StatusCode;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{PgPool, Postgres, Sqlite};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::sleep;
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::{
    IdempotencySettings, RequestKey, SqlStore, SqliteStore, Transaction,
};

use crate::servers::{postgres_url, wait_until};
use crate::stores::open_postgres_on;
use crate::support::*;

const TABLES: &str =
    "CREATE TABLE accounts (id INTEGER PRIMARY KEY); INSERT INTO accounts VALUES (1);
    CREATE TABLE charges (account INTEGER REFERENCES accounts DEFERRABLE INITIALLY DEFERRED)";
const CHARGE: &str = "INSERT INTO charges VALUES (1)";
const CHARGE_THAT_FAILS_AT_COMMIT: &str = "INSERT INTO charges VALUES (2)";

/// Lets a test keep handlers inside their transactions.
fn create_gate() -> Arc<Semaphore> {
    Arc::new(Semaphore::new(0))
}

macro_rules! test_database {
    ($module:ident, $open:ident, $database:ty, $aborting_statement:literal, $(#[$needs:meta])?) => {
        mod $module {
            use super::*;

            type Store = SqlStore<$database>;
            type HandlerTransaction = Transaction<$database>;

            pub async fn execute_sql(store: &Store, sql: &'static str) {
                sqlx::raw_sql(sql).execute(store.pool()).await.unwrap();
            }

            pub async fn open_store() -> (Store, impl Sized) {
                let (store, directory) = crate::stores::$open().await;
                execute_sql(&store, TABLES).await;
                (store, directory)
            }

            pub async fn count_charges(store: &Store) -> i64 {
                sqlx::query_scalar("SELECT count(*) FROM charges").fetch_one(store.pool()).await.unwrap()
            }

            pub fn build_transactional_layer(store: &Store) -> IdempotencyLayer {
                IdempotencyLayer::transactional(store.clone(), scope_by_caller())
            }

            /// Each run writes a charge. The first then continues with `rest`, and the others respond with 201.
            pub fn build_app<F: Future<Output = Response> + Send + 'static>(
                layer: IdempotencyLayer,
                rest: impl Fn(HandlerTransaction, Request) -> F + Clone + Send + Sync + 'static,
            ) -> App {
                App::new(layer, move |run, request| {
                    let rest = rest.clone();
                    async move {
                        let mut transaction = HandlerTransaction::take(request.extensions()).unwrap();
                        sqlx::query(CHARGE).execute(&mut *transaction).await.unwrap();
                        if run == 1 { rest(transaction, request).await } else { build_created_response(run) }
                    }
                })
            }

            /// The first run's charge is gone, and the retry's is the only one.
            async fn assert_retry_charges_once(store: &Store, app: &App) {
                assert_eq!(count_charges(store).await, 0);
                app.send(build_keyed_request("k")).await.assert_ran(2);
                app.send(build_keyed_request("k")).await.assert_replays(2);
                assert_eq!(count_charges(store).await, 1);
            }

            #[tokio::test] $(#[$needs])?
            async fn write_commits_with_response() {
                let (store, _directory) = open_store().await;
                let gate = create_gate();
                let app = build_app(build_transactional_layer(&store), wait_at_gate(&gate));
                let first = app.start(build_keyed_request("k")).await;
                wait_until("the handler runs", async || app.run_count() == 1).await;
                app.send(build_keyed_request("k")).await.assert_in_progress();
                assert_eq!(count_charges(&store).await, 0);
                gate.close();
                first.await.unwrap().assert_ran(1);
                assert_eq!(count_charges(&store).await, 1);
                app.send(build_keyed_request("k")).await.assert_replays(1);
            }

            #[tokio::test] $(#[$needs])?
            async fn client_error_rolls_back_and_is_stored() {
                for (status, grpc_status) in [(402, "0"), (200, "9")] {
                    let (store, _directory) = open_store().await;
                    let app = build_app(build_transactional_layer(&store), move |_, _| async move { build_response(status, grpc_status) });
                    app.send(build_keyed_request("k")).await;
                    let repeat = app.send(build_keyed_request("k")).await;
                    assert_eq!((repeat.status.as_u16(), repeat.is_replayed()), (status, true));
                    assert_eq!(count_charges(&store).await, 0);
                }
            }

            #[tokio::test] $(#[$needs])?
            async fn server_error_rolls_back() {
                for (status, grpc_status) in [(500, "0"), (200, "13")] {
                    let (store, _directory) = open_store().await;
                    let app = build_app(build_transactional_layer(&store), move |_, _| async move { build_response(status, grpc_status) });
                    assert_eq!(app.send(build_keyed_request("k")).await.status, status);
                    assert_retry_charges_once(&store, &app).await;
                }
            }

            #[tokio::test] $(#[$needs])?
            async fn panic_rolls_back() {
                let (store, _directory) = open_store().await;
                let app = build_app(build_transactional_layer(&store), async |_, _| panic!("this handler panics"));
                app.send(build_keyed_request("k")).await.assert_problem(503, "rolled back");
                assert_retry_charges_once(&store, &app).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn handler_timeout_rolls_back() {
                let (store, _directory) = open_store().await;
                let app = build_app(build_transactional_layer(&store), wait_at_gate(&create_gate()));
                let first = app.start(build_keyed_request("k")).await;
                wait_until("the handler runs", async || app.run_count() == 1).await;
                tokio::time::pause();
                tokio::time::advance(IdempotencySettings::default().handler_timeout).await;
                tokio::time::resume();
                first.await.unwrap().assert_problem(503, "rolled back");
                assert_retry_charges_once(&store, &app).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn released_key_rolls_back() {
                let (store, _directory) = open_store().await;
                let app = build_app(build_transactional_layer(&store), async |_, request| {
                    request.extensions().get::<RequestKey>().unwrap().release();
                    build_created_response(1)
                });
                app.send(build_keyed_request("k")).await.assert_ran(1);
                assert_retry_charges_once(&store, &app).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn failed_commit_returns_503() {
                for statement in [CHARGE_THAT_FAILS_AT_COMMIT, $aborting_statement] {
                    let (store, _directory) = open_store().await;
                    let app = build_app(build_transactional_layer(&store), move |mut transaction, _| async move {
                        let _ignored = sqlx::query(statement).execute(&mut *transaction).await;
                        build_created_response(1)
                    });
                    app.send(build_keyed_request("k")).await.assert_problem(503, "commit");
                    assert_retry_charges_once(&store, &app).await;
                }
            }

            #[tokio::test] $(#[$needs])?
            async fn retained_transaction_never_commits() {
                let (store, _directory) = open_store().await;
                let app = build_app(build_transactional_layer(&store), async |transaction, request| {
                    tokio::spawn(async move {
                        sleep(SECOND / 10).await;
                        drop(transaction);
                        // Its extensions must not keep the transaction open either.
                        sleep(Duration::MAX).await;
                        drop(request);
                    });
                    build_created_response(1)
                });
                app.send(build_keyed_request("k")).await.assert_problem(503, "commit");
                assert_retry_charges_once(&store, &app).await;
            }

            #[tokio::test] $(#[$needs])?
            async fn non_transactional_claim_is_not_rerun() {
                let (store, _directory) = open_store().await;
                let plain = App::with_latency(Duration::MAX, IdempotencyLayer::new(store.clone(), scope_by_caller()));
                plain.start(build_keyed_request("k")).await;
                wait_until("the handler runs", async || plain.run_count() == 1).await;
                execute_sql(&store, "UPDATE keel_idempotency SET lease_end = 0").await;
                App::without_latency(build_transactional_layer(&store)).send(build_keyed_request("k")).await.assert_outcome_unknown();
            }

            #[tokio::test] $(#[$needs])?
            async fn transactional_route_requires_key() {
                let (store, _directory) = open_store().await;
                let request = Request::post("/charges").header("caller", "ann").body("".into());
                App::without_latency(build_transactional_layer(&store)).send(request.unwrap()).await.assert_problem(400, "needs");
            }
        }
    };
}

test_database!(sqlite, open_sqlite, Sqlite, "INSERT OR ROLLBACK INTO accounts VALUES (1)",);
test_database!(postgres, open_postgres, Postgres, "SELECT 1 / 0", #[ignore = "needs PostgreSQL: use tests/run"]);

fn build_created_response(run: usize) -> Response {
    (StatusCode::CREATED, format!("run {run}")).into_response()
}

fn build_response(status: u16, grpc_status: &'static str) -> Response {
    (StatusCode::from_u16(status).unwrap(), [("grpc-status", grpc_status)]).into_response()
}

fn wait_at_gate<T: Send + 'static>(
    gate: &Arc<Semaphore>,
) -> impl Fn(T, Request) -> futures_util::future::BoxFuture<'static, Response> + Clone + use<T> {
    let gate = gate.clone();
    move |transaction, _| {
        let gate = gate.clone();
        Box::pin(async move {
            gate.acquire().await.unwrap_err();
            drop(transaction);
            build_created_response(1)
        })
    }
}

#[tokio::test]
async fn sqlite_open_transaction_blocks_only_new_keys() {
    let (store, _directory) = sqlite::open_store().await;
    let gate = create_gate();
    let done = App::without_latency(sqlite::build_transactional_layer(&store));
    done.send(build_keyed_request("done")).await.assert_ran(1);
    let app = sqlite::build_app(sqlite::build_transactional_layer(&store), wait_at_gate(&gate));
    app.start(build_keyed_request("open")).await;
    wait_until("the handler runs", async || app.run_count() == 1).await;

    // More of them than the pool has connections.
    let waiting =
        join_all((0..30).map(async |key| app.start(build_keyed_request(&key.to_string())).await))
            .await;
    done.send(build_keyed_request("done")).await.assert_replays(1);
    assert_eq!(app.run_count(), 1);
    gate.close();
    for response in join_all(waiting).await {
        assert_eq!(response.unwrap().status, 201);
    }
}

#[tokio::test]
async fn sqlite_runs_once_without_renewal() {
    let directory = tempfile::tempdir().unwrap();
    let mut replicas = Vec::new();
    for _ in 0..2 {
        let store = SqliteStore::open(directory.path().join("keel.db")).await.unwrap();
        let settings = IdempotencySettings::default().lease(SECOND / 50);
        replicas.push(App::with_latency(
            SECOND / 10,
            sqlite::build_transactional_layer(&store).with(settings).unwrap(),
        ));
    }
    let orders = (0..48).map(async |index| {
        let key = (index / 4).to_string();
        let replica = &replicas[index % 2];
        wait_until("it is charged", async || {
            replica.send(build_keyed_request(&key)).await.status == 201
        })
        .await;
    });
    join_all(orders).await;
    assert_eq!(replicas[0].run_count() + replicas[1].run_count(), 12);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn transactions_leave_reserved_connections() {
    let pool = PgPoolOptions::new().max_connections(4).connect(&postgres_url().await).await;
    let store = open_postgres_on(pool.unwrap()).await;
    let gate = create_gate();
    let layer = postgres::build_transactional_layer(&store)
        .with(IdempotencySettings::default().lease(SECOND))
        .unwrap();
    let wait = wait_at_gate(&gate);
    let app = App::new(layer, move |_, request| wait((), request));
    let orders =
        join_all((0..10).map(async |key| app.start(build_keyed_request(&key.to_string())).await))
            .await;
    wait_until("three transactions are open", async || app.run_count() >= 3).await;

    let leases = async || -> (i64, i64, i64) {
        let query =
            sqlx::query_as("SELECT count(*), min(lease_end), max(lease_end) FROM keel_idempotency");
        query.fetch_one(store.pool()).await.unwrap()
    };
    wait_until("all ten are claimed", async || leases().await.0 == 10).await;
    let (_, _, latest) = leases().await;
    wait_until("all ten are renewed", async || leases().await.1 > latest).await;
    assert_eq!(app.run_count(), 3);
    gate.close();
    for response in join_all(orders).await {
        assert_eq!(response.unwrap().status, 201);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn lost_lease_cannot_commit() {
    let (store, _directory) = postgres::open_store().await;
    let gate = create_gate();
    let stalled =
        postgres::build_app(postgres::build_transactional_layer(&store), wait_at_gate(&gate));
    let first = stalled.start(build_keyed_request("k")).await;
    wait_until("the handler runs", async || stalled.run_count() == 1).await;
    postgres::execute_sql(&store, "UPDATE keel_idempotency SET lease_end = 0").await;

    let successor =
        postgres::build_app(postgres::build_transactional_layer(&store), async |_, _| {
            build_created_response(7)
        });
    successor.send(build_keyed_request("k")).await.assert_ran(7);
    gate.close();
    first.await.unwrap().assert_problem(503, "commit");
    stalled.send(build_keyed_request("k")).await.assert_replays(7);
    assert_eq!(postgres::count_charges(&store).await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn unacknowledged_commit_is_replayed() {
    let options: PgConnectOptions = postgres_url().await.parse().unwrap();
    let port = spawn_commit_dropping_proxy(options.get_port()).await;
    open_postgres_on(PgPool::connect_with(options.clone()).await.unwrap()).await;
    let store = SqlStore::new(PgPool::connect_with(options.port(port)).await.unwrap());
    postgres::execute_sql(&store, TABLES).await;

    let app = postgres::build_app(postgres::build_transactional_layer(&store), async |_, _| {
        build_created_response(1)
    });
    app.send(build_keyed_request("k")).await.assert_problem(503, "commit");
    app.send(build_keyed_request("k")).await.assert_replays(1);
    assert_eq!(postgres::count_charges(&store).await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn raw_rollback_returns_503() {
    let (store, _directory) = postgres::open_store().await;

    let app = postgres::build_app(
        postgres::build_transactional_layer(&store),
        |mut transaction, _| async move {
            sqlx::query("ROLLBACK").execute(&mut *transaction).await.unwrap();
            build_created_response(1)
        },
    );
    app.send(build_keyed_request("k")).await.assert_problem(503, "commit");
    app.send(build_keyed_request("k")).await.assert_ran(2);
    assert_eq!(postgres::count_charges(&store).await, 1);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn cancelled_queries_leave_reserved_connection() {
    let pool = PgPoolOptions::new().max_connections(2).connect(&postgres_url().await).await;
    let store = open_postgres_on(pool.unwrap()).await;
    let settings =
        IdempotencySettings::default().handler_timeout(SECOND / 2).store_timeout(2 * SECOND);
    let layer = postgres::build_transactional_layer(&store).with(settings).unwrap();
    let blocked_app = App::new(layer.clone(), |_, request| async move {
        let mut transaction = Transaction::<Postgres>::take(request.extensions()).unwrap();
        sqlx::query("SELECT pg_sleep(15)").execute(&mut *transaction).await.unwrap();
    });
    for key in ["first", "second"] {
        assert_eq!(blocked_app.send(build_keyed_request(key)).await.status, 503);
    }
    App::without_latency(IdempotencyLayer::new(store, scope_by_caller()))
        .send(build_keyed_request("k"))
        .await
        .assert_ran(1);
}

/// A proxy that closes a connection instead of forwarding the server's `COMMIT`. Returns its port.
async fn spawn_commit_dropping_proxy(server_port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let forward = async move |mut client: TcpStream| -> std::io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", server_port)).await?;
        let (mut from_client, mut to_client) = client.split();
        let (mut from_server, mut to_server) = server.split();
        let downstream = async {
            let mut buffer = vec![0; 65_536];
            loop {
                let length = from_server.read(&mut buffer).await?;
                if length == 0 || buffer[..length].windows(7).any(|bytes| bytes == b"COMMIT\0") {
                    return Ok(());
                }
                to_client.write_all(&buffer[..length]).await?;
            }
        };
        tokio::select! {
            result = downstream => result,
            result = tokio::io::copy(&mut from_client, &mut to_server) => result.map(drop),
        }
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(async move { forward(client).await });
        }
    });
    port
}
