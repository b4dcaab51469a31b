//! How often to retry, and how long to wait.

use std::time::Duration;

use rand::{Rng, RngExt};

use crate::settings::{SettingsError, format_duration};
use crate::time::scale;

crate::settings! {
    /// Settings of a `RetryLayer`.
    pub struct RetrySettings {
        /// Attempts in all, the first included; 1 turns retries off. Default 3.
        attempts: u32 = 3,
        /// The wait before the first retry. Default 100 ms.
        backoff: Duration = Duration::from_millis(100),
        /// What each wait is multiplied by to give the next; 1 gives a fixed wait. Default 2.
        multiplier: f64 = 2.0,
        /// The longest wait. If a server asks for more, its response is returned. By default 10 s,
        /// or `backoff` if that is longer.
        max_wait: Duration = Duration::from_secs(10),
        /// Whether each wait is a random time between zero and the backoff. Default true.
        jitter: bool = true,
        /// While an outage is younger than this, calls wait for it to end. Default 0: none waits.
        ride_out: Duration = Duration::ZERO,
        /// Whether to hedge a read that later reads have overtaken. Default true, unless `attempts`
        /// is 1.
        resend_stragglers: bool = true,
        /// Hedges any read that has no response after this delay. Default: never.
        hedge_after: Duration = Duration::MAX,
        /// Hedges reads that exceed this percentile of their route's latency, such as 0.95.
        /// `hedge_after` applies until 64 reads have been measured.
        hedge_percentile: Option<f64> as f64 = None,
        /// Whether a response carries its attempts even when the first one succeeded, which costs
        /// an allocation. Default false.
        always_record: bool = false,
    }
    shorthands {
        fixed_wait: Duration,
    }
}

impl RetrySettings {
    /// Waits exactly `wait` before each retry. It sets `backoff`, `multiplier` and `jitter`.
    #[must_use]
    pub fn fixed_wait(self, wait: Duration) -> Self {
        self.backoff(wait).multiplier(1.0).jitter(false)
    }

    /// `max_wait` if it has been set, and otherwise the longer of its default and `backoff`.
    pub fn get_effective_max_wait(&self) -> Duration {
        if self.backoff > self.max_wait && !self.get_explicit_fields().contains("max_wait") {
            self.backoff
        } else {
            self.max_wait
        }
    }

    /// The wait before retry number `retry`, counted from 1, before jitter shortens it.
    pub fn backoff_before(&self, retry: u32) -> Duration {
        let growth = self.multiplier.powf(retry.saturating_sub(1).into());
        scale(self.backoff, growth).min(self.get_effective_max_wait())
    }

    #[doc(hidden)]
    pub fn sample_backoff(&self, retry: u32, rng: &mut impl Rng) -> Duration {
        let backoff = self.backoff_before(retry);
        if self.jitter { scale(backoff, rng.random()).min(backoff) } else { backoff }
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), SettingsError> {
        SettingsError::require_some(self.attempts, "attempts")?;
        SettingsError::require_share(self.hedge_percentile.unwrap_or(1.0), "hedge_percentile")?;
        SettingsError::require_value(
            self.multiplier >= 1.0 && self.multiplier.is_finite(),
            "multiplier",
            self.multiplier,
            "must be a finite number of at least 1",
        )?;
        SettingsError::require_value(
            self.backoff <= self.get_effective_max_wait(),
            "backoff",
            format_duration(self.backoff),
            format!("must not exceed `max_wait`, which is {:?}", self.max_wait),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn backoff_capped() {
        let settings = RetrySettings::default().backoff(SECOND).jitter(false);
        let rng = &mut crate::create_test_rng();
        let waits: Vec<_> = (1..=2000).map(|retry| settings.sample_backoff(retry, rng)).collect();
        assert_eq!(waits[..4], [SECOND, 2 * SECOND, 4 * SECOND, 8 * SECOND]);
        assert!(waits[4..].iter().all(|&wait| wait == 10 * SECOND));
    }

    #[test]
    fn full_jitter_distribution() {
        let rng = &mut crate::create_test_rng();
        let mut per_second = [0; 10];
        for _ in 0..10_000 {
            per_second[RetrySettings::default().sample_backoff(50, rng).as_secs() as usize] += 1;
        }
        assert!(per_second.iter().all(|&count| count > 700), "{per_second:?}");
    }
}
