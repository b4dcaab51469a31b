//! The rate at which one caller's calls to one route may go. It reads no clock.
//!
//! Slowing down is an experiment. It starts at the rate that was getting through, and is kept only if
//! the share of throttled calls then falls. That share does not fall when the limit is on something
//! else, such as one user behind a shared credential.

use std::time::Duration;

use crate::time::{Timestamp, scale};

/// Throttled calls that start an experiment, if they are at least this share of the calls.
const EVIDENCE: (f64, f64) = (20.0, 0.05);
/// And at most this share of the calls has no answer yet.
const UNANSWERED: f64 = 0.2;
/// One success says nothing of a rate, so another is waited for this long.
const SECOND_SUCCESS: Duration = Duration::from_secs(5);
/// Throttled calls that are further apart than this are not of one episode.
const EPISODE_GAP: Duration = Duration::from_secs(10);
/// Slowing has helped if the throttled calls are this many standard deviations below what they would
/// have been, and at most this share of it.
const HELPED: (f64, f64) = (3.0, 0.4);
/// It is futile if it has had this many, and at least this share of what it would have had.
const FUTILE: (f64, f64) = (8.0, 0.6);
/// Until it has helped, a call that has waited this long ends the experiment. If this share of the
/// calls was being throttled, it is so many turns, within these bounds.
const EXPERIMENT_WAIT: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(10));
const MOSTLY_THROTTLED: f64 = 0.8;
const EXPERIMENT_TURNS: u32 = 10;
/// The counts are halved at this many, so that they follow a change.
const REMEMBERED: f64 = 100.0;
/// The first and the longest rest after an experiment that failed.
const REST: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(60));
/// What each throttled call multiplies the interval by.
const BACKING_OFF: f64 = 1.02;
/// Each success takes enough off it that the share of throttled calls settles at this part of what it
/// was, and at most at this share. A few show that the quota is fully used, and routes that share a
/// quota must settle alike, or one starves the other.
const SETTLES_AT: (f64, f64) = (0.2, 0.1);
/// It takes more once the successes in a row pass this many, since the quota then has room.
const LONG_RUN: f64 = 15.0;
/// Once such a run has lasted this long, the pace is too slow. The first one often is, since
/// throttled calls use up quota too.
const CALM: Duration = Duration::from_millis(500);
/// It then grows by this share each second, however few its calls, and by at most this with each.
const CATCHING_UP: (f64, f64) = (0.35, 0.04);
/// A pace that has held no call back for this long is lifted.
const LAPSE: Duration = Duration::from_secs(10);
/// Turns that timers were too coarse to take are kept for this long.
const SLACK: Duration = Duration::from_millis(5);
const SLOWEST: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub struct AdaptiveRate {
    /// Raised at each start and end of an experiment. A result counts only in its own.
    pub phase: u32,
    counts: Counts,
    slowed: Option<Slowed>,
    rests_until: Timestamp,
    rest: Duration,
    has_patient_callers: bool,
}

#[derive(Debug)]
struct Counts {
    since: Timestamp,
    last_throttled: Timestamp,
    sent: f64,
    passed: f64,
    throttled: f64,
}

#[derive(Debug)]
struct Slowed {
    interval: Duration,
    next_turn: Timestamp,
    last_needed: Timestamp,
    share_before: f64,
    successes_in_a_row: f64,
    has_helped: bool,
}

impl Counts {
    fn new(now: Timestamp) -> Self {
        Self { since: now, last_throttled: now, sent: 0.0, passed: 0.0, throttled: 0.0 }
    }
}

impl Slowed {
    /// The share of the interval that a success takes off it.
    fn speeding_up(&self, calm_for: Duration) -> f64 {
        let settled_share = (SETTLES_AT.0 * self.share_before).min(SETTLES_AT.1);
        let run = (self.successes_in_a_row / LONG_RUN).max(1.0);
        let usual = (BACKING_OFF - 1.0) * (settled_share * run).min(1.0);
        if self.successes_in_a_row < LONG_RUN || calm_for <= CALM {
            return usual;
        }
        usual.max((self.interval.as_secs_f64() * CATCHING_UP.0).min(CATCHING_UP.1))
    }
}

