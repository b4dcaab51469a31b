//! Records of each format version, which every later release must still read. The files were written
//! by the first release to have that version, with their expiry then extended, and are never regenerated.

use axum::body::Body;
use http::HeaderMap;
use http::header::{LOCATION, SET_COOKIE};
use http_body_util::BodyExt;
use redis::AsyncCommands;
use serde_json::Value;
use sqlx::{PgPool, SqlitePool};
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::store::Store;
use tower_keel::idempotency::{PostgresStore, RedisSettings, RedisStore, SqliteStore};

use crate::fingerprints::{FORM, build_form};
use crate::servers::{postgres_url, redis_url, unique_name};
use crate::stores::connect_redis;
use crate::support::*;

async fn assert_replays_v1(store: impl Store) {
    let app = App::without_latency(IdempotencyLayer::new(store, scope_by_caller()));
    let order = || start_request("shop", "order-1").body(r#"{"amount":120}"#.into()).unwrap();
    let response = app.send(order()).await;
    assert_eq!((response.status.as_u16(), response.is_replayed()), (201, true), "{response:?}");
    assert_eq!(response.header("location"), Some("/charges/1"));
    assert_eq!(response.header("content-type"), Some("application/json"));
    assert_eq!(response.body, r#"{"id":1,"amount":120}"#);

    app.send(build_request_from("shop", "order-1")).await.assert_problem(422, "another request");
    assert_eq!(app.run_count(), 0);
}

async fn open_sqlite_v1() -> (SqlitePool, tempfile::TempDir) {
    let directory = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}/keel.db?mode=rwc", directory.path().display());
    let pool = SqlitePool::connect(&url).await.unwrap();
    sqlx::raw_sql(include_str!("records/v1.sqlite.sql")).execute(&pool).await.unwrap();
    (pool, directory)
}

#[tokio::test]
async fn sqlite_replays_v1() {
    let (pool, directory) = open_sqlite_v1().await;
    pool.close().await;
    assert_replays_v1(SqliteStore::open(directory.path().join("keel.db")).await.unwrap()).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: use tests/run"]
async fn postgres_replays_v1() {
    let pool = PgPool::connect(&postgres_url().await).await.unwrap();
    sqlx::raw_sql(include_str!("records/v1.postgres.sql")).execute(&pool).await.unwrap();
    assert_replays_v1(PostgresStore::new(pool)).await;
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn redis_replays_v1() {
    let record: Value = serde_json::from_str(include_str!("records/v1.redis.json")).unwrap();
    let text = |field: &str| record[field].as_str().unwrap();
    let bytes = |hex: &str| -> Vec<u8> {
        (0..hex.len())
            .step_by(2)
            .map(|index| u8::from_str_radix(&hex[index..index + 2], 16).unwrap())
            .collect()
    };
    let fields = [
        ("token", bytes(text("token_hex"))),
        ("lease_end", text("lease_end").into()),
        ("outcome", bytes(text("outcome_hex"))),
    ];
    let namespace = unique_name();
    let mut connection = connect_redis(&redis_url()).await;
    let () =
        connection.hset_multiple(format!("{namespace}{}", text("key")), &fields).await.unwrap();

    let settings = RedisSettings::default();
    let prefix = format!("{namespace}{}", settings.prefix);
    assert_replays_v1(
        RedisStore::connect_with(redis_url(), settings.prefix(&prefix)).await.unwrap(),
    )
    .await;
}

#[tokio::test]
async fn multipart_matches_v1_and_v2() {
    let records = [
        (include_str!("records/v1.form.sqlite.sql"), 422),
        (include_str!("records/v2.form.sqlite.sql"), 201),
    ];
    for (record, with_new_boundary) in records {
        let (store, _directory) = crate::stores::open_sqlite().await;
        sqlx::raw_sql(record).execute(store.pool()).await.unwrap();
        let app = App::without_latency(IdempotencyLayer::new(store, scope_by_caller()));
        app.send(build_form("first", FORM, &["one", "two"])).await.assert_replays(1);
        assert_eq!(
            app.send(build_form("second", FORM, &["one", "two"])).await.status,
            with_new_boundary
        );
        assert_eq!(app.run_count(), 0);
    }
}

#[tokio::test]
async fn corrupt_record_never_runs_handler() {
    let corruptions = [
        ("UPDATE keel_idempotency SET token = x'03'", 503),
        ("UPDATE keel_idempotency SET outcome = substr(outcome, 1, 20)", 500),
    ];
    for (statement, status) in corruptions {
        let (pool, _directory) = open_sqlite_v1().await;
        sqlx::raw_sql(statement).execute(&pool).await.unwrap();
        let app =
            App::without_latency(IdempotencyLayer::new(SqliteStore::new(pool), scope_by_caller()));
        for _ in 0..2 {
            let order = start_request("shop", "order-1").body(r#"{"amount":120}"#.into()).unwrap();
            assert_eq!((app.send(order).await.status.as_u16(), app.run_count()), (status, 0));
        }
    }
}

fn build_cookie_app(store: SqliteStore) -> App {
    App::new(IdempotencyLayer::new(store, scope_by_caller()), async |_, _| {
        let trailers = HeaderMap::from_iter([(SET_COOKIE, "trailer=secret".parse().unwrap())]);
        let body = Body::from("charged").with_trailers(async { Some(Ok(trailers)) });
        ([(SET_COOKIE, "session=secret"), (LOCATION, "/1")], Body::new(body))
    })
}

#[tokio::test]
async fn new_record_stores_no_cookie() {
    let (store, _directory) = crate::stores::open_sqlite().await;
    let app = build_cookie_app(store.clone());
    let first = app.send(build_keyed_request("k")).await;
    assert_eq!(first.header("set-cookie"), Some("session=secret"));

    let query = sqlx::query_scalar("SELECT outcome FROM keel_idempotency");
    let outcome: Vec<u8> = query.fetch_one(store.pool()).await.unwrap();
    let outcome = String::from_utf8_lossy(&outcome);
    assert!(outcome.contains("charged") && !outcome.contains("secret"), "{outcome}");
}

#[tokio::test]
async fn old_record_replays_without_cookie() {
    let (store, _directory) = crate::stores::open_sqlite().await;
    let app = build_cookie_app(store.clone());
    app.send(build_keyed_request("k")).await;
    // A 201 with a cookie in both its headers and its trailers, in the documented format.
    let fields = b"\0\0\0\x02\0\0\0\x0aset-cookie\0\0\0\x03a=1\0\0\0\0\x01x\0\0\0\x011\0";
    let outcome = [&b"\0\0\xc9"[..], fields, b"\x01", fields, b"\0\0\0\0\0\0\0\x05run 1"].concat();
    let update = sqlx::query("UPDATE keel_idempotency SET outcome = $1").bind(outcome);
    update.execute(store.pool()).await.unwrap();

    let replay = app.send(build_keyed_request("k")).await;
    replay.assert_replays(1);
    for fields in [replay.headers, replay.trailers.unwrap()] {
        assert_eq!(fields["x"], "1");
        assert_eq!(fields.get(SET_COOKIE), None);
    }
}
