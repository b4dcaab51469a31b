//! The commands that the lab and this crate's binary share.

use std::ops::Range;

use crate::named::{NamedScenario, list_scenarios};
use crate::{Evaluation, Goal, Outcome, Scenario, Subject, evaluate, generate_scenario};

/// Options of [`run_range`].
#[derive(clap::Args, Debug)]
pub struct RangeOptions {
    /// The seeds to run, as `start..end`.
    #[arg(default_value = "0..200", value_parser = parse_range)]
    seeds: Range<u64>,
    /// Runs the named scenarios, and no seeds.
    #[arg(long, conflicts_with = "seeds")]
    named: bool,
    /// The middleware to evaluate.
    #[arg(long, value_enum, default_value = "presets")]
    subject: Subject,
    /// Runs only the scenarios whose name or description contains this text.
    #[arg(long, default_value = "")]
    filter: String,
    /// The number of seeds to list for each goal.
    #[arg(long, default_value_t = 5)]
    worst: usize,
}

/// Options of [`run_timeline`].
#[derive(clap::Args, Debug)]
pub struct TimelineOptions {
    /// A seed, or the name of a scenario.
    #[arg(value_parser = parse_scenario)]
    scenario: Scenario,
    /// The middleware to evaluate.
    #[arg(long, value_enum, default_value = "presets")]
    subject: Subject,
    /// The number of intervals.
    #[arg(long, default_value_t = 30)]
    rows: u16,
}

/// Prints the share of scenarios that meet each goal, and the seeds that miss it by most.
pub fn run_range(options: &RangeOptions) {
    if options.named {
        return run_named(options);
    }
    let mut summaries = Goal::ALL.map(|goal| GoalSummary { goal, total: 0, misses: Vec::new() });
    let mut failure_count = 0;
    let mut baseline_failure_count = 0;
    for scenario in options.seeds.clone().map(generate_scenario) {
        if !scenario.to_string().contains(&options.filter) {
            continue;
        }
        let evaluation = evaluate(&scenario, options.subject);
        failure_count += evaluation.outcome.count_failures();
        baseline_failure_count += evaluation.baseline.count_failures();
        for summary in &mut summaries {
            summary.record_evaluation(&scenario, &evaluation);
        }
    }
    println!("Seeds {:?}, {:?}", options.seeds, options.subject);
    println!("{failure_count} calls failed, and {baseline_failure_count} with no middleware");
    for GoalSummary { goal, total, misses } in &summaries {
        let met_count = total - misses.len();
        println!(
            "{:<17} {:>5.1}% ({met_count} of {total}), required {:.1}%",
            format!("{goal:?}"),
            100.0 * met_count as f64 / *total as f64,
            100.0 * goal.get_required_ratio(),
        );
    }
    for GoalSummary { goal, mut misses, .. } in summaries {
        misses.sort_by(|a, b| b.0.total_cmp(&a.0));
        for (_, line) in misses.iter().take(options.worst) {
            println!("{goal:?} {line}");
        }
    }
}

/// Prints a scenario, the goals that it misses, and its counts for each interval of time.
pub fn run_timeline(options: &TimelineOptions) {
    let evaluation = evaluate(&options.scenario, options.subject);
    let Evaluation { outcome, baseline, .. } = &evaluation;
    println!("{}", options.scenario);
    println!("No middleware: {baseline}");
    println!("{:?}: {outcome}", options.subject);
    if let Some((limit, success_count)) = evaluation.best_fixed_limit {
        println!("Fixed limit of {limit}: {} failed", outcome.calls.len() - success_count);
    }
    for violation in &evaluation.violations {
        println!("Missed {:?}: {}", violation.goal, violation.message);
    }
    let columns = " started succeeded   failed requests in flight  latency";
    println!("\n{:10}|{:^56}|{:^56}", "", format!("{:?}", options.subject), "No middleware");
    println!("{:>9} |{columns} |{columns}", "time (s)");
    // The last call ends inside the last interval.
    let end_time = outcome.get_end_time().max(baseline.get_end_time()) + 0.001;
    let interval = end_time / f64::from(options.rows);
    for row in 0..options.rows {
        let period = f64::from(row) * interval..f64::from(row + 1) * interval;
        let cells = [outcome, baseline].map(|outcome| format_interval(outcome, &period));
        println!("{:>9.2} |{} |{}", period.start, cells[0], cells[1]);
    }
}

