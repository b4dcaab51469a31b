//! An adaptive concurrency limiter, as state machines that read no clock and wake no task.
//!
//! | Type | Job |
//! |---|---|
//! | [`LimiterGroup`] | Assigns an origin's routes to limiters. It is the only entry point. |
//! | `Limiter` | Admits, queues or rejects a call. |
//! | `GoodputLimit` | Limits a backend that queues its excess load. |
//! | `FailureLimit` | Limits a backend that fails its excess load. |
//! | `WaitQueue` | Orders the calls that wait. |
//!
//! Times are seconds since any fixed instant. A call with no deadline has `f64::INFINITY`.

mod admission;
mod failure_limit;
mod goodput_limit;
mod group;
mod route;
#[cfg(test)]
mod tests;
mod wait_queue;

pub use self::admission::{
    Admission, AttemptResult, CallParameters, LimiterSettings, LimiterSnapshot, Permit, Ticket,
};
pub use self::group::LimiterGroup;
pub use self::route::{RouteLoad, RouteState};
