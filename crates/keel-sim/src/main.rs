//! The simulator's commands without the rest of the lab, which is slow to build.

use clap::Parser;
use keel_sim::cli::{self, RangeOptions, TimelineOptions};

/// Runs overload and fault scenarios on a paused clock.
#[derive(Parser)]
enum Command {
    /// Runs a range of seeds or the named scenarios, and reports which goals they meet.
    Scenarios(RangeOptions),
    /// Describes one scenario, and prints its timeline.
    Timeline(TimelineOptions),
}

fn main() {
    match Command::parse() {
        Command::Scenarios(options) => cli::run_range(&options),
        Command::Timeline(options) => cli::run_timeline(&options),
    }
}
