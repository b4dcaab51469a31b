//! The breakers of a client preset, as a view of its origins.

use std::sync::Arc;

use crate::breaker::{BreakerSettings, BreakerSnapshot, BreakerState};
use crate::key::Key;
use crate::pipeline::{OriginState, ResolvedSettings};
use crate::registry::{Entry, Registry};
use crate::settings::SettingsError;

/// Reads and controls the breakers of a client preset.
///
/// It covers every origin, also those not yet seen; [`for_key`](Self::for_key) selects one. Forcing
/// a state empties the window.
#[derive(Clone, Debug)]
pub struct PresetBreakerHandle {
    origins: Arc<Registry<OriginState>>,
    key: Option<Key<'static>>,
}

impl PresetBreakerHandle {
    pub(super) fn new(origins: Arc<Registry<OriginState>>) -> Self {
        Self { origins, key: None }
    }

    /// A handle on the breaker of one origin, such as `https://example.com`, or of one key.
    #[must_use]
    pub fn for_key(&self, key: impl Into<String>) -> Self {
        Self { origins: self.origins.clone(), key: Some(Key::new(key.into())) }
    }

    /// Each breaker that this handle covers, starting with that of the requests with no key.
    pub fn snapshot(&self) -> Vec<BreakerSnapshot> {
        let take_snapshot = |origin: Arc<Entry<OriginState>>| {
            origin.state.breaker.take_snapshot(origin.reporter.key_text(), &origin.state.routes)
        };
        self.origins.select(self.key.clone()).into_iter().map(take_snapshot).collect()
    }

    /// The state. An open breaker stays `Open` until a call finds that its wait has ended.
    pub fn state(&self) -> BreakerState {
        self.counts().state
    }

    /// The state and counts of the breaker that admits the fewest calls.
    pub fn counts(&self) -> BreakerSnapshot {
        BreakerSnapshot::select_worst(self.snapshot())
    }

    /// Closes the breaker, which then opens and closes automatically again.
    pub fn close(&self) {
        self.force_state(BreakerState::Closed);
    }

    /// Rejects every call until another state is forced.
    pub fn force_open(&self) {
        self.force_state(BreakerState::ForcedOpen);
    }

    /// Admits and counts every call, and never opens, until another state is forced.
    pub fn metrics_only(&self) {
        self.force_state(BreakerState::MetricsOnly);
    }

    /// Admits every call and counts none, until another state is forced.
    pub fn disable(&self) {
        self.force_state(BreakerState::Disabled);
    }

    /// The settings of this handle's key. With no key, those that all keys share.
    pub fn settings(&self) -> BreakerSettings {
        BreakerSettings::clone(&self.get_origin_settings().breaker)
    }

    /// Replaces the breaker settings of this handle's key, until
    /// [`remove_overrides`](Self::remove_overrides). With no key, it replaces those that all keys
    /// share, until the preset's next update.
    ///
    /// # Errors
    /// Names a field that is out of range, and changes nothing.
    pub fn update(&self, settings: BreakerSettings) -> Result<(), SettingsError> {
        settings.validate()?;
        let breaker = Arc::new(settings);
        match self.key.clone() {
            Some(key) => self
                .origins
                .set_override(key, ResolvedSettings { breaker, ..self.origins.settings() }),
            None => self.origins.modify(|settings| settings.breaker = breaker),
        }
        Ok(())
    }

    /// Returns this handle's key to the shared settings. With no key, it returns every key to them.
    pub fn remove_overrides(&self) {
        self.origins.remove_overrides(self.key.as_ref());
    }

    fn get_origin_settings(&self) -> ResolvedSettings {
        match &self.key {
            Some(key) => self.origins.get_key_settings(key),
            None => self.origins.settings(),
        }
    }

    fn force_state(&self, state: BreakerState) {
        self.origins
            .control(self.key.clone(), |origin| origin.breaker.force(state, &origin.routes));
    }
}
