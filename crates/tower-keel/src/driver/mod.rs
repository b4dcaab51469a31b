//! The two state machines that run every call, in the presets and in the single layers.
//!
//! The [attempt driver](attempt) admits one attempt, sends it, and enforces its timeouts. The
//! [call driver](call) retries and hedges attempts within the deadline. Each is generic over the
//! stages that a preset or a layer supplies.

mod attempt;
mod call;
mod hedge;
mod outage_waiters;
mod outcome;
mod queue_wait;
mod retries;

pub(crate) use self::attempt::{Attempt, AttemptFuture, AttemptStages};
pub(crate) use self::call::{CallFuture, CallStages};
pub(crate) use self::hedge::HedgeSchedule;
pub(crate) use self::outage_waiters::OutageWaiters;
pub(crate) use self::outcome::AttemptOutcome;
pub use self::outcome::{Assessment, Ending};
pub(crate) use self::queue_wait::QueueWait;
pub(crate) use self::retries::{AttemptPolicies, RetryResources, RetrySource, RetryStats};
pub use self::retries::{Resend, RetryTerms};
use crate::context::Link;
use crate::time::Alarm;

/// What the drivers pass to the stages of one call.
#[derive(Debug)]
pub struct CallState {
    /// The call's deadline, priority and attempt count, and its link to the layers around it.
    pub(crate) link: Link,
    pub(crate) alarm: Alarm,
}

impl CallState {
    #[inline]
    pub(crate) fn new(link: Link) -> Self {
        Self { link, alarm: Alarm::new() }
    }
}
