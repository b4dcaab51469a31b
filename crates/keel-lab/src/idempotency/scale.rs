//! The memory store with a thousand records, and with a million.

use std::time::Duration;

use axum::Router;
use axum::extract::Request;
use bytes::Bytes;
use http::HeaderValue;
use tower_keel::IdempotencyLayer;

use super::{
    build_handler, build_large_memory_store, build_request, format_row, measure_mean_latency,
    median_micros, scope_by_cookie,
};
use crate::report;

const ROUNDS: u64 = 101;
const BATCH_SIZE: u64 = 200;
const CALLERS: u64 = 100;

pub async fn run() -> anyhow::Result<()> {
    let mut large = FilledStore::with(1_000_000).await?;
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        times.push([FilledStore::with(1000).await?.measure().await?, large.measure().await?]);
    }
    let rows = ["first", "replay of a random key"].into_iter().enumerate().map(|(phase, name)| {
        let [small, large] =
            [0, 1].map(|size| median_micros(times.iter().map(|round| round[size][phase])));
        format_row(name, [small, large, large / small])
    });
    let header = ["Request", "1,000 records", "1,000,000 records", "Ratio"];
    report::table("Microseconds for a request as the memory store grows.", 1, header, rows);
    Ok(())
}

struct FilledStore {
    app: Router,
    records: u64,
}

impl FilledStore {
    async fn with(records: u64) -> anyhow::Result<Self> {
        let layer = IdempotencyLayer::new(build_large_memory_store()?, scope_by_cookie());
        let mut filled = Self { app: build_handler().layer(layer).with_state(()), records: 0 };
        while filled.records < records {
            filled.add().await?;
        }
        Ok(filled)
    }

    async fn add(&mut self) -> anyhow::Result<Duration> {
        let keys = self.records..self.records + BATCH_SIZE;
        self.records = keys.end;
        measure_mean_latency(&mut self.app, keys.map(build_order).collect(), false).await
    }

    async fn measure(&mut self) -> anyhow::Result<[Duration; 2]> {
        let first = self.add().await?;
        let repeats =
            (0..BATCH_SIZE).map(|_| build_order(rand::random_range(0..self.records))).collect();
        Ok([first, measure_mean_latency(&mut self.app, repeats, true).await?])
    }
}

fn build_order(key: u64) -> Request {
    build_request("/", &HeaderValue::from(key % CALLERS), key, &Bytes::from_static(&[b'x'; 64]))
}
