//! Measures tower-keel beside its peers. Build it with `--release`.

mod allocator;
mod chart;
mod clients;
mod failure;
mod faults;
mod idempotency;
mod loopback;
mod memory;
mod overhead;
mod peers;
mod report;
mod servers;
mod sim;
mod soak;
mod sockets;
mod stats;
mod sweep;

use clap::Parser;

/// Measures tower-keel beside its peers.
#[derive(Parser)]
enum Command {
    /// Counts each library's failed calls under five backend faults.
    Faults(faults::Options),
    /// Runs a client through bad routes, stragglers, quotas, outages and bad replicas.
    Clients(clients::Options),
    /// Checks the defaults on other backends, on long outages and on healthy traffic.
    Sweep(sweep::Options),
    /// Runs a server through overload, and through healthy traffic that resembles it.
    Servers(servers::Options),
    /// Runs a range of seeds or the named scenarios, and reports which goals they meet.
    Scenarios(keel_sim::cli::RangeOptions),
    /// Describes one scenario, and prints its timeline.
    Timeline(keel_sim::cli::TimelineOptions),
    /// Times each layer and stack, and counts its allocations.
    Overhead(overhead::Options),
    /// Times the idempotency layer beside axum-idempotent, and on each store.
    Idempotency(idempotency::Options),
    /// Compares throughput on real sockets, bare and under the presets.
    Loopback,
    /// Measures the memory that the HTTP preset retains after traffic of high cardinality.
    Memory,
    /// Makes millions of mixed calls, and checks that memory and permits are released.
    Soak(soak::Options),
}

fn main() -> anyhow::Result<()> {
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build; add --release for valid measurements");
    }
    match Command::parse() {
        Command::Faults(options) => faults::run(&options),
        Command::Clients(options) => clients::run(&options),
        Command::Sweep(options) => sweep::run(&options),
        Command::Servers(options) => servers::run(&options),
        Command::Scenarios(options) => {
            keel_sim::cli::run_range(&options);
            Ok(())
        }
        Command::Timeline(options) => {
            keel_sim::cli::run_timeline(&options);
            Ok(())
        }
        Command::Idempotency(options) => idempotency::run(&options),
        Command::Overhead(options) => overhead::run(&options),
        Command::Loopback => loopback::run(),
        Command::Memory => memory::run(),
        Command::Soak(options) => soak::run(&options),
    }
}
