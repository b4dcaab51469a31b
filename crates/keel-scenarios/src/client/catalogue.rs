//! The client scenarios, parameterized by [`Shape`].

use std::time::Duration;

use http::Method;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Fault, Goal, Kind, Scenario};
use crate::ms;

pub const SCENARIO_NAMES: [&str; 29] = [
    "blips",
    "flaky",
    "outage",
    "stall",
    "overload",
    "bad-route",
    "slow-route",
    "blackhole",
    "quota",
    "hot-key",
    "restarts",
    "fleet-outage",
    "fleet-overload",
    "fleet-stall",
    "thrash",
    "bad-replica",
    "long-outage",
    "long-outage-quiet",
    "slow-probes",
    "replica-fails",
    "replica-refuses",
    "replica-hangs",
    "replica-flakes",
    "replica-lags",
    "replica-fails-writes",
    "replica-refuses-writes",
    "replica-hangs-writes",
    "replica-flakes-writes",
    "replica-lags-writes",
];

/// The arrival rate and latency of a backend at 50% utilization.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub seed: u64,
    /// Calls per second.
    pub rate: f64,
    pub latency: Duration,
    pub(super) paths: [&'static str; 2],
}

impl Shape {
    /// Seed 0 is 500 calls per second with a latency of 20 ms.
    pub fn from_seed(seed: u64) -> Self {
        if seed == 0 {
            return Self { seed, rate: 500.0, latency: ms(20), paths: ["/search", "/orders"] };
        }
        let mut rng = StdRng::seed_from_u64(seed);
        Self {
            seed,
            rate: rng.random_range(250.0..800.0),
            latency: ms(rng.random_range(10..=50)),
            paths: ["/v2/users/{id}/feed?page=3", "/v2/users/{id}/orders"],
        }
    }

    pub fn worker_count(&self) -> u32 {
        (2.0 * self.rate * self.latency.as_secs_f64()).round().max(1.0) as u32
    }
}

impl Goal {
    /// The goal that applies to every scenario.
    pub const NO_WORSE: Self = Self {
        max_failure_factor: 1.15,
        max_collateral_ratio: 1.0,
        max_load: 1.25,
        max_warnings: u32::MAX,
    };
}

impl Scenario {
    /// `name` must be one of [`SCENARIO_NAMES`].
    pub fn new(name: &'static str, shape: Shape) -> Self {
        const DOWN: Fault = Fault::Fail(1.0, 503);
        /// Ten calls in the standard run.
        const COLLATERAL_TOLERANCE: f64 = 10.0 / 30_000.0;
        let create_scenario = |fault, seconds: std::ops::Range<u64>, goal| Self {
            name,
            shape,
            fault,
            fault_window: ms(1000 * seconds.start)..ms(1000 * seconds.end),
            duration: ms(60_000),
            caller_timeout: ms(2000),
            clients: if name.starts_with("fleet") { 50 } else { 1 },
            has_replicas: name.starts_with("replica"),
            method: if name.ends_with("writes") { Method::POST } else { Method::GET },
            secondary: (Kind::Other, 0.2),
            ride_out: Duration::ZERO,
            goal,
        };
        let default_goal = Goal::NO_WORSE;
        let failure_goal = |max_failure_factor| Goal { max_failure_factor, ..default_goal };
        // Round robin fails about 2/9 of all calls when one replica is down.
        let replica = |fault| {
            create_scenario(
                fault,
                10..50,
                failure_goal(if name.ends_with("writes") { 0.05 } else { 0.0045 }),
            )
        };
        let long_outage = |rate| Self {
            shape: Shape { rate, ..shape },
            duration: ms(400_000),
            ..create_scenario(
                DOWN,
                10..310,
                Goal { max_collateral_ratio: 0.0, max_load: 0.25, max_warnings: 2, ..default_goal },
            )
        };
        match name.trim_end_matches("-writes") {
            "blips" => create_scenario(Fault::Fail(0.05, 503), 0..60, default_goal),
            "flaky" => create_scenario(Fault::Fail(0.4, 503), 10..30, default_goal),
            "outage" => create_scenario(
                DOWN,
                10..20,
                Goal { max_collateral_ratio: 0.0, max_warnings: 2, ..default_goal },
            ),
            "stall" | "fleet-stall" => create_scenario(Fault::Stall, 10..20, default_goal),
            "overload" | "fleet-overload" => create_scenario(Fault::Slow(4), 10..30, default_goal),
            "bad-route" => create_scenario(
                Fault::BadRoute,
                10..40,
                Goal { max_collateral_ratio: COLLATERAL_TOLERANCE, ..default_goal },
            ),
            "slow-route" => create_scenario(
                Fault::SlowRoute(5),
                10..30,
                Goal { max_collateral_ratio: COLLATERAL_TOLERANCE, ..failure_goal(0.5) },
            ),
            "blackhole" => create_scenario(Fault::Hang(0.02), 0..60, failure_goal(0.1)),
            "quota" => create_scenario(
                Fault::Quota(0.6),
                10..40,
                Goal { max_load: 0.8, ..failure_goal(0.87) },
            ),
            "hot-key" => Self {
                secondary: (Kind::Hot, 0.1),
                ..create_scenario(
                    Fault::HotKey,
                    0..60,
                    Goal { max_collateral_ratio: 0.0, ..default_goal },
                )
            },
            "restarts" => Self {
                caller_timeout: ms(10_000),
                ride_out: ms(3000),
                ..create_scenario(Fault::Restarts, 0..60, failure_goal(0.01))
            },
            "fleet-outage" => create_scenario(DOWN, 10..30, Goal { max_load: 0.4, ..default_goal }),
            "thrash" => create_scenario(Fault::Thrash, 10..13, default_goal),
            "bad-replica" => create_scenario(Fault::Fail(1.0 / 3.0, 502), 10..40, default_goal),
            "long-outage" => long_outage(100.0),
            "long-outage-quiet" => long_outage(1.0),
            "slow-probes" => Self {
                caller_timeout: ms(10_000),
                secondary: (Kind::Long, 0.3),
                ..create_scenario(DOWN, 10..30, Goal { max_collateral_ratio: 0.0, ..default_goal })
            },
            "replica-fails" => replica(DOWN),
            "replica-refuses" => Self { goal: failure_goal(0.0), ..replica(Fault::Refuse) },
            "replica-hangs" => replica(Fault::Hang(1.0)),
            "replica-flakes" => replica(Fault::Fail(0.5, 503)),
            "replica-lags" => replica(Fault::Slow(10)),
            _ => panic!("unknown scenario `{name}`"),
        }
    }
}
