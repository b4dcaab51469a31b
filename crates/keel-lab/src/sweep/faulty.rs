//! The five faults at other scales. The preset must fail no more calls than a timeout alone.

use super::{Pair, describe_scale, run_pairs};
use crate::report::{self, MissedGoals};
use crate::sim::{Scale, Scenario};
use crate::stats;

const CLIENT_COUNT: usize = 50;

struct FailureCounts {
    keel: usize,
    bare: usize,
    keel_load: f64,
}

pub(super) fn check(scales: &[Scale], missed_goals: &mut MissedGoals) {
    let mut backends: Vec<_> =
        scales.iter().map(|&scale| (describe_scale(scale), scale.faults())).collect();
    let shared =
        Scale::STANDARD.faults().map(|scenario| Scenario { clients: CLIENT_COUNT, ..scenario });
    let names = shared.each_ref().map(|scenario| scenario.name);
    backends.push((format!("{}, {CLIENT_COUNT} clients", describe_scale(Scale::STANDARD)), shared));

    let scenarios: Vec<_> = backends.iter().flat_map(|(_, faults)| faults.clone()).collect();
    let failure_counts = run_pairs("faults", &scenarios, |Pair { keel, bare }| FailureCounts {
        keel: keel.count_failures(),
        bare: bare.count_failures(),
        keel_load: keel.compute_load(),
    });

    let rows = backends.iter().zip(failure_counts.chunks(names.len())).map(
        |((backend, _), failure_counts)| {
            let keel: usize = failure_counts.iter().map(|counts| counts.keel).sum();
            let bare: usize = failure_counts.iter().map(|counts| counts.bare).sum();
            let mut row = vec![backend.clone()];
            row.extend(
                failure_counts.iter().map(|counts| format!("{} / {}", counts.keel, counts.bare)),
            );
            row.extend([
                format!("{keel} / {bare}"),
                format!(
                    "{:.2}×",
                    stats::find_max(failure_counts.iter().map(|counts| counts.keel_load))
                ),
                missed_goals.check(
                    keel <= bare,
                    format!("{backend}: {keel} failed calls, {bare} with timeout only"),
                ),
            ]);
            row
        },
    );
    let header = [&["backend"][..], &names, &["total", "keel max load", ""]].concat();
    report::table("Failed calls: keel / timeout only", 1, header, rows);
}
