//! Call priority.

use tower_keel_core::priority::PriorityLevel;

use super::{Inherited, Scoped};

/// A call's priority. Under overload, the calls with the lowest priority are rejected first.
///
/// Calls that a handler makes inherit the priority of its request, as they do its
/// [`Deadline`](super::Deadline).
///
/// ```
/// # use tower_keel::Priority;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let batch_job = async { assert_eq!(Priority::current(), Priority::Sheddable) };
/// Priority::Sheddable.scope(batch_job).await;
/// # }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Work that can be done later or not at all. It is also the first to be denied a retry.
    Sheddable,
    /// The default.
    #[default]
    Normal,
    /// Work that is admitted first, and may use a bulkhead's reserved slots.
    Critical,
}

impl Priority {
    /// The priority of the current scope.
    pub fn current() -> Self {
        Inherited::current().1.priority()
    }

    /// Gives this priority to the calls that `future` makes. They keep the current deadline.
    pub fn scope<F: Future>(self, future: F) -> Scoped<F> {
        Scoped::new(None, Some(self), future)
    }

    /// A short fixed name, for headers, labels and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Sheddable => "sheddable",
            Self::Normal => "normal",
            Self::Critical => "critical",
        }
    }
}

impl From<Priority> for PriorityLevel {
    #[inline]
    fn from(priority: Priority) -> Self {
        match priority {
            Priority::Sheddable => Self::Sheddable,
            Priority::Normal => Self::Normal,
            Priority::Critical => Self::Critical,
        }
    }
}
