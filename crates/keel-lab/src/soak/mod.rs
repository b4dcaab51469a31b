//! Millions of mixed calls with drops and panics. Memory must stay flat, and permits be released.

mod backend;
mod caller;
mod stacks;

use futures_util::future::try_join_all;
use tokio::runtime::Runtime;

use self::caller::{OUTCOME_NAMES, make_calls};
use self::stacks::Stacks;
use crate::allocator;
use crate::report::{self, MissedGoals};

const CALLERS: u64 = 125;
const ROUNDS: u64 = 10;
/// The first half fills the maps, queues and timer pools, which are bounded and retained.
const WARM_UP_ROUNDS: u64 = ROUNDS / 2;
/// Over the last five million calls, a leak of 64 bytes in one call of a thousand exceeds this.
const MAX_GROWTH_BYTES: isize = 250_000;

#[derive(clap::Args)]
pub struct Options {
    /// The total number of calls.
    #[arg(long, default_value_t = 10_000_000)]
    calls: u64,
}

pub fn run(options: &Options) -> anyhow::Result<()> {
    let runtime = Runtime::new()?;
    let stacks = Stacks::new()?;
    let calls_per_caller = options.calls.div_ceil(ROUNDS * CALLERS);
    let mut missed_goals = MissedGoals::default();
    let mut rows = Vec::new();
    let mut live_bytes = 0;
    let mut growth = 0;

    for round in 1..=ROUNDS {
        let (outcome_counts, usage) =
            allocator::count(|| runtime.block_on(run_round(&stacks, round, calls_per_caller)));
        live_bytes += usage.retained_bytes;
        if round > WARM_UP_ROUNDS {
            growth += usage.retained_bytes;
        }
        let permits = stacks.count_held_permits();
        missed_goals
            .check(permits == 0, format!("{permits} permits were held after round {round}"));

        let mut row = vec![(round * CALLERS * calls_per_caller).to_string()];
        row.extend(outcome_counts?.map(|count| count.to_string()));
        row.extend([live_bytes.to_string(), permits.to_string()]);
        rows.push(row);
        report::progress("rounds", round as usize, ROUNDS as usize);
    }

    let header = [&["total calls"][..], &OUTCOME_NAMES, &["live bytes", "permits held"]].concat();
    report::table("Call outcomes in each round, and resources held after it", 0, header, rows);
    missed_goals.check(growth <= MAX_GROWTH_BYTES, format!("live memory grew by {growth} bytes"));
    missed_goals.into_result()
}

async fn run_round(
    stacks: &Stacks,
    round: u64,
    calls_per_caller: u64,
) -> anyhow::Result<[u64; OUTCOME_NAMES.len()]> {
    let callers = (0..CALLERS).map(|caller| {
        let calls = make_calls(stacks.services.clone(), calls_per_caller, round * CALLERS + caller);
        // An idle timer's waker keeps a finished task allocated. The box keeps that task small.
        tokio::spawn(Box::pin(calls))
    });
    let caller_counts = try_join_all(callers).await?;
    Ok(std::array::from_fn(|outcome| caller_counts.iter().map(|counts| counts[outcome]).sum()))
}
