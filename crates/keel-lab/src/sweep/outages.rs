//! Outages of several lengths on the standard backend. Recovery must take at most a tenth of each,
//! or a second.

use std::time::Duration;

use super::run_pairs;
use crate::report::{self, MissedGoals};
use crate::sim::{Fault, Scale, Scenario, Trial, describe_recovery};
use crate::stats;

const DURATIONS_S: [u64; 7] = [3, 5, 10, 20, 30, 60, 120];
/// The breaker's waits have jitter, so one run is not representative.
const REPEATS: usize = 5;

pub(super) fn check(missed_goals: &mut MissedGoals) {
    let scenarios = DURATIONS_S.map(|seconds| vec![create_outage(seconds); REPEATS]).concat();
    let trials = run_pairs("outages", &scenarios, |pair| pair.keel);
    let rows = DURATIONS_S.iter().zip(trials.chunks(REPEATS)).map(|(seconds, trials)| {
        let recovery = Trial::max_recovery_time(trials);
        let target = Duration::from_millis(100 * seconds.max(&10));
        let met = recovery.is_some_and(|time| time <= target);
        let time = describe_recovery(recovery);
        let verdict =
            missed_goals.check(met, format!("recovery from a {seconds} s outage: {time}"));
        let load = stats::find_max(trials.iter().map(Trial::compute_load));
        [format!("{seconds} s"), format!("{load:.3}×"), time, verdict]
    });
    let title = format!("Outages: keel's worst of {REPEATS} runs");
    report::table(&title, 1, ["outage", "load", "recovery", ""], rows);
}

fn create_outage(seconds: u64) -> Scenario {
    let margin = Duration::from_secs(10);
    let end = margin + Duration::from_secs(seconds);
    Scenario {
        fault: Fault::Fail(1.0),
        fault_window: margin..end,
        duration: end + 2 * margin,
        ..Scale::STANDARD.healthy("outage")
    }
}
