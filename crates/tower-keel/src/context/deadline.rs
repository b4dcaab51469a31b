//! The deadline that a call inherits from the enclosing call.

use std::time::Duration;

use super::{Inherited, Priority, Scoped};
use crate::time::Moment;

/// The time by which the current call must complete.
///
/// A [`TimeoutLayer`](crate::timeout::TimeoutLayer) sets it for everything that runs inside it. So
/// calls that a handler makes time out before the handler's own caller does. A spawned task starts
/// with no deadline; carry it over with [`scope`](Self::scope):
///
/// ```
/// # use std::time::Duration;
/// # use tower_keel::Deadline;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// Deadline::after(Duration::from_secs(2)).scope(async {
///     let task = Deadline::current().scope(async { Deadline::current().remaining() });
///     assert!(tokio::spawn(task).await.unwrap() <= Some(Duration::from_secs(2)));
/// }).await;
/// # }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(Moment);

impl Deadline {
    /// No deadline.
    pub const NEVER: Self = Self(Moment::NEVER);

    /// The deadline of the current scope.
    #[inline]
    pub fn current() -> Self {
        Inherited::current().0
    }

    /// A deadline `time` from now.
    pub fn after(time: Duration) -> Self {
        Self(Moment::now() + time)
    }

    /// The time left, or `None` if there is no deadline.
    pub fn remaining(self) -> Option<Duration> {
        (self != Self::NEVER).then(|| self.0 - Moment::now())
    }

    /// Makes this the current deadline for the calls that `future` makes, in place of any other.
    ///
    /// The layers that those calls pass through enforce it; `future` itself is not cancelled. A call
    /// that has already been made keeps the deadline that it was made under. The current
    /// [`Priority`] is carried along.
    pub fn scope<F: Future>(self, future: F) -> Scoped<F> {
        let priority = Some(Priority::current()).filter(|&priority| priority != Priority::Normal);
        Scoped::new(Some(self), priority, future)
    }

    /// A deadline at the given moment.
    #[inline]
    pub fn at(moment: Moment) -> Self {
        Self(moment)
    }

    /// The moment at which the deadline expires.
    #[inline]
    pub fn moment(self) -> Moment {
        self.0
    }
}
