//! The results, with a row for each subject and a column for each scenario.

use crate::sim::{Trial, describe_recovery};
use crate::{report, stats};

pub(super) fn print(by_scenario: &[&[Trial]]) {
    let calls: usize = by_scenario.iter().map(|trials| trials[0].count_calls()).sum();
    print_metric(by_scenario, &format!("Failed calls, of {calls}"), "total", |trials| {
        trials.iter().map(|trial| trial.count_failures()).sum::<usize>().to_string()
    });
    print_metric(by_scenario, "Load on the backend during the fault", "max", |trials| {
        format!("{:.2}×", stats::find_max(trials.iter().map(|trial| trial.compute_load())))
    });
    print_metric(by_scenario, "Time from the end of the fault to 99% success", "max", |trials| {
        describe_recovery(Trial::max_recovery_time(trials.iter().copied()))
    });
}

/// Prints `format_metric` for each trial alone, and then for all of a subject's trials together.
fn print_metric(
    by_scenario: &[&[Trial]],
    title: &str,
    aggregate_heading: &str,
    format_metric: impl Fn(&[&Trial]) -> String,
) {
    let scenarios = by_scenario.iter().map(|trials| trials[0].scenario.name);
    let header: Vec<_> =
        ["subject"].into_iter().chain(scenarios).chain([aggregate_heading]).collect();
    let rows = (0..by_scenario[0].len()).map(|subject| {
        let trials: Vec<_> = by_scenario.iter().map(|trials| &trials[subject]).collect();
        let mut row = vec![trials[0].subject.to_owned()];
        row.extend(trials.chunks(1).map(&format_metric));
        row.push(format_metric(&trials));
        row
    });
    report::table(title, 1, header, rows);
}
