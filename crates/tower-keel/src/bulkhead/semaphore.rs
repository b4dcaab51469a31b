//! A bulkhead's fixed limit: a FIFO counting semaphore. Acquiring a free permit takes no lock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::{BulkheadSettings, BulkheadSnapshot};
use crate::context::Priority;
use crate::sync::{AtomicU64, Mutex};
use crate::telemetry::{Event, Reporter};
use crate::time::{AtomicDuration, Moment, scale};

/// A flag in `acquired`: the queue is not empty. It exceeds every limit, so `try_acquire` fails.
const WAITERS: u64 = 1 << 63;

/// A call leaves the queue when its remaining time is this multiple of `run_time`.
const RUN_TIME_MARGIN: f64 = 1.5;
/// Each call has a weight of one over this in `run_time`.
const EWMA_SAMPLE_COUNT: u32 = 8;

#[derive(Debug)]
pub(super) struct Semaphore {
    acquired: AtomicU64,
    limit: AtomicU64,
    /// The limit for calls that are not critical.
    unreserved: AtomicU64,
    max_queue: AtomicU64,
    streams: AtomicU64,
    max_streams: AtomicU64,
    /// A moving average of the time that a call holds a permit.
    run_time: AtomicDuration,
    locked: Mutex<Locked>,
    pub(super) reporter: Reporter,
}

