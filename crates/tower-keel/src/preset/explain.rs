//! A description of a preset's effective configuration.

use std::fmt;
use std::time::Duration;

use super::{ClientSettings, Routes, ServerSettings};
use crate::breaker::Window;
use crate::{BreakerSettings, BulkheadSettings, RateLimitSettings, RetrySettings};

/// A preset's effective configuration. `Display` prints all of it.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Explanation {
    /// Each layer with its limits, outermost first.
    pub layers: Vec<String>,
    /// What the protocol adds, such as the methods that are retried.
    pub notes: Vec<String>,
    /// The longest that a call takes, unless a server asks for longer waits. The deadline bounds
    /// that too.
    pub worst_case: Duration,
    /// The maximum number of attempts per call, once the retry budget's initial tokens are used.
    pub max_load: f64,
}

impl Explanation {
    pub(super) fn of_client(settings: &ClientSettings, wire_notes: Option<Vec<String>>) -> Self {
        let is_on_wire = wire_notes.is_some();
        let mut notes = wire_notes.unwrap_or_default();
        notes
            .extend(describe_rate_limit_and_routes(settings.rate_limit.as_ref(), &settings.routes));
        let ClientSettings { retry, budget, .. } = settings;
        if retry.hedge_after != Duration::MAX {
            notes.push(format!("reads are hedged after {}", Time(retry.hedge_after)));
        }
        if !retry.ride_out.is_zero() {
            notes.push(format!("calls wait for an outage of up to {}", Time(retry.ride_out)));
        }
        let deadline = settings.deadline_in_force();
        let attempt = settings.attempt_limit();
        let attempt_limit = match settings.attempt_timeout {
            Some(_) => Time(attempt).to_string(),
            None => "up to the deadline".into(),
        };
        let (max_load, budget_text) = if budget.enabled {
            let budget_text =
                format!("{}% of calls, with up to {} saved", percent(budget.ratio), budget.cap);
            (f64::from(retry.attempts).min(1.0 + budget.ratio), budget_text)
        } else {
            (retry.attempts.into(), "none".into())
        };
        let mut layers = vec![
            format!("deadline: {}", Time(deadline)),
            format!(
                "retry: {} attempts, waits {} {} growing {}x to at most {}; budget: {budget_text}",
                retry.attempts,
                if retry.jitter { "of up to" } else { "of" },
                Time(retry.backoff),
                retry.multiplier,
                Time(retry.get_effective_max_wait()),
            ),
            describe_breaker(&settings.breaker_in_force()),
            format!("attempt: {attempt_limit}, idle {}", Time(settings.idle_timeout)),
            describe_bulkhead(&settings.bulkhead),
        ];
        if is_on_wire {
            layers.push(format!("connect: {}", Time(settings.connect_timeout)));
        }
        let unbounded = attempt
            .saturating_mul(retry.attempts)
            .saturating_add(sum_backoffs(retry))
            .saturating_add(retry.ride_out);
        let worst_case = settings.attempt_timeout.map_or(deadline, |_| unbounded.min(deadline));
        let of_routes =
            settings.routes.0.values().filter_map(|route| route.deadline.or(route.attempt_timeout));
        Self { layers, notes, worst_case: of_routes.fold(worst_case, Duration::max), max_load }
    }

    pub(super) fn of_server(settings: &ServerSettings) -> Self {
        let timeout = format!("timeout: {}, or the caller's deadline", Time(settings.timeout));
        let of_routes = settings.routes.0.values().filter_map(|route| route.deadline);
        Self {
            layers: vec![timeout, describe_bulkhead(&settings.bulkhead)],
            notes: describe_rate_limit_and_routes(settings.rate_limit.as_ref(), &settings.routes),
            worst_case: of_routes.fold(settings.timeout, Duration::max),
            max_load: 1.0,
        }
    }
}

