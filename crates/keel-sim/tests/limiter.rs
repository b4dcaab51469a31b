//! The presets' adaptive limit, in scenarios.

use keel_sim::named::list_scenarios;
use keel_sim::scenario::{
    Arrivals, Capacity, Effect, Event, Keys, Partition, ServiceTime, Topology, Traffic,
};
use keel_sim::{Outcome, Scenario, Subject, evaluate, simulate};

#[test]
fn named_scenarios() {
    let names = [
        "batch_on_pool",
        "capacity_doubles",
        "surge",
        "long_polls",
        "sublinear_load_step",
        "mixed_costs",
        "retry_storm",
        "shared_pool_600_routes",
    ];
    let scenarios = list_scenarios();
    for name in names {
        let named = scenarios.iter().find(|named| named.name == name).unwrap();
        let misses = named.list_misses(&evaluate(&named.scenario, Subject::Presets));
        assert!(misses.is_empty(), "{name}: {misses:?}");
    }
}

/// Three times the capacity of 200 calls a second, for 20 s, with a deadline of 2 s.
fn build_overload(service_time: ServiceTime) -> Scenario {
    let traffic = Traffic::new(Arrivals::Poisson { rate: 600.0, duration: 20.0 }, service_time);
    let pool = Capacity::Pool { size: 10, finishes_cancelled: true };
    Scenario { topology: Topology::Server, timeout: 2.0, ..Scenario::new(traffic, pool) }
}

fn get_median_latency(outcome: &Outcome) -> f64 {
    let mut latencies: Vec<f64> =
        outcome.iter_successes().map(|call| call.end - call.start).collect();
    latencies.sort_by(f64::total_cmp);
    latencies[latencies.len() / 2]
}

#[test]
fn overload_goodput_and_latency() {
    let outcome = simulate(&build_overload(ServiceTime::Fixed(0.05)), Subject::Presets);
    assert!(outcome.count_successes() >= 3800, "{outcome}");
    let latency = get_median_latency(&outcome);
    assert!(latency <= 0.15, "median latency is {latency} s");
}

#[test]
fn overloaded_route_is_isolated() {
    let mut scenario = build_overload(ServiceTime::Fixed(0.05));
    let arrivals = Arrivals::Poisson { rate: 100.0, duration: 20.0 };
    scenario.traffic.push(Traffic {
        arrivals,
        routes: Keys::single(1),
        ..scenario.traffic[0].clone()
    });
    scenario.partition = Partition::Route;
    let outcome = simulate(&scenario, Subject::Presets);
    assert_eq!(outcome.count_failures_by(|call| call.route).get(&1), None);
    assert!(outcome.iter_successes().filter(|call| call.route == 0).count() >= 3600, "{outcome}");
}

#[test]
fn cache_hits_prevent_limit() {
    let scenario = build_overload(ServiceTime::Cached { miss_time: 0.2, hit_ratio: 0.75 });
    let evaluation = evaluate(&scenario, Subject::Presets);
    assert!(evaluation.violations.is_empty(), "{:?}", evaluation.violations);
}

#[test]
fn concurrency_quota_is_learnt() {
    let arrivals = Arrivals::ClosedLoop { worker_count: 200, call_count: 5000 };
    let quota = Capacity::ConcurrencyQuota { size: 50, status: 429 };
    let scenario = Scenario::new(Traffic::new(arrivals, ServiceTime::Fixed(0.05)), quota);
    let outcome = simulate(&scenario, Subject::Presets);
    assert!(outcome.count_failures() <= 250, "{outcome}");
    assert!(outcome.get_end_time() <= 5.5, "the batch took {} s", outcome.get_end_time());
}

#[test]
fn random_failures_add_no_delay() {
    let mut scenario = build_overload(ServiceTime::Fixed(0.05));
    scenario.replicas[0].capacity = Capacity::Unlimited;
    let effect = Effect::Fail { status: 503, ratio: 0.3, latency_factor: 1.0 };
    scenario.events.push(Event::new(0.0..f64::INFINITY, effect));
    let latency = simulate(&scenario, Subject::Presets).get_mean_latency();
    assert!(latency <= 0.055, "mean latency is {latency} s");
}
