//! The server scenarios, against the peer libraries and on real sockets.

mod sockets;
mod subjects;

use std::time::Duration;

use futures_util::future::try_join_all;
use keel_scenarios::server::{Callers, Outcome, SCENARIO_NAMES, Scenario, Shape};
use rayon::prelude::*;
use tokio::runtime::Runtime;

use self::subjects::Subject;
use crate::report::{self, MissedGoals};
use crate::sim::create_paused_runtime;

const RUN_DURATION: Duration = Duration::from_secs(40);
/// The number of real-time scenarios that two cores can run concurrently.
const MAX_CONCURRENT_SCENARIOS: usize = 6;

#[derive(clap::Args)]
pub struct Options {
    /// The seed of the first shape. Zero is 20 connections of 50 ms.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many shapes to run on the paused clock.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(1..))]
    shapes: u64,
    /// Runs one shape in real time, against the peers that read the real clock.
    #[arg(long, conflicts_with_all = ["shapes", "sockets"])]
    peers: bool,
    /// Runs the main scenarios on loopback, under axum and tonic.
    #[arg(long, conflicts_with = "shapes")]
    sockets: bool,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut missed_goals = MissedGoals::default();
    let shape = Shape::from_seed(options.seed);
    if options.sockets {
        sockets::run(shape, &mut missed_goals)?;
    } else if options.peers {
        run_against_peers(shape, &mut missed_goals)?;
    } else {
        run_on_shapes(options, &mut missed_goals);
    }
    missed_goals.into_result()
}

fn run_on_shapes(options: &Options, missed_goals: &mut MissedGoals) {
    let seeds = options.seed..options.seed + options.shapes;
    let cases: Vec<_> =
        seeds.flat_map(|seed| Callers::ALL.map(|callers| (seed, callers))).collect();
    let rows = SCENARIO_NAMES.into_iter().enumerate().map(|(index, name)| {
        let run = |&(seed, callers): &(u64, Callers)| {
            let scenario = Scenario::new(name, Shape::from_seed(seed));
            let apply_middleware = |app| (subjects::KEEL.apply_middleware)(app, &scenario);
            let outcome = create_paused_runtime().block_on(scenario.run(
                callers,
                RUN_DURATION,
                apply_middleware,
            ));
            (outcome.meets_goal(&scenario), outcome)
        };
        let (met, outcomes): (Vec<_>, Vec<_>) = cases.par_iter().map(run).unzip();
        report::progress("scenarios", index + 1, SCENARIO_NAMES.len());
        let missed: Vec<_> = cases.iter().zip(met).filter(|(_, met)| !met).collect();
        let worst = outcomes.into_iter().reduce(|worst, other| Outcome {
            goodput: worst.goodput.min(other.goodput),
            median: worst.median.max(other.median),
            failure_ratio: worst.failure_ratio.max(other.failure_ratio),
            exceeds_failure_limit: worst.exceeds_failure_limit || other.exceeds_failure_limit,
            ..worst
        });
        let scenario = Scenario::new(name, Shape::from_seed(0));
        let verdict = missed_goals.check(missed.is_empty(), format!("{name}: {missed:?}"));
        [name.into(), describe_outcome(&worst.expect("`shapes` is at least 1"), &scenario), verdict]
    });
    let title = format!("The worst of {} shapes and three kinds of caller", options.shapes);
    report::table(&title, 1, ["scenario", LEGEND, ""], rows.collect::<Vec<_>>());
}

fn run_against_peers(shape: Shape, missed_goals: &mut MissedGoals) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for names in SCENARIO_NAMES.chunks(MAX_CONCURRENT_SCENARIOS) {
        let run = async |&name| {
            let scenario = Scenario::new(name, shape);
            let start = |subject: &'static Subject| {
                let scenario = scenario.clone();
                tokio::spawn(async move {
                    let apply_middleware = |app| (subject.apply_middleware)(app, &scenario);
                    scenario.run(Callers::SendDeadline, RUN_DURATION, apply_middleware).await
                })
            };
            try_join_all(subjects::ALL.iter().map(start)).await.map(|outcomes| (scenario, outcomes))
        };
        for (scenario, outcomes) in Runtime::new()?.block_on(try_join_all(names.iter().map(run)))? {
            let is_met = outcomes.last().is_some_and(|keel| keel.meets_goal(&scenario));
            let mut row = vec![scenario.name.to_owned()];
            row.extend(outcomes.iter().map(|outcome| describe_outcome(outcome, &scenario)));
            row.push(missed_goals.check(is_met, scenario.name.into()));
            rows.push(row);
        }
        report::progress("scenarios", rows.len(), SCENARIO_NAMES.len());
    }
    let names = subjects::ALL.iter().map(|subject| subject.name);
    let header: Vec<_> = ["scenario"].into_iter().chain(names).chain([""]).collect();
    report::table(LEGEND, 1, header, rows);
    Ok(())
}

const LEGEND: &str = "goodput / capacity, median / unloaded latency, protected calls lost";

fn describe_outcome(outcome: &Outcome, scenario: &Scenario) -> String {
    let lost = format!("{:.1}% lost", 100.0 * outcome.failure_ratio);
    let speed = format!("{:.0}%, {:.1}×", 100.0 * outcome.goodput, outcome.median);
    match (scenario.goal, scenario.flows.iter().any(|flow| flow.max_failure_ratio < 1.0)) {
        (None, _) => lost,
        (Some(_), false) => speed,
        (Some(_), true) => format!("{speed}, {lost}"),
    }
}
