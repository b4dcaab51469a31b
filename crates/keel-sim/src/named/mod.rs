//! Scenarios with fixed parameters.

mod dialogue;
mod regressions;

use crate::{Evaluation, Scenario};

/// A scenario, and what it requires beyond the general goals.
#[derive(Clone, Debug)]
pub struct NamedScenario {
    /// Its name on the command line.
    pub name: &'static str,
    /// Its parameters.
    pub scenario: Scenario,
    /// What it requires.
    pub target: Target,
}

/// The requirement of one named scenario.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Target {
    /// Only the general goals.
    General,
    /// At least this many calls succeed.
    MinSuccessCount(usize),
    /// At most `ratio` of the calls of `tenant` fail.
    MaxTenantFailureRatio { tenant: usize, ratio: f64 },
    /// Dialogue's published result, with `mean_latency` in seconds. The subject is at most two
    /// percentage points below it, is not slower at the same success rate, and sends at most two
    /// requests for each call. This replaces the general goals.
    Dialogue { failure_count: usize, mean_latency: f64 },
}

/// Every named scenario.
pub fn list_scenarios() -> Vec<NamedScenario> {
    let mut scenarios = regressions::list_harm_scenarios();
    scenarios.extend(regressions::list_protection_scenarios());
    scenarios.extend(dialogue::list_scenarios());
    scenarios
}

impl NamedScenario {
    /// The number of calls that Dialogue fails, if the scenario is one of its own.
    pub fn get_dialogue_failure_count(&self) -> Option<usize> {
        match self.target {
            Target::Dialogue { failure_count, .. } => Some(failure_count),
            _ => None,
        }
    }

    /// Describes each requirement that `evaluation` misses.
    pub fn list_misses(&self, evaluation: &Evaluation) -> Vec<String> {
        let outcome = &evaluation.outcome;
        let mut misses = Vec::new();
        let mut check_bound = |name: &str, value: f64, bound: f64| {
            if value > bound {
                misses.push(format!("{name} {value:.2} > {bound:.2}"));
            }
        };
        let call_count = outcome.calls.len() as f64;
        let failures = outcome.count_failures() as f64;
        match self.target {
            Target::General => {}
            Target::MinSuccessCount(count) => {
                check_bound("failures", failures, call_count - count as f64);
            }
            Target::MaxTenantFailureRatio { tenant, ratio } => {
                let calls = outcome.calls.iter().filter(|call| call.tenant == tenant);
                let count = calls.clone().filter(|call| call.failure.is_some()).count();
                check_bound("tenant failures", count as f64, ratio * calls.count() as f64);
            }
            Target::Dialogue { failure_count, mean_latency } => {
                check_bound("failures", failures, failure_count as f64 + 0.02 * call_count);
                check_bound("requests", outcome.requests.len() as f64, 2.0 * call_count);
                if failures >= failure_count as f64 {
                    // The margin covers the clock's resolution of 1 ms, and the choice of replicas.
                    let bound = 1.05 * mean_latency + 0.001;
                    check_bound("mean latency", outcome.get_mean_latency(), bound);
                }
                return misses;
            }
        }
        let worst = evaluation.violations.iter().max_by(|a, b| a.severity.total_cmp(&b.severity));
        misses.extend(worst.map(|violation| violation.message.clone()));
        misses
    }
}
