//! The recorded bytes of a request body, and their memory budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

const DEFAULT_BODY_LIMIT: usize = 2 << 20;
const DEFAULT_TOTAL_LIMIT: usize = 64 << 20;
/// The bytes of each body that do not count towards the total. They cost no more than the call
/// itself, and large uploads must not prevent the retries of small ones.
const EXEMPT_BYTES: usize = 16 << 10;
/// A chunk can be a slice that keeps a much larger read buffer alive, so chunks are copied. Only a
/// first one of this size is shared, since it is usually a whole body that was already in memory.
const MIN_SHARED_CHUNK_LENGTH: usize = 64 << 10;

/// The memory budget for the bodies that one set of rules records.
#[derive(Clone, Debug)]
pub(crate) struct ReplayBudget {
    body_limit: usize,
    total: usize,
    reserved: Arc<AtomicUsize>,
}

impl ReplayBudget {
    pub(crate) fn new(body_limit: usize, total: usize) -> Self {
        Self { body_limit, total, reserved: Arc::default() }
    }

    pub(crate) fn body_limit(&self) -> usize {
        self.body_limit
    }

    pub(crate) fn total(&self) -> usize {
        self.total
    }
}

impl Default for ReplayBudget {
    fn default() -> Self {
        Self::new(DEFAULT_BODY_LIMIT, DEFAULT_TOTAL_LIMIT)
    }
}

/// The recorded prefix of one body.
#[derive(Debug)]
pub(super) struct Store {
    budget: ReplayBudget,
    /// The bytes that it has reserved from the budget's total.
    reserved: usize,
    sealed: Vec<Bytes>,
    sealed_length: usize,
    /// The allocated size of the sealed chunks, which can exceed their length.
    sealed_capacity: usize,
    open: Vec<u8>,
}

impl Store {
    pub(super) fn new(budget: &ReplayBudget) -> Self {
        Self {
            budget: budget.clone(),
            reserved: 0,
            sealed: Vec::new(),
            sealed_length: 0,
            sealed_capacity: 0,
            open: Vec::new(),
        }
    }

    pub(super) fn len(&self) -> usize {
        self.sealed_length + self.open.len()
    }

    /// Returns false if `chunk` would exceed the budget.
    pub(super) fn append(&mut self, chunk: &Bytes) -> bool {
        let Some(spare) = self.budget.body_limit.checked_sub(self.len() + chunk.len()) else {
            return false;
        };
        if self.len() == 0 && chunk.len() >= MIN_SHARED_CHUNK_LENGTH {
            self.sealed_length = chunk.len();
            self.sealed_capacity = chunk.len();
            self.sealed.push(chunk.clone());
            return self.try_reserve(chunk.len());
        }
        let needed = self.open.len() + chunk.len();
        if needed > self.open.capacity() {
            let capacity = (2 * self.open.capacity()).clamp(needed, needed.saturating_add(spare));
            if !self.try_reserve(self.sealed_capacity + capacity) {
                return false;
            }
            self.open.reserve_exact(capacity - self.open.len());
        }
        self.open.extend_from_slice(chunk);
        true
    }

    /// The next bytes from `offset` on, if any are kept.
    pub(super) fn read(&mut self, mut offset: usize) -> Option<Bytes> {
        if (self.sealed_length..self.len()).contains(&offset) {
            self.sealed_capacity += self.open.capacity();
            self.sealed_length += self.open.len();
            self.sealed.push(std::mem::take(&mut self.open).into());
        }
        self.sealed.iter().find_map(|chunk| match offset.checked_sub(chunk.len()) {
            Some(beyond) => {
                offset = beyond;
                None
            }
            None => Some(chunk.slice(offset..)),
        })
    }

    /// Grows the reservation to cover `bytes` in total. Returns false if the budget is exhausted.
    fn try_reserve(&mut self, bytes: usize) -> bool {
        let additional = bytes.saturating_sub(EXEMPT_BYTES).saturating_sub(self.reserved);
        let total = self.budget.total.max(self.budget.body_limit);
        let take = |reserved: usize| {
            reserved.checked_add(additional).filter(|&reserved| reserved <= total)
        };
        let is_free =
            additional == 0 || self.budget.reserved.try_update(Relaxed, Relaxed, take).is_ok();
        if is_free {
            self.reserved += additional;
        }
        is_free
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        if self.reserved > 0 {
            self.budget.reserved.fetch_sub(self.reserved, Relaxed);
        }
    }
}
