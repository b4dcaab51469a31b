//! The client scenarios, on many shapes and against the peer libraries.

mod balancers;

use std::path::PathBuf;

use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use keel_scenarios::client::{
    Backend, Client, Deadline, Fault, Outcome, Response, SCENARIO_NAMES, Scenario, Shape,
};
use rayon::prelude::*;
use tokio::runtime::Runtime;
use tower::{BoxError, ServiceExt, service_fn};

use crate::chart::{self, Panel, Timeline};
use crate::report::{self, MissedGoals};
use crate::sim::subjects::{self, Transport};
use crate::sim::{Subject, create_paused_runtime};
use crate::stats;

/// The number of real-time scenarios that two cores can run concurrently.
const MAX_CONCURRENT_SCENARIOS: usize = 10;

const PEERS: &[Subject] =
    &[subjects::RESILIENCE, subjects::RECLOSER, subjects::SEATBELT, subjects::RECLOSER_TUNED];
const BALANCERS: &[Subject] = &[balancers::BALANCE, balancers::OUTLIER];

#[derive(clap::Args)]
pub struct Options {
    /// The seed of the first shape. Zero is 500 calls per second with a latency of 20 ms.
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many shapes to run on the paused clock.
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u64).range(1..))]
    shapes: u64,
    /// Runs one shape in real time, against the peer libraries. It takes seven minutes.
    #[arg(long, conflicts_with = "shapes")]
    peers: bool,
    /// Draws a timeline of each scenario in this directory.
    #[arg(long, value_name = "DIR", requires = "peers")]
    svg: Option<PathBuf>,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    if options.peers { run_against_peers(options) } else { run_on_shapes(options) }
}

fn run_on_shapes(options: &Options) -> anyhow::Result<()> {
    let mut missed_goals = MissedGoals::default();
    let mut rows = Vec::new();
    for name in SCENARIO_NAMES {
        let run = |seed| {
            let scenario = Scenario::new(name, Shape::from_seed(seed));
            let bare = create_paused_runtime().block_on(scenario.run_bare());
            [Deadline::Set, Deadline::Unset].map(|deadline| {
                let keel = create_paused_runtime().block_on(scenario.run_keel(deadline));
                let missed = scenario.find_missed_goals(&keel, &bare, deadline).into_iter();
                let missed: Vec<_> =
                    missed.map(|goal| format!("{goal} with seed {seed}")).collect();
                (
                    keel.count_failures() as f64 / bare.count_failures() as f64,
                    keel.compute_load(&scenario),
                    missed,
                )
            })
        };
        let runs: Vec<_> =
            (options.seed..options.seed + options.shapes).into_par_iter().map(run).collect();
        let missed: Vec<_> = runs.iter().flatten().flat_map(|run| &run.2).collect();
        rows.push([
            name.into(),
            format!("{:.3}×", stats::find_max(runs.iter().map(|[set, _]| set.0))),
            format!("{:.3}×", stats::find_max(runs.iter().map(|[_, unset]| unset.0))),
            format!("{:.2}×", stats::find_max(runs.iter().map(|[set, _]| set.1))),
            missed_goals.check(missed.is_empty(), format!("{name}: {missed:?}")),
        ]);
        report::progress("scenarios", rows.len(), SCENARIO_NAMES.len());
    }
    let title =
        format!("Failed calls relative to no middleware: the worst of {} shapes", options.shapes);
    report::table(
        &title,
        1,
        ["scenario", "with a deadline", "without a deadline", "load", ""],
        rows,
    );
    missed_goals.into_result()
}

