//! Events as metrics.

use metrics::{Unit, describe_counter, describe_gauge, describe_histogram};

use super::series::{Series, SeriesWriter};
use super::{BreakerState, Event, Outcome, Protocol, Source};
use crate::code;
use crate::error::attempt::{AttemptResult, GiveUp};
use crate::error::{ErrorKind, Limit};

const COUNTERS: [(&str, &str); 12] = [
    ("keel.calls", "Whole calls, by outcome, route and status"),
    ("keel.retries", "Attempts that were followed by another"),
    ("keel.retries.declined", "Failures that were not retried, by reason"),
    ("keel.timeouts", "Timeouts that expired"),
    ("keel.refusals", "Calls and attempts that were rejected before being sent"),
    ("keel.refusals.observed", "Calls that a limit would have rejected, if it were enforced"),
    ("keel.breaker.calls", "Attempts that a breaker has classified"),
    ("keel.breaker.transitions", "Changes of a breaker's state, by the state entered"),
    ("keel.hedges", "Hedged attempts of slow reads"),
    ("keel.fallbacks", "Failures that a fallback replaced"),
    ("keel.endpoints.put_out", "Ejections of an endpoint"),
    ("keel.idempotency.requests", "Requests with an idempotency key, by result"),
];
const GAUGES: [(&str, &str); 6] = [
    ("keel.budget.balance", "The lowest recent retry budget of any origin"),
    ("keel.breakers", "Origins whose breaker is in each state but closed"),
    ("keel.bulkhead.in_flight", "Calls in flight, over all origins"),
    ("keel.bulkhead.queued", "Calls in the queue of a fixed limit, over all origins"),
    ("keel.bulkhead.limit", "The fixed limit of each origin"),
    ("keel.waiting", "Calls that wait for any limit, rate or pace"),
];
const DURATIONS: [(&str, &str); 4] = [
    ("keel.call.duration", "The time to the end of a call that was not rejected, with its retries"),
    ("keel.attempt.duration", "The time to the response head or error of an attempt that was sent"),
    ("keel.retry.delay", "The delay before a retry"),
    ("keel.wait.duration", "The wait for a limit, a rate or a pace"),
];

/// A listener that records events through the [`metrics`](::metrics) facade. Install the recorder
/// before you build a preset, and its series exist before its first call.
///
/// Labels hold the layer's name, static values and a bounded number of routes, and never an origin, a
/// key or a path.
pub fn metrics(source: &Source<'_>, event: &Event) {
    let writer = SeriesWriter::new(source);
    let count = |series| writer.increment_counter(series, 1);
    match *event {
        Event::Started => {
            describe_metrics();
            initialize_series(&writer);
        }
        Event::Called { outcome, protocol, took } => {
            let label = Some(("outcome", outcome.as_str()));
            let route = source.route;
            // A rejection takes no time, and would lower the latency during an outage.
            if !matches!(outcome, Outcome::Failed(kind) if kind.is_refusal()) {
                let series = Series { metric: "keel.call.duration", label, route, status: None };
                writer.record_histogram(series, took);
            }
            let status = get_status_class(outcome, protocol);
            count(Series { metric: "keel.calls", label, route, status });
        }
        Event::Attempted { attempt, lowest_budget, .. } => {
            let label = match attempt.result {
                AttemptResult::Response { verdict, .. } if !verdict.may_change() => None,
                AttemptResult::Response { .. } => Some(("error.type", "transient_response")),
                AttemptResult::Error(kind) if kind.is_refusal() => return,
                AttemptResult::Error(kind) => Some(("error.type", kind.as_str())),
            };
            let series = Series { label, ..Series::new("keel.attempt.duration") };
            writer.record_histogram(series, attempt.took);
            if let Some(delay) = attempt.wait {
                count(Series::new("keel.retries"));
                writer.record_histogram(Series::new("keel.retry.delay"), delay);
            }
            if let Some(balance) = lowest_budget {
                writer.set_gauge(Series::new("keel.budget.balance"), balance);
            }
        }
        Event::GaveUp { reason } => {
            count(Series::with_label("keel.retries.declined", "reason", reason.as_str()));
        }
        Event::TimedOut { limit } => {
            let error_type = ErrorKind::Timeout(limit).as_str();
            count(Series::with_label("keel.timeouts", "error.type", error_type));
        }
        Event::Refused { kind } => {
            count(Series::with_label("keel.refusals", "error.type", kind.as_str()));
        }
        Event::BreakerRecorded { score, .. } => {
            count(Series::with_label("keel.breaker.calls", "outcome", score.as_str()));
        }
        Event::BreakerChanged { from, to } => {
            count(Series::with_label("keel.breaker.transitions", "state", to.as_str()));
            // A breaker starts closed without an event, so only the other states can be counted.
            for (state, change) in [(from, -1), (to, 1)] {
                if state != BreakerState::Closed {
                    let series = Series::with_label("keel.breakers", "state", state.as_str());
                    writer.increment_gauge(series, change);
                }
            }
        }
        Event::BulkheadChanged { changes: (in_flight_change, queued_change), limit, .. } => {
            if in_flight_change != 0 {
                writer.increment_gauge(Series::new("keel.bulkhead.in_flight"), in_flight_change);
            }
            if queued_change != 0 {
                writer.increment_gauge(Series::new("keel.bulkhead.queued"), queued_change);
            }
            if in_flight_change >= 0 {
                writer.set_gauge(Series::new("keel.bulkhead.limit"), limit);
            }
        }
        Event::Waiting { change } => writer.increment_gauge(Series::new("keel.waiting"), change),
        Event::Waited { time } => writer.record_histogram(Series::new("keel.wait.duration"), time),
        Event::Custom { name, value } => {
            count(Series::with_label("keel.events", "event", name));
            if let Some(value) = value {
                let series = Series::with_label("keel.event.value", "event", name);
                writer.record_histogram(series, value);
            }
        }
        Event::WouldRefuse => count(Series::new("keel.refusals.observed")),
        Event::Hedged => count(Series::new("keel.hedges")),
        Event::EndpointPutOut => count(Series::new("keel.endpoints.put_out")),
        Event::FellBack => count(Series::new("keel.fallbacks")),
        Event::Idempotency { result } => {
            count(Series::with_label("keel.idempotency.requests", "result", result.as_str()));
        }
    }
}

