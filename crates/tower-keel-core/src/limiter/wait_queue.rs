//! The order of the calls that wait for a permit.
//!
//! Priorities are strict. Within one, the next permit goes to the tenant that holds the fewest,
//! which gives max-min fairness in the time that permits are held. A tenant's calls are FIFO, and
//! LIFO under overload: the adaptive LIFO of Maurer, "Fail at Scale" (ACM Queue, 2015).

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::priority::PriorityLevel;

/// The calls of one tenant at one priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FlowKey {
    pub priority: PriorityLevel,
    pub tenant: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueKey {
    pub flow: FlowKey,
    sequence_number: u64,
}

/// The order of the fields is the order in which flows are served.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct FlowCounts {
    permit_count: u32,
    waiter_count: u32,
}

#[derive(Debug)]
pub(super) struct WaitQueue<W> {
    waiters: BTreeMap<QueueKey, W>,
    /// The flows that have a waiter or a permit.
    flows: BTreeMap<FlowKey, FlowCounts>,
    /// The flows that have a waiter, the next to be served first.
    schedule: BTreeSet<(Reverse<PriorityLevel>, FlowCounts, FlowKey)>,
    next_sequence_number: u64,
}

impl<W> WaitQueue<W> {
    pub fn new() -> Self {
        Self {
            waiters: BTreeMap::new(),
            flows: BTreeMap::new(),
            schedule: BTreeSet::new(),
            next_sequence_number: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.waiters.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    pub fn contains(&self, key: QueueKey) -> bool {
        self.waiters.contains_key(&key)
    }

    pub fn push(&mut self, flow: FlowKey, waiter: W) -> QueueKey {
        let key = QueueKey { flow, sequence_number: self.next_sequence_number };
        self.next_sequence_number += 1;
        self.waiters.insert(key, waiter);
        self.update_flow(flow, |counts| counts.waiter_count += 1);
        key
    }

    pub fn remove(&mut self, key: QueueKey) -> Option<W> {
        let waiter = self.waiters.remove(&key)?;
        self.update_flow(key.flow, |counts| counts.waiter_count -= 1);
        Some(waiter)
    }

    pub fn pop(&mut self, is_lifo: bool) -> Option<(FlowKey, W)> {
        let &(_, _, flow) = self.schedule.first()?;
        let first = QueueKey { flow, sequence_number: 0 };
        let mut waiters = self.waiters.range(first..=QueueKey { flow, sequence_number: u64::MAX });
        let (&key, _) = if is_lifo { waiters.next_back() } else { waiters.next() }?;
        Some((flow, self.remove(key)?))
    }

    pub fn record_acquire(&mut self, flow: FlowKey) {
        self.update_flow(flow, |counts| counts.permit_count += 1);
    }

    pub fn record_release(&mut self, flow: FlowKey) {
        self.update_flow(flow, |counts| counts.permit_count -= 1);
    }

    fn update_flow(&mut self, flow: FlowKey, update: impl FnOnce(&mut FlowCounts)) {
        let counts = self.flows.entry(flow).or_default();
        self.schedule.remove(&(Reverse(flow.priority), *counts, flow));
        update(counts);
        if counts.waiter_count > 0 {
            self.schedule.insert((Reverse(flow.priority), *counts, flow));
        } else if counts.permit_count == 0 {
            self.flows.remove(&flow);
        }
    }
}
