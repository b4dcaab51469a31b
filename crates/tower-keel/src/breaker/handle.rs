//! Reads and controls a running breaker.

use super::{BreakerState, Circuit};
use crate::gate::GateHandle;

/// Reads and controls the breakers of a [`CircuitBreakerLayer`](super::CircuitBreakerLayer).
///
/// With a breaker for each key, a command applies to all of them, and to keys not yet seen; use
/// [`for_key`](GateHandle::for_key) to read or control one. Every command empties the window.
pub type BreakerHandle = GateHandle<Circuit>;

/// One breaker's state, and the results in its window. With a breaker for each route, they are those
/// of the worst.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct BreakerSnapshot {
    /// The key, or `None` for requests that have none.
    pub key: Option<String>,
    /// Its state.
    pub state: BreakerState,
    /// Results in the window.
    pub calls: u64,
    /// Those that failed.
    pub failed: u64,
    /// Those that were slow, failed or not.
    pub slow: u64,
    /// Calls rejected since the window was last emptied.
    pub refused: u64,
    /// Each route's own, with the route's name as its key.
    pub routes: Vec<BreakerSnapshot>,
}

impl BreakerSnapshot {
    pub(crate) fn select_worst(snapshots: Vec<Self>) -> Self {
        snapshots
            .into_iter()
            .max_by_key(Self::severity)
            .expect("a handle covers at least one breaker")
    }

    pub(super) fn severity(&self) -> impl Ord + use<> {
        (self.state.get_severity(), self.failed, self.calls)
    }
}

impl BreakerHandle {
    /// The state. An open breaker stays `Open` until a call finds its wait over.
    pub fn state(&self) -> BreakerState {
        self.counts().state
    }

    /// The state and counts of this handle's breaker. Of several, it returns the most restrictive,
    /// and then the one with the most failures and calls.
    pub fn counts(&self) -> BreakerSnapshot {
        BreakerSnapshot::select_worst(self.snapshot())
    }

    /// Closes the breaker, which then opens and closes by itself again.
    pub fn close(&self) {
        self.force(BreakerState::Closed);
    }

    /// Rejects every call until the next command.
    pub fn force_open(&self) {
        self.force(BreakerState::ForcedOpen);
    }

    /// Admits and counts every call, and never opens, until the next command.
    pub fn metrics_only(&self) {
        self.force(BreakerState::MetricsOnly);
    }

    /// Admits every call and counts none, until the next command.
    pub fn disable(&self) {
        self.force(BreakerState::Disabled);
    }

    fn force(&self, state: BreakerState) {
        self.control(|circuit| circuit.force(state));
    }
}