fn get_status_class(outcome: Outcome, protocol: Protocol) -> Option<&'static str> {
    let Outcome::Answered { status: Some(status), .. } = outcome else { return None };
    match protocol {
        Protocol::Grpc => Some(code::name(status)),
        _ => ["0xx", "1xx", "2xx", "3xx", "4xx", "5xx"].get(usize::from(status / 100)).copied(),
    }
}

fn describe_metrics() {
    for (metric, description) in COUNTERS {
        describe_counter!(metric, description);
    }
    for (metric, description) in GAUGES {
        describe_gauge!(metric, description);
    }
    for (metric, description) in DURATIONS {
        describe_histogram!(metric, Unit::Seconds, description);
    }
}

/// An alert on a rate misses the first event of a series that did not exist before.
fn initialize_series(writer: &SeriesWriter<'_>) {
    let initialize_counter =
        |metric, key, value| writer.increment_counter(Series::with_label(metric, key, value), 0);
    for outcome in ["timeout", "refused", "error", "cancelled"] {
        initialize_counter("keel.calls", "outcome", outcome);
    }
    for kind in [ErrorKind::CircuitOpen, ErrorKind::BulkheadFull, ErrorKind::RateLimited] {
        initialize_counter("keel.refusals", "error.type", kind.as_str());
    }
    for limit in [Limit::Connect, Limit::Attempt, Limit::Idle, Limit::Deadline] {
        initialize_counter("keel.timeouts", "error.type", ErrorKind::Timeout(limit).as_str());
    }
    for reason in [GiveUp::Attempts, GiveUp::Budget] {
        initialize_counter("keel.retries.declined", "reason", reason.as_str());
    }
    for state in [BreakerState::Open, BreakerState::HalfOpen] {
        initialize_counter("keel.breaker.transitions", "state", state.as_str());
        writer.increment_gauge(Series::with_label("keel.breakers", "state", state.as_str()), 0);
    }
    for metric in ["keel.retries", "keel.hedges"] {
        writer.increment_counter(Series::new(metric), 0);
    }
    for metric in ["keel.bulkhead.in_flight", "keel.bulkhead.queued", "keel.waiting"] {
        writer.increment_gauge(Series::new(metric), 0);
    }
}
