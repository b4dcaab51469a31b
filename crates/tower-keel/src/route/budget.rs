//! The memory that the route tables of all of a preset's origins share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use super::tree::PRUNE_INTERVAL;
use crate::time::Moment;

/// Counts the bytes that several route tables retain.
#[derive(Debug)]
pub(crate) struct RouteBudget {
    used_bytes: AtomicUsize,
    /// Whether a reservation has failed since the last pruning.
    is_exhausted: AtomicBool,
    next_prune_at: Mutex<Moment>,
}

/// The terms on which a table may add one route.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance<'a> {
    pub(crate) budget: &'a Arc<RouteBudget>,
    /// The limit on all reservations of `budget`.
    pub(crate) max_bytes: usize,
    /// The size to which the route's state can grow, without its name.
    pub(crate) state_bytes: usize,
}

/// Bytes of a [`RouteBudget`], which are returned on drop.
#[derive(Debug, Default)]
pub(super) struct Reservation {
    budget: Option<Arc<RouteBudget>>,
    bytes: usize,
}

impl RouteBudget {
    pub(crate) fn new() -> Self {
        Self {
            used_bytes: AtomicUsize::new(0),
            is_exhausted: AtomicBool::new(false),
            next_prune_at: Mutex::new(Moment::PAST),
        }
    }

    /// Whether the caller must prune every table. True at most once per [`PRUNE_INTERVAL`].
    pub(crate) fn try_begin_prune(&self, now: Moment) -> bool {
        if !self.is_exhausted.load(Relaxed) {
            return false;
        }
        let mut next_prune_at = self.next_prune_at.lock();
        if now < *next_prune_at {
            return false;
        }
        *next_prune_at = now + PRUNE_INTERVAL;
        self.is_exhausted.store(false, Relaxed);
        true
    }
}

impl Reservation {
    /// `None` if `bytes` would exceed the budget. With no `allowance`, it always succeeds.
    pub(super) fn for_bytes(allowance: Option<Allowance<'_>>, bytes: usize) -> Option<Self> {
        let Some(Allowance { budget, max_bytes, .. }) = allowance else {
            return Some(Self::default());
        };
        let add_bytes = |used: usize| used.checked_add(bytes).filter(|&sum| sum <= max_bytes);
        if budget.used_bytes.try_update(Relaxed, Relaxed, add_bytes).is_err() {
            budget.is_exhausted.store(true, Relaxed);
            return None;
        }
        Some(Self { budget: Some(budget.clone()), bytes })
    }

    /// Reserves the state of the route `name`.
    pub(super) fn for_state(allowance: Option<Allowance<'_>>, name: &str) -> Option<Self> {
        let state_bytes = allowance.map_or(0, |allowance| allowance.state_bytes);
        Self::for_bytes(allowance, state_bytes + name.len())
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(budget) = &self.budget {
            budget.used_bytes.fetch_sub(self.bytes, Relaxed);
        }
    }
}
