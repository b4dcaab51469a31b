//! The state that an origin reports: the worst of its own breaker's and its routes'.

use std::sync::Arc;

use parking_lot::Mutex;

use super::BreakerState;
use crate::telemetry::{Event, Reporter};

type Transition = (BreakerState, BreakerState);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum BreakerScope {
    Origin,
    Route,
}

#[derive(Debug)]
pub(super) struct StateAggregator {
    states: Mutex<BreakerStates>,
    pub(super) reporter: Reporter,
}

#[derive(Debug)]
struct BreakerStates {
    origin: BreakerState,
    open_routes: u32,
    half_open_routes: u32,
    reported: BreakerState,
}

impl StateAggregator {
    pub(super) fn new(reporter: Reporter) -> Arc<Self> {
        let states = BreakerStates {
            origin: BreakerState::Closed,
            open_routes: 0,
            half_open_routes: 0,
            reported: BreakerState::Closed,
        };
        Arc::new(Self { states: Mutex::new(states), reporter })
    }

    /// Records one breaker's transitions, and returns those of the aggregate state.
    pub(super) fn record_transitions(
        &self,
        scope: BreakerScope,
        changes: impl Iterator<Item = Transition>,
    ) -> Vec<Transition> {
        let mut aggregate_changes = Vec::new();
        for change in changes {
            let mut states = self.states.lock();
            states.apply(scope, change);
            let worst = states.get_worst_state();
            if worst != states.reported {
                aggregate_changes.push((states.reported, worst));
                states.reported = worst;
            }
        }
        aggregate_changes
    }

    pub(super) fn emit_transitions(&self, changes: Vec<Transition>) {
        for (from, to) in changes {
            self.reporter.emit(|| Event::BreakerChanged { from, to });
        }
    }

    /// Reports a dropped breaker as closed, so that listeners stop counting it. No lock may be held.
    pub(super) fn remove(&self, scope: BreakerScope, state: BreakerState) {
        let changes =
            self.record_transitions(scope, std::iter::once((state, BreakerState::Closed)));
        self.emit_transitions(changes);
    }
}

impl BreakerStates {
    fn apply(&mut self, scope: BreakerScope, (from, to): Transition) {
        if scope == BreakerScope::Origin {
            self.origin = to;
            return;
        }
        for (count, state) in [
            (&mut self.open_routes, BreakerState::Open),
            (&mut self.half_open_routes, BreakerState::HalfOpen),
        ] {
            *count = *count + u32::from(to == state) - u32::from(from == state);
        }
    }

    fn get_worst_state(&self) -> BreakerState {
        match self.origin {
            origin if origin.is_manual() || origin == BreakerState::Open => origin,
            _ if self.open_routes > 0 => BreakerState::Open,
            _ if self.half_open_routes > 0 => BreakerState::HalfOpen,
            origin => origin,
        }
    }
}
