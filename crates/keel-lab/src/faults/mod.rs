//! Every subject in the five standard scenarios.

mod tables;

use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::runtime::Runtime;

use crate::chart::{self, Timeline};
use crate::sim::{Fault, Scale, Scenario, Subject, Trial, subjects};
use crate::{report, stats};

/// If more than 1% of calls start later than this, machine load has distorted the results.
const MAX_LAG_MS: f64 = 20.0;

#[derive(clap::Args)]
pub struct Options {
    /// Prints JSON in place of the tables.
    #[arg(long)]
    json: bool,
    /// Draws a timeline of each scenario in this directory.
    #[arg(long, value_name = "DIR")]
    svg: Option<PathBuf>,
    /// Takes seconds on a paused clock, without the peers that read the real one.
    #[arg(long)]
    paused: bool,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let subjects = if options.paused { subjects::PAUSABLE } else { subjects::ALL };
    let pairs = Scale::STANDARD
        .faults()
        .into_iter()
        .flat_map(|scenario| subjects.iter().map(move |&subject| (scenario.clone(), subject)));
    let trials = if options.paused {
        pairs.map(|(scenario, subject)| Trial::run_paused(scenario, subject)).collect()
    } else {
        Runtime::new()?.block_on(run_concurrently(pairs.collect()))?
    };

    let by_scenario: Vec<_> = trials.chunks(subjects.len()).collect();
    if let Some(directory) = &options.svg {
        for trials in &by_scenario {
            chart::draw(directory, &create_timeline(trials))?;
        }
    }
    if options.json {
        return report::json(&trials.iter().map(Row::from_trial).collect::<Vec<_>>());
    }
    tables::print(&by_scenario);
    Ok(())
}

fn create_timeline(trials: &[Trial]) -> Timeline {
    let Scenario { name, fault, rate, ref fault_window, duration, .. } = trials[0].scenario;
    let fault = match fault {
        Fault::Fail(ratio) => format!("{:.0}% of attempts fail", 100.0 * ratio),
        Fault::Stall => "the backend does no work".into(),
        Fault::Slow(latency) => format!("calls take {} ms", latency.as_millis()),
    };
    let panels = trials.iter().map(Trial::to_panel).collect();
    Timeline {
        name,
        fault,
        rate: rate.into(),
        fault_window: fault_window.clone(),
        duration,
        panels,
    }
}

/// Runs all the trials concurrently, in real time.
async fn run_concurrently(pairs: Vec<(Scenario, Subject)>) -> anyhow::Result<Vec<Trial>> {
    let seconds = pairs[0].0.duration.as_secs() as usize;
    let tasks: Vec<_> = pairs
        .into_iter()
        .map(|(scenario, subject)| tokio::spawn(Trial::run(scenario, subject)))
        .collect();
    for second in 1..=seconds {
        tokio::time::sleep(Duration::from_secs(1)).await;
        report::progress("seconds", second, seconds);
    }
    let trials = try_join_all(tasks).await?;

    let lags: Vec<_> = trials.iter().flat_map(Trial::lags).map(|lag| lag.as_secs_f64()).collect();
    let lag_ms = 1e3 * stats::quantile(&lags, 0.99);
    eprintln!("99% of calls started within {lag_ms:.1} ms of their scheduled time");
    if lag_ms > MAX_LAG_MS {
        eprintln!("warning: the start lag exceeds {MAX_LAG_MS} ms; rerun on an idle machine");
    }
    Ok(trials)
}

#[derive(Serialize)]
struct Row {
    scenario: &'static str,
    subject: &'static str,
    calls: usize,
    failed: usize,
    load: f64,
    /// Null if the run ended first.
    recovery_s: Option<f64>,
}

impl Row {
    fn from_trial(trial: &Trial) -> Self {
        Self {
            scenario: trial.scenario.name,
            subject: trial.subject,
            calls: trial.count_calls(),
            failed: trial.count_failures(),
            load: trial.compute_load(),
            recovery_s: trial.compute_recovery_time().map(|time| time.as_secs_f64()),
        }
    }
}
