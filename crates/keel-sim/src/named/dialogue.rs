//! The simulation of Palantir's Dialogue client, rebuilt from its parameters.
//!
//! The parameters are those of `SimulationTest.java` in palantir/dialogue at commit 3250f44, and
//! the results are the `CONCURRENCY_LIMITER_ROUND_ROBIN` rows of its `report.md`. That commit has
//! no `thundering_herd`, which is `one_big_spike` with ten clients here, with no latency bound.

use std::ops::Range;

use super::{NamedScenario, Target};
use crate::scenario::{
    Arrivals, Capacity, Effect, Event, Keys, Replica, Scenario, Scope, ServiceTime, Traffic,
};

const LINEAR: Capacity = Capacity::Linear { size: 60 };

pub(super) fn list_scenarios() -> Vec<NamedScenario> {
    let scenarios = [
        ("simplest_possible_case", build_simplest_case(), 0, 0.786),
        ("slowdown_and_error_thresholds", build_error_thresholds(), 1, 179.458),
        ("slow_503s_then_revert", build_slow_503s(), 0, 0.089),
        ("fast_503s_then_revert", build_fast_503s(), 0, 0.120),
        ("fast_400s_then_revert", build_fast_400s(), 385, 0.114),
        ("short_outage_on_one_node", build_short_outage(), 10, 4.351),
        ("drastic_slowdown", build_drastic_slowdown(), 0, 0.252),
        ("all_nodes_500", build_all_nodes_500(), 521, 3.335),
        // Dialogue's mean omits the calls that get no response, so it is not comparable.
        ("black_hole", build_black_hole(), 170, f64::INFINITY),
        ("one_endpoint_dies_on_each_server", build_broken_routes(), 839, 1.964),
        ("live_reloading", build_live_reloading(), 177, 5.351),
        ("uncommon_flakes", build_uncommon_flakes(), 100, 0.0),
        ("one_big_spike", build_spike(1), 0, 1.580),
        ("thundering_herd", build_spike(10), 0, f64::INFINITY),
        ("burst_then_low_load", build_burst_then_low_load(), 0, 1.525),
    ];
    let name_scenario = |(name, scenario, failure_count, mean_latency)| NamedScenario {
        name,
        scenario,
        target: Target::Dialogue { failure_count, mean_latency },
    };
    scenarios.map(name_scenario).into()
}

fn build_traffic(rate: f64, duration: f64, service_time: f64) -> Traffic {
    let call_count = (rate * duration).round() as usize;
    let arrivals = Arrivals::Periodic { burst_size: 1, interval: 1.0 / rate, call_count };
    Traffic::new(arrivals, ServiceTime::Fixed(service_time))
}

/// Ten clients that POST to two replicas, with a deadline of ten minutes.
fn build_scenario(traffic: Traffic, capacity: Capacity, events: Vec<Event>) -> Scenario {
    Scenario {
        client_count: 10,
        timeout: 600.0,
        is_read: false,
        has_unprocessed_statuses: true,
        replicas: vec![Replica::new(capacity); 2],
        events,
        ..Scenario::new(traffic, capacity)
    }
}

fn build_failure(status: u16, latency_factor: f64) -> Effect {
    Effect::Fail { status, ratio: 1.0, latency_factor }
}

fn affect_second_replica(period: Range<f64>, effect: Effect) -> Vec<Event> {
    vec![Event { replica: Some(1), ..Event::new(period, effect) }]
}

/// Replicas of 600, 800 and 1,000 ms, for a service time of 1 s.
fn build_unequal_replicas(replica: Replica) -> Vec<Replica> {
    [0.6, 0.8, 1.0].map(|latency_factor| Replica { latency_factor, ..replica }).into()
}

fn build_simplest_case() -> Scenario {
    let scenario = build_scenario(build_traffic(11.0, 1200.0, 1.0), Capacity::Unlimited, vec![]);
    Scenario { replicas: build_unequal_replicas(scenario.replicas[0]), timeout: 3600.0, ..scenario }
}

