//! Compares a subject with the baselines.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::outcome::{CallRecord, Outcome};
use crate::runner::simulate_calls;
use crate::scenario::Scenario;
use crate::subject::Subject;
use crate::workload::{Call, generate_calls};

/// A route is healthy if at most this share of its calls fail with no middleware.
const HEALTHY_FAILURE_RATIO: f64 = 0.01;

/// What the defaults must achieve. The baseline is no middleware, unless stated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// Where the baseline fails no call, the subject fails no call.
    NoNewFailures,
    /// At most 1.15 times the baseline's failures plus 5: in all, on each healthy route, and for
    /// each tenant below an equal share of the work under `fair_by`.
    FewExtraFailures,
    /// At most twice the baseline's failures plus 20, and a closed loop takes at most 1.2 times as
    /// long for the same number of successes.
    BoundedHarm,
    /// Under lasting overload, at least 90% of the successes of the best fixed limit.
    OverloadGoodput,
}

/// A goal that a scenario missed.
#[derive(Clone, Debug)]
pub struct Violation {
    /// The goal.
    pub goal: Goal,
    /// The measured value as a multiple of its bound, or the inverse for a lower bound.
    pub severity: f64,
    /// The values that were compared.
    pub message: String,
}

/// A subject's run beside the baselines.
#[derive(Clone, Debug)]
pub struct Evaluation {
    /// The subject's run.
    pub outcome: Outcome,
    /// The run with no middleware.
    pub baseline: Outcome,
    /// The best fixed limit and its number of successes, under lasting overload.
    pub best_fixed_limit: Option<(usize, usize)>,
    /// The goals that the subject missed. A goal can appear more than once.
    pub violations: Vec<Violation>,
}

impl Goal {
    /// Every goal.
    pub const ALL: [Self; 4] =
        [Self::NoNewFailures, Self::FewExtraFailures, Self::BoundedHarm, Self::OverloadGoodput];

    /// The share of the scenarios to which the goal applies that must meet it.
    pub fn get_required_ratio(self) -> f64 {
        match self {
            Self::NoNewFailures => 0.995,
            Self::FewExtraFailures => 0.99,
            Self::BoundedHarm => 1.0,
            Self::OverloadGoodput => 0.95,
        }
    }
}

/// Runs `scenario` through `subject` and the baselines, and checks each goal.
///
/// # Panics
/// As [`simulate`](crate::simulate) does.
pub fn evaluate(scenario: &Scenario, subject: Subject) -> Evaluation {
    let calls: Arc<[Call]> = generate_calls(scenario).into();
    let baseline = simulate_calls(scenario, &calls, Subject::None);
    let mut evaluation = Evaluation {
        outcome: simulate_calls(scenario, &calls, subject),
        best_fixed_limit: None,
        baseline,
        violations: Vec::new(),
    };
    evaluation.check_failure_counts();
    evaluation.check_healthy_routes();
    if scenario.has_fair_by {
        evaluation.check_quiet_tenants(&calls);
    }
    if scenario.is_closed_loop() {
        evaluation.check_completion_time();
    }
    if scenario.is_lasting_overload {
        evaluation.check_goodput(find_best_fixed_limit(scenario, &calls));
    }
    evaluation
}

/// Tries each power of four, and then bisects the exponent around the best limit.
fn find_best_fixed_limit(scenario: &Scenario, calls: &Arc<[Call]>) -> (usize, usize) {
    let mut success_counts = BTreeMap::new();
    let mut measure = |limit: usize| {
        let run = || simulate_calls(scenario, calls, Subject::FixedLimit(limit)).count_successes();
        (limit, *success_counts.entry(limit).or_insert_with(run))
    };
    let mut best = measure(1);
    for limit in [4, 16, 64, 256, 1024] {
        let candidate = measure(limit);
        // Goodput has one maximum, so a clear fall ends the search.
        if 10 * candidate.1 < 9 * best.1 {
            break;
        }
        best = std::cmp::max_by_key(candidate, best, |(_, success_count)| *success_count);
    }
    for factor in [2.0, std::f64::consts::SQRT_2] {
        let center = best.0 as f64;
        for limit in [center / factor, center * factor] {
            let candidate = measure(limit.round().max(1.0) as usize);
            best = std::cmp::max_by_key(candidate, best, |(_, success_count)| *success_count);
        }
    }
    best
}

