//! Workloads that overload control is known to harm, or to leave unprotected.

use super::{NamedScenario, Target};
use crate::scenario::{
    Arrivals, Capacity, Effect, Event, Keys, Partition, Replica, Scenario, Scope, ServiceTime,
    Topology, Traffic,
};

const SERVICE_TIME: ServiceTime = ServiceTime::LogNormal { mean: 0.05, sigma: 0.25 };
const ALWAYS: std::ops::Range<f64> = 0.0..f64::INFINITY;

/// Workloads in which no middleware fails few calls or none.
pub(super) fn list_harm_scenarios() -> Vec<NamedScenario> {
    let name_scenario = |name, scenario| NamedScenario { name, scenario, target: Target::General };
    vec![
        name_scenario("batch_on_pool", Scenario::new(build_batch(300, 8000), build_pool(20))),
        name_scenario("surge", build_surge()),
        name_scenario("capacity_doubles", build_capacity_step()),
        name_scenario("batch_short_outage", build_batch_outage()),
        name_scenario("batch_broken_items", build_broken_items()),
        NamedScenario {
            name: "broken_tenant",
            scenario: build_broken_tenant(),
            target: Target::MaxTenantFailureRatio { tenant: 1, ratio: 0.0 },
        },
        name_scenario("long_polls", build_long_polls()),
        name_scenario("sublinear_load_step", build_load_step()),
        name_scenario("slow_reads", build_slow_reads()),
        name_scenario("slow_replica_needed", build_slow_replica()),
        NamedScenario {
            name: "resource_over_quota",
            scenario: build_resource_quota(),
            target: Target::MaxTenantFailureRatio { tenant: 1, ratio: 0.0 },
        },
    ]
}

/// Workloads in which no middleware fails most calls.
pub(super) fn list_protection_scenarios() -> Vec<NamedScenario> {
    let quiet_tenant = Target::MaxTenantFailureRatio { tenant: 1, ratio: 0.05 };
    let scenarios = [
        // 85% of 200 calls a second for 60 s.
        ("mixed_costs", build_mixed_costs(), Target::MinSuccessCount(10_200)),
        // 75% of 140 calls a second for 40 s.
        ("retry_storm", build_retry_storm(), Target::MinSuccessCount(4200)),
        // 85% of 200 calls a second for 30 s.
        ("shared_pool_600_routes", build_shared_pool(), Target::MinSuccessCount(5100)),
        ("tenant_with_slow_calls", build_unequal_tenants(Topology::Server), quiet_tenant),
        ("tenant_behind_gateway", build_unequal_tenants(Topology::ClientAndServer), quiet_tenant),
    ];
    scenarios.map(|(name, scenario, target)| NamedScenario { name, scenario, target }).into()
}

fn build_pool(size: usize) -> Capacity {
    Capacity::Pool { size, finishes_cancelled: false }
}

fn build_uncancellable_pool(size: usize) -> Capacity {
    Capacity::Pool { size, finishes_cancelled: true }
}

fn build_batch(worker_count: usize, call_count: usize) -> Traffic {
    Traffic::new(Arrivals::ClosedLoop { worker_count, call_count }, SERVICE_TIME)
}

fn build_poisson(rate: f64, duration: f64) -> Traffic {
    Traffic::new(Arrivals::Poisson { rate, duration }, SERVICE_TIME)
}

fn build_failure(status: u16) -> Effect {
    Effect::Fail { status, ratio: 1.0, latency_factor: 1.0 }
}

fn build_surge() -> Scenario {
    let mut scenario = Scenario::new(build_poisson(200.0, 30.0), build_pool(20));
    scenario.traffic.push(Traffic { start: 10.0, ..build_poisson(600.0, 5.0) });
    scenario
}

fn build_capacity_step() -> Scenario {
    let events = vec![Event::new(15.0..f64::INFINITY, Effect::Capacity(2.0))];
    Scenario { events, ..Scenario::new(build_poisson(600.0, 35.0), build_pool(20)) }
}

fn build_batch_outage() -> Scenario {
    let events = vec![Event::new(3.0..3.3, build_failure(503))];
    Scenario { events, ..Scenario::new(build_batch(32, 8000), Capacity::Unlimited) }
}

