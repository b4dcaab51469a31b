//! One origin's or route's breaker, shared between threads. Healthy calls do not take its lock.

use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use tower_keel_core::breaker::{CallResult, Counts, SampleId, StateMachine};
use tower_keel_core::time::Timestamp;

use super::aggregate::{BreakerScope, StateAggregator};
use super::summary::{Summary, success_counter};
use super::{BreakerSettings, BreakerState, Score};
use crate::error::{Error, ErrorKind};
use crate::gate::Ending;
use crate::random::ThreadRng;
use crate::sync::{AtomicU64, Mutex};
use crate::time::{AtomicDuration, Moment};
use crate::verdict::Verdict;

/// In a count window, one success in this many takes the lock. If the window is then full, later
/// successes are not counted.
const SUCCESS_BATCH_SIZE: u64 = 1024;

#[derive(Debug)]
pub(super) struct SharedBreaker {
    /// A [`Summary`], written on each release of the lock.
    summary: AtomicU64,
    /// See [`success_counter`].
    success_counter: AtomicU64,
    /// Admitted calls that have no result yet. They are counted only with `confirm`.
    in_flight: AtomicU64,
    slow_call: AtomicDuration,
    /// The epoch of a time window's seconds.
    created_at: Timestamp,
    locked: Mutex<Locked>,
    aggregator: Arc<StateAggregator>,
    scope: BreakerScope,
}

#[derive(Debug)]
struct Locked {
    machine: StateMachine,
    /// The second that `success_counter` belongs to.
    counter_second: u64,
}

/// A call that a [`SharedBreaker`] has admitted.
#[derive(Debug)]
pub(super) struct Admission {
    /// The summary at the time of admission.
    summary: Summary,
    sample: Option<SampleId>,
    started_at: Moment,
    is_retry: bool,
    /// Whether the response head was slow, once it has arrived.
    was_head_slow: Option<bool>,
}

impl Admission {
    #[inline]
    pub(super) fn is_probe(&self) -> bool {
        self.summary.has(Summary::PROBING)
    }

    #[inline]
    pub(super) fn started_at(&self) -> Moment {
        self.started_at
    }
}

impl SharedBreaker {
    pub(super) fn new(
        settings: &Arc<BreakerSettings>,
        aggregator: Arc<StateAggregator>,
        scope: BreakerScope,
    ) -> Self {
        let machine = StateMachine::new(settings.clone());
        Self {
            summary: AtomicU64::new(Summary::of(&machine).0),
            success_counter: AtomicU64::new(success_counter::DISABLED),
            in_flight: AtomicU64::new(0),
            slow_call: AtomicDuration::new(settings.slow_call),
            created_at: Moment::now().into(),
            locked: Mutex::new(Locked { machine, counter_second: 0 }),
            aggregator,
            scope,
        }
    }

    pub(super) fn update(&self, settings: &Arc<BreakerSettings>) {
        self.slow_call.set(settings.slow_call);
        self.with_machine_unreported(|machine, now| machine.apply(settings.clone(), now));
    }

    #[inline]
    pub(super) fn admit(&self, started_at: Moment, is_retry: bool) -> Result<Admission, Error> {
        let (summary, sample) = match self.summary() {
            summary if summary.has(Summary::ADMITS_ALL) => (summary, None),
            _ => self.admit_locked(is_retry)?,
        };
        if summary.has(Summary::COUNTS_IN_FLIGHT) {
            self.in_flight.fetch_add(1, Relaxed);
        }
        Ok(Admission { summary, sample, started_at, is_retry, was_head_slow: None })
    }

    #[inline]
    pub(super) fn record_head(&self, call: &mut Admission) {
        call.was_head_slow = Some(self.is_slow(call));
        // The caller may take arbitrarily long to read the body that decides the result.
        if call.is_probe() {
            self.with_machine(|machine, _| machine.allow_extra_probe(call.summary.phase()));
        }
    }

