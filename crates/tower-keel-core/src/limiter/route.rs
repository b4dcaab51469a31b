//! What a [`LimiterGroup`](super::LimiterGroup) keeps for one route.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use super::admission::{Admission, update_average};

/// One route's state. It can be dropped while the route has no calls.
///
/// Only the holder of the group's `&mut` writes it, so each update is a plain load and store. The
/// fields are atomic so that the route needs no lock of its own.
#[derive(Debug)]
pub struct RouteState {
    /// The number of its calls that are in flight or wait.
    call_count: AtomicU32,
    /// The slot that it has to itself. No slot has generation 0.
    slot_index: AtomicU32,
    slot_generation: AtomicU32,
    rejection_count: AtomicU64,
    /// The bits of [`RouteLoad::latency`] and [`RouteLoad::min_latency`].
    latency: AtomicU64,
    min_latency: AtomicU64,
}

/// One route's counters.
#[derive(Clone, Copy, Debug)]
pub struct RouteLoad {
    /// The number of its calls that are in flight or wait.
    pub call_count: u32,
    /// The number of calls that were rejected, or would have been without `observe_only`.
    pub rejection_count: u64,
    /// In seconds: the moving average of the latency of successes. Infinite before the first.
    pub latency: f64,
    /// In seconds: the lowest value of `latency`.
    pub min_latency: f64,
}

impl Default for RouteState {
    fn default() -> Self {
        Self {
            call_count: AtomicU32::new(0),
            slot_index: AtomicU32::new(0),
            slot_generation: AtomicU32::new(0),
            rejection_count: AtomicU64::new(0),
            latency: AtomicU64::new(f64::INFINITY.to_bits()),
            min_latency: AtomicU64::new(f64::INFINITY.to_bits()),
        }
    }
}

impl RouteState {
    pub fn get_load(&self) -> RouteLoad {
        RouteLoad {
            call_count: self.count_calls(),
            rejection_count: self.rejection_count.load(Relaxed),
            latency: f64::from_bits(self.latency.load(Relaxed)),
            min_latency: f64::from_bits(self.min_latency.load(Relaxed)),
        }
    }

    #[inline]
    pub(super) fn count_calls(&self) -> u32 {
        self.call_count.load(Relaxed)
    }

    /// The index and the generation of the route's slot.
    #[inline]
    pub(super) fn get_slot(&self) -> (usize, u32) {
        (self.slot_index.load(Relaxed) as usize, self.slot_generation.load(Relaxed))
    }

    pub(super) fn set_slot(&self, index: usize, generation: u32) {
        self.slot_index.store(index as u32, Relaxed);
        self.slot_generation.store(generation, Relaxed);
    }

    #[inline]
    pub(super) fn record_admission(&self, admission: &Admission) {
        match admission {
            Admission::Rejected => return self.record_rejection(),
            Admission::Admitted(permit) if permit.would_be_rejected => self.record_rejection(),
            _ => {}
        }
        self.call_count.store(self.count_calls() + 1, Relaxed);
    }

    #[inline]
    pub(super) fn record_exit(&self) {
        self.call_count.store(self.count_calls() - 1, Relaxed);
    }

    pub(super) fn record_rejection(&self) {
        self.rejection_count.fetch_add(1, Relaxed);
    }

    #[inline]
    pub(super) fn record_latency(&self, sample: f64) {
        let mut latency = f64::from_bits(self.latency.load(Relaxed));
        update_average(&mut latency, sample);
        self.latency.store(latency.to_bits(), Relaxed);
        if latency < f64::from_bits(self.min_latency.load(Relaxed)) {
            self.min_latency.store(latency.to_bits(), Relaxed);
        }
    }
}
