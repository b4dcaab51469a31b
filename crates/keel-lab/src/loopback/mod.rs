//! Throughput on real sockets, bare and under the presets.
//!
//! Client and server share one thread, so that time spent in the layers always costs throughput.

mod comparison;
mod grpc;
mod replay;
mod web;

use bytes::Bytes;
use tokio::runtime::{Builder, Runtime};

use self::comparison::Comparison;
use crate::report::{self, MissedGoals};
use crate::{allocator, stats};

const BODIES: [(&str, usize); 3] = [("empty", 0), ("1 KiB", 1 << 10), ("1 MiB", 1 << 20)];
const TARGET_RATIO: f64 = 0.95;

/// With large bodies, identical sides differ for the lifetime of their connections, so each
/// repetition opens new connections.
const REPETITION_COUNT: usize = 11;

type Case = (&'static str, &'static str);

pub fn run() -> anyhow::Result<()> {
    allocator::keep_large_buffers();
    let mut repetitions = Vec::new();
    for done in 1..=REPETITION_COUNT {
        repetitions.push(create_runtime()?.block_on(run_repetition())?);
        report::progress("repetitions", done, REPETITION_COUNT);
    }
    let mut missed_goals = MissedGoals::default();
    compare_throughput(&repetitions, &mut missed_goals);
    replay::check(&create_runtime()?, &mut missed_goals)?;
    missed_goals.into_result()
}

fn create_runtime() -> std::io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

/// The calls per second of each case, without and with the preset.
async fn run_repetition() -> anyhow::Result<Vec<(Case, [f64; 2])>> {
    let mut comparisons: Vec<(Case, Comparison)> = Vec::new();
    for (size, bytes) in BODIES {
        let body = Bytes::from(vec![7; bytes]);
        comparisons.extend([
            (("hyper client", size), web::hyper_client(&body)?),
            (("tonic client", size), grpc::unary(&body).await?),
            (("axum server", size), web::axum_server(&body)?),
            (("reqwest client", size), web::reqwest_client(&body)?),
            (("reqwest-middleware", size), web::reqwest_middleware(&body)?),
            (("two bare servers (noise)", size), web::control(&body)?),
        ]);
    }
    let stream = grpc::stream(100, &vec![7; 1 << 10].into()).await?;
    comparisons.push((("tonic stream", "100 × 1 KiB"), stream));
    comparisons.sort_by_key(|&((name, _), _)| name);

    let mut rates = Vec::new();
    for (case, comparison) in comparisons {
        rates.push((case, comparison.measure_rates().await?));
    }
    Ok(rates)
}

fn compare_throughput(repetitions: &[Vec<(Case, [f64; 2])>], missed_goals: &mut MissedGoals) {
    let rows = repetitions[0].iter().enumerate().map(|(index, &((name, size), _))| {
        let median = |metric: fn([f64; 2]) -> f64| {
            stats::median(
                &repetitions.iter().map(|rates| metric(rates[index].1)).collect::<Vec<_>>(),
            )
        };
        let bare = median(|[bare, _]| bare);
        let ratio = median(|[bare, keel]| keel / bare);
        let percent = format!("{:.1}%", 100.0 * ratio);
        let miss = format!("{name}, {size}: {percent} of bare throughput");
        [
            name.to_owned(),
            size.to_owned(),
            format!("{bare:.0}"),
            format!("{:.0}", bare * ratio),
            format!("{:.1}", 1e6 / (bare * ratio) - 1e6 / bare),
            percent,
            missed_goals.check(ratio >= TARGET_RATIO, miss),
        ]
    });
    let header = ["case", "body", "bare", "keel", "µs added", "keel / bare", ""];
    report::table("Calls per second, with each body echoed", 2, header, rows);
}
