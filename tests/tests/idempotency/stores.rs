//! The durable stores, against real servers.

use std::sync::mpsc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use redis::aio::MultiplexedConnection;
use sqlx::PgPool;
use tempfile::TempDir;
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::store::{Claim, Outcome, Record, Store, StoreError, conformance};
use tower_keel::idempotency::{PostgresStore, RedisSettings, RedisStore, SqliteStore};

use crate::servers::{Server, free_port, postgres_url, redis_url, unique_name, wait_until};
use crate::support::*;

pub async fn open_sqlite() -> (SqliteStore, TempDir) {
    let directory = TempDir::new().unwrap();
    (SqliteStore::open(directory.path().join("keel.db")).await.unwrap(), directory)
}

pub async fn open_postgres_on(pool: PgPool) -> PostgresStore {
    let store = PostgresStore::new(pool);
    store.create_schema().await.unwrap();
    store
}

pub async fn open_postgres() -> (PostgresStore, ()) {
    (open_postgres_on(PgPool::connect(&postgres_url().await).await.unwrap()).await, ())
}

pub async fn connect_redis(url: &str) -> MultiplexedConnection {
    let timeout = Some(Duration::from_secs(30));
    let config = redis::AsyncConnectionConfig::new()
        .set_response_timeout(timeout)
        .set_connection_timeout(timeout);
    let client = redis::Client::open(url).unwrap();
    client.get_multiplexed_async_connection_with_config(&config).await.unwrap()
}

pub async fn run_command<T: redis::FromRedisValue>(server: &Server, line: &str) -> T {
    let mut command = redis::Cmd::new();
    command.arg(line.split(' ').collect::<Vec<_>>());
    command.query_async(&mut connect_redis(&server.url).await).await.unwrap()
}

