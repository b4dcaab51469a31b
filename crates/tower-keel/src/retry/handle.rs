//! A retry layer's settings, which its handle changes while it runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::RetrySettings;
use crate::driver::RetryStats;
use crate::settings::SettingsError;
use crate::telemetry::Listeners;

/// Reads and changes a [`RetryLayer`](super::RetryLayer)'s settings while it runs.
#[derive(Clone, Debug)]
pub struct RetryHandle {
    pub(super) shared: Arc<Shared>,
    pub(super) listeners: Listeners,
}

#[derive(Debug)]
pub(super) struct Shared {
    pub(super) settings: ArcSwap<RetrySettings>,
    /// False while the settings cannot affect a write that succeeds, which then skips loading them.
    pub(super) affects_first_attempt: AtomicBool,
    pub(super) stats: RetryStats,
}

impl RetryHandle {
    pub(super) fn new() -> Self {
        let shared = Shared {
            settings: ArcSwap::default(),
            affects_first_attempt: AtomicBool::new(false),
            stats: RetryStats::new(),
        };
        Self { shared: Arc::new(shared), listeners: Listeners::default() }
    }

    /// The settings in force.
    pub fn settings(&self) -> RetrySettings {
        RetrySettings::clone(&self.shared.settings.load())
    }

    /// Replaces the settings, also for calls in flight.
    ///
    /// # Errors
    /// Names a field that is out of range, and changes nothing.
    pub fn update(&self, settings: RetrySettings) -> Result<(), SettingsError> {
        settings.validate()?;
        // It is never cleared, so concurrent updates cannot leave it wrong.
        let affects_first_attempt = settings.always_record;
        self.shared.affects_first_attempt.fetch_or(affects_first_attempt, Relaxed);
        self.shared.stats.last_hedge_delay.set(settings.hedge_after);
        self.shared.settings.store(Arc::new(settings));
        Ok(())
    }

    pub(crate) fn hedge_delay(&self) -> Duration {
        self.shared.stats.last_hedge_delay.get()
    }
}
