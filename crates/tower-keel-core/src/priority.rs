//! The order in which calls are admitted under overload.

/// A call's priority. The lowest level is rejected first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PriorityLevel {
    /// Work that can be deferred or dropped.
    Sheddable,
    /// The default.
    Normal,
    /// Work that is admitted first.
    Critical,
}
