//! The breaker's state machine: closed, open and half-open, and the states that a handle forces.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rand::{Rng, RngExt};

use super::confirmation::{ConfirmationSample, SampleId};
use super::failure_run::FailureRun;
use super::settings::CONSECUTIVE_FAILURES;
use super::window::{Counts, SlidingWindow};
use super::{BreakerSettings, BreakerState, Score, Window};
use crate::time::{Timestamp, scale};

/// The open wait as a ratio of the outage's age. It stays below a tenth, and its jitter
/// desynchronizes the probes of many clients.
const OPEN_WAIT_RATIO: Range<f64> = 0.06..0.09;
/// With `close_early`, another probe is admitted after this interval, which then doubles.
const INITIAL_PROBE_INTERVAL: Duration = Duration::from_millis(100);
/// A delayed call checks at least this often whether the breaker has closed, which bounds its
/// recovery time.
const MAX_RECHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Increments on each transition. A result counts only in the phase that admitted its call.
pub type Phase = u32;

/// The classification of one call.
#[derive(Clone, Copy, Debug)]
pub struct CallResult {
    pub score: Score,
    pub slow: bool,
    /// A timeout cannot have completed before a success that started earlier.
    pub timed_out: bool,
    /// Whether an earlier attempt of the same call preceded it.
    pub is_retry: bool,
}

impl CallResult {
    pub const fn fast(score: Score) -> Self {
        Self { score, slow: false, timed_out: false, is_retry: false }
    }
}

/// A period in which a backend has only failed, and not by timing out.
#[derive(Clone, Copy, Debug)]
pub struct OutageStatus {
    pub since: Timestamp,
    /// Whether the breaker is open, or enough calls have failed to rule out chance.
    pub is_certain: bool,
}

#[derive(Debug)]
pub struct StateMachine {
    pub settings: Arc<BreakerSettings>,
    pub state: BreakerState,
    pub phase: Phase,
    pub results: SlidingWindow,
    pub refused: u64,
    /// The end of the open wait, or of the time allowed in half-open.
    pub until: Timestamp,
    probes_left: u32,
    /// When another probe is admitted while earlier ones are still in flight.
    next_probe_at: Timestamp,
    /// The time from the last probe to `next_probe_at`.
    probe_interval: Duration,
    /// When the breaker left the closed state.
    opened_at: Timestamp,
    has_reopened: bool,
    failure_run: Option<FailureRun>,
    /// Caches [`BreakerSettings::has_rate_rule`].
    has_rate_rule: bool,
    sample: Option<ConfirmationSample>,
    last_sample_id: SampleId,
    /// Transitions that have not been reported yet.
    pub changes: Vec<(BreakerState, BreakerState)>,
}

impl StateMachine {
    pub fn new(settings: Arc<BreakerSettings>) -> Self {
        Self {
            state: BreakerState::Closed,
            phase: 0,
            results: SlidingWindow::new(settings.window),
            refused: 0,
            until: Timestamp::NEVER,
            probes_left: 0,
            next_probe_at: Timestamp::NEVER,
            probe_interval: Duration::ZERO,
            opened_at: Timestamp::NEVER,
            has_reopened: false,
            failure_run: None,
            has_rate_rule: settings.has_rate_rule(),
            sample: None,
            last_sample_id: SampleId::MIN,
            changes: Vec::new(),
            settings,
        }
    }

    /// Slides the window and applies the half-open timeout. Call it before every other method.
    pub fn advance(&mut self, now: Timestamp, second: u64, rng: &mut impl Rng) {
        self.results.slide(second);
        let max_gap = self.settings.max_half_open;
        if self.state == BreakerState::Closed {
            // Failures that are further apart than any call's latency belong to different outages.
            self.failure_run.take_if(|run| now - run.last_failure_at > max_gap);
        }
        if self.state == BreakerState::HalfOpen && now >= self.until {
            self.open(self.until, rng);
        }
    }

    pub fn would_admit(&self, now: Timestamp) -> bool {
        match self.state {
            BreakerState::Open => now > self.until,
            BreakerState::HalfOpen => self.probes_left > 0 || now >= self.next_probe_at,
            state => state.admits_all(),
        }
    }

