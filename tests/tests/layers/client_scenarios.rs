//! The client scenarios, most at a fifth of the standard rate. The lab runs them in full.

use keel_scenarios::client::{Deadline, Scenario, Shape};
use keel_tests::ms;

async fn assert_goal_met(name: &'static str) {
    let mut shape = Shape::from_seed(0);
    shape.rate = 100.0;
    shape.latency = ms(40);
    let mut scenario = Scenario::new(name, shape);
    match name {
        "long-outage" => scenario.shape.rate = 10.0,
        // Rate estimation needs enough samples. At a lower rate, retry jitter dominates the result.
        "quota" => scenario.shape = Shape::from_seed(0),
        _ => scenario.shape.rate = scenario.shape.rate.min(100.0),
    }
    let keel = scenario.run_keel(Deadline::Set).await;
    let bare = scenario.run_bare().await;
    let missed_goals = scenario.find_missed_goals(&keel, &bare, Deadline::Set);
    assert!(
        missed_goals.is_empty(),
        "missed {missed_goals:?}: {} failed calls, {} without middleware",
        keel.count_failures(),
        bare.count_failures()
    );
}

macro_rules! scenario_tests {
    ($($test:ident: $scenario:literal;)*) => {$(
        #[tokio::test(start_paused = true)]
        async fn $test() {
            assert_goal_met($scenario).await;
        }
    )*};
}

scenario_tests! {
    bad_route: "bad-route";
    slow_route: "slow-route";
    blackhole: "blackhole";
    quota: "quota";
    hot_key: "hot-key";
    restarts: "restarts";
    long_outage: "long-outage";
    slow_probes: "slow-probes";
    replica_hangs: "replica-hangs";
    replica_lags: "replica-lags";
    replica_flakes_writes: "replica-flakes-writes";
    replica_refuses_writes: "replica-refuses-writes";
}
