//! Two implementations of the same call, timed in short alternating rounds.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, try_join_all};
use tokio::time::Instant;

use crate::stats;

const CALLERS: usize = 8;
const ROUNDS: usize = 21;
const ROUND_DURATION: Duration = Duration::from_millis(15);

/// Sends one request and reads its whole response.
#[derive(Clone)]
pub struct Exchange(Arc<dyn Fn() -> BoxFuture<'static, anyhow::Result<()>> + Send + Sync>);

impl Exchange {
    /// Each call gets a clone of `client`, and has to return `expected` bytes.
    pub fn new<C, F>(
        client: C,
        expected: usize,
        call: impl Fn(C) -> F + Send + Sync + 'static,
    ) -> Self
    where
        C: Clone + Send + Sync + 'static,
        F: Future<Output = anyhow::Result<usize>> + Send + 'static,
    {
        let check = move |received: anyhow::Result<usize>| {
            let received = received?;
            anyhow::ensure!(received == expected, "received {received} bytes, expected {expected}");
            Ok(())
        };
        Self(Arc::new(move || call(client.clone()).map(check).boxed()))
    }

    /// Returns the calls per second of one round.
    async fn run_round(&self) -> anyhow::Result<f64> {
        let start = Instant::now();
        let callers = (0..CALLERS).map(|_| {
            let Self(exchange) = self.clone();
            tokio::spawn(async move {
                let mut calls = 0.0;
                while calls == 0.0 || start.elapsed() < ROUND_DURATION {
                    exchange().await?;
                    calls += 1.0;
                }
                anyhow::Ok(calls)
            })
        });
        let calls: anyhow::Result<f64> = try_join_all(callers).await?.into_iter().sum();
        Ok(calls? / start.elapsed().as_secs_f64())
    }
}

/// The exchange without the preset, then with it.
pub struct Comparison(pub [Exchange; 2]);

impl Comparison {
    /// The median rate of each side. The order of the sides alternates between rounds.
    pub async fn measure_rates(&self) -> anyhow::Result<[f64; 2]> {
        let mut rates = [Vec::new(), Vec::new()];
        for round in 0..ROUNDS {
            for side in [round % 2, 1 - round % 2] {
                rates[side].push(self.0[side].run_round().await?);
            }
        }
        Ok(rates.map(|rates| stats::median(&rates)))
    }
}
