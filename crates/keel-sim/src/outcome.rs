//! The result of one run. Times are in seconds since its start.

use std::collections::BTreeMap;
use std::fmt;

/// Every call and every request of one run.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    /// The calls, in the order in which they ended.
    pub calls: Vec<CallRecord>,
    /// The requests that reached a replica, in order.
    pub requests: Vec<RequestRecord>,
}

/// One call as its caller saw it, the caller's own retries included.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallRecord {
    /// Its route's index.
    pub route: usize,
    /// Its tenant's index.
    pub tenant: usize,
    /// When it started.
    pub start: f64,
    /// When it ended.
    pub end: f64,
    /// Why it failed, if it did.
    pub failure: Option<Failure>,
}

/// One request that reached a replica.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RequestRecord {
    /// When it arrived.
    pub time: f64,
    /// The replica that it reached.
    pub replica_index: usize,
    /// The number of requests that all replicas had in flight then.
    pub in_flight: usize,
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failure {
    /// The caller's timeout elapsed.
    Timeout,
    /// A replica answered with this status.
    Backend(u16),
    /// Middleware answered with this status.
    Middleware(u16),
    /// A client preset returned an error of this kind.
    Error(&'static str),
}

impl Outcome {
    /// The number of calls that failed.
    pub fn count_failures(&self) -> usize {
        self.calls.len() - self.count_successes()
    }

    /// The number of calls that succeeded.
    pub fn count_successes(&self) -> usize {
        self.iter_successes().count()
    }

    /// The calls that succeeded, in the order in which they ended.
    pub fn iter_successes(&self) -> impl Iterator<Item = &CallRecord> {
        self.calls.iter().filter(|call| call.failure.is_none())
    }

    /// The number of failed calls for each value of `get_key` that has any.
    pub fn count_failures_by<K: Ord>(
        &self,
        get_key: impl Fn(&CallRecord) -> K,
    ) -> BTreeMap<K, usize> {
        let mut counts = BTreeMap::new();
        for call in self.calls.iter().filter(|call| call.failure.is_some()) {
            *counts.entry(get_key(call)).or_default() += 1;
        }
        counts
    }

    /// The mean latency of all calls, failed or not.
    pub fn get_mean_latency(&self) -> f64 {
        self.calls.iter().map(|call| call.end - call.start).sum::<f64>() / self.calls.len() as f64
    }

    /// When the last call ended.
    pub fn get_end_time(&self) -> f64 {
        self.calls.last().map_or(0.0, |call| call.end)
    }
}

/// The number of failed calls, by cause.
impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} failed", self.count_failures(), self.calls.len())?;
        for (failure, count) in self.count_failures_by(|call| call.failure) {
            match failure {
                Some(Failure::Backend(status)) => write!(f, ", {count} backend {status}")?,
                Some(Failure::Middleware(status)) => write!(f, ", {count} middleware {status}")?,
                Some(Failure::Error(kind)) => write!(f, ", {count} {kind}")?,
                Some(Failure::Timeout) | None => write!(f, ", {count} caller timeout")?,
            }
        }
        Ok(())
    }
}