    pub fn admit(&mut self, now: Timestamp, rng: &mut impl Rng) -> bool {
        if !self.would_admit(now) {
            return false;
        }
        if self.state == BreakerState::Open {
            let probes =
                if self.closes_early() && self.has_reopened { 1 } else { self.settings.probes };
            self.restart(BreakerState::HalfOpen, Window::Calls(probes));
            self.probes_left = probes;
            self.probe_interval = INITIAL_PROBE_INTERVAL;
            self.until = now + self.settings.max_half_open;
        }
        if self.state == BreakerState::HalfOpen {
            if self.probes_left > 0 {
                self.probes_left -= 1;
            } else {
                let max_interval = self.sample_open_wait(now, rng).max(INITIAL_PROBE_INTERVAL);
                self.probe_interval = (self.probe_interval * 2).min(max_interval);
            }
            self.next_probe_at =
                if self.closes_early() { now + self.probe_interval } else { Timestamp::NEVER };
        }
        true
    }

    /// Admits one more probe, because those in flight may take arbitrarily long to complete.
    pub fn allow_extra_probe(&mut self, admitted_in: Phase) {
        if admitted_in == self.phase && self.closes_early() {
            self.probes_left = (self.probes_left + 1).min(self.get_window_size());
        }
    }

    /// Whether `failing_for` is being measured, which needs every admission and every result.
    pub fn is_timing_failures(&self) -> bool {
        self.failure_run.is_some() && self.settings.failing_for.is_some_and(|time| !time.is_zero())
    }

    /// Whether no number of fast successes could change the state.
    pub fn can_batch_successes(&self) -> bool {
        matches!(self.state, BreakerState::Closed | BreakerState::MetricsOnly)
            && self.failure_run.is_none()
            && (!self.has_rate_rule || self.results.has_only_fast_successes())
    }

    /// Counts an admitted attempt towards the arrival rate.
    pub fn record_admission(&mut self, is_retry: bool) {
        if let Some(run) = &mut self.failure_run {
            run.record_admission(is_retry);
        }
    }

    /// Delays a call that would be rejected now, by at most `max_delay`, so that rejections are no
    /// faster than arrivals were. Returns when to call it again with the same `reject_at`, which
    /// starts as `NEVER`, or `None` if the call is to be admitted or rejected now.
    pub fn delay_rejection(
        &mut self,
        reject_at: &mut Timestamp,
        max_delay: Duration,
        now: Timestamp,
    ) -> Option<Timestamp> {
        if self.would_admit(now) || !self.is_timing_failures() {
            return None;
        }
        if *reject_at == Timestamp::NEVER {
            let burst_time = self.settings.failing_for?;
            *reject_at = self.failure_run.as_mut()?.reserve_rejection(now, burst_time, max_delay);
        }
        let next_probe_at = match self.state {
            BreakerState::Open => self.until + Duration::from_nanos(1),
            _ => self.next_probe_at,
        };
        (now < *reject_at).then(|| next_probe_at.min(*reject_at).min(now + MAX_RECHECK_INTERVAL))
    }

    /// The current outage. A backend that times out is overloaded, and waiting would add to that.
    pub fn get_outage(&self) -> Option<OutageStatus> {
        let run = self.failure_run.as_ref();
        if run.is_some_and(|run| run.has_last_timed_out) {
            return None;
        }
        if matches!(self.state, BreakerState::Open | BreakerState::HalfOpen) {
            let since = run.map_or(self.opened_at, |run| run.first_failure_at.min(self.opened_at));
            return Some(OutageStatus { since, is_certain: true });
        }
        run.map(|run| OutageStatus {
            since: run.first_failure_at,
            is_certain: run.failed_call_count >= CONSECUTIVE_FAILURES,
        })
    }

    /// Records a success of a call from any phase. Under `failing_for`, it shows that the backend
    /// works, and with `close_early` it closes the breaker.
    pub fn end_timed_failures(&mut self) {
        if !self.is_timing_failures() {
            return;
        }
        match self.state {
            BreakerState::Closed => self.failure_run = None,
            BreakerState::Open | BreakerState::HalfOpen
                if self.closes_early() && !self.has_rate_rule =>
            {
                self.force(BreakerState::Closed);
            }
            _ => {}
        }
    }

    /// Whether the next admitted call joins a confirmation sample.
    pub fn is_sampling(&self) -> bool {
        self.sample.as_ref().is_some_and(ConfirmationSample::needs_calls)
    }

    pub fn add_to_sample(&mut self) -> Option<SampleId> {
        self.sample.as_mut()?.add_call()
    }

