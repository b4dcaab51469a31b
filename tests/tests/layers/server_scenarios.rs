//! Short runs of the server scenarios. The lab runs them in full, on many shapes.

use keel_scenarios::server::{Callers, Scenario, Shape};
use keel_tests::ms;
use tower_keel::BulkheadSettings;

async fn assert_goal_met(name: &'static str, callers: Callers) {
    let scenario = Scenario::new(name, Shape::from_seed(0));
    let keel = scenario.preset().build().unwrap();
    let outcome = scenario.run(callers, ms(10_000), |app| app.layer(keel)).await;
    assert!(outcome.meets_goal(&scenario), "{outcome:?}");
}

#[tokio::test(start_paused = true)]
async fn target_latency_bounds_wait() {
    let scenario = Scenario::new("one-route", Shape::from_seed(0));
    let bulkhead = BulkheadSettings::default().target_latency(ms(1000));
    let keel = scenario.preset().bulkhead(bulkhead).build().unwrap();
    let outcome = scenario.run(Callers::LongTimeout, ms(10_000), |app| app.layer(keel)).await;
    assert!(outcome.goodput >= 0.95 && outcome.median <= 3.0, "{outcome:?}");
}

macro_rules! scenario_tests {
    ($($test:ident: $scenario:literal, $callers:ident;)*) => {$(
        #[tokio::test(start_paused = true)]
        async fn $test() {
            assert_goal_met($scenario, Callers::$callers).await;
        }
    )*};
}

scenario_tests! {
    one_route: "one-route", LongTimeout;
    with_health: "with-health", SendDeadline;
    with_fast_route: "with-fast-route", Disconnect;
    shared_pool: "shared-pool", SendDeadline;
    noisy_tenant: "noisy-tenant", SendDeadline;
    priority: "priority", Disconnect;
    many_routes: "many-routes", Disconnect;
    cold_start: "cold-start", SendDeadline;
    slow_uploads: "slow-uploads", SendDeadline;
    healthy: "healthy", SendDeadline;
    healthy_bursts: "healthy-bursts", SendDeadline;
    healthy_shift: "healthy-shift", SendDeadline;
    healthy_jump: "healthy-jump", SendDeadline;
    healthy_ramp: "healthy-ramp", SendDeadline;
    healthy_quitters: "healthy-quitters", Disconnect;
    healthy_spread: "healthy-spread", SendDeadline;
}