#[derive(Debug, Default)]
struct Locked {
    queue_wait: Duration,
    /// In arrival order, with critical calls first if permits are reserved for them. A waiter that
    /// is no longer here has been granted a permit.
    queue: BTreeMap<WaiterKey, Waker>,
    arrivals: u64,
    /// The in-flight and queued counts that were last reported to listeners.
    reported: (u32, u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WaiterKey {
    is_ordinary: bool,
    arrival: u64,
}

impl Semaphore {
    pub(super) fn new(settings: &Arc<BulkheadSettings>, reporter: Reporter) -> Self {
        let semaphore = Self {
            acquired: AtomicU64::new(0),
            limit: AtomicU64::new(0),
            unreserved: AtomicU64::new(0),
            max_queue: AtomicU64::new(0),
            streams: AtomicU64::new(0),
            max_streams: AtomicU64::new(0),
            run_time: AtomicDuration::new(Duration::ZERO),
            locked: Mutex::new(Locked::default()),
            reporter,
        };
        semaphore.update(settings);
        semaphore
    }

    pub(super) fn update(&self, settings: &Arc<BulkheadSettings>) {
        self.update_and_grant(|locked| {
            locked.queue_wait = settings.queue_wait;
            self.limit.store(settings.limit.into(), Relaxed);
            self.unreserved.store((settings.limit - settings.reserved).into(), Relaxed);
            self.max_queue.store(settings.queue.into(), Relaxed);
            self.max_streams.store(settings.streams.into(), Relaxed);
        });
    }

    #[inline]
    pub(super) fn has_queue(&self) -> bool {
        self.max_queue.load(Relaxed) > 0
    }

    /// Acquires a permit if one is free and the queue is empty.
    #[inline]
    pub(super) fn try_acquire(&self, priority: Priority) -> bool {
        let limit = self.get_limit(priority != Priority::Critical);
        let increment = |acquired| (acquired < limit).then(|| acquired + 1);
        let is_acquired = self.acquired.try_update(AcqRel, Acquire, increment).is_ok();
        if is_acquired {
            self.report_load();
        }
        is_acquired
    }

    #[inline]
    fn get_limit(&self, is_ordinary: bool) -> u64 {
        if is_ordinary { &self.unreserved } else { &self.limit }.load(Relaxed)
    }

    #[inline]
    pub(super) fn release(&self) {
        if self.acquired.fetch_sub(1, AcqRel) & WAITERS != 0 {
            self.update_and_grant(|_| ());
        }
        self.report_load();
    }

    fn in_flight(&self) -> u32 {
        self.acquired.load(Relaxed) as u32
    }

    /// Enqueues a call if there is capacity and time. Returns its key, and when its wait expires.
    #[cold]
    pub(super) fn enqueue(
        &self,
        priority: Priority,
        deadline: Moment,
    ) -> Option<(WaiterKey, Moment)> {
        let now = self.has_queue().then(Moment::now)?;
        let has_reserve = self.get_limit(true) < self.get_limit(false);
        let is_ordinary = priority != Priority::Critical || !has_reserve;
        let enqueued = self.update_and_grant(|locked| {
            let needed = ((deadline - now) / 2).max(scale(self.run_time.get(), RUN_TIME_MARGIN));
            let expires_at = (now + locked.queue_wait).min(deadline - needed);
            let has_capacity = (locked.queue.len() as u64) < self.max_queue.load(Relaxed);
            let has_permit = !is_ordinary && u64::from(self.in_flight()) < self.get_limit(false);
            if !(has_permit || has_capacity && expires_at > now) {
                return None;
            }
            let waiter_key = WaiterKey { is_ordinary, arrival: locked.arrivals };
            locked.arrivals += 1;
            locked.queue.insert(waiter_key, Waker::noop().clone());
            self.acquired.fetch_or(WAITERS, AcqRel);
            Some((waiter_key, expires_at))
        });
        if enqueued.is_some() {
            self.report_load();
        }
        enqueued
    }

    pub(super) fn poll_granted(&self, waiter_key: WaiterKey, cx: &mut Context<'_>) -> Poll<()> {
        match self.locked.lock().queue.get_mut(&waiter_key) {
            Some(waker) => waker.clone_from(cx.waker()),
            None => return Poll::Ready(()),
        }
        Poll::Pending
    }

    /// Removes a waiter, and releases its permit if one was granted meanwhile.
    pub(super) fn cancel_wait(&self, waiter_key: WaiterKey) {
        match self.update_and_grant(|locked| locked.queue.remove(&waiter_key)) {
            Some(_) => self.report_load(),
            None => self.release(),
        }
    }

    pub(super) fn try_open_stream(&self) -> bool {
        let max = self.max_streams.load(Relaxed);
        self.streams.try_update(Relaxed, Relaxed, |open| (open < max).then(|| open + 1)).is_ok()
    }

    pub(super) fn close_stream(&self) {
        self.streams.fetch_sub(1, Relaxed);
    }

    /// Concurrent updates may lose a sample, which is acceptable for an average.
    pub(super) fn record_run_time(&self, latency: Duration, succeeded: bool) {
        let average = self.run_time.get();
        if self.has_queue() && (succeeded || latency > average) {
            let average = if average.is_zero() { latency } else { average };
            self.run_time.set(
                average / EWMA_SAMPLE_COUNT * (EWMA_SAMPLE_COUNT - 1) + latency / EWMA_SAMPLE_COUNT,
            );
        }
    }

    #[inline]
    fn report_load(&self) {
        self.reporter.emit(|| {
            let mut locked = self.locked.lock();
            let in_flight = self.in_flight();
            let queued = locked.queue.len() as u32;
            let previous = std::mem::replace(&mut locked.reported, (in_flight, queued));
            let changes = (
                in_flight.wrapping_sub(previous.0).cast_signed(),
                queued.wrapping_sub(previous.1).cast_signed(),
            );
            Event::BulkheadChanged {
                in_flight,
                queued,
                limit: self.limit.load(Relaxed) as u32,
                changes,
            }
        });
    }

    pub(super) fn snapshot(&self, key: Option<String>) -> BulkheadSnapshot {
        BulkheadSnapshot {
            key,
            in_flight: self.in_flight(),
            queued: self.locked.lock().queue.len() as u32,
            streams: self.streams.load(Relaxed) as u32,
            limit: self.limit.load(Relaxed) as u32,
            routes: Vec::new(),
        }
    }

    /// Runs `operation` under the lock, then grants free permits to the head of the queue.
    #[cold]
    fn update_and_grant<T>(&self, operation: impl FnOnce(&mut Locked) -> T) -> T {
        let mut granted = Vec::new();
        let mut locked = self.locked.lock();
        let output = operation(&mut locked);
        // While the queue is not empty, only this loop acquires permits.
        while let Some((head, _)) = locked.queue.first_key_value()
            && self.acquired.load(Acquire) & !WAITERS < self.get_limit(head.is_ordinary)
        {
            self.acquired.fetch_add(1, AcqRel);
            granted.extend(locked.queue.pop_first());
        }
        if locked.queue.is_empty() {
            self.acquired.fetch_and(!WAITERS, AcqRel);
        }
        drop(locked);
        for (_, waker) in granted {
            waker.wake();
        }
        output
    }
}

#[cfg(all(test, keel_loom))]
mod model {
    use super::*;
    use crate::telemetry::Listeners;

    fn create_full_semaphore() -> Arc<Semaphore> {
        let settings = Arc::new(BulkheadSettings::default().limit(1).queue(2));
        let semaphore = Arc::new(Semaphore::new(&settings, Listeners::default().reporter(None)));
        assert!(semaphore.try_acquire(Priority::Normal));
        semaphore
    }

    fn spawn_release(semaphore: &Arc<Semaphore>) -> loom::thread::JoinHandle<()> {
        let semaphore = semaphore.clone();
        loom::thread::spawn(move || semaphore.release())
    }

    #[test]
    fn release_during_enqueue() {
        loom::model(|| {
            let semaphore = create_full_semaphore();
            let release = spawn_release(&semaphore);
            let (waiter_key, _) = semaphore.enqueue(Priority::Normal, Moment::NEVER).unwrap();
            release.join().unwrap();
            assert!(
                semaphore
                    .poll_granted(waiter_key, &mut Context::from_waker(Waker::noop()))
                    .is_ready()
            );
            assert_eq!(semaphore.in_flight(), 1);
        });
    }

    #[test]
    fn cancel_during_grant() {
        loom::model(|| {
            let semaphore = create_full_semaphore();
            let (waiter_key, _) = semaphore.enqueue(Priority::Normal, Moment::NEVER).unwrap();
            let release = spawn_release(&semaphore);
            semaphore.cancel_wait(waiter_key);
            release.join().unwrap();
            assert!(semaphore.try_acquire(Priority::Normal));
        });
    }

    #[test]
    fn no_barging() {
        loom::model(|| {
            let semaphore = create_full_semaphore();
            semaphore.enqueue(Priority::Normal, Moment::NEVER).unwrap();
            let release = spawn_release(&semaphore);
            assert!(!semaphore.try_acquire(Priority::Normal));
            release.join().unwrap();
            assert_eq!(semaphore.in_flight(), 1);
        });
    }
}