fn build_broken_items() -> Scenario {
    let event = Event { scope: Scope::Items(1000..1050), ..Event::new(ALWAYS, build_failure(500)) };
    Scenario { events: vec![event], ..Scenario::new(build_batch(16, 3000), Capacity::Unlimited) }
}

fn build_broken_tenant() -> Scenario {
    let mut scenario = Scenario::new(build_poisson(160.0, 45.0), Capacity::Unlimited);
    scenario.traffic.push(Traffic { tenants: Keys::single(1), ..build_poisson(40.0, 45.0) });
    let event = Event::new(3.0..f64::INFINITY, build_failure(500));
    scenario.events.push(Event { scope: Scope::Tenant(0), ..event });
    scenario
}

fn build_long_polls() -> Scenario {
    let service_time = ServiceTime::LongPoll { max_interval: 20.0 };
    let traffic = Traffic { service_time, ..build_batch(300, 15_000) };
    Scenario { topology: Topology::Server, ..Scenario::new(traffic, Capacity::Unlimited) }
}

fn build_load_step() -> Scenario {
    let service_time = ServiceTime::Fixed(0.2);
    let base_load = Traffic { service_time, ..build_poisson(5.0, 90.0) };
    let mut scenario = Scenario::new(base_load, Capacity::Sublinear { size: 8 });
    scenario.traffic.push(Traffic { service_time, start: 30.0, ..build_poisson(115.0, 60.0) });
    scenario
}

fn build_slow_reads() -> Scenario {
    let service_time = ServiceTime::Uniform { min: 1.0, max: 28.0 };
    Scenario::new(Traffic { service_time, ..build_poisson(5.0, 120.0) }, Capacity::Unlimited)
}

fn build_slow_replica() -> Scenario {
    let fast = Replica::new(build_pool(7));
    let slow = Replica { latency_factor: 5.0, ..Replica::new(build_pool(35)) };
    let scenario = Scenario::new(build_poisson(300.0, 60.0), Capacity::Unlimited);
    Scenario { replicas: vec![fast, fast, slow], timeout: 2.0, ..scenario }
}

/// Tenant 0 uses the resource that is over its quota, and tenant 1 the others.
fn build_resource_quota() -> Scenario {
    let quota = Capacity::TokenBucket { rate: 10.0, burst: 10.0 };
    let mut scenario = Scenario::new(build_poisson(100.0, 30.0), quota);
    let resources = Keys { first: 1, ..Keys::uniform(200) };
    let traffic = Traffic { resources, tenants: Keys::single(1), ..build_poisson(100.0, 30.0) };
    scenario.traffic.push(traffic);
    Scenario { partition: Partition::Resource, ..scenario }
}

fn build_mixed_costs() -> Scenario {
    let service_time = ServiceTime::Mixed { mean: 0.1 };
    let traffic = Traffic { service_time, ..build_poisson(400.0, 60.0) };
    let scenario = Scenario::new(traffic, build_uncancellable_pool(20));
    Scenario { topology: Topology::Server, timeout: 3.0, ..scenario }
}

fn build_retry_storm() -> Scenario {
    let pool = build_uncancellable_pool(10);
    Scenario {
        topology: Topology::Server,
        timeout: 1.0,
        sends_deadline: false,
        caller_retry_count: 3,
        events: vec![Event::new(5.0..8.0, Effect::Stall)],
        ..Scenario::new(build_poisson(140.0, 40.0), pool)
    }
}

fn build_shared_pool() -> Scenario {
    let traffic = Traffic { routes: Keys::uniform(600), ..build_poisson(600.0, 30.0) };
    let pool = build_uncancellable_pool(10);
    Scenario { topology: Topology::Server, timeout: 2.0, ..Scenario::new(traffic, pool) }
}

fn build_unequal_tenants(topology: Topology) -> Scenario {
    let slow_calls = Traffic { service_time: ServiceTime::Fixed(1.0), ..build_poisson(60.0, 40.0) };
    let mut scenario = Scenario::new(slow_calls, build_uncancellable_pool(20));
    scenario.traffic.push(Traffic { tenants: Keys::single(1), ..build_poisson(100.0, 40.0) });
    Scenario { topology, timeout: 5.0, has_fair_by: true, ..scenario }
}