    /// Counts a rejection, and returns the time until the next probe if that is known.
    pub fn record_rejection(&mut self, now: Timestamp) -> Option<Duration> {
        self.refused += 1;
        (self.state == BreakerState::Open).then(|| self.until - now)
    }

    /// `in_flight` counts the other calls that have no result yet.
    pub fn record(
        &mut self,
        result: CallResult,
        (started_at, sample_id): (Timestamp, Option<SampleId>),
        in_flight: u64,
        now: Timestamp,
        second: u64,
        rng: &mut impl Rng,
    ) {
        let CallResult { score, slow, .. } = result;
        if let Some(sample) = self.sample.as_mut().filter(|sample| Some(sample.id) == sample_id) {
            sample.record(score, now);
        }
        if score == Score::Ignored || self.state == BreakerState::Disabled {
            if let Some(run) = &mut self.failure_run {
                run.record_ignored();
            }
            if self.state == BreakerState::HalfOpen {
                self.probes_left = (self.probes_left + 1).min(self.get_window_size());
            }
            return;
        }
        let failed = u64::from(score == Score::Failure);
        self.results.add(Counts { calls: 1, failed, slow: slow.into() }, second);
        if score == Score::Failure {
            let run = self.failure_run.get_or_insert_with(|| FailureRun::new(now));
            run.record_failure(result, started_at, now);
        } else {
            self.failure_run = None;
        }
        match (self.is_unhealthy(0), self.state) {
            (_, BreakerState::Closed) if self.has_consecutive_failures() => self.open(now, rng),
            (None, BreakerState::HalfOpen) if self.closes_early() && self.cannot_reopen() => {
                self.force(BreakerState::Closed);
            }
            (Some(true), BreakerState::HalfOpen) => self.open(now, rng),
            (Some(true), BreakerState::Closed) if self.has_rate_rule => {
                self.open_or_confirm(result, in_flight, now, rng)
            }
            (Some(false), BreakerState::HalfOpen) => self.force(BreakerState::Closed),
            _ => self.sample = None,
        }
    }

    /// Applies `failing_for` and `failures_in_a_row`.
    fn has_consecutive_failures(&self) -> bool {
        let (Some(run), Some(min_length)) = (&self.failure_run, self.settings.get_min_run_length())
        else {
            return false;
        };
        match self.settings.failing_for {
            None | Some(Duration::ZERO) => run.failure_count >= min_length,
            Some(min_duration) => {
                run.failed_call_count >= min_length
                    && run.get_duration() >= min_duration
                    && run.get_min_failure_ratio() >= self.settings.failure_rate
            }
        }
    }

    /// Whether the rates stay below their thresholds even if all remaining probes fail.
    fn cannot_reopen(&self) -> bool {
        let Counts { calls, failed, slow } = self.results.get_counts();
        let probe_count = self.get_minimum_calls();
        let reaches = |count, rate| {
            (count + u64::from(probe_count) - calls) as f64 / f64::from(probe_count) >= rate
        };
        !reaches(failed, self.settings.failure_rate)
            && !self.settings.slow_call_rate.is_some_and(|rate| reaches(slow, rate))
    }

    fn closes_early(&self) -> bool {
        self.settings.close_early == Some(true)
    }

    fn open_or_confirm(
        &mut self,
        last: CallResult,
        in_flight: u64,
        now: Timestamp,
        rng: &mut impl Rng,
    ) {
        let is_certain = !self.settings.confirm
            || last.timed_out
            || last.slow
            || self.is_unhealthy(in_flight) == Some(true);
        let sample = self.sample.as_ref();
        if is_certain || sample.is_some_and(ConfirmationSample::is_failure_confirmed) {
            self.open(now, rng);
        } else if sample.is_none_or(|sample| sample.is_discarded(now, self.settings.max_half_open))
        {
            self.start_sample(now);
        }
    }

    fn start_sample(&mut self, now: Timestamp) {
        self.last_sample_id = self.last_sample_id.checked_add(1).unwrap_or(SampleId::MIN);
        self.sample = Some(ConfirmationSample::new(
            self.last_sample_id,
            self.get_minimum_calls(),
            self.settings.failure_rate,
            now,
        ));
    }

    /// Enters `state`, which must be neither open nor half-open, with an empty window.
    pub fn force(&mut self, state: BreakerState) {
        self.restart(state, self.settings.window);
        self.failure_run = None;
    }

