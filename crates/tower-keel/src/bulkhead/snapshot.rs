//! What a bulkhead shows of its load.

use std::fmt;
use std::time::Duration;

/// The load on one bulkhead.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BulkheadSnapshot {
    /// The key, or `None` for requests that have none.
    pub key: Option<String>,
    /// Calls that hold a permit.
    pub in_flight: u32,
    /// Calls that wait for one, or for their route's limit.
    pub queued: u32,
    /// A server's response streams that are still open.
    pub streams: u32,
    /// The fixed limit.
    pub limit: u32,
    /// Each route of an adaptive bulkhead, by name.
    pub routes: Vec<RouteSnapshot>,
}

/// The load on one route of an adaptive bulkhead. It prints as one line.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RouteSnapshot {
    /// Its name, such as `GET /users/{id}`.
    pub route: String,
    /// Whether it limits calls, and why.
    pub state: RouteState,
    /// Its limit, if it has one. Routes that share a limit each show all of it.
    pub limit: Option<u32>,
    /// Admitted calls that have no response head yet.
    pub in_flight: u32,
    /// Calls that wait for its limit.
    pub queued: u32,
    /// Calls that its limit has rejected, or would have if it were enforced.
    pub refused: u64,
    /// The lowest value of `recent_latency`, which estimates its latency with no queue.
    pub usual_latency: Option<Duration>,
    /// The moving average of the latency of its successes, without their wait for the limit.
    pub recent_latency: Option<Duration>,
}

/// The state of a route's adaptive limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum RouteState {
    /// It has no limit.
    Healthy,
    /// Calls over its limit wait in FIFO order.
    Limited,
    /// Waiting calls are missing their deadlines, so the newest are admitted first.
    Overloaded,
}

impl fmt::Display for RouteSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { route, in_flight, queued, refused, .. } = self;
        let why = match self.state {
            RouteState::Healthy => "no limit",
            RouteState::Limited => "queueing, since the backend is at capacity",
            RouteState::Overloaded => "shedding, since calls miss their deadlines",
        };
        write!(f, "{route}: {why}; ")?;
        if let Some(limit) = self.limit {
            write!(f, "limit {limit}, ")?;
        }
        write!(f, "{in_flight} in flight, {queued} queued, {refused} refused")?;
        match self.recent_latency.zip(self.usual_latency) {
            Some((recent, usual)) => write!(f, "; latency {recent:.0?}, usually {usual:.0?}"),
            None => Ok(()),
        }
    }
}
