//! Decides whether a failed attempt is retried, and after what wait.

use std::time::Duration;

use rand::{Rng, RngExt};

use super::{GiveUp, RetrySettings};
use crate::time::scale;
use crate::verdict::Verdict;

/// The transparent retries of a call, which follow a closing connection and cost no token.
const MAX_TRANSPARENT_RETRIES: u32 = 2;
/// The maximum jitter on a wait that a server asked for, as a ratio of that wait.
const MAX_HINT_JITTER_RATIO: f64 = 0.25;
/// The minimum interval between polls of a request that is still running.
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The maximum interval between such polls, unless the server asks for a longer one.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);
/// The minimum wait for an outage to end.
const MIN_OUTAGE_WAIT: Duration = Duration::from_millis(20);
/// The minimum range over which the waits for an outage are jittered.
const MIN_OUTAGE_JITTER: Duration = Duration::from_millis(400);

/// A user's backoff: the wait before retry number `n`, counted from 1.
pub type Schedule = dyn Fn(u32) -> Duration + Send + Sync;

/// A failed attempt.
#[derive(Clone, Copy, Debug)]
pub struct Failure {
    pub verdict: Verdict,
    pub is_safe_to_repeat: bool,
    pub is_transparent_retry: bool,
    /// The age of the call, if an earlier attempt may still be running.
    pub running_for: Option<Duration>,
    /// `Duration::MAX` if the call has no deadline.
    pub time_left: Duration,
    /// How long an inner gate will reject every call.
    pub rejected_for: Option<Duration>,
    pub outage_wait: Option<OutageWait>,
}

/// An outage that the call may wait for.
#[derive(Clone, Copy, Debug)]
pub struct OutageWait {
    pub age: Duration,
    /// The time until `age` reaches `ride_out`.
    pub remaining: Duration,
    pub was_rejected: bool,
    /// Whether enough consecutive attempts have failed to rule out chance.
    pub is_certain: bool,
}

impl OutageWait {
    /// Jitters the wait over the outage's age, which avoids a thundering herd on recovery.
    pub fn get_wait(self, time_left: Duration, rng: &mut impl Rng) -> Duration {
        let max_jitter = self.age.max(MIN_OUTAGE_JITTER).min(self.remaining).min(time_left / 2);
        // Until the outage is certain each retry costs budget, so none is spent on a short wait.
        let min_ratio = if self.is_certain { 0.0 } else { 0.5 };
        scale(max_jitter, rng.random_range(min_ratio..1.0)).max(MIN_OUTAGE_WAIT)
    }
}

/// The retries that a call has made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RetryCounts {
    /// Retries that count against `attempts` and the budget.
    pub retries: u32,
    transparent_retries: u32,
    /// Polls of a request that is still running.
    polls: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub struct RetryPlan {
    pub wait: Duration,
    pub is_charged: bool,
    /// The counts, including the planned attempt.
    pub counts: RetryCounts,
}

