//! The calls that wait for one route's pace: by priority, then FIFO, or LIFO after a loss.

use std::collections::BTreeMap;

use crate::priority::PriorityLevel;

/// A call's place. The order is that of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    priority: PriorityLevel,
    ticket: u64,
}

#[derive(Debug)]
pub struct WaitQueue<W> {
    waiters: BTreeMap<QueueKey, W>,
    next_ticket: u64,
    /// Whether a call has been lost since the line formed, so that the oldest are likely to be.
    has_lost: bool,
}

impl<W> Default for WaitQueue<W> {
    fn default() -> Self {
        Self::new()
    }
}

impl<W> WaitQueue<W> {
    pub fn new() -> Self {
        Self { waiters: BTreeMap::new(), next_ticket: 0, has_lost: false }
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// Hears of a call that went in and failed, perhaps because it had waited too long.
    pub fn record_loss(&mut self) {
        self.has_lost = true;
    }

    pub fn push(&mut self, priority: impl Into<PriorityLevel>, waiter: W) -> QueueKey {
        if self.waiters.is_empty() {
            self.has_lost = false;
        }
        let key = QueueKey { priority: priority.into(), ticket: self.next_ticket };
        self.next_ticket += 1;
        self.waiters.insert(key, waiter);
        key
    }

    /// Returns whether the call was still waiting.
    pub fn remove(&mut self, key: QueueKey) -> bool {
        let was_waiting = self.waiters.remove(&key).is_some();
        self.has_lost |= was_waiting;
        was_waiting
    }

    /// Removes the next call of the highest priority.
    pub fn pop(&mut self) -> Option<W> {
        let mut key = *self.waiters.last_key_value()?.0;
        if !self.has_lost {
            key = *self.waiters.range(QueueKey { ticket: 0, ..key }..).next()?.0;
        }
        self.waiters.remove(&key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priority_then_fifo_until_loss() {
        let mut queue = WaitQueue::new();
        queue.push(PriorityLevel::Sheddable, "sheddable");
        let keys = ["a", "b", "c", "d"].map(|name| queue.push(PriorityLevel::Normal, name));
        queue.push(PriorityLevel::Critical, "critical");
        assert_eq!([queue.pop(), queue.pop()], [Some("critical"), Some("a")]);
        assert!(queue.remove(keys[1]));
        assert_eq!(Vec::from_iter(std::iter::from_fn(|| queue.pop())), ["d", "c", "sheddable"]);
    }
}
