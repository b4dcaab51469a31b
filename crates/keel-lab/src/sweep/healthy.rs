//! Traffic that a bare timeout serves without loss. The preset must reject none of it.

use super::{Pair, describe_scale, run_pairs};
use crate::report::{self, MissedGoals};
use crate::sim::{Bursts, Route, Scale, Scenario};

pub(super) fn check(scales: &[Scale], missed_goals: &mut MissedGoals) {
    let names = create_scenarios(Scale::STANDARD).map(|scenario| scenario.name);
    let scenarios: Vec<_> = scales.iter().copied().flat_map(create_scenarios).collect();
    let counts = run_pairs("healthy", &scenarios, |Pair { keel, bare }| {
        (keel.count_rejections(), keel.count_failures(), bare.count_failures())
    });

    let rows = scales.iter().zip(counts.chunks(names.len())).map(|(&scale, counts)| {
        let backend = describe_scale(scale);
        let mut row = vec![backend.clone()];
        row.extend(
            counts.iter().map(|(rejected, keel, bare)| format!("{rejected} / {keel} / {bare}")),
        );
        // A failure with the timeout alone also misses the goal, since the backend is then unhealthy.
        let unhealthy = names.iter().zip(counts).filter(|&(_, &counts)| counts != (0, 0, 0));
        let unhealthy: Vec<_> = unhealthy.map(|(&name, _)| name).collect();
        row.push(
            missed_goals
                .check(unhealthy.is_empty(), format!("{backend}: failed calls in {unhealthy:?}")),
        );
        row
    });
    let title = "Healthy backends: rejected by keel / failed with keel / failed with timeout only";
    report::table(title, 1, [&["backend"][..], &names, &[""]].concat(), rows);
}

fn create_scenarios(scale: Scale) -> [Scenario; 4] {
    [
        scale.healthy("steady"),
        with_bursts(scale.healthy("bursty"), 0.6),
        with_slow_routes(scale.healthy("mixed")),
        // The slowest route leaves 0.3 of the attempt timeout for the queue.
        with_bursts(with_slow_routes(scale.healthy("bursty and mixed")), 0.2),
    ]
}

/// Every five attempt timeouts, adds a burst that takes `ratio` of an attempt timeout to drain.
fn with_bursts(scenario: Scenario, ratio: f64) -> Scenario {
    let capacity = f64::from(scenario.workers) / mean_latency_s(&scenario.routes);
    let calls = (capacity * ratio * scenario.attempt_timeout.as_secs_f64()) as usize;
    Scenario { bursts: Some(Bursts { calls, interval: 5 * scenario.attempt_timeout }), ..scenario }
}

/// 10% of calls take 0.2 of the attempt timeout, and 5% take 0.7 of it.
fn with_slow_routes(scenario: Scenario) -> Scenario {
    let attempt_timeout = scenario.attempt_timeout;
    let routes = vec![
        Route { ratio: 0.85, ..scenario.routes[0] },
        Route { path: "/search", ratio: 0.1, latency: attempt_timeout.mul_f64(0.2) },
        Route { path: "/report", ratio: 0.05, latency: attempt_timeout.mul_f64(0.7) },
    ];
    // 50% utilization, plus six workers so that a few slow calls cannot block a small backend.
    let workers = (2.0 * f64::from(scenario.rate) * mean_latency_s(&routes)).ceil() as u32 + 6;
    Scenario { routes, workers, ..scenario }
}

fn mean_latency_s(routes: &[Route]) -> f64 {
    routes.iter().map(|route| route.ratio * route.latency.as_secs_f64()).sum()
}
