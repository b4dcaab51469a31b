//! Draws a scenario from a seed.
//!
//! A scenario has a fixed number of calls, and its duration follows from its rate. So a run costs
//! the same whether a call takes a millisecond or a minute.

use rand::rngs::Xoshiro256PlusPlus;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::scenario::{
    Arrivals, Capacity, Effect, Event, Keys, Partition, Replica, Scenario, Scope, ServiceTime,
    Topology, Traffic,
};

/// The expected number of calls, and the most that a surge adds.
const CALL_COUNT: f64 = 3000.0;
/// The expected number of calls under lasting overload.
const OVERLOAD_CALL_COUNT: f64 = 6000.0;
/// Overload is lasting if it goes on for this many times the timeout.
const OVERLOAD_TIMEOUT_COUNT: f64 = 8.0;
/// Bounds of the mean arrival rate, in calls per second.
const MIN_RATE: f64 = 0.1;
const MAX_RATE: f64 = 5000.0;

/// Returns the scenario of `seed`.
pub fn generate_scenario(seed: u64) -> Scenario {
    let sampler = &mut Sampler(Xoshiro256PlusPlus::seed_from_u64(seed));
    let regime = sampler.choose(&[
        (Regime::Underload, 45),
        (Regime::Saturation, 10),
        (Regime::Overload, 22),
        (Regime::ClosedLoop, 23),
    ]);
    let mean_time = if sampler.sample_bool(0.6) {
        sampler.sample_log_uniform(0.005, 0.5)
    } else {
        sampler.sample_log_uniform(0.001, 60.0)
    };
    let mut traffic = Traffic {
        // Replaced below, once the rate is known.
        arrivals: Arrivals::Poisson { rate: 0.0, duration: 0.0 },
        start: 0.0,
        service_time: sampler.sample_service_time(mean_time),
        routes: sampler.sample_keys(600.0),
        tenants: sampler.sample_keys(50.0),
        resources: Keys::uniform(1000),
    };
    let capacity_kind = sampler.sample_capacity_kind(regime);
    let mut partition =
        sampler.choose(&[(Partition::Shared, 6), (Partition::Route, 3), (Partition::Tenant, 1)]);
    if capacity_kind == CapacityKind::ResourceQuota {
        partition = Partition::Resource;
        traffic.resources.hot_ratio = sampler.0.random_range(0.2..0.8);
    }

    // The load is the offered work of the busiest partition, as a multiple of its capacity.
    let load = match regime {
        Regime::Underload => sampler.0.random_range(0.1..0.9),
        Regime::Saturation => sampler.0.random_range(0.9..1.3),
        Regime::Overload => sampler.0.random_range(1.5..4.0),
        Regime::ClosedLoop => 1.0,
    };
    let calls_per_slot = load / get_bottleneck_ratio(&traffic, partition);
    let mut max_timeout_ratio = 1000.0;
    let mut max_size = 200.0;
    let mut call_count = CALL_COUNT;
    if regime == Regime::Overload {
        call_count = OVERLOAD_CALL_COUNT;
        // The product of the size and the timeout ratio at which the overload is just lasting.
        let max_product = call_count / (OVERLOAD_TIMEOUT_COUNT * calls_per_slot);
        max_timeout_ratio = max_product / 2.0;
        max_size = max_product;
    }
    let timeout_ratio = sampler.sample_log_uniform(5.0, max_timeout_ratio);
    if regime == Regime::Overload {
        max_size /= timeout_ratio;
    }
    let slot_rate = calls_per_slot / mean_time;
    let size = sampler.sample_log_uniform(2.0, max_size);
    let size = size.clamp(MIN_RATE / slot_rate, MAX_RATE / slot_rate).round().max(1.0);
    let mut rate = size * slot_rate;
    traffic.arrivals = if regime == Regime::ClosedLoop {
        let worker_count = sampler.sample_log_uniform(1.0, 1000.0).round();
        rate = rate.min(worker_count / mean_time);
        Arrivals::ClosedLoop {
            worker_count: worker_count as usize,
            call_count: call_count as usize,
        }
    } else {
        sampler.sample_open_loop(rate, call_count)
    };

    let duration = call_count / rate;
    let timeout = timeout_ratio * mean_time;
    let mut scenario = Scenario {
        seed,
        topology: sampler.choose(&[
            (Topology::Client, 30),
            (Topology::Call, 15),
            (Topology::Server, 30),
            (Topology::ClientAndServer, 17),
            (Topology::Chain, 8),
        ]),
        client_count: sampler.choose(&[(1, 4), (50, 1)]),
        timeout,
        sends_deadline: sampler.sample_bool(0.65),
        caller_retry_count: sampler.choose(&[(0, 8), (1, 1), (3, 1)]),
        caller_retry_delay: sampler.sample_log_uniform(0.01, 1.0) * timeout,
        is_read: sampler.sample_bool(0.7),
        has_fair_by: traffic.tenants.count > 1 && sampler.sample_bool(0.6),
        replicas: sampler.sample_replicas(capacity_kind, size, mean_time),
        partition,
        is_lasting_overload: regime == Regime::Overload
            && duration >= 0.8 * OVERLOAD_TIMEOUT_COUNT * timeout,
        ..Scenario::new(traffic, Capacity::Unlimited)
    };
    sampler.add_event(&mut scenario, rate, duration);
    scenario
}

