//! Finds the frequent values of a path segment that is otherwise an identifier.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const SLOT_COUNT: usize = 16;
/// The lead in votes at which a value gets a node of its own.
const WINNING_LEAD: u32 = 8;
/// The bits of a slot that hold its lead. The others hold a tag from the value's hash.
const LEAD_MASK: u32 = 0xff;

/// A Boyer-Moore majority vote in each slot. Concurrent votes may be lost.
#[derive(Debug, Default)]
pub(super) struct Candidates([AtomicU32; SLOT_COUNT]);

impl Candidates {
    /// Counts one use of the value with `hash`, and returns whether it has won its slot.
    pub(super) fn record_vote(&self, hash: u64) -> bool {
        let (slot, tag) = self.get_slot_and_tag(hash);
        let updated = match slot.load(Relaxed) {
            current if current & !LEAD_MASK == tag => (current + 1).min(tag + WINNING_LEAD),
            current if current & LEAD_MASK == 0 => tag + 1,
            current => current - 1,
        };
        slot.store(updated, Relaxed);
        updated == tag + WINNING_LEAD
    }

    /// Returns whether the value with `hash` has won its slot, and if so clears the slot.
    pub(super) fn take_win(&self, hash: u64) -> bool {
        let (slot, tag) = self.get_slot_and_tag(hash);
        slot.compare_exchange(tag + WINNING_LEAD, 0, Relaxed, Relaxed).is_ok()
    }

    fn get_slot_and_tag(&self, hash: u64) -> (&AtomicU32, u32) {
        (&self.0[hash as usize % SLOT_COUNT], (hash >> 32) as u32 & !LEAD_MASK)
    }
}
