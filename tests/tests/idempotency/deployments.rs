//! The stores with poolers, restricted users, TLS and other isolation levels.

use futures_util::future::join_all;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Postgres};
use tokio::time::{sleep, timeout};
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::store::conformance;
use tower_keel::idempotency::{IdempotencySettings, PostgresStore, RedisStore, Transaction};

use crate::servers::{Server, free_port, postgres_url, unique_name};
use crate::stores::{open_postgres_on, run_command};
use crate::support::*;

/// Two replicas each get every key, on a plain and on a transactional route.
async fn assert_serves_concurrent_replicas(options: PgConnectOptions) {
    let store =
        async || open_postgres_on(PgPool::connect_with(options.clone()).await.unwrap()).await;
    let stores = [store().await, store().await];
    for layer in [IdempotencyLayer::new, IdempotencyLayer::transactional] {
        let apps =
            stores.clone().map(|store| App::without_latency(layer(store, scope_by_caller())));
        for _ in 0..10 {
            let keys = [(); 20].map(|()| unique_name());
            let requests = keys
                .iter()
                .flat_map(|key| apps.iter().map(|app| app.send(build_keyed_request(key))));
            for response in join_all(requests).await {
                assert!([201, 409].contains(&response.status.as_u16()), "{response:?}");
            }
        }
        assert_eq!(apps[0].run_count() + apps[1].run_count(), 200);
    }
    conformance::check(&stores[0]).await;
    stores[0].remove_expired().await.unwrap();
}

async fn get_serializable_options() -> PgConnectOptions {
    let options: PgConnectOptions = postgres_url().await.parse().unwrap();
    options.options([("default_transaction_isolation", "serializable")])
}

#[tokio::test]
#[ignore = "needs PgBouncer: use tests/run"]
async fn pgbouncer_transaction_mode() {
    let pooler = Server::pgbouncer("transaction").await;
    let options: PgConnectOptions = pooler.url.parse().unwrap();
    assert_serves_concurrent_replicas(options.clone()).await;
    assert_serves_concurrent_replicas(options.statement_cache_capacity(0)).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn serializable_default_isolation() {
    assert_serves_concurrent_replicas(get_serializable_options().await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn serializable_handler_outlasts_lease() {
    let store =
        open_postgres_on(PgPool::connect_with(get_serializable_options().await).await.unwrap())
            .await;
    let settings = IdempotencySettings::default().lease(SECOND / 4);
    let layer = || {
        IdempotencyLayer::transactional(store.clone(), scope_by_caller())
            .with(settings.clone())
            .unwrap()
    };
    let app = App::new(layer(), async |_, request| {
        let mut transaction = Transaction::<Postgres>::take(request.extensions()).unwrap();
        let level =
            sqlx::query_scalar::<_, String>("SELECT current_setting('transaction_isolation')");
        let level = level.fetch_one(&mut *transaction).await.unwrap();
        sleep(SECOND * 2).await;
        level
    });
    let first = app.start(build_keyed_request("k")).await;
    sleep(SECOND).await;
    App::without_latency(layer()).send(build_keyed_request("k")).await.assert_in_progress();
    assert_eq!(first.await.unwrap().body, "serializable");
}

#[tokio::test]
#[ignore = "needs PgBouncer: use tests/run"]
async fn create_schema_error_gives_remedy() {
    let rejection = async |options| {
        let store = PostgresStore::new(PgPool::connect_with(options).await.unwrap());
        store.create_schema().await.unwrap_err().to_string()
    };
    let pooler = Server::pgbouncer("statement").await;
    let error = rejection(pooler.url.parse().unwrap()).await;
    assert!(error.contains("session or transaction mode"), "{error}");

    let options: PgConnectOptions = postgres_url().await.parse().unwrap();
    let role = unique_name();
    let store = open_postgres_on(PgPool::connect_with(options.clone()).await.unwrap()).await;
    let reader = format!("CREATE ROLE {role} IN ROLE pg_read_all_data");
    store.pool().execute(AssertSqlSafe(reader)).await.unwrap();
    let error = rejection(options.options([("role", role)])).await;
    assert!(error.contains("GRANT SELECT, INSERT, UPDATE, DELETE"), "{error}");
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn create_schema_ignores_vacuum_lock() {
    let url = postgres_url().await;
    let store = open_postgres_on(PgPool::connect(&url).await.unwrap()).await;
    let mut vacuum = PgConnection::connect(&url).await.unwrap();
    vacuum.execute("BEGIN; LOCK keel_idempotency IN SHARE UPDATE EXCLUSIVE MODE").await.unwrap();
    timeout(SECOND * 10, store.create_schema()).await.unwrap().unwrap();
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_listed_permissions_suffice() {
    let server = Server::redis("").await;
    let url = server.url.replace("//", "//shop:secret@");
    let () = run_command(&server, "ACL SETUSER shop on >secret ~* +@read").await;
    let error = RedisStore::connect(url.as_str()).await.unwrap_err().to_string();
    let permissions = error.rsplit('`').nth(1).unwrap();
    let () =
        run_command(&server, &format!("ACL SETUSER shop reset on >secret {permissions}")).await;
    conformance::check(&RedisStore::connect(url.as_str()).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_tls_verifies_certificate() {
    let directory = tempfile::tempdir().unwrap();
    let port = free_port();
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let certificate = directory.path().join("cert.pem");
    let key = directory.path().join("key.pem");
    std::fs::write(&certificate, identity.cert.pem()).unwrap();
    std::fs::write(&key, identity.signing_key.serialize_pem()).unwrap();
    let files =
        format!("--tls-cert-file {} --tls-key-file {}", certificate.display(), key.display());
    let server = Server::redis(&format!("--tls-port {port} --tls-auth-clients no {files}")).await;
    let _: String = run_command(&server, "PING").await;

    let url = format!("rediss://127.0.0.1:{port}");
    let error = RedisStore::connect(url.as_str()).await.unwrap_err();
    assert!(error.to_string().contains("certificate"), "{error}");
    let trusted =
        redis::TlsCertificates { client_tls: None, root_cert: Some(identity.cert.pem().into()) };
    let client = redis::Client::build_with_tls(url, trusted).unwrap();
    conformance::check(&RedisStore::connect(client.get_connection_info().clone()).await.unwrap())
        .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn create_schema_respects_search_path() {
    let own = postgres_url().await;
    let shared = postgres_url().await;
    let both = format!("{own},{}", shared.rsplit('=').next().unwrap());
    let app = async |url| {
        App::without_latency(IdempotencyLayer::new(
            open_postgres_on(PgPool::connect(url).await.unwrap()).await,
            scope_by_caller(),
        ))
    };
    app(&shared).await.send(build_keyed_request("k")).await.assert_ran(1);
    app(&both).await.send(build_keyed_request("k")).await.assert_replays(1);
}
