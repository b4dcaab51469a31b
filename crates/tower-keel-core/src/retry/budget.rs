//! The retry budget: a token bucket that each call deposits into and each retry withdraws from.

use std::sync::atomic::Ordering::Relaxed;

use crate::priority::PriorityLevel;
use crate::settings::{DEFAULT_MAX_KEYS, SettingsError};
use crate::sync::AtomicU64;

/// The fixed-point scale of a balance. One retry costs one token.
const UNITS_PER_TOKEN: u64 = 1_000_000_000;

crate::settings! {
    /// Settings of a `Budget`.
    pub struct BudgetSettings {
        /// Whether retries are limited at all. Default true.
        enabled: bool = true,
        /// Tokens that each call deposits, from 0 to 5. A retry costs one. Default 0.2.
        ratio: f64 = 0.2,
        /// The initial tokens, so that a client with few calls can retry. Default 10.
        reserve: u32 = 10,
        /// The maximum number of tokens. Default 50.
        cap: u32 = 50,
        /// The most keys that have a balance of their own. Default 10,000.
        max_keys: u32 = DEFAULT_MAX_KEYS,
    }
}

impl BudgetSettings {
    #[doc(hidden)]
    pub fn validate(&self) -> Result<(), SettingsError> {
        let in_range = (0.0..=5.0).contains(&self.ratio);
        SettingsError::require_value(
            in_range,
            "ratio",
            self.ratio,
            "must be from 0 to 5 (write 20% as 0.2)",
        )?;
        SettingsError::require_some(self.cap, "cap")?;
        SettingsError::require_value(
            self.reserve <= self.cap,
            "reserve",
            self.reserve,
            format!("must not exceed `cap`, which is {}", self.cap),
        )?;
        SettingsError::require_some(self.max_keys, "max_keys")
    }
}

/// One key's tokens.
#[derive(Debug)]
pub struct Balance {
    units: AtomicU64,
    units_per_call: AtomicU64,
    /// Zero when retries are not limited.
    cap: AtomicU64,
}

impl Balance {
    #[inline]
    pub fn deposit_tokens(&self) {
        self.add_units(self.units_per_call.load(Relaxed));
    }

    /// A sheddable call cannot take the balance below half of `cap`.
    pub fn try_withdraw_token(&self, priority: impl Into<PriorityLevel>) -> bool {
        let priority = priority.into();
        let cap = self.cap.load(Relaxed);
        let min_units = if priority == PriorityLevel::Sheddable { cap / 2 } else { 0 };
        let withdraw = |units: u64| {
            units.checked_sub(UNITS_PER_TOKEN).filter(|&remaining| remaining >= min_units)
        };
        cap == 0 || self.units.try_update(Relaxed, Relaxed, withdraw).is_ok()
    }

    pub fn refund_token(&self) {
        self.add_units(UNITS_PER_TOKEN);
    }

    pub fn get_token_count(&self) -> Option<f64> {
        (self.cap.load(Relaxed) > 0)
            .then(|| self.units.load(Relaxed) as f64 / UNITS_PER_TOKEN as f64)
    }

    /// A full balance is only read, so healthy calls on many cores do not contend.
    #[inline]
    fn add_units(&self, amount: u64) {
        let cap = self.cap.load(Relaxed);
        let add = |units| (units < cap).then(|| cap.min(units + amount));
        let _ = self.units.try_update(Relaxed, Relaxed, add);
    }

    pub fn new(settings: &BudgetSettings) -> Self {
        let units = AtomicU64::new(u64::from(settings.reserve) * UNITS_PER_TOKEN);
        let balance = Self { units, units_per_call: AtomicU64::new(0), cap: AtomicU64::new(0) };
        balance.update(settings);
        balance
    }

    pub fn update(&self, settings: &BudgetSettings) {
        let cap = u64::from(settings.cap) * UNITS_PER_TOKEN;
        self.units_per_call.store((settings.ratio * UNITS_PER_TOKEN as f64) as u64, Relaxed);
        self.cap.store(if settings.enabled { cap } else { 0 }, Relaxed);
        self.units.fetch_min(cap, Relaxed);
    }

    pub fn is_empty(&self) -> bool {
        self.get_token_count().is_some_and(|remaining| remaining < 1.0)
    }
}

#[cfg(all(test, not(keel_loom)))]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn ratio_not_rounded_up_under_contention() {
        for (ratio, expected) in [(0.15, 150), (0.3, 300), (0.6, 600), (0.99, 990)] {
            let settings = BudgetSettings::default().ratio(ratio).reserve(0).cap(1000);
            let balance = &Balance::new(&settings);
            let count_retries = |thread_index| {
                let mut retry_count = 0;
                for _ in (thread_index..1000).step_by(16) {
                    balance.deposit_tokens();
                    retry_count += usize::from(balance.try_withdraw_token(PriorityLevel::Normal));
                }
                retry_count
            };
            let retry_count: usize = thread::scope(|scope| {
                let threads: Vec<_> =
                    (0..16).map(|index| scope.spawn(move || count_retries(index))).collect();
                threads.into_iter().map(|thread| thread.join().unwrap()).sum()
            });
            assert!((expected - 1..=expected).contains(&retry_count), "{ratio}: {retry_count}");
        }
    }

    #[test]
    fn balance_capped() {
        let balance = Balance::new(&BudgetSettings::default());
        for _ in 0..1_000_000 {
            balance.deposit_tokens();
        }
        assert_eq!(balance.get_token_count(), Some(50.0));
    }
}

#[cfg(all(test, keel_loom))]
mod model {
    use std::sync::Arc;

    use super::*;

    #[test]
    fn last_token_withdrawn_once() {
        loom::model(|| {
            let balance = Arc::new(Balance::new(&BudgetSettings::default().reserve(1).ratio(0.25)));
            let call_and_retry = |balance: &Balance| {
                balance.deposit_tokens();
                balance.try_withdraw_token(PriorityLevel::Normal)
            };
            let other = balance.clone();
            let other = loom::thread::spawn(move || call_and_retry(&other));
            assert_ne!(call_and_retry(&balance), other.join().unwrap());
            assert_eq!(balance.get_token_count(), Some(0.5));
        });
    }
}