impl AdaptiveRate {
    pub fn new(now: impl Into<Timestamp>) -> Self {
        let now = now.into();
        Self {
            phase: 0,
            counts: Counts::new(now),
            slowed: None,
            rests_until: now,
            rest: REST.0,
            has_patient_callers: true,
        }
    }

    pub fn is_slowed(&self) -> bool {
        self.slowed.is_some()
    }

    /// Until then, no call may be lost to it.
    pub fn has_helped(&self) -> bool {
        self.slowed.as_ref().is_some_and(|slowed| slowed.has_helped)
    }

    /// How long a call may wait before slowing has been seen to help. A slow pace needs longer to
    /// show that, and gets it if there was little to lose.
    pub fn get_experiment_timeout(&self) -> Duration {
        let may_take_long = |slowed: &&Slowed| slowed.share_before >= MOSTLY_THROTTLED;
        let slowed =
            self.slowed.as_ref().filter(may_take_long).filter(|_| self.has_patient_callers);
        let turns = slowed.map_or(Duration::ZERO, |slowed| slowed.interval * EXPERIMENT_TURNS);
        turns.clamp(EXPERIMENT_WAIT.0, EXPERIMENT_WAIT.1)
    }

    /// A caller has stopped waiting, sooner than its deadline said. Others must not be lost so.
    pub fn record_cancellation(&mut self, waited: Duration, now: impl Into<Timestamp>) {
        let now = now.into();
        if waited > EXPERIMENT_WAIT.0 && self.is_slowed() && !self.has_helped() {
            self.has_patient_callers = false;
            self.abort_experiment(now);
        }
    }

    pub fn get_next_slot(&mut self, now: impl Into<Timestamp>) -> Timestamp {
        let now = now.into();
        if self.slowed.as_ref().is_some_and(|slowed| now > slowed.last_needed + LAPSE) {
            self.restart(None, now);
        }
        self.slowed.as_ref().map_or(now, |slowed| slowed.next_turn.max(now - SLACK))
    }

    /// Takes the turn that [`get_next_slot`](Self::get_next_slot) gave.
    pub fn reserve_slot(&mut self, turn: impl Into<Timestamp>, has_waited: bool) {
        let turn = turn.into();
        self.counts.sent += 1.0;
        if let Some(slowed) = &mut self.slowed {
            slowed.next_turn = turn + slowed.interval;
            slowed.last_needed = if has_waited { turn } else { slowed.last_needed };
        }
    }

    /// Takes back the last turn, whose call has gone.
    pub fn release_slot(&mut self, turn: impl Into<Timestamp>) {
        let turn = turn.into();
        self.slowed.iter_mut().for_each(|slowed| slowed.next_turn = turn);
    }

    pub fn abort_experiment(&mut self, now: impl Into<Timestamp>) {
        let now = now.into();
        self.restart(None, now);
        (self.rests_until, self.rest) = (now + self.rest, (self.rest * 2).min(REST.1));
    }