    /// Completes a call. Returns the end of the open wait if the breaker is open.
    #[inline]
    pub(super) fn complete_call(&self, call: &Admission, result: CallResult) -> Option<Moment> {
        let others_in_flight = if call.summary.has(Summary::COUNTS_IN_FLIGHT) {
            self.in_flight.fetch_sub(1, Relaxed) - 1
        } else {
            0
        };
        let is_recorded = match result.score {
            _ if self.summary().has(Summary::TIMES_FAILURES) => false,
            Score::Success => !result.slow && self.try_batch_success(call),
            // A probe or a sampled call must be replaced by another.
            Score::Ignored => !call.is_probe() && call.sample.is_none(),
            Score::Failure => false,
        };
        if is_recorded { None } else { self.record(call, result, others_in_flight) }
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.summary().has(Summary::CLOSED)
    }

    #[inline]
    pub(super) fn would_admit(&self) -> bool {
        self.is_closed() || self.with_machine(|machine, now| machine.would_admit(now))
    }

    pub(super) fn state(&self) -> BreakerState {
        self.locked.lock().machine.state
    }

    pub(super) fn settings(&self) -> Arc<BreakerSettings> {
        self.locked.lock().machine.settings.clone()
    }

    /// Closes the breaker, unless its state was forced.
    pub(super) fn reset(&self) {
        self.with_machine(|machine, _| {
            if matches!(machine.state, BreakerState::Open | BreakerState::HalfOpen) {
                machine.force(BreakerState::Closed);
            }
        });
    }

    #[cold]
    fn admit_locked(&self, is_retry: bool) -> Result<(Summary, Option<SampleId>), Error> {
        self.with_machine(|machine, now| {
            if machine.admit(now, &mut ThreadRng) {
                machine.record_admission(is_retry);
                return Ok((Summary::of(machine), machine.add_to_sample()));
            }
            let rejection = Error::not_started(ErrorKind::CircuitOpen);
            match machine.record_rejection(now) {
                Some(wait) => Err(rejection.with_retry_after(wait)),
                None => Err(rejection),
            }
        })
    }

    /// Returns `None` for a call that was cancelled before it became slow.
    #[inline]
    pub(super) fn classify_ending(&self, call: &Admission, ending: Ending) -> Option<CallResult> {
        let score = match ending {
            Ending::Answered(Verdict::Success | Verdict::CallerFault) => Score::Success,
            // One call polls many times, which would evict other results from the window.
            Ending::Answered(Verdict::Running(_)) if call.is_probe() => Score::Success,
            Ending::Answered(Verdict::Transient(_)) | Ending::TimedOut | Ending::Unreachable => {
                Score::Failure
            }
            Ending::Refused(ErrorKind::BulkheadFull) if self.counts_bulkhead_full() => {
                Score::Failure
            }
            Ending::Abandoned => {
                let timeout = CallResult {
                    score: Score::Failure,
                    slow: true,
                    timed_out: true,
                    is_retry: call.is_retry,
                };
                return self.is_overdue(call).then_some(timeout);
            }
            _ => Score::Ignored,
        };
        Some(CallResult {
            score,
            slow: self.is_slow(call),
            timed_out: ending == Ending::TimedOut,
            is_retry: call.is_retry,
        })
    }

    #[inline]
    fn is_slow(&self, call: &Admission) -> bool {
        call.summary.has(Summary::TIMES_CALLS)
            && call.was_head_slow.unwrap_or_else(|| self.is_overdue(call))
    }

    fn is_overdue(&self, call: &Admission) -> bool {
        Moment::now() > call.started_at + self.slow_call.get()
    }

    fn counts_bulkhead_full(&self) -> bool {
        self.locked.lock().machine.settings.count_bulkhead_full
    }

    #[inline]
    fn try_batch_success(&self, call: &Admission) -> bool {
        let summary = self.summary();
        summary.has(Summary::SATURATED)
            || summary.phase() != call.summary.phase()
            || self.increment_success_counter(summary)
    }

    fn increment_success_counter(&self, summary: Summary) -> bool {
        let (second, capacity) = if summary.has(Summary::TIME_WINDOW) {
            (self.get_second(Moment::now().into()), success_counter::MAX_COUNT)
        } else {
            (0, SUCCESS_BATCH_SIZE - 1)
        };
        let empty = success_counter::empty(summary.phase(), second);
        let count = |success_counter: u64| {
            (empty..empty + capacity).contains(&success_counter).then(|| success_counter + 1)
        };
        self.success_counter.try_update(AcqRel, Acquire, count).is_ok()
    }