struct GoalSummary {
    goal: Goal,
    /// The number of scenarios to which the goal applies.
    total: usize,
    /// The severity and the description of each that missed it.
    misses: Vec<(f64, String)>,
}

impl GoalSummary {
    fn record_evaluation(&mut self, scenario: &Scenario, evaluation: &Evaluation) {
        self.total += usize::from(evaluation.meets_goal(self.goal).is_some());
        let violations = evaluation.violations.iter().filter(|v| v.goal == self.goal);
        if let Some(worst) = violations.max_by(|a, b| a.severity.total_cmp(&b.severity)) {
            let Evaluation { outcome, .. } = evaluation;
            let line = format!("seed {}: {} ({outcome}): {scenario}", scenario.seed, worst.message);
            self.misses.push((worst.severity, line));
        }
    }
}

fn run_named(options: &RangeOptions) {
    println!(
        "{:<33} {:>6} {:>6} {:>6} {:>8} {:>8} {:>9}  result",
        "scenario", "calls", "none", "failed", "mean (s)", "requests", "Dialogue"
    );
    for named in list_scenarios() {
        let NamedScenario { name, scenario, .. } = &named;
        if !name.contains(&options.filter) {
            continue;
        }
        let evaluation = evaluate(scenario, options.subject);
        let misses = named.list_misses(&evaluation);
        println!(
            "{name:<33} {:>6} {:>6} {:>6} {:>8.3} {:>8} {:>9}  {}",
            evaluation.outcome.calls.len(),
            evaluation.baseline.count_failures(),
            evaluation.outcome.count_failures(),
            evaluation.outcome.get_mean_latency(),
            evaluation.outcome.requests.len(),
            named.get_dialogue_failure_count().map_or(String::new(), |count| count.to_string()),
            if misses.is_empty() { "ok".into() } else { misses.join("; ") },
        );
    }
}

fn format_interval(outcome: &Outcome, period: &Range<f64>) -> String {
    let start_count = outcome.calls.iter().filter(|call| period.contains(&call.start)).count();
    let end_count = outcome.calls.iter().filter(|call| period.contains(&call.end)).count();
    let successes = outcome.iter_successes().filter(|call| period.contains(&call.end));
    let mut latencies: Vec<f64> = successes.map(|call| call.end - call.start).collect();
    latencies.sort_by(f64::total_cmp);
    let requests = outcome.requests.iter().filter(|request| period.contains(&request.time));
    format!(
        "{start_count:>8} {:>9} {:>8} {:>8} {:>9} {:>8.3}",
        latencies.len(),
        end_count - latencies.len(),
        requests.clone().count(),
        requests.map(|request| request.in_flight + 1).max().unwrap_or(0),
        latencies.get(latencies.len() / 2).unwrap_or(&0.0),
    )
}

fn parse_range(text: &str) -> Result<Range<u64>, String> {
    let parse = || {
        let (start, end) = text.split_once("..")?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    let range = parse().filter(|range: &Range<u64>| !range.is_empty());
    range.ok_or_else(|| format!("`{text}` is not a non-empty range such as `0..200`"))
}

fn parse_scenario(text: &str) -> Result<Scenario, String> {
    if let Ok(seed) = text.parse() {
        return Ok(generate_scenario(seed));
    }
    let named = list_scenarios().into_iter().find(|named| named.name == text);
    let scenario = named.map(|named| named.scenario);
    scenario.ok_or_else(|| format!("`{text}` is neither a seed nor the name of a scenario"))
}
