//! Bounds the number of calls that wait for an outage to end.

use std::sync::{Arc, OnceLock};

/// The most calls that wait for one origin, which bounds their memory.
const MAX_WAITER_COUNT: usize = 10_000;

/// The calls that wait for one origin. Each holds a clone of the `Arc`.
#[derive(Debug, Default)]
pub(crate) struct OutageWaiters(OnceLock<Arc<()>>);

/// Counts a call as waiting until it is dropped.
#[derive(Debug)]
pub(super) struct OutageWaiter {
    _count: Arc<()>,
}

impl OutageWaiters {
    /// Returns `None` if `MAX_WAITER_COUNT` calls are waiting.
    pub(super) fn try_add_waiter(&self) -> Option<OutageWaiter> {
        let count = self.0.get_or_init(Arc::default).clone();
        (Arc::strong_count(&count) <= MAX_WAITER_COUNT + 1)
            .then_some(OutageWaiter { _count: count })
    }
}