fn build_error_thresholds() -> Scenario {
    let capacity = Capacity::Linear { size: 30 };
    let replica = Replica { error_threshold: Some((500, 40)), ..Replica::new(capacity) };
    let scenario = build_scenario(build_traffic(500.0, 20.0, 1.0), capacity, vec![]);
    Scenario { replicas: build_unequal_replicas(replica), is_read: true, ..scenario }
}

fn build_slow_503s() -> Scenario {
    let events = affect_second_replica(3.0..10.0, build_failure(503, 1.0 / 0.06));
    build_scenario(build_traffic(200.0, 15.0, 0.06), LINEAR, events)
}

fn build_fast_503s() -> Scenario {
    let events = affect_second_replica(3.0..60.0, build_failure(503, 0.0));
    build_scenario(build_traffic(500.0, 90.0, 0.12), Capacity::Unlimited, events)
}

fn build_fast_400s() -> Scenario {
    let events = affect_second_replica(3.0..30.0, build_failure(400, 0.02 / 0.12));
    build_scenario(build_traffic(100.0, 60.0, 0.12), Capacity::Unlimited, events)
}

fn build_short_outage() -> Scenario {
    let events = affect_second_replica(30.0..50.0, build_failure(500, 0.0));
    let scenario = build_scenario(build_traffic(20.0, 80.0, 2.0), Capacity::Unlimited, events);
    Scenario { client_count: 1, timeout: 180.0, ..scenario }
}

fn build_drastic_slowdown() -> Scenario {
    let events = affect_second_replica(3.0..10.0, Effect::Latency(10.0 / 0.06));
    build_scenario(build_traffic(200.0, 20.0, 0.06), LINEAR, events)
}

fn build_all_nodes_500() -> Scenario {
    let events = vec![Event::new(0.0..10.0, build_failure(500, 1.0))];
    let scenario = build_scenario(build_traffic(100.0, 20.0, 0.6), Capacity::Unlimited, events);
    Scenario { ride_out: Some(60.0), ..scenario }
}

fn build_black_hole() -> Scenario {
    let events = affect_second_replica(3.0..86_400.0, Effect::Stall);
    let scenario = build_scenario(build_traffic(200.0, 10.0, 0.6), Capacity::Unlimited, events);
    Scenario { timeout: 30.0, ..scenario }
}

fn build_broken_routes() -> Scenario {
    let break_route = |index| Event {
        replica: Some(index),
        scope: Scope::Route(index),
        ..Event::new(3.0..f64::INFINITY, build_failure(500, 1.0))
    };
    let traffic = Traffic { routes: Keys::uniform(2), ..build_traffic(250.0, 10.0, 0.6) };
    build_scenario(traffic, Capacity::Unlimited, vec![break_route(0), break_route(1)])
}

fn build_live_reloading() -> Scenario {
    let events = affect_second_replica(0.0..f64::INFINITY, build_failure(500, 1.0));
    let mut scenario = build_scenario(build_traffic(250.0, 10.0, 0.6), LINEAR, events);
    scenario.replicas.push(Replica { start: 5.0, ..Replica::new(LINEAR) });
    scenario
}

fn build_uncommon_flakes() -> Scenario {
    let effect = Effect::Fail { status: 500, ratio: 0.01, latency_factor: 1.0 };
    let events = vec![Event::new(0.0..f64::INFINITY, effect)];
    let scenario = build_scenario(build_traffic(1000.0, 10.0, 1e-6), Capacity::Unlimited, events);
    Scenario { timeout: 10.0, ..scenario }
}

fn build_spike(client_count: usize) -> Scenario {
    let traffic = build_traffic(30_000.0, 1.0 / 30.0, 0.15);
    let mut scenario = build_scenario(traffic, Capacity::Unlimited, vec![]);
    for replica in &mut scenario.replicas {
        replica.error_threshold = Some((429, 100));
    }
    Scenario { client_count, timeout: 10.0, ..scenario }
}

fn build_burst_then_low_load() -> Scenario {
    let mut scenario = build_scenario(build_traffic(1e6, 0.001, 0.1), Capacity::Unlimited, vec![]);
    scenario.traffic.push(Traffic { start: 1.001, ..build_traffic(10.0, 20.0, 0.1) });
    scenario.replicas.truncate(1);
    Scenario { client_count: 1, timeout: 300.0, ..scenario }
}
