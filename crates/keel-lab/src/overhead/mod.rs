//! What each layer and stack costs a call, beside the peers.

mod closures;
mod extras;
mod features;
mod growth;
mod layers;
mod presets;
mod refusals;
mod stacks;
mod stub;
mod suite;
mod work;

use std::time::Duration;

use self::suite::{Measurement, Suite};
use crate::report;

const KEEL: &str = "keel";
/// The subject with no middleware, which shows what the benchmark itself costs.
const NONE: &str = "none";
const TOWER: &str = "tower";

/// Limits that no benchmark reaches.
const TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENCY_LIMIT: u32 = 10_000;

#[derive(clap::Args)]
pub struct Options {
    /// Prints JSON in place of the table.
    #[arg(long)]
    json: bool,
    /// Runs the cases whose names start with this.
    #[arg(long, value_name = "PREFIX", default_value = "", hide_default_value = true)]
    only: String,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let mut suite = Suite::new(&options.only);
    for add in [
        stacks::add,
        layers::add,
        refusals::add,
        presets::add,
        closures::add,
        features::add,
        growth::add,
        extras::add,
    ] {
        add(&mut suite);
    }
    let results = suite.measure();
    anyhow::ensure!(!results.is_empty(), "no case starts with `{}`", options.only);
    if options.json {
        return report::json(&results);
    }
    let header =
        ["case", "subject", "ns", "allocations", "bytes each", "÷ best peer", "÷ net of none"];
    report::table("Medians for one call", 2, header, results.iter().map(|it| row(it, &results)));
    Ok(())
}

fn row(result: &Measurement, all: &[Measurement]) -> [String; 7] {
    let same_case = || all.iter().filter(|other| other.case == result.case);
    let floor = same_case().find(|other| other.subject == NONE).map(|none| none.ns);
    let peers = same_case().filter(|other| ![KEEL, NONE].contains(&other.subject));
    let best = peers.map(|peer| peer.ns).reduce(f64::min).filter(|_| result.subject == KEEL);
    let ratio =
        |floor: Option<f64>| Some(format!("{:.2}", (result.ns - floor?) / (best? - floor?)));
    [
        result.case.clone(),
        result.subject.into(),
        format!("{:.0}", result.ns),
        format!("{:.2}", result.allocations),
        result.bytes.map(|bytes| bytes.to_string()).unwrap_or_default(),
        ratio(Some(0.0)).unwrap_or_default(),
        ratio(floor).unwrap_or_default(),
    ]
}
