//! The atomic words through which a call reads and updates the machine without its lock.

use tower_keel_core::breaker::{Phase, StateMachine};

use super::{BreakerState, Window};

/// The machine's phase, and flags that say what a call may skip, in one word.
#[derive(Clone, Copy, Debug)]
pub(super) struct Summary(pub(super) u64);

impl Summary {
    pub(super) const ADMITS_ALL: u64 = 1 << Phase::BITS;
    /// Another fast success would change nothing.
    pub(super) const SATURATED: u64 = Self::ADMITS_ALL << 1;
    pub(super) const TIMES_CALLS: u64 = Self::ADMITS_ALL << 2;
    pub(super) const TIME_WINDOW: u64 = Self::ADMITS_ALL << 3;
    pub(super) const PROBING: u64 = Self::ADMITS_ALL << 4;
    /// Every call is admitted, but may have to join a confirmation sample.
    pub(super) const CLOSED: u64 = Self::ADMITS_ALL << 5;
    pub(super) const PER_ROUTE: u64 = Self::ADMITS_ALL << 6;
    /// Every admission and every result takes the lock.
    pub(super) const TIMES_FAILURES: u64 = Self::ADMITS_ALL << 7;
    /// Only `confirm` reads the number of calls in flight.
    pub(super) const COUNTS_IN_FLIGHT: u64 = Self::ADMITS_ALL << 8;

    pub(super) fn of(machine: &StateMachine) -> Self {
        let state = machine.state;
        let window = machine.results.window();
        let is_full = window == Window::Calls(machine.results.get_counts().calls as u32);
        let flags = [
            (
                Self::ADMITS_ALL,
                state.admits_all() && !machine.is_sampling() && !machine.is_timing_failures(),
            ),
            (Self::TIMES_FAILURES, machine.is_timing_failures()),
            (Self::COUNTS_IN_FLIGHT, machine.settings.confirm),
            (Self::CLOSED, state.admits_all()),
            (Self::PER_ROUTE, machine.settings.per_route == Some(true) && !state.is_manual()),
            (Self::PROBING, state == BreakerState::HalfOpen),
            (
                Self::SATURATED,
                state == BreakerState::Disabled
                    || is_full
                        && machine.can_batch_successes()
                        && machine.results.has_only_fast_successes(),
            ),
            (Self::TIMES_CALLS, machine.settings.slow_call_rate.is_some()),
            (Self::TIME_WINDOW, matches!(window, Window::Time(_))),
        ];
        let set = flags.iter().filter(|(_, is_set)| *is_set);
        Self(set.fold(machine.phase.into(), |bits, (flag, _)| bits | flag))
    }

    #[inline]
    pub(super) fn has(self, flag: u64) -> bool {
        self.0 & flag != 0
    }

    #[inline]
    pub(super) fn phase(self) -> Phase {
        self.0 as Phase
    }
}

/// The count of fast successes that the machine has not yet recorded, packed in one word with their
/// phase and second.
pub(super) mod success_counter {
    use super::Phase;

    const FIELD_BITS: u32 = 20;
    pub(crate) const MAX_COUNT: u64 = (1 << FIELD_BITS) - 1;
    /// A success might cause a transition, and so must take the lock.
    pub(crate) const DISABLED: u64 = 0;
    const ENABLED: u64 = 1 << 63;

    pub(crate) fn empty(phase: Phase, second: u64) -> u64 {
        ENABLED | u64::from(phase) << (2 * FIELD_BITS) | (second & MAX_COUNT) << FIELD_BITS
    }
}
