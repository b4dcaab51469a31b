//! The presets' results in the named scenarios with slow or failing replicas.

use keel_sim::named::list_scenarios;
use keel_sim::{Outcome, Subject, simulate};

fn simulate_named(name: &str) -> Outcome {
    let named = list_scenarios().into_iter().find(|named| named.name == name).unwrap();
    simulate(&named.scenario, Subject::Presets)
}

#[test]
fn failure_counts() {
    for (name, max_count) in [
        ("slow_reads", 0),
        ("slow_replica_needed", 0),
        ("black_hole", 210),
        ("live_reloading", 270),
        ("one_endpoint_dies_on_each_server", 300),
    ] {
        let failure_count = simulate_named(name).count_failures();
        assert!(failure_count <= max_count, "{name}: {failure_count} > {max_count}");
    }
}

#[test]
fn slow_failures_are_avoided() {
    let outcome = simulate_named("slow_503s_then_revert");
    assert_eq!(outcome.count_failures(), 0);
    assert!(outcome.get_mean_latency() < 0.094, "{} s", outcome.get_mean_latency());
}
