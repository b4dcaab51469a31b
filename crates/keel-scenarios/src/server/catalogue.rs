//! The server scenarios, parameterized by [`Shape`].

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower_keel::preset::ServerBuilder;
use tower_keel::{Keel, Priority};

use super::{Flow, Scenario, Work};
use crate::ms;

pub const SCENARIO_NAMES: [&str; 16] = [
    "one-route",
    "with-health",
    "with-fast-route",
    "shared-pool",
    "noisy-tenant",
    "priority",
    "many-routes",
    "cold-start",
    "slow-uploads",
    "healthy",
    "healthy-bursts",
    "healthy-shift",
    "healthy-jump",
    "healthy-ramp",
    "healthy-quitters",
    "healthy-spread",
];

/// The server's connection pool and path format.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub seed: u64,
    pub connections: u32,
    pub latency: Duration,
    /// The maximum relative deviation of a call's service time from `latency`.
    pub noise: f64,
    pub has_router: bool,
    work_path: &'static str,
}

impl Shape {
    /// Seed 0 is 20 connections of 50 ms.
    pub fn from_seed(seed: u64) -> Self {
        if seed == 0 {
            return Self {
                seed,
                connections: 20,
                latency: ms(50),
                noise: 0.0,
                has_router: true,
                work_path: "/work",
            };
        }
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            seed,
            connections: rng.random_range(12..=48),
            latency: ms(rng.random_range(20..=100)),
            has_router: rng.random(),
            noise: rng.random_range(0.0..0.8),
            work_path: "/v2/users/{id}/feed",
        }
    }

    /// Calls per second.
    pub fn capacity(&self) -> f64 {
        f64::from(self.connections) / self.latency.as_secs_f64()
    }

    /// Pooled calls at `ratio` times the capacity, and at a sixth of that during the warm-up.
    fn pooled_flow(&self, path: &str, ratio: f64, max_failure_ratio: f64) -> Flow {
        let rate = self.capacity() * ratio;
        Flow {
            rates: (rate / 6.0, rate),
            max_failure_ratio,
            ..steady_flow(path, Work::Pooled, 0.0)
        }
    }
}

fn steady_flow(path: &str, work: Work, rate: f64) -> Flow {
    Flow {
        path: path.into(),
        tenant: "",
        work,
        rates: (rate, rate),
        bursts: None,
        cancel_after: None,
        max_failure_ratio: 0.0,
    }
}

fn fixed_latency(millis: u64) -> Work {
    Work::Step(ms(millis), ms(millis))
}

impl Scenario {
    /// An 8 ms computation, for a server with one thread on a real clock.
    pub fn busy_threads() -> Self {
        Self::new("busy-threads", Shape { connections: 1, latency: ms(8), ..Shape::from_seed(0) })
    }

    /// `name` must be one of [`SCENARIO_NAMES`].
    pub fn new(name: &'static str, shape: Shape) -> Self {
        let work =
            |ratio, max_failure_ratio| shape.pooled_flow(shape.work_path, ratio, max_failure_ratio);
        let overload = work(3.0, 1.0);
        let fast = steady_flow("/fast", fixed_latency(2), 200.0);
        let flows = match name {
            "one-route" | "cold-start" => vec![overload],
            "busy-threads" => vec![Flow { work: Work::CpuBound, ..overload }],
            "with-health" => vec![overload, steady_flow("/healthz", fixed_latency(0), 5.0)],
            "with-fast-route" => vec![overload, fast],
            "shared-pool" => vec![overload, shape.pooled_flow("/small", 0.1, 0.01)],
            "noisy-tenant" => vec![work(2.9, 1.0), Flow { tenant: "quiet", ..work(0.1, 0.01) }],
            "priority" => {
                vec![shape.pooled_flow("/pay", 0.3, 0.01), shape.pooled_flow("/batch", 2.7, 1.0)]
            }
            "many-routes" => {
                (0..30).map(|n| shape.pooled_flow(&format!("/r{n}"), 0.1, 1.0)).collect()
            }
            "slow-uploads" => {
                vec![
                    work(0.75, 0.0),
                    steady_flow(shape.work_path, Work::PooledAfter(ms(10_000)), 5.0),
                ]
            }
            "healthy" => {
                vec![work(0.75, 0.0), fast, steady_flow("/poll", fixed_latency(1500), 50.0)]
            }
            "healthy-bursts" => {
                let bursts = Some((shape.capacity() as u32, ms(1600)));
                vec![Flow { rates: (shape.capacity() / 2.0, 0.0), bursts, ..work(0.0, 0.0) }]
            }
            "healthy-shift" => {
                vec![steady_flow(shape.work_path, Work::Step(ms(20), ms(400)), 300.0)]
            }
            "healthy-jump" | "healthy-ramp" => {
                let ramp_duration = ms(if name == "healthy-jump" { 1 } else { 8000 });
                vec![steady_flow(
                    shape.work_path,
                    Work::Ramp(ms(20), ms(400), ramp_duration),
                    300.0,
                )]
            }
            "healthy-quitters" => vec![
                Flow {
                    cancel_after: Some(ms(500)),
                    max_failure_ratio: 1.0,
                    ..steady_flow("/slow", fixed_latency(2000), 100.0)
                },
                steady_flow("/quick", fixed_latency(5), 5.0),
            ],
            "healthy-spread" => vec![
                steady_flow("/spread", Work::LogNormal(shape.latency / 2), 300.0),
                steady_flow("/cached", Work::Cached(ms(2), shape.latency * 2), 300.0),
            ],
            _ => panic!("unknown scenario `{name}`"),
        };
        let (warm_up, settling_time) = if name == "cold-start" { (0, 5000) } else { (5000, 0) };
        let goal = match name {
            "busy-threads" => Some((0.75, f64::INFINITY)),
            "many-routes" => Some((0.95, 5.0)),
            _ if name == "slow-uploads" || name.starts_with("healthy") => None,
            _ => Some((0.95, 3.0)),
        };
        Self { name, shape, warm_up: ms(warm_up), settling_time: ms(settling_time), goal, flows }
    }

    /// The preset, with only the settings that the scenario requires.
    pub fn preset(&self) -> ServerBuilder {
        // A preset draws its hashers' keys when it is built, which is before `run`.
        tower_keel::seed_thread_rng(self.shape.seed);
        match self.name {
            "noisy-tenant" => {
                Keel::server().fair_by(|head| head.header("tenant").unwrap_or_default().into())
            }
            "priority" => Keel::server().priority(|head| match head.uri.path() {
                "/pay" => Priority::Critical,
                _ => Priority::Sheddable,
            }),
            _ => Keel::server(),
        }
    }
}
