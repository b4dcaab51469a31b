//! Bounds the total size of buffered request bodies.

use std::sync::Arc;

use hashbrown::HashMap;
use parking_lot::Mutex;
use tower_keel_store::ScopeId;
use tower_keel_store::fair_share::has_capacity;

/// A body up to this size is not counted, since a connection's own buffers are as large.
const MAX_UNCOUNTED_BYTES: usize = 16 << 10;

#[derive(Default)]
pub(super) struct UploadUsage {
    total_bytes: usize,
    bytes_by_scope: HashMap<Option<ScopeId>, usize>,
}

/// One body's part of an [`UploadUsage`], which is released on drop.
pub(super) struct UploadReservation {
    usage: Option<Arc<Mutex<UploadUsage>>>,
    scope: Option<ScopeId>,
    bytes: usize,
}

impl UploadReservation {
    pub(super) fn new(scope: Option<ScopeId>) -> Self {
        Self { usage: None, scope, bytes: 0 }
    }

    /// Grows the reservation to `length`. Returns false if that does not fit within `capacity`.
    pub(super) fn try_grow(
        &mut self,
        length: usize,
        usage: &Arc<Mutex<UploadUsage>>,
        capacity: usize,
    ) -> bool {
        if length <= MAX_UNCOUNTED_BYTES.max(self.bytes) {
            return true;
        }
        let mut usage = self.usage.get_or_insert_with(|| usage.clone()).lock();
        let added_bytes = length - self.bytes;
        let other_bytes =
            usage.bytes_by_scope.get(&self.scope).map_or(0, |bytes| bytes - self.bytes);
        if !has_capacity(capacity, usage.total_bytes, self.scope.map(|_| other_bytes), added_bytes)
        {
            return false;
        }
        usage.total_bytes += added_bytes;
        *usage.bytes_by_scope.entry(self.scope).or_default() += added_bytes;
        self.bytes = length;
        true
    }
}

impl Drop for UploadReservation {
    fn drop(&mut self) {
        let Some(usage) = &self.usage else { return };
        let mut usage = usage.lock();
        usage.total_bytes -= self.bytes;
        let subtract = |_: &_, bytes: usize| Some(bytes - self.bytes).filter(|&rest| rest > 0);
        usage.bytes_by_scope.entry(self.scope).and_replace_entry_with(subtract);
    }
}