#[derive(Clone, Copy, PartialEq)]
enum Regime {
    Underload,
    Saturation,
    Overload,
    ClosedLoop,
}

#[derive(Clone, Copy, PartialEq)]
enum CapacityKind {
    Unlimited,
    Pool { finishes_cancelled: bool },
    Sublinear,
    Thrashing,
    ConcurrencyQuota { status: u16 },
    TokenBucket,
    FixedWindow,
    ResourceQuota,
}

#[derive(Clone, Copy)]
enum EventKind {
    None,
    Surge,
    Stall,
    Outage,
    CapacityStep,
    LatencyStep,
    RandomFailures,
    BrokenRoute,
    BrokenTenant,
    BrokenReplica,
    BrokenItems,
}

/// The share of all calls that use the capacity of the busiest partition.
fn get_bottleneck_ratio(traffic: &Traffic, partition: Partition) -> f64 {
    let keys = match partition {
        Partition::Shared => Keys::single(0),
        Partition::Route => traffic.routes,
        Partition::Tenant => traffic.tenants,
        Partition::Resource => traffic.resources,
    };
    let key_ratio = keys.hot_ratio + (1.0 - keys.hot_ratio) / keys.count as f64;
    match traffic.service_time {
        ServiceTime::Cached { hit_ratio, .. } => key_ratio * (1.0 - hit_ratio),
        _ => key_ratio,
    }
}

struct Sampler(Xoshiro256PlusPlus);

impl Sampler {
    fn choose<T: Copy>(&mut self, weighted_values: &[(T, u32)]) -> T {
        let choice = weighted_values.choose_weighted(&mut self.0, |(_, weight)| *weight);
        choice.expect("the weights are positive").0
    }

    fn sample_bool(&mut self, probability: f64) -> bool {
        self.0.random_bool(probability)
    }

    /// Returns `min` if `max` is below it.
    fn sample_log_uniform(&mut self, min: f64, max: f64) -> f64 {
        min * (max / min).max(1.0).powf(self.0.random())
    }

    fn sample_keys(&mut self, max_count: f64) -> Keys {
        if self.sample_bool(0.55) {
            return Keys::single(0);
        }
        let count = self.sample_log_uniform(2.0, max_count).round() as usize;
        let hot_ratio = self.choose(&[(0.0, 1), (0.5, 1), (0.8, 1)]);
        Keys { first: 0, count, hot_ratio }
    }

    fn sample_service_time(&mut self, mean: f64) -> ServiceTime {
        let sigma = self.0.random_range(0.2..1.2);
        let shape = self.0.random_range(1.5..3.0);
        let hit_ratio = self.0.random_range(0.3..0.9);
        self.choose(&[
            (ServiceTime::Fixed(mean), 4),
            (ServiceTime::LogNormal { mean, sigma }, 6),
            (ServiceTime::Pareto { mean, shape }, 3),
            (ServiceTime::Mixed { mean }, 3),
            (ServiceTime::Cached { miss_time: mean, hit_ratio }, 2),
            (ServiceTime::LongPoll { max_interval: 3.0 * mean }, 1),
            (ServiceTime::GroupCommit { interval: mean / 1.5 }, 1),
        ])
    }

    fn sample_open_loop(&mut self, rate: f64, call_count: f64) -> Arrivals {
        let duration = call_count / rate;
        let burst_size = self.sample_log_uniform(5.0, 500.0).round();
        let bursts = Arrivals::Periodic {
            burst_size: burst_size as usize,
            interval: burst_size / rate,
            call_count: call_count as usize,
        };
        self.choose(&[
            (Arrivals::Poisson { rate, duration }, 3),
            (Arrivals::Ramp { peak_rate: 2.0 * rate, duration }, 1),
            (bursts, 1),
        ])
    }

    fn sample_capacity_kind(&mut self, regime: Regime) -> CapacityKind {
        let status = self.choose(&[(429, 1), (503, 1), (500, 1)]);
        self.choose(&[
            (CapacityKind::Unlimited, if regime == Regime::Overload { 0 } else { 3 }),
            (CapacityKind::Pool { finishes_cancelled: false }, 5),
            (CapacityKind::Pool { finishes_cancelled: true }, 3),
            (CapacityKind::Sublinear, 2),
            (CapacityKind::Thrashing, 2),
            (CapacityKind::ConcurrencyQuota { status }, 3),
            (CapacityKind::TokenBucket, 1),
            (CapacityKind::FixedWindow, 1),
            (CapacityKind::ResourceQuota, 1),
        ])
    }