    pub fn apply(&mut self, settings: Arc<BreakerSettings>, now: Timestamp) {
        match self.state {
            BreakerState::HalfOpen => {}
            // A shorter wait takes effect now, not after the old one.
            BreakerState::Open => {
                self.until = self.until.min(now + settings.open_wait.max(settings.max_open_wait));
            }
            _ => self.results.resize(settings.window),
        }
        self.has_rate_rule = settings.has_rate_rule();
        self.settings = settings;
    }

    /// Whether a rate reaches its threshold after `extra_successes`. `None` below `minimum_calls`.
    fn is_unhealthy(&self, extra_successes: u64) -> Option<bool> {
        let BreakerSettings { failure_rate, slow_call_rate, .. } = *self.settings;
        let Counts { calls, failed, slow } = self.results.get_counts();
        let reaches = |count: u64, rate| count as f64 / (calls + extra_successes) as f64 >= rate;
        (calls >= self.get_minimum_calls().into()).then(|| {
            reaches(failed, failure_rate) || slow_call_rate.is_some_and(|rate| reaches(slow, rate))
        })
    }

    fn get_minimum_calls(&self) -> u32 {
        self.settings.minimum_calls.min(self.get_window_size())
    }

    fn get_window_size(&self) -> u32 {
        match self.results.window() {
            Window::Calls(get_window_size) => get_window_size,
            Window::Time(_) => u32::MAX,
        }
    }

    /// Keeps the window, so that snapshots show why the breaker opened.
    fn open(&mut self, at: Timestamp, rng: &mut impl Rng) {
        self.has_reopened = self.state == BreakerState::HalfOpen;
        if !self.has_reopened {
            self.opened_at = at;
            if let Some(run) = &mut self.failure_run {
                run.start_pacing(at);
            }
            self.next_probe_at = Timestamp::NEVER;
        }
        // The failed probe's latency counts towards the wait.
        let last_probed = (self.next_probe_at - self.probe_interval).min(at);
        self.until =
            (last_probed + self.sample_open_wait(at, rng)).max(at + self.settings.open_wait);
        self.enter(BreakerState::Open);
    }

    fn sample_open_wait(&self, now: Timestamp, rng: &mut impl Rng) -> Duration {
        let BreakerSettings { open_wait, max_open_wait, .. } = *self.settings;
        // Capping the age instead of the result preserves the jitter at `max_open_wait`.
        let age = (now - self.opened_at).min(scale(max_open_wait, OPEN_WAIT_RATIO.end.recip()));
        scale(age, rng.random_range(OPEN_WAIT_RATIO)).max(open_wait)
    }

    fn restart(&mut self, state: BreakerState, window: Window) {
        self.results = SlidingWindow::new(window);
        self.refused = 0;
        self.enter(state);
    }

