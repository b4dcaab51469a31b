//! Confirms a failure rate while many calls are still in flight.
//!
//! Failures often complete sooner than successes. After a start or in a burst, the window can then
//! hold only the few failures among a thousand calls. A confirmation sample takes calls in
//! admission order, which has no such bias.

use std::time::Duration;

use super::Score;
use crate::time::Timestamp;

/// Identifies the sample that a call belongs to.
pub type SampleId = std::num::NonZeroU8;

#[derive(Debug)]
pub struct ConfirmationSample {
    pub id: SampleId,
    /// The calls that have yet to be added.
    remaining_calls: u32,
    failures_to_confirm: u32,
    successes_to_refute: u32,
    /// The time of creation, or of the last result.
    last_result_at: Timestamp,
}

impl ConfirmationSample {
    /// A sample of the next `calls` calls.
    pub fn new(id: SampleId, calls: u32, failure_rate: f64, now: Timestamp) -> Self {
        let failures_to_confirm = ((f64::from(calls) * failure_rate).ceil() as u32).clamp(1, calls);
        let successes_to_refute = calls - failures_to_confirm + 1;
        Self {
            id,
            remaining_calls: calls,
            failures_to_confirm,
            successes_to_refute,
            last_result_at: now,
        }
    }

    pub fn needs_calls(&self) -> bool {
        self.remaining_calls > 0
    }

    pub fn add_call(&mut self) -> Option<SampleId> {
        self.remaining_calls = self.remaining_calls.checked_sub(1)?;
        Some(self.id)
    }

    pub fn record(&mut self, score: Score, now: Timestamp) {
        self.last_result_at = now;
        match score {
            Score::Success => self.successes_to_refute = self.successes_to_refute.saturating_sub(1),
            Score::Failure => self.failures_to_confirm = self.failures_to_confirm.saturating_sub(1),
            Score::Ignored => self.remaining_calls += 1,
        }
    }

    pub fn is_failure_confirmed(&self) -> bool {
        self.failures_to_confirm == 0
    }

    /// Whether the failure rate is refuted, or no result has arrived within `timeout`.
    pub fn is_discarded(&self, now: Timestamp, timeout: Duration) -> bool {
        self.successes_to_refute == 0 || now >= self.last_result_at + timeout
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(60);

    #[test]
    fn ends_when_decided_or_stalled() {
        let now = Timestamp(0);
        let record_scores = |score, count| {
            let mut sample = ConfirmationSample::new(SampleId::MIN, 10, 0.7, now);
            for _ in 0..count {
                sample.record(score, now);
            }
            (sample.is_failure_confirmed(), sample.is_discarded(now, TIMEOUT))
        };
        assert_eq!(
            (record_scores(Score::Failure, 6), record_scores(Score::Failure, 7)),
            ((false, false), (true, false))
        );
        assert_eq!(
            (record_scores(Score::Success, 3), record_scores(Score::Success, 4)),
            ((false, false), (false, true))
        );
        assert!(
            ConfirmationSample::new(SampleId::MIN, 10, 0.7, now)
                .is_discarded(now + TIMEOUT, TIMEOUT)
        );
    }

    #[test]
    fn ignored_call_replaced() {
        let mut sample = ConfirmationSample::new(SampleId::MIN, 1, 0.5, Timestamp(0));
        assert_eq!((sample.add_call(), sample.add_call()), (Some(SampleId::MIN), None));
        sample.record(Score::Ignored, Timestamp(0));
        assert!(sample.needs_calls());
    }
}
