//! Requests a second over loopback HTTP, on each store.

use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use futures_util::future::try_join_all;
use http::HeaderValue;
use http_body_util::BodyExt;
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use sqlx::postgres::PgPoolOptions;
use tokio::net::TcpListener;
use tokio::time::Instant;
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::{IdempotencySettings, PostgresStore, RedisStore, SqliteStore};

use super::{
    Options, build_handler, build_large_memory_store, build_request, check_response, format_row,
    scope_by_cookie,
};
use crate::report;
use crate::stats::median;

const CONNECTIONS: usize = 32;
const ROUNDS: usize = 5;
const PHASE_DURATION: Duration = Duration::from_millis(400);

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let directory = tempfile::tempdir()?;
    let sqlite = SqliteStore::open(directory.path().join("keel.db")).await?;
    let mut layers = vec![
        ("memory", IdempotencyLayer::new(build_large_memory_store()?, scope_by_cookie())),
        ("SQLite", IdempotencyLayer::new(sqlite.clone(), scope_by_cookie())),
        ("SQLite, transactional", IdempotencyLayer::transactional(sqlite, scope_by_cookie())),
    ];
    if let Some(url) = &options.postgres {
        layers.extend(build_postgres_layers(url.parse()?).await?);
    }
    if let Some(url) = &options.redis {
        layers.push((
            "Redis",
            IdempotencyLayer::new(RedisStore::connect(url.as_str()).await?, scope_by_cookie()),
        ));
    }

    let mut apps = vec![("no layer", build_handler(), Vec::new())];
    for (name, layer) in layers {
        apps.push((name, build_app(layer)?, Vec::new()));
    }
    for _ in 0..ROUNDS {
        for (index, (_, app, rounds)) in apps.iter_mut().enumerate() {
            rounds.push(measure_rates(app.clone(), index > 0).await?);
        }
    }
    let medians = |rounds: &[[f64; 2]]| {
        [0, 1].map(|phase| median(&rounds.iter().map(|round| round[phase]).collect::<Vec<_>>()))
    };
    let [bare, _] = medians(&apps[0].2);
    let mut rows = vec![format_row(apps[0].0, [bare])];
    for (name, _, rounds) in &apps[1..] {
        let [first, is_replay] = medians(rounds);
        rows.push(format_row(name, [first, first / bare, is_replay, is_replay / bare]));
    }
    let title =
        format!("Requests a second with 1 KiB bodies, on {CONNECTIONS} loopback connections.");
    report::table(
        &title,
        1,
        ["Store", "First", "Share of no layer", "Replay", "Share of no layer"],
        rows,
    );
    Ok(())
}

pub async fn build_postgres_layers(
    server: sqlx::postgres::PgConnectOptions,
) -> anyhow::Result<[(&'static str, IdempotencyLayer); 2]> {
    let store = PostgresStore::new(
        PgPoolOptions::new().test_before_acquire(false).connect_with(server).await?,
    );
    store.create_schema().await?;
    Ok([
        ("PostgreSQL", IdempotencyLayer::new(store.clone(), scope_by_cookie())),
        ("PostgreSQL, transactional", IdempotencyLayer::transactional(store, scope_by_cookie())),
    ])
}

/// The records that it leaves on a server soon expire.
pub fn build_app(layer: IdempotencyLayer) -> anyhow::Result<Router> {
    let settings = IdempotencySettings::default().retention(Duration::from_secs(300));
    Ok(build_handler().layer(layer.with(settings)?))
}

/// The rate of first requests, and then of the same requests again.
async fn measure_rates(app: Router, replays: bool) -> anyhow::Result<[f64; 2]> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let uri = format!("http://{}/", listener.local_addr()?);
    let server = tokio::spawn(axum::serve(listener, app).into_future());
    let client = Client::builder(TokioExecutor::new()).build_http();
    let callers = [(); CONNECTIONS].map(|()| HeaderValue::from(rand::random::<u64>()));

    let mut keys = vec![u64::MAX; CONNECTIONS];
    let mut rates = [0.0; 2];
    for (rate, is_replay) in rates.iter_mut().zip([false, replays]) {
        let start = Instant::now();
        let workers = callers.clone().into_iter().zip(keys).map(|(caller, keys)| {
            let client = client.clone();
            let uri = uri.clone();
            let body = Bytes::from_static(&[b'x'; 1024]);
            tokio::spawn(async move {
                let mut sent = 0;
                while sent == 0 || start.elapsed() < PHASE_DURATION {
                    let response =
                        client.request(build_request(&uri, &caller, sent % keys, &body)).await?;
                    check_response(&response, is_replay)?;
                    response.collect().await?;
                    sent += 1;
                }
                anyhow::Ok(sent)
            })
        });
        keys = try_join_all(workers).await?.into_iter().collect::<Result<_, _>>()?;
        *rate = keys.iter().sum::<u64>() as f64 / start.elapsed().as_secs_f64();
    }
    server.abort();
    Ok(rates)
}
