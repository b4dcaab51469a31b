//! Checks the simulator against results that can be calculated.

use keel_sim::scenario::{Arrivals, Capacity, Effect, Event, ServiceTime, Topology, Traffic};
use keel_sim::{Goal, Scenario, Subject, evaluate, generate_scenario, simulate};

fn build_scenario(arrivals: Arrivals, capacity: Capacity) -> Scenario {
    Scenario::new(Traffic::new(arrivals, ServiceTime::Fixed(0.1)), capacity)
}

/// 100 calls a second for 10 s.
const STEADY: Arrivals = Arrivals::Periodic { burst_size: 1, interval: 0.01, call_count: 1000 };
const BATCH: Arrivals = Arrivals::ClosedLoop { worker_count: 50, call_count: 1000 };
const POOL: Capacity = Capacity::Pool { size: 5, finishes_cancelled: true };

#[test]
fn baseline_is_deterministic() {
    for seed in 0..5 {
        let run = || simulate(&generate_scenario(seed), Subject::None);
        assert!(run() == run(), "seed {seed} gave two different outcomes");
    }
}

#[test]
fn pool_throughput() {
    let mut scenario = build_scenario(BATCH, POOL);
    assert_eq!(simulate(&scenario, Subject::None).get_end_time(), 20.0);
    scenario.events.push(Event::new(10.0..f64::INFINITY, Effect::Capacity(2.0)));
    assert!((simulate(&scenario, Subject::None).get_end_time() - 15.0).abs() < 0.11);
}

#[test]
fn quota_success_counts() {
    for (capacity, expected) in [
        (Capacity::FixedWindow { quota: 30.0, window: 1.0 }, 300),
        (Capacity::TokenBucket { rate: 20.0, burst: 10.0 }, 209),
    ] {
        let outcome = simulate(&build_scenario(STEADY, capacity), Subject::None);
        assert_eq!(outcome.count_successes(), expected, "{capacity:?}");
    }
}

#[test]
fn healthy_backend_in_each_topology() {
    use Topology::{Call, Chain, Client, ClientAndServer, Server};
    for topology in [Client, Call, Server, ClientAndServer, Chain] {
        let scenario = Scenario { topology, ..build_scenario(STEADY, Capacity::Unlimited) };
        let outcome = simulate(&scenario, Subject::Presets);
        assert_eq!(outcome.count_successes(), 1000, "{topology:?}");
        assert_eq!(outcome.requests.len(), 1000, "{topology:?}");
    }
}

#[test]
fn low_limit_violates_harm_goals() {
    let evaluation = evaluate(&build_scenario(STEADY, Capacity::Unlimited), Subject::FixedLimit(2));
    let results = Goal::ALL.map(|goal| evaluation.meets_goal(goal));
    assert_eq!(results, [Some(false), Some(false), Some(false), None]);
}

#[test]
fn no_middleware_violates_goodput_goal() {
    let scenario =
        Scenario { timeout: 1.0, is_lasting_overload: true, ..build_scenario(STEADY, POOL) };
    let evaluation = evaluate(&scenario, Subject::None);
    let (_, success_count) = evaluation.best_fixed_limit.unwrap();
    assert!((500..=550).contains(&success_count), "{success_count} successes at 50 a second");
    assert_eq!(evaluation.meets_goal(Goal::OverloadGoodput), Some(false));
}

#[test]
fn preset_run_is_deterministic() {
    for seed in 0..5 {
        let run = || simulate(&generate_scenario(seed), Subject::Presets);
        assert!(run() == run(), "seed {seed} gave two different outcomes");
    }
}