    #[cold]
    fn record(
        &self,
        call: &Admission,
        result: CallResult,
        others_in_flight: u64,
    ) -> Option<Moment> {
        self.with_machine(|machine, now| {
            if machine.phase == call.summary.phase() {
                machine.record(
                    result,
                    (call.started_at.into(), call.sample),
                    others_in_flight,
                    now,
                    self.get_second(now),
                    &mut ThreadRng,
                );
            }
            if result.score == Score::Success {
                machine.end_timed_failures();
            }
            (machine.state == BreakerState::Open).then_some(machine.until.into())
        })
    }

    /// Advances the machine, runs `operation` on it, and reports its transitions.
    pub(super) fn with_machine<T>(
        &self,
        operation: impl FnOnce(&mut StateMachine, Timestamp) -> T,
    ) -> T {
        let (output, changes) = self.with_machine_unreported(|machine, now| {
            let output = operation(machine, now);
            let changes = self.aggregator.record_transitions(self.scope, machine.changes.drain(..));
            (output, changes)
        });
        self.aggregator.emit_transitions(changes);
        output
    }

    /// For callers that hold the lock of the map, under which no listener may run.
    pub(super) fn with_machine_unreported<T>(
        &self,
        operation: impl FnOnce(&mut StateMachine, Timestamp) -> T,
    ) -> T {
        let mut locked = self.locked.lock();
        let Locked { machine, counter_second } = &mut *locked;
        let calls = self.success_counter.swap(success_counter::DISABLED, AcqRel)
            & success_counter::MAX_COUNT;
        if calls > 0 {
            machine.results.add(Counts { calls, ..Counts::default() }, *counter_second);
        }
        let now = Moment::now().into();
        *counter_second = self.get_second(now);
        machine.advance(now, *counter_second, &mut ThreadRng);

        let output = operation(machine, now);

        let summary = Summary::of(machine);
        self.summary.store(summary.0, Release);
        if machine.can_batch_successes() {
            let second = if summary.has(Summary::TIME_WINDOW) { *counter_second } else { 0 };
            self.success_counter.store(success_counter::empty(machine.phase, second), Release);
        }
        output
    }

    #[inline]
    pub(super) fn summary(&self) -> Summary {
        Summary(self.summary.load(Acquire))
    }

    fn get_second(&self, now: Timestamp) -> u64 {
        (now - self.created_at).as_secs()
    }
}

impl Drop for SharedBreaker {
    fn drop(&mut self) {
        let locked = self.locked.lock();
        let machine = &locked.machine;
        // The aggregator has not seen the transitions that are still queued.
        let recorded_state = machine.changes.first().map_or(machine.state, |change| change.0);
        drop(locked);
        self.aggregator.remove(self.scope, recorded_state);
    }
}

#[cfg(all(test, keel_loom))]
mod model {
    use super::*;
    use crate::telemetry::Listeners;

    fn create_breaker() -> Arc<SharedBreaker> {
        let aggregator = StateAggregator::new(Listeners::default().reporter(None));
        Arc::new(SharedBreaker::new(&Arc::default(), aggregator, BreakerScope::Origin))
    }

    fn call(breaker: &SharedBreaker, score: Score) {
        breaker
            .complete_call(&breaker.admit(Moment::now(), false).unwrap(), CallResult::fast(score));
    }

    #[test]
    fn no_result_lost_between_counter_and_lock() {
        loom::model(|| {
            let breaker = create_breaker();
            call(&breaker, Score::Success);
            let other = breaker.clone();
            let other = loom::thread::spawn(move || {
                call(&other, Score::Success);
                call(&other, Score::Success);
            });
            call(&breaker, Score::Failure);
            other.join().unwrap();
            let get_counts = breaker.with_machine(|machine, _| machine.results.get_counts());
            assert_eq!(get_counts, Counts { calls: 4, failed: 1, slow: 0 });
        });
    }

    #[test]
    fn success_stays_in_its_phase() {
        loom::model(|| {
            let breaker = create_breaker();
            call(&breaker, Score::Success);
            let other = breaker.clone();
            let admitted = breaker.admit(Moment::now(), false).unwrap();
            let other = loom::thread::spawn(move || {
                other.complete_call(&admitted, CallResult::fast(Score::Success))
            });
            breaker.with_machine(|machine, _| machine.force(BreakerState::Closed));
            other.join().unwrap();
            assert_eq!(breaker.with_machine(|machine, _| machine.results.get_counts().calls), 0);
        });
    }
}
