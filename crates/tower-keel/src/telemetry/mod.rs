//! What the layers report, and listeners that pass it to `tracing` and `metrics`.
//!
//! Every layer and preset has `name` and `listen`. A listener runs on the calling task with no lock
//! held, so it may use any handle. If it panics, the call continues.
//!
//! ```
//! # use tower_keel::{breaker::CircuitBreakerLayer, telemetry::Event};
//! let breaker = CircuitBreakerLayer::call().name("ledger").listen(|source, event| {
//!     if let Event::BreakerChanged { to, .. } = event {
//!         println!("{} is now {to:?}", source.name);
//!     }
//! });
//! breaker.handle().force_open();
//! ```

mod listeners;
#[cfg(feature = "metrics")]
mod series;
mod terms;
#[cfg(feature = "metrics")]
mod to_metrics;
#[cfg(feature = "tracing")]
mod to_tracing;

use std::time::Duration;

#[cfg(feature = "metrics")]
pub use to_metrics::metrics;
#[cfg(feature = "tracing")]
pub use to_tracing::tracing;

pub use self::listeners::{Listeners, Reporter};
pub use self::terms::{BreakerState, IdempotencyResult, Outcome, Protocol, Score};
use crate::error::attempt::{Attempt, GiveUp};
use crate::error::{ErrorKind, Limit};
use crate::key::Key;

/// Where an [`Event`] comes from.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Source<'a> {
    /// The name given to the layer or preset, or `default`.
    pub name: &'a str,
    /// The origin or key that the event concerns, if state is kept for each.
    pub key: Option<&'a Key<'a>>,
    /// For [`Event::Called`]: a router's pattern, a gRPC method, or a route that you have named.
    pub route: Option<&'a str>,
    #[cfg(feature = "metrics")]
    series_cache: &'a series::SeriesCache,
}

/// Something that a layer did.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Event {
    /// A preset was built.
    Started,
    /// A whole call ended, with all of its attempts.
    #[non_exhaustive]
    Called {
        /// How it ended.
        outcome: Outcome,
        /// The protocol that defines its status.
        protocol: Protocol,
        /// Its latency, to the response head or error.
        took: Duration,
    },
    /// An attempt under a retry layer ended.
    #[non_exhaustive]
    Attempted {
        /// Its result, its latency, and the delay before the next attempt.
        attempt: Attempt,
        /// Retries left in the budget, if it is limited.
        budget: Option<f64>,
        /// The lowest recent `budget` of any key.
        lowest_budget: Option<f64>,
    },
    /// A transient failure or a rejection was not retried.
    #[non_exhaustive]
    GaveUp {
        /// Why it was not retried.
        reason: GiveUp,
    },
    /// A timeout expired.
    #[non_exhaustive]
    TimedOut {
        /// Which timeout.
        limit: Limit,
    },
    /// A gate rejected a call.
    #[non_exhaustive]
    Refused {
        /// The reason for the rejection.
        kind: ErrorKind,
    },
    /// An adaptive limit in `observe_only` mode admitted a call that it would have rejected.
    WouldRefuse,
    /// A breaker recorded the result of a call.
    #[non_exhaustive]
    BreakerRecorded {
        /// How it classified the call.
        score: Score,
        /// Whether it was a slow call.
        slow: bool,
    },
    /// A breaker changed state. One that is evicted or dropped changes to `Closed`.
    #[non_exhaustive]
    BreakerChanged {
        /// The state that it left.
        from: BreakerState,
        /// The state that it entered.
        to: BreakerState,
    },
    /// A call entered or left a bulkhead or its queue.
    #[non_exhaustive]
    BulkheadChanged {
        /// Calls in flight.
        in_flight: u32,
        /// Calls in the queue.
        queued: u32,
        /// The fixed limit.
        limit: u32,
        /// How `in_flight` and `queued` differ from this key's last event, for a sum over all keys.
        changes: (i32, i32),
    },
    /// A call started or stopped waiting at a gate.
    #[non_exhaustive]
    Waiting {
        /// `1` when it starts, and `-1` when it stops.
        change: i32,
    },
    /// A call was admitted after waiting at a gate.
    #[non_exhaustive]
    Waited {
        /// The duration of the wait.
        time: Duration,
    },
    /// A hedged attempt of a slow call was sent.
    Hedged,
    /// The endpoint in [`Source::key`] was ejected as an outlier.
    EndpointPutOut,
    /// A fallback replaced a failure with a response.
    FellBack,
    /// The idempotency layer handled a request.
    #[non_exhaustive]
    Idempotency {
        /// What it did.
        result: IdempotencyResult,
    },
    /// An event of a layer or gate of your own.
    Custom {
        /// A static name, which becomes a metric's label.
        name: &'static str,
        /// An optional measurement.
        value: Option<f64>,
    },
}

impl Event {
    /// A [`TimedOut`](Self::TimedOut).
    pub fn timed_out(limit: Limit) -> Self {
        Self::TimedOut { limit }
    }

    /// An [`Idempotency`](Self::Idempotency).
    pub fn idempotency(result: IdempotencyResult) -> Self {
        Self::Idempotency { result }
    }
}