    pub fn record_response(
        &mut self,
        is_throttled: bool,
        in_flight: u32,
        now: impl Into<Timestamp>,
    ) {
        let now = now.into();
        let counts = &mut self.counts;
        *if is_throttled { &mut counts.throttled } else { &mut counts.passed } += 1.0;
        let Some(slowed) = &mut self.slowed else {
            if is_throttled {
                self.consider_slowing(in_flight, now);
            }
            return;
        };
        let factor = if is_throttled {
            (slowed.successes_in_a_row, counts.last_throttled) = (0.0, now);
            BACKING_OFF
        } else {
            slowed.successes_in_a_row += 1.0;
            1.0 - slowed.speeding_up(now - counts.last_throttled)
        };
        slowed.interval = scale(slowed.interval, factor).clamp(Duration::from_micros(1), SLOWEST);

        // Refusals may come sooner or later than successes, so each test takes the cautious count.
        let expected = slowed.share_before * (counts.passed + counts.throttled);
        if counts.throttled >= FUTILE.0.max(FUTILE.1 * slowed.share_before * counts.sent) {
            return self.abort_experiment(now);
        }
        let deviation = (expected * (1.0 - slowed.share_before / 2.0)).sqrt();
        if counts.throttled <= (expected - HELPED.0 * deviation).min(HELPED.1 * expected) {
            (slowed.has_helped, self.rest) = (true, REST.0);
        }
        if expected >= REMEMBERED {
            for count in [&mut counts.sent, &mut counts.passed, &mut counts.throttled] {
                *count /= 2.0;
            }
        }
    }

    fn consider_slowing(&mut self, in_flight: u32, now: Timestamp) {
        let Counts { since, last_throttled, sent, passed, throttled } = self.counts;
        self.counts.last_throttled = now;
        let awaits_second = passed == 1.0 && now <= since + SECOND_SUCCESS;
        let (share, passed) = (throttled / sent, sent * passed / (passed + throttled));
        let has_enough = throttled >= EVIDENCE.0
            && !awaits_second
            && now > since
            && f64::from(in_flight) <= sent * UNANSWERED;
        if now < self.rests_until
            || now > last_throttled + EPISODE_GAP
            || has_enough && (share < EVIDENCE.1 || passed < 1.0)
        {
            self.counts = Counts::new(now);
        } else if has_enough {
            let slowed = Slowed {
                interval: scale(now - since, passed.recip()).min(SLOWEST),
                next_turn: now,
                last_needed: now,
                share_before: share,
                successes_in_a_row: 0.0,
                has_helped: false,
            };
            self.restart(Some(slowed), now);
        }
    }

    fn restart(&mut self, slowed: Option<Slowed>, now: Timestamp) {
        (self.slowed, self.counts) = (slowed, Counts::new(now));
        self.phase = self.phase.wrapping_add(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two calls get through in a quarter of a second, and twenty do not. Gives the time afterwards.
    fn throttle(pace: &mut AdaptiveRate, mut now: Timestamp) -> Timestamp {
        for call in 0..22 {
            now = now + Duration::from_millis(12);
            pace.reserve_slot(now, false);
            pace.record_response(call >= 2, 0, now);
        }
        now
    }

    #[test]
    fn a_caller_who_hangs_up_ends_a_long_experiment_and_there_is_no_other() {
        let mut pace = AdaptiveRate::new(Timestamp(0));
        let now = throttle(&mut pace, Timestamp(0));
        assert!(pace.get_experiment_timeout() > EXPERIMENT_WAIT.0);
        pace.record_cancellation(EXPERIMENT_WAIT.0 * 2, now);
        assert!(!pace.is_slowed());
        throttle(&mut pace, now + REST.0);
        assert_eq!((pace.is_slowed(), pace.get_experiment_timeout()), (true, EXPERIMENT_WAIT.0));
    }

    #[test]
    fn a_first_pace_that_is_far_too_slow_catches_up_within_seconds() {
        let start = Timestamp(0);
        let mut pace = AdaptiveRate::new(start);
        let mut now = throttle(&mut pace, start);
        let rate =
            |pace: &AdaptiveRate| pace.slowed.as_ref().unwrap().interval.as_secs_f64().recip();
        assert!(rate(&pace) < 10.0);
        while rate(&pace) < 50.0 {
            now = pace.get_next_slot(now);
            pace.reserve_slot(now, true);
            pace.record_response(false, 0, now);
        }
        assert!(now - start < Duration::from_secs(8), "{:?}", now - start);
    }
}