/// The sum of the backoffs. Beyond 1,000 retries it is an upper bound, to keep the loop short.
fn sum_backoffs(retry: &RetrySettings) -> Duration {
    let retries = retry.attempts - 1;
    let summed = retries.min(1000);
    let rest = retry.backoff_before(retries).saturating_mul(retries - summed);
    (1..=summed).map(|n| retry.backoff_before(n)).fold(rest, Duration::saturating_add)
}

fn describe_breaker(breaker: &BreakerSettings) -> String {
    let (window, minimum) = match breaker.window {
        Window::Calls(calls) => (format!("{calls} calls"), breaker.minimum_calls.min(calls)),
        Window::Time(time) => (Time(time).to_string(), breaker.minimum_calls),
    };
    let slow = breaker.slow_call_rate.map_or_else(String::new, |rate| {
        format!(" or {}% slower than {}", percent(rate), Time(breaker.slow_call))
    });
    let mut rules = Vec::new();
    if breaker.has_rate_rule() {
        let rate = percent(breaker.failure_rate);
        rules.push(format!("{rate}% failed{slow} of the last {window} (at least {minimum})"));
    }
    if let Some(count) = breaker.get_min_run_length() {
        rules.push(match breaker.failing_for {
            None | Some(Duration::ZERO) => format!("{count} failures in a row"),
            Some(time) => format!("{count} failed calls and {} with no success", Time(time)),
        });
    }
    let each = if breaker.per_route == Some(true) { " for each route" } else { "" };
    format!(
        "breaker{each}: opens at {}; {} probes after {} to {}",
        rules.join(", or "),
        breaker.probes,
        Time(breaker.open_wait),
        Time(breaker.max_open_wait.max(breaker.open_wait)),
    )
}

fn describe_bulkhead(bulkhead: &BulkheadSettings) -> String {
    let adaptive = match (bulkhead.adaptive, bulkhead.observe_only) {
        (false, _) => "",
        (true, false) => ", fewer under overload",
        (true, true) => ", with overload only observed",
    };
    let target_latency = match bulkhead.target_latency {
        None | Some(Duration::MAX) => String::new(),
        Some(latency) => format!(", target latency {}", Time(latency)),
    };
    let reserved = match bulkhead.reserved {
        0 => String::new(),
        slots => format!(" ({slots} for critical calls)"),
    };
    let queue = match bulkhead.queue {
        0 => "no queue".into(),
        length => format!("{length} wait up to {}", Time(bulkhead.queue_wait)),
    };
    format!("bulkhead: {} in flight{reserved}{adaptive}{target_latency}; {queue}", bulkhead.limit)
}

fn describe_rate_limit_and_routes(
    rate: Option<&RateLimitSettings>,
    routes: &Routes,
) -> Vec<String> {
    let rate_of = |rate: &RateLimitSettings| format!("{} calls in {}", rate.calls, Time(rate.per));
    let of_routes = routes.0.iter().map(|(pattern, route)| {
        let time = |name, time: Option<Duration>| time.map(|time| format!("{name} {}", Time(time)));
        let parts = [
            time("deadline", route.deadline),
            time("attempt", route.attempt_timeout),
            time("idle", route.idle_timeout),
            time("ride out", route.ride_out),
            route.attempts.map(|attempts| format!("{attempts} attempts")),
            route.limit.map(|limit| format!("{limit} in flight")),
            route.rate_limit.as_ref().map(rate_of),
        ];
        format!("route {pattern}: {}", parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    });
    rate.map(|rate| format!("rate limit: {}", rate_of(rate))).into_iter().chain(of_routes).collect()
}

fn percent(ratio: f64) -> f64 {
    (ratio * 10_000.0).round() / 100.0
}

struct Time(Duration);

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == Duration::MAX { f.write_str("never") } else { write!(f, "{:?}", self.0) }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (number, layer) in (1..).zip(&self.layers) {
            writeln!(f, "{number}. {layer}")?;
        }
        for note in &self.notes {
            writeln!(f, "{note}")?;
        }
        write!(
            f,
            "worst case: {}; most load on the backend: {}x",
            Time(self.worst_case),
            self.max_load
        )
    }
}