    /// Divides `total_size` slots unequally among up to five replicas.
    fn sample_replicas(&mut self, kind: CapacityKind, total_size: f64, mean: f64) -> Vec<Replica> {
        let count = if self.sample_bool(0.65) { 1 } else { self.0.random_range(2..=5) };
        let count = count.min(total_size as usize);
        let weights: Vec<f64> = (0..count).map(|_| self.sample_log_uniform(1.0, 3.0)).collect();
        let weight_sum: f64 = weights.iter().sum();
        let window = self.choose(&[(1.0, 3), (10.0, 1), (60.0, 1)]);
        let mut replicas = Vec::new();
        for (index, weight) in weights.iter().enumerate() {
            // A slower replica has more slots, so its throughput is unchanged.
            let is_slow = index > 0 && self.sample_bool(0.2);
            let latency_factor = if is_slow { self.0.random_range(1.5..4.0) } else { 1.0 };
            let share = total_size * weight / weight_sum;
            let size = (share * latency_factor).round().max(1.0) as usize;
            let rate = share / mean;
            let capacity = match kind {
                CapacityKind::Unlimited => Capacity::Unlimited,
                CapacityKind::Pool { finishes_cancelled } => {
                    Capacity::Pool { size, finishes_cancelled }
                }
                CapacityKind::Sublinear => Capacity::Sublinear { size },
                CapacityKind::Thrashing => Capacity::Thrashing { size },
                CapacityKind::ConcurrencyQuota { status } => {
                    Capacity::ConcurrencyQuota { size, status }
                }
                CapacityKind::TokenBucket | CapacityKind::ResourceQuota => {
                    Capacity::TokenBucket { rate, burst: rate.clamp(5.0, 100.0) }
                }
                CapacityKind::FixedWindow => {
                    // A window holds at least five calls, and a run has several windows.
                    let window = f64::clamp(window, 5.0 / rate, 300.0 / rate);
                    Capacity::FixedWindow { quota: rate * window, window }
                }
            };
            replicas.push(Replica { latency_factor, ..Replica::new(capacity) });
        }
        replicas
    }

    fn add_event(&mut self, scenario: &mut Scenario, rate: f64, duration: f64) {
        let traffic = scenario.traffic[0].clone();
        let kind = self.choose(&[
            (EventKind::None, 10),
            (EventKind::Surge, 3),
            (EventKind::Stall, 2),
            (EventKind::Outage, 2),
            (EventKind::CapacityStep, 2),
            (EventKind::LatencyStep, 2),
            (EventKind::RandomFailures, 2),
            (EventKind::BrokenRoute, if traffic.routes.count > 1 { 3 } else { 0 }),
            (EventKind::BrokenTenant, if traffic.tenants.count > 1 { 3 } else { 0 }),
            (EventKind::BrokenReplica, if scenario.replicas.len() > 1 { 4 } else { 0 }),
            (EventKind::BrokenItems, 1),
        ]);
        let start = self.0.random_range(0.15..0.5) * duration;
        let length = self.sample_log_uniform(0.1, f64::min(300.0, 0.4 * duration));
        let status = self.choose(&[(500, 1), (503, 1)]);
        let latency_factor = self.choose(&[(0.05, 1), (1.0, 1)]);
        let failure = Effect::Fail { status, ratio: 1.0, latency_factor };
        let temporary = start..start + length;
        let permanent = start..f64::INFINITY;
        let event = match kind {
            EventKind::None => return,
            EventKind::Surge => {
                let rate = rate * self.sample_log_uniform(1.0, 9.0);
                let arrivals = Arrivals::Poisson { rate, duration: length.min(CALL_COUNT / rate) };
                scenario.traffic.push(Traffic { arrivals, start, ..traffic });
                return;
            }
            EventKind::Stall => Event::new(temporary, Effect::Stall),
            EventKind::Outage => Event::new(temporary, failure),
            EventKind::CapacityStep => {
                Event::new(permanent, Effect::Capacity(self.sample_log_uniform(0.3, 3.0)))
            }
            EventKind::LatencyStep => {
                Event::new(permanent, Effect::Latency(self.sample_log_uniform(0.3, 5.0)))
            }
            EventKind::RandomFailures => {
                let ratio = self.sample_log_uniform(0.005, 0.4);
                Event::new(0.0..f64::INFINITY, Effect::Fail { status, ratio, latency_factor })
            }
            EventKind::BrokenRoute => {
                Event { scope: Scope::Route(0), ..Event::new(permanent, failure) }
            }
            EventKind::BrokenTenant => {
                Event { scope: Scope::Tenant(0), ..Event::new(permanent, failure) }
            }
            EventKind::BrokenReplica => {
                let effect = self.choose(&[(failure, 2), (Effect::Stall, 1)]);
                Event { replica: Some(0), ..Event::new(start..start + duration / 2.0, effect) }
            }
            EventKind::BrokenItems => {
                let first = (start * rate) as usize;
                let count = self.sample_log_uniform(5.0, 200.0) as usize;
                let scope = Scope::Items(first..first + count);
                Event { scope, ..Event::new(0.0..f64::INFINITY, failure) }
            }
        };
        scenario.events.push(event);
    }
}