    fn enter(&mut self, state: BreakerState) {
        if state != self.state {
            self.changes.push((self.state, state));
        }
        self.state = state;
        self.sample = None;
        self.phase = self.phase.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use BreakerState::{Closed, HalfOpen, Open};
    use Score::{Failure, Ignored, Success};

    use super::*;
    use crate::create_test_rng;

    const WAIT: Duration = Duration::from_secs(1);
    const TICK: Duration = Duration::from_nanos(1);

    /// Opens when half of the last four calls have failed, and then sends two probes.
    fn create_machine() -> StateMachine {
        let settings = BreakerSettings::default().window(Window::Calls(4)).failure_rate(0.5);
        StateMachine::new(Arc::new(settings.probes(2).fixed_open_wait(WAIT)))
    }

    fn record_calls<const N: usize>(
        machine: &mut StateMachine,
        scores: [Score; N],
        in_flight: u64,
        now: Timestamp,
    ) -> BreakerState {
        for score in scores {
            assert!(machine.admit(now, &mut create_test_rng()));
            let sample = machine.add_to_sample();
            machine.record(
                CallResult::fast(score),
                (now, sample),
                in_flight,
                now,
                0,
                &mut create_test_rng(),
            );
        }
        machine.state
    }

    fn create_open_machine(now: Timestamp) -> StateMachine {
        let mut machine = create_machine();
        assert_eq!(record_calls(&mut machine, [Failure; 4], 0, now), Open);
        machine
    }

    #[test]
    fn opens_at_failure_rate() {
        let mut machine = create_machine();
        let now = Timestamp(0);
        assert_eq!(
            record_calls(&mut machine, [Failure, Ignored, Failure, Success], 0, now),
            Closed
        );
        assert_eq!(record_calls(&mut machine, [Success], 0, now), Open);
        assert_eq!(
            (machine.admit(now + WAIT, &mut create_test_rng()), machine.record_rejection(now)),
            (false, Some(WAIT))
        );
        assert_eq!(machine.changes, [(Closed, Open)]);
    }

    #[test]
    fn half_open_probes() {
        let now = Timestamp(0);
        let due = now + WAIT + TICK;
        assert_eq!(
            record_calls(&mut create_open_machine(now), [Success, Ignored, Success], 0, due),
            Closed
        );
        assert_eq!(record_calls(&mut create_open_machine(now), [Success, Failure], 0, due), Open);

        let mut machine = create_open_machine(now);
        assert_eq!(
            [(); 3].map(|()| machine.admit(due, &mut create_test_rng())),
            [true, true, false]
        );
        machine.advance(due + machine.settings.max_half_open - TICK, 0, &mut create_test_rng());
        assert_eq!(machine.state, HalfOpen);
        machine.advance(due + machine.settings.max_half_open, 0, &mut create_test_rng());
        assert_eq!(machine.state, Open);
    }

    #[test]
    fn confirmation_sample() {
        let now = Timestamp(0);
        let mut confirmed = create_machine();
        let mut refuted = create_machine();
        assert_eq!(record_calls(&mut confirmed, [Failure; 5], 100, now), Closed);
        assert_eq!(record_calls(&mut confirmed, [Failure], 100, now), Open);
        record_calls(&mut refuted, [Failure; 4], 100, now);
        assert_eq!(record_calls(&mut refuted, [Success; 4], 100, now), Closed);
        assert!(!refuted.is_sampling());
    }

    fn create_preset_machine() -> StateMachine {
        let settings = BreakerSettings::default().failures_in_a_row(10);
        StateMachine::new(Arc::new(settings.with_preset_defaults()))
    }

    #[test]
    fn consecutive_failures() {
        let now = Timestamp(0);
        let mut machine = create_preset_machine();
        for _ in 0..20 {
            record_calls(&mut machine, [Success], 0, now);
            assert_eq!(record_calls(&mut machine, [Failure; 9], 100, now), Closed);
        }
        assert_eq!(record_calls(&mut machine, [Failure], 100, now), Open);
    }

    #[test]
    fn close_early() {
        let mut machine = create_preset_machine();
        let now = Timestamp(0);
        record_calls(&mut machine, [Failure; 10], 0, now);
        assert_eq!(record_calls(&mut machine, [Failure; 3], 0, now + WAIT), Open);
        let due = now + WAIT * 2;
        assert_eq!([due, due].map(|at| machine.admit(at, &mut create_test_rng())), [true, false]);
        assert_eq!(record_calls(&mut machine, [Success], 1, due + INITIAL_PROBE_INTERVAL), Closed);

        record_calls(&mut machine, [Failure; 10], 0, due);
        assert_eq!(record_calls(&mut machine, [Success], 0, due + WAIT), Closed);
    }

    #[test]
    fn open_wait_growth() {
        let mut machine = create_preset_machine();
        let now = Timestamp(0);
        record_calls(&mut machine, [Failure; 10], 0, now);
        record_calls(&mut machine, [Failure; 3], 0, now + WAIT * 100);
        assert!(
            (WAIT * 5..WAIT * 10).contains(&machine.record_rejection(now + WAIT * 100).unwrap())
        );
        record_calls(&mut machine, [Failure], 0, now + WAIT * 9000);
        assert!(
            (WAIT * 19..=WAIT * 30).contains(&machine.record_rejection(now + WAIT * 9000).unwrap())
        );
    }

    #[test]
    fn timeout_skips_confirmation() {
        let mut machine = create_machine();
        let now = Timestamp(0);
        record_calls(&mut machine, [Failure; 3], 100, now);
        machine.record(
            CallResult { timed_out: true, ..CallResult::fast(Failure) },
            (now, None),
            100,
            now,
            0,
            &mut create_test_rng(),
        );
        assert_eq!(machine.state, Open);
    }

    #[test]
    fn update_shortens_open_wait() {
        let now = Timestamp(0);
        let mut machine = create_open_machine(now);
        machine.apply(Arc::new(BreakerSettings::default().fixed_open_wait(WAIT / 10)), now);
        assert!(machine.would_admit(now + WAIT / 10 + TICK));
    }
}
