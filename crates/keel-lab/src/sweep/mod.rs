//! Checks that the defaults are general: the preset against a timeout alone, on a paused clock.

mod faulty;
mod healthy;
mod outages;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rayon::prelude::*;

use crate::report::{self, MissedGoals};
use crate::sim::{Scale, Scenario, Trial, subjects};

const LATENCIES_MS: [u64; 4] = [2, 20, 100, 500];
const RATES: [u32; 4] = [5, 50, 500, 5_000];

#[derive(clap::Args)]
pub struct Options {
    /// Runs one part.
    #[arg(long)]
    only: Option<Part>,
    /// Skips backends with more calls per second than this. High rates dominate the run time.
    #[arg(long, value_name = "CALLS", default_value_t = 5_000)]
    max_rate: u32,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The five faults on each backend, and on many small clients.
    Faults,
    /// Recovery from outages of several lengths.
    Outages,
    /// Rejections on healthy backends.
    Healthy,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let scales: Vec<_> = LATENCIES_MS
        .into_iter()
        .flat_map(|ms| RATES.map(|rate| Scale { latency: Duration::from_millis(ms), rate }))
        .filter(|scale| scale.rate <= options.max_rate)
        .collect();
    let is_selected = |part| options.only.is_none_or(|only| only == part);
    let mut missed_goals = MissedGoals::default();
    if is_selected(Part::Faults) {
        faulty::check(&scales, &mut missed_goals);
    }
    if is_selected(Part::Outages) {
        outages::check(&mut missed_goals);
    }
    if is_selected(Part::Healthy) {
        healthy::check(&scales, &mut missed_goals);
    }
    missed_goals.into_result()
}

/// The same scenario under the preset and under a bare timeout.
struct Pair {
    keel: Trial,
    bare: Trial,
}

/// Runs each scenario, on all cores, and returns the `summarize` of each.
fn run_pairs<T: Send>(
    label: &str,
    scenarios: &[Scenario],
    summarize: impl Fn(Pair) -> T + Sync,
) -> Vec<T> {
    let done = AtomicUsize::new(0);
    let run = |scenario: &Scenario| {
        let [keel, bare] = [subjects::KEEL, subjects::TIMEOUT_ONLY]
            .map(|subject| Trial::run_paused(scenario.clone(), subject));
        report::progress(label, done.fetch_add(1, Ordering::Relaxed) + 1, scenarios.len());
        summarize(Pair { keel, bare })
    };
    scenarios.par_iter().with_max_len(1).map(run).collect()
}

fn describe_scale(scale: Scale) -> String {
    format!("{:?} × {}/s, timeout {:?}", scale.latency, scale.rate, scale.attempt_timeout())
}
