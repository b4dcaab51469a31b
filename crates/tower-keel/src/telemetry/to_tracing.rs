//! Events as `tracing` events.

use tracing::{Level, field};

use super::BreakerState::{HalfOpen, Open};
use super::{Event, Source};
use crate::error::ErrorKind;
use crate::error::attempt::AttemptResult;

/// A listener that logs events through [`tracing`](::tracing), with the target `tower_keel`.
///
/// The start and the end of an outage are warnings, retries and failed calls are info, and the rest
/// is debug or trace. It logs origins, but no other key, and no path, query, header or error text.
pub fn tracing(source: &Source<'_>, event: &Event) {
    let origin = source.key.filter(|key| key.is_origin()).map(field::display);
    macro_rules! log {
        ($level:ident, $($fields:tt)*) => {
            tracing::event!(
                target: "tower_keel", Level::$level, keel.name = source.name, keel.origin = origin,
                $($fields)*
            )
        };
    }
    match *event {
        Event::Started | Event::Waiting { .. } => {}
        Event::Called { outcome, took, .. } => {
            log!(DEBUG, route = source.route, outcome = outcome.as_str(), ?took, "call ended");
        }
        Event::Attempted { attempt, budget, .. } => {
            let (status, error) = match attempt.result {
                AttemptResult::Response { status, .. } => (status, None),
                AttemptResult::Error(kind) => (None, Some(kind.as_str())),
            };
            // Rejections are too frequent to log at info, and the breaker's transition is logged.
            let is_failure = match attempt.result {
                AttemptResult::Response { verdict, .. } => verdict.may_change(),
                AttemptResult::Error(kind) => {
                    matches!(kind, ErrorKind::Inner | ErrorKind::Timeout(_))
                }
            };
            let resend_count = Some(attempt.number - 1).filter(|&count| count > 0);
            macro_rules! log_attempt {
                ($level:ident, $message:literal) => {
                    log!(
                        $level, http.request.resend_count = resend_count, status, "error.type" = error,
                        took = ?attempt.took, wait = attempt.wait.map(field::debug), budget, $message
                    )
                };
            }
            match attempt.wait {
                Some(_) => log_attempt!(INFO, "retrying"),
                None if is_failure => log_attempt!(INFO, "call failed"),
                None => log_attempt!(DEBUG, "attempt ended"),
            }
        }
        Event::GaveUp { reason } => log!(DEBUG, reason = reason.as_str(), "not retrying"),
        Event::TimedOut { limit } => {
            log!(DEBUG, "error.type" = ErrorKind::Timeout(limit).as_str(), "timed out");
        }
        Event::Refused { kind } => log!(DEBUG, "error.type" = kind.as_str(), "refused"),
        Event::BreakerRecorded { score, slow } => {
            log!(TRACE, outcome = score.as_str(), slow, "breaker recorded a call");
        }
        // An outage is one warning when it starts and one when it ends, however long it is probed.
        Event::BreakerChanged { from: from @ (Open | HalfOpen), to: to @ (Open | HalfOpen) } => {
            log!(DEBUG, from = from.as_str(), to = to.as_str(), "breaker is probing");
        }
        Event::BreakerChanged { from, to } => {
            log!(WARN, from = from.as_str(), to = to.as_str(), "breaker changed state");
        }
        Event::BulkheadChanged { in_flight, queued, limit, .. } => {
            log!(TRACE, in_flight, queued, limit, "bulkhead changed");
        }
        Event::Waited { time } => log!(DEBUG, ?time, "waited for a turn"),
        Event::Custom { name, value } => log!(INFO, event = name, value, "custom event"),
        Event::WouldRefuse => log!(DEBUG, "would have refused"),
        Event::Hedged => log!(DEBUG, "sent a hedge"),
        Event::EndpointPutOut => log!(INFO, "put an endpoint out of service"),
        Event::FellBack => log!(DEBUG, "fell back"),
        Event::Idempotency { result } => log!(DEBUG, result = result.as_str(), "keyed request"),
    }
}