impl Evaluation {
    /// Whether the subject met `goal`, or `None` if the goal does not apply to the scenario.
    pub fn meets_goal(&self, goal: Goal) -> Option<bool> {
        let is_applicable = match goal {
            Goal::NoNewFailures => self.baseline.count_failures() == 0,
            Goal::OverloadGoodput => self.best_fixed_limit.is_some(),
            Goal::FewExtraFailures | Goal::BoundedHarm => true,
        };
        is_applicable.then(|| self.violations.iter().all(|violation| violation.goal != goal))
    }

    fn check_bound(&mut self, goal: Goal, name: &str, value: f64, bound: f64) {
        if value > bound {
            let severity = value / if bound > 0.0 { bound } else { 1.0 };
            let message = format!("{name} {value:.1} > {bound:.1}");
            self.violations.push(Violation { goal, severity, message });
        }
    }

    fn check_extra_failures(&mut self, name: &str, count: usize, baseline_count: usize) {
        let bound = 1.15 * baseline_count as f64 + 5.0;
        self.check_bound(Goal::FewExtraFailures, name, count as f64, bound);
    }

    fn check_failure_counts(&mut self) {
        let count = self.outcome.count_failures();
        let baseline_count = self.baseline.count_failures();
        if baseline_count == 0 {
            self.check_bound(Goal::NoNewFailures, "failures", count as f64, 0.0);
        }
        self.check_extra_failures("failures", count, baseline_count);
        let bound = 2.0 * baseline_count as f64 + 20.0;
        self.check_bound(Goal::BoundedHarm, "failures", count as f64, bound);
    }

    /// Checks each key for which `is_protected` holds, given its failure count in the baseline.
    fn check_groups(
        &mut self,
        name: &str,
        get_key: fn(&CallRecord) -> usize,
        is_protected: impl Fn(usize, usize) -> bool,
    ) {
        let baseline_counts = self.baseline.count_failures_by(get_key);
        for (key, count) in self.outcome.count_failures_by(get_key) {
            let baseline_count = baseline_counts.get(&key).copied().unwrap_or(0);
            if is_protected(key, baseline_count) {
                self.check_extra_failures(&format!("{name} {key} failures"), count, baseline_count);
            }
        }
    }

    fn check_healthy_routes(&mut self) {
        let mut call_counts = BTreeMap::<usize, f64>::new();
        for call in &self.baseline.calls {
            *call_counts.entry(call.route).or_default() += 1.0;
        }
        let is_healthy =
            |route, count: usize| count as f64 <= HEALTHY_FAILURE_RATIO * call_counts[&route];
        self.check_groups("route", |call| call.route, is_healthy);
    }

    fn check_quiet_tenants(&mut self, calls: &[Call]) {
        let mut work = BTreeMap::<usize, f64>::new();
        for call in calls {
            *work.entry(call.tenant).or_default() += call.service_time;
        }
        // Well below an equal share, so that tenants with equal traffic do not qualify by chance.
        let max_work = 0.6 * work.values().sum::<f64>() / work.len() as f64;
        self.check_groups("tenant", |call| call.tenant, |tenant, _| work[&tenant] <= max_work);
    }

    fn check_completion_time(&mut self) {
        let pairs = self.outcome.iter_successes().zip(self.baseline.iter_successes());
        if let Some((call, baseline_call)) = pairs.last() {
            let percentage = 100.0 * call.end / baseline_call.end;
            self.check_bound(Goal::BoundedHarm, "completion time %", percentage, 120.0);
        }
    }

    fn check_goodput(&mut self, best_fixed_limit: (usize, usize)) {
        self.best_fixed_limit = Some(best_fixed_limit);
        let (limit, best_count) = best_fixed_limit;
        let ratio = self.outcome.count_successes() as f64 / best_count as f64;
        if ratio < 0.9 {
            let message = format!("goodput {:.0}% of limit {limit}", 100.0 * ratio);
            let severity = 0.9 / ratio;
            self.violations.push(Violation { goal: Goal::OverloadGoodput, severity, message });
        }
    }
}