#[tokio::test]
async fn sqlite_conforms() {
    let (store, _directory) = open_sqlite().await;
    conformance::check(&store).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_conforms() {
    conformance::check(&open_postgres().await.0).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_conforms() {
    conformance::check(&RedisStore::connect(redis_url()).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_cluster_conformance_and_eviction_check() {
    let mut nodes: Vec<Server> = Vec::new();
    let buses = [free_port(), free_port(), free_port()];
    for (index, slots) in ["0 5000", "5001 11000", "11001 16383"].into_iter().enumerate() {
        let node =
            Server::redis(&format!("--cluster-enabled yes --cluster-port {}", buses[index])).await;
        let () = run_command(&node, &format!("CLUSTER ADDSLOTSRANGE {slots}")).await;
        for (other, bus) in nodes.iter().zip(buses) {
            let () =
                run_command(&node, &format!("CLUSTER MEET 127.0.0.1 {} {bus}", other.port)).await;
        }
        nodes.push(node);
    }
    for node in &nodes {
        let ready =
            async || run_command::<String>(node, "CLUSTER INFO").await.contains("cluster_state:ok");
        wait_until("the cluster has formed", ready).await;
    }

    let store = RedisStore::connect(nodes[0].url.as_str()).await.unwrap();
    conformance::check(&store).await;
    let app = App::without_latency(IdempotencyLayer::new(store, scope_by_caller()));
    for run in 1..=30 {
        app.send(build_keyed_request(&format!("{{same tag}}{run}"))).await.assert_ran(run);
    }
    for node in &nodes {
        assert!(run_command::<usize>(node, "DBSIZE").await > 0);
    }

    let () = run_command(&nodes[2], "CONFIG SET maxmemory-policy volatile-ttl").await;
    let error = RedisStore::connect(nodes[0].url.as_str()).await.unwrap_err();
    assert!(error.to_string().contains("volatile-ttl"), "{error}");
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_eviction_policy_rejected() {
    let server = Server::redis("--maxmemory-policy allkeys-lru").await;
    let error = RedisStore::connect(server.url.as_str()).await.unwrap_err();
    assert!(error.to_string().contains("maxmemory-policy is allkeys-lru"), "{error}");
    let allowed = RedisSettings::default().allow_eviction(true);
    RedisStore::connect_with(server.url.as_str(), allowed).await.unwrap();
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn full_redis_rejects_only_new_keys() {
    let server = Server::redis("").await;
    let connection = connect_redis(&server.url).await;
    let store = RedisStore::connect(server.url.as_str()).await.unwrap();
    let app = App::new(IdempotencyLayer::new(store, scope_by_caller()), move |run, _| {
        let mut connection = connection.clone();
        async move {
            let fill = ["SET", "maxmemory", "1"];
            redis::cmd("CONFIG").arg(&fill).exec_async(&mut connection).await.unwrap();
            charge(run, Duration::ZERO).await
        }
    });
    app.send(build_keyed_request("admitted")).await.assert_ran(1);
    app.send(build_keyed_request("new")).await.assert_problem(503, "full");
    app.send(build_keyed_request("admitted")).await.assert_replays(1);
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_prefixes_are_isolated() {
    for _service in 0..2 {
        let settings = RedisSettings::default().prefix(&unique_name());
        let store = RedisStore::connect_with(redis_url(), settings).await.unwrap();
        App::without_latency(IdempotencyLayer::new(store, scope_by_caller()))
            .send(build_keyed_request("k"))
            .await
            .assert_ran(1);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_concurrent_create_schema() {
    let pool = PgPool::connect(&postgres_url().await).await.unwrap();
    for _ in 0..10 {
        join_all((0..8).map(|_| open_postgres_on(pool.clone()))).await;
        sqlx::raw_sql("DROP TABLE keel_idempotency").execute(&pool).await.unwrap();
    }
}

#[tokio::test]
async fn sqlite_open_error_names_path() {
    let directory = TempDir::new().unwrap();
    let error = SqliteStore::open(directory.path().join("absent/keel.db")).await.unwrap_err();
    assert!(error.to_string().contains("absent/keel.db"), "{error}");
}

macro_rules! assert_expired_rows_removed {
    ($open:ident, $id:literal) => {
        let (store, _directory) = $open().await;
        let count = async || -> i64 {
            let query = sqlx::query_scalar("SELECT count(*) FROM keel_idempotency");
            query.fetch_one(store.pool()).await.unwrap()
        };
        let add_expired = concat!(
            "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 2500) ",
            "INSERT INTO keel_idempotency SELECT ", $id, ", ", $id, ", 0, n, NULL FROM numbers"
        );
        sqlx::raw_sql(add_expired).execute(store.pool()).await.unwrap();
        let app = App::without_latency(IdempotencyLayer::new(store.clone(), scope_by_caller()));
        app.send(build_keyed_request("k")).await.assert_ran(1);
        wait_until("the first request has caused a sweep", async || count().await == 1).await;

        sqlx::raw_sql(add_expired).execute(store.pool()).await.unwrap();
        store.remove_expired().await.unwrap();
        wait_until("only the live record is left", async || count().await == 1).await;
        app.send(build_keyed_request("k")).await.assert_replays(1);
    };
}

#[tokio::test]
async fn sqlite_removes_expired_rows() {
    assert_expired_rows_removed!(open_sqlite, "CAST(n AS BLOB)");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_removes_expired_rows() {
    assert_expired_rows_removed!(open_postgres, "int4send(n)");
}

#[test]
fn sweep_resumes_after_runtime_shutdown() {
    let build_runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = build_runtime().unwrap();
    let (store, _directory) = runtime.block_on(open_sqlite());
    let insert_expired = "INSERT INTO keel_idempotency VALUES (x'00', x'00', 0, 0, NULL)";
    runtime.block_on(sqlx::raw_sql(insert_expired).execute(store.pool())).unwrap();
    let claim = runtime.block_on(capture_claim());

    // The claim spawns the sweep on a runtime that is dropped before it polls any task.
    let short_lived = build_runtime().unwrap();
    let context = short_lived.enter();
    assert!(store.claim(&claim).now_or_never().is_none());
    drop(context);
    drop(short_lived);

    runtime.block_on(async move {
        store.claim(&claim).await.unwrap();
        let is_swept = async || {
            let query = sqlx::query("SELECT 1 FROM keel_idempotency WHERE expires = 0");
            query.fetch_optional(store.pool()).await.unwrap().is_none()
        };
        wait_until("the expired row is removed", is_swept).await;
    });
}

/// Returns the claim that the layer makes for a request.
async fn capture_claim() -> Claim {
    struct CapturingStore(mpsc::Sender<Claim>);

    impl Store for CapturingStore {
        async fn claim(&self, claim: &Claim) -> Result<Record, StoreError> {
            self.0.send(*claim).unwrap();
            Err(StoreError::Full)
        }

        async fn renew(&self, _: &Claim) -> Result<bool, StoreError> {
            Ok(false)
        }

        async fn complete(&self, _: &Claim, _: &Outcome) -> Result<bool, StoreError> {
            Ok(false)
        }

        async fn release(&self, _: &Claim) -> Result<bool, StoreError> {
            Ok(false)
        }
    }

    let (sender, receiver) = mpsc::channel();
    App::without_latency(IdempotencyLayer::new(CapturingStore(sender), scope_by_caller()))
        .send(build_keyed_request("k"))
        .await;
    receiver.try_recv().unwrap()
}