impl RetryPlan {
    pub fn new(
        failure: Failure,
        mut counts: RetryCounts,
        settings: &RetrySettings,
        schedule: Option<&Schedule>,
        rng: &mut impl Rng,
    ) -> Result<Self, GiveUp> {
        let require = |condition, reason| if condition { Ok(()) } else { Err(reason) };
        let hint = failure.verdict.advice();
        require(!hint.stop, GiveUp::Told)?;
        require(failure.is_safe_to_repeat, GiveUp::Unsafe)?;

        // Without a deadline to bound them, polls count as ordinary retries.
        let is_poll =
            matches!(failure.verdict, Verdict::Running(_)) && failure.time_left != Duration::MAX;
        let retries_before = counts.retries;
        if let Some(outage_wait) =
            failure.outage_wait.filter(|outage_wait| outage_wait.was_rejected)
        {
            let wait = outage_wait.get_wait(failure.time_left, rng);
            require(wait < failure.time_left, GiveUp::Deadline)?;
            return Ok(Self { wait, is_charged: false, counts });
        }
        let mut wait = if failure.is_transparent_retry
            && counts.transparent_retries < MAX_TRANSPARENT_RETRIES
        {
            counts.transparent_retries += 1;
            Duration::ZERO
        } else if is_poll {
            counts.polls = counts.polls.saturating_add(1);
            let poll_interval = settings.sample_backoff(counts.polls, rng).min(MAX_POLL_INTERVAL);
            hint.wait.map_or(poll_interval, |_| Duration::ZERO).max(MIN_POLL_INTERVAL)
        } else {
            counts.retries += 1;
            match (counts.retries < settings.attempts, schedule) {
                (true, Some(schedule)) => schedule(counts.retries),
                (true, None) => settings.sample_backoff(counts.retries, rng),
                (false, _) => {
                    failure.outage_wait.ok_or(GiveUp::Attempts)?.get_wait(failure.time_left, rng)
                }
            }
        };
        let mut is_charged = counts.retries > retries_before;
        if let Some(outage_wait) =
            failure.outage_wait.filter(|outage| is_charged && outage.is_certain)
        {
            // The breaker bounds the load from here on, and the budget is kept for after the outage.
            wait = wait.max(outage_wait.get_wait(failure.time_left, rng));
            is_charged = false;
        }
        if let Some(age) = failure.running_for {
            // Attempts are few, and a request that has run for `age` is unlikely to complete soon.
            wait = wait.max((age.min(failure.time_left) / 2).min(settings.max_wait));
        }
        if let Some(hinted_wait) = hint.wait {
            require(is_poll || hinted_wait <= settings.max_wait, GiveUp::WaitTooLong)?;
            // Callers that received the same hint must not retry simultaneously.
            let max_jitter = scale(hinted_wait, MAX_HINT_JITTER_RATIO)
                .min(failure.time_left.saturating_sub(hinted_wait) / 2);
            let jitter =
                if settings.jitter { scale(max_jitter, rng.random()) } else { Duration::ZERO };
            wait = wait.max(hinted_wait.saturating_add(jitter));
        }
        require(wait < failure.time_left, GiveUp::Deadline)?;
        if failure.rejected_for.is_some_and(|rejected_for| wait <= rejected_for) {
            // The gate would still reject the attempt after `wait`.
            wait = Duration::ZERO;
        }
        Ok(Self { wait, is_charged, counts })
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn create_failure(verdict: Verdict) -> Failure {
        Failure {
            verdict,
            is_safe_to_repeat: true,
            is_transparent_retry: false,
            running_for: None,
            time_left: 30 * SECOND,
            rejected_for: None,
            outage_wait: None,
        }
    }

    fn create_plan(failure: Failure, counts: RetryCounts) -> Result<RetryPlan, GiveUp> {
        RetryPlan::new(
            failure,
            counts,
            &RetrySettings::default(),
            None,
            &mut crate::create_test_rng(),
        )
    }

    /// Whether each of up to a hundred further attempts is charged.
    fn collect_charges(failure: Failure) -> Vec<bool> {
        let first = create_plan(failure, RetryCounts::default()).ok();
        let plans = iter::successors(first, |earlier| create_plan(failure, earlier.counts).ok());
        plans.take(100).map(|plan| plan.is_charged).collect()
    }

    #[test]
    fn uncharged_retries() {
        let transient = create_failure(Verdict::TRANSIENT);
        assert_eq!(collect_charges(transient), [true, true]);
        assert_eq!(
            collect_charges(Failure { is_transparent_retry: true, ..transient }),
            [false, false, true, true]
        );
        let running = create_failure(Verdict::RUNNING);
        assert_eq!(collect_charges(running), [false; 100]);
        assert_eq!(collect_charges(Failure { time_left: Duration::MAX, ..running }), [true, true]);
    }

    #[test]
    fn give_up_reasons() {
        let create_throttled = |seconds| create_failure(Verdict::THROTTLED.after(SECOND * seconds));
        for (failure, reason) in [
            (create_failure(Verdict::TRANSIENT.no_retry()), GiveUp::Told),
            (
                Failure {
                    is_safe_to_repeat: false,
                    is_transparent_retry: true,
                    ..create_throttled(1)
                },
                GiveUp::Unsafe,
            ),
            (create_throttled(11), GiveUp::WaitTooLong),
            (Failure { time_left: SECOND, ..create_throttled(1) }, GiveUp::Deadline),
        ] {
            assert_eq!(create_plan(failure, RetryCounts::default()), Err(reason));
        }
    }

    #[test]
    fn hint_jitter_bounds() {
        let throttled = create_failure(Verdict::THROTTLED.after(SECOND));
        for (time_left, max_wait) in
            [(30 * SECOND, SECOND * 5 / 4), (SECOND * 11 / 10, SECOND * 21 / 20)]
        {
            let failure = Failure { time_left, ..throttled };
            let settings = RetrySettings::default();
            let rng = &mut crate::create_test_rng();
            let wait = |_| {
                RetryPlan::new(failure, RetryCounts::default(), &settings, None, rng).unwrap().wait
            };
            let waits: Vec<_> = (0..200).map(wait).collect();
            let middle = (SECOND + max_wait) / 2;
            assert!(waits.iter().all(|wait| (SECOND..=max_wait).contains(wait)));
            assert!(
                waits.iter().any(|&wait| wait < middle) && waits.iter().any(|&wait| wait > middle)
            );
        }
    }

    #[test]
    fn min_poll_interval() {
        let zero_hint = create_failure(Verdict::RUNNING.after(Duration::ZERO));
        assert_eq!(create_plan(zero_hint, RetryCounts::default()).unwrap().wait, MIN_POLL_INTERVAL);
    }
}
