//! What the idempotency layer costs: beside axum-idempotent, as its store grows, and on each store.

mod overhead;
mod round_trips;
mod scale;
mod throughput;

use std::time::Duration;

use anyhow::ensure;
use axum::Router;
use axum::extract::Request;
use axum::routing::post;
use bytes::Bytes;
use http::HeaderValue;
use http::header::COOKIE;
use http_body_util::BodyExt;
use tokio::time::Instant;
use tower::Service;
use tower_keel::idempotency::MemorySettings;
use tower_keel::{MemoryStore, Scope};

/// The options of `keel-lab idempotency`.
#[derive(clap::Args, Debug)]
pub struct Options {
    /// Also measure PostgreSQL. It creates the table keel_idempotency
    #[arg(long, value_name = "URL")]
    postgres: Option<String>,
    /// Also measure Redis
    #[arg(long, value_name = "URL")]
    redis: Option<String>,
}

/// Prints the tables.
pub fn run(options: &Options) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        overhead::run().await?;
        scale::run().await
    })?;
    tokio::runtime::Runtime::new()?.block_on(async {
        throughput::run(options).await?;
        round_trips::run(options).await
    })
}

/// Reads the request, and responds with a new buffer of the same size.
fn build_handler() -> Router {
    Router::new().route("/", post(async |body: Bytes| body.to_vec()))
}

/// axum-idempotent identifies a caller by a session cookie, so every contender is sent one.
fn scope_by_cookie() -> Scope {
    Scope::from_fn(|request| request.headers.get(COOKIE).cloned())
}

fn build_large_memory_store() -> anyhow::Result<MemoryStore> {
    Ok(MemoryStore::new()
        .with(MemorySettings::default().max_records(2_000_000).max_bytes(2 << 30))?)
}

fn build_request(uri: &str, caller: &HeaderValue, key: u64, body: &Bytes) -> Request {
    let request = Request::post(uri).header(COOKIE, caller).header("idempotency-key", key);
    request.body(body.clone().into()).expect("a valid request")
}

/// Fails unless the response is a success, and is a replay exactly if `is_replay`.
fn check_response<B>(response: &http::Response<B>, is_replay: bool) -> anyhow::Result<()> {
    let headers = response.headers();
    let is_replayed =
        headers.contains_key("idempotent-replayed") || headers.contains_key("idempotency-replayed");
    ensure!(response.status() == 200, "a request got {}", response.status());
    ensure!(is_replayed == is_replay, "replayed is {is_replayed}, and should be {is_replay}");
    Ok(())
}

/// The mean time for a request, sent one after another with no socket.
async fn measure_mean_latency(
    app: &mut Router,
    requests: Vec<Request>,
    is_replay: bool,
) -> anyhow::Result<Duration> {
    let count = u32::try_from(requests.len())?;
    let start = Instant::now();
    for request in requests {
        let response = app.call(request).await?;
        check_response(&response, is_replay)?;
        std::hint::black_box(response.into_body().collect().await?);
    }
    Ok(start.elapsed() / count)
}

fn median_micros(times: impl Iterator<Item = Duration>) -> f64 {
    crate::stats::median(&times.map(|time| time.as_secs_f64() * 1e6).collect::<Vec<_>>())
}

fn format_row(label: &str, values: impl IntoIterator<Item = f64>) -> Vec<String> {
    let value = |value| match value {
        0.0 => String::new(),
        ..1000.0 => format!("{value:.2}"),
        _ => format!("{value:.0}"),
    };
    std::iter::once(label.to_owned()).chain(values.into_iter().map(value)).collect()
}