fn run_against_peers(options: &Options) -> anyhow::Result<()> {
    let mut scenarios =
        SCENARIO_NAMES.map(|name| Scenario::new(name, Shape::from_seed(options.seed)));
    scenarios.sort_by_key(|scenario| std::cmp::Reverse(scenario.duration));
    let runs = stream::iter(scenarios)
        .map(compare_subjects)
        .buffer_unordered(MAX_CONCURRENT_SCENARIOS)
        .try_collect();
    let mut compared: Vec<_> = Runtime::new()?.block_on(runs)?;
    compared
        .sort_by_key(|(scenario, _)| SCENARIO_NAMES.iter().position(|&name| name == scenario.name));

    for has_replicas in [false, true] {
        let group: Vec<_> =
            compared.iter().filter(|(scenario, _)| scenario.has_replicas == has_replicas).collect();
        let header: Vec<_> =
            ["scenario"].into_iter().chain(group[0].1.iter().map(|p| p.subject)).collect();
        let row = |name: &str, count_failures: &dyn Fn(usize) -> usize| -> Vec<_> {
            [name.into()]
                .into_iter()
                .chain((0..header.len() - 1).map(|index| count_failures(index).to_string()))
                .collect()
        };
        let rows = group
            .iter()
            .map(|(scenario, panels)| row(scenario.name, &|index| panels[index].failed));
        let total =
            row("total", &|index| group.iter().map(|(_, panels)| panels[index].failed).sum());
        report::table("Failed calls", 1, header.clone(), rows.chain([total]));
    }
    for (directory, (scenario, panels)) in options.svg.iter().cycle().zip(compared) {
        let Scenario { name, fault_window, duration, shape, .. } = scenario;
        let fault = describe_fault(scenario.fault);
        chart::draw(
            directory,
            &Timeline { name, fault, rate: shape.rate, fault_window, duration, panels },
        )?;
    }
    Ok(())
}

/// Each peer's attempt timeout is half of `caller_timeout`, or all of it if a route requires that.
async fn compare_subjects(scenario: Scenario) -> anyhow::Result<(Scenario, Vec<Panel>)> {
    let peers = if scenario.has_replicas { BALANCERS } else { PEERS };
    let attempt_timeout = if scenario.name == "slow-probes" {
        scenario.caller_timeout
    } else {
        scenario.caller_timeout / 2
    };
    let start = |peer: &'static Subject| {
        let connect = move |backend: Backend| {
            let transport = service_fn(move |request| backend.clone().respond(request));
            let client = (peer.connect)(Transport::new(transport), attempt_timeout);
            Client::new(client.map_response(|()| Response::default()).map_err(BoxError::from))
        };
        let scenario = scenario.clone();
        tokio::spawn(async move { create_panel(peer.name, scenario.run(connect).await) })
    };
    let bare = scenario.clone();
    let keel = scenario.clone();
    let bare = tokio::spawn(async move { create_panel("no middleware", bare.run_bare().await) });
    let keel = tokio::spawn(async move {
        create_panel(subjects::KEEL.name, keel.run_keel(Deadline::Set).await)
    });
    let panels =
        try_join_all([bare].into_iter().chain(peers.iter().map(start)).chain([keel])).await?;
    eprintln!("{} is done", scenario.name);
    Ok((scenario, panels))
}

fn create_panel(subject: &'static str, outcome: Outcome) -> Panel {
    let successes = outcome.calls.iter().filter(|(.., succeeded)| *succeeded).map(|&(at, ..)| at);
    let attempts = outcome.attempts.iter().map(|&(at, _)| at).collect();
    Panel { subject, failed: outcome.count_failures(), successes: successes.collect(), attempts }
}

fn describe_fault(fault: Fault) -> String {
    match fault {
        Fault::Fail(ratio, status) => format!("{:.0}% of attempts get {status}", 100.0 * ratio),
        Fault::Hang(ratio) => format!("{:.0}% of attempts get no response", 100.0 * ratio),
        Fault::Slow(factor) => format!("calls take {factor} times as long"),
        Fault::Stall | Fault::Thrash => "no work is done".into(),
        Fault::Refuse => "connections are refused".into(),
        Fault::BadRoute => "the main route fails".into(),
        Fault::SlowRoute(factor) => format!("the main route takes {factor} times as long"),
        Fault::Quota(ratio) => format!("a quota passes {:.0}% of the rate", 100.0 * ratio),
        Fault::HotKey => "one user is always throttled".into(),
        Fault::Restarts => "down for 2 s in every 15".into(),
    }
}
