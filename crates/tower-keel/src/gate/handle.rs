//! Reads and controls a running gate.

use std::sync::Arc;

use super::Gate;
use crate::key::Key;
use crate::registry::{Entry, Registry};
use crate::settings::SettingsError;

/// Reads and controls every service made from one [`GateLayer`](super::GateLayer).
///
/// With a state for each key, it covers all of them; [`for_key`](Self::for_key) picks one.
pub struct GateHandle<G: Gate> {
    states: Arc<Registry<G>>,
    can_wait: bool,
    key: Option<String>,
}

opaque_debug!(GateHandle<G: Gate>);

impl<G: Gate> GateHandle<G> {
    pub(super) fn new(states: Arc<Registry<G>>, can_wait: bool) -> Self {
        Self { states, can_wait, key: None }
    }

    /// A handle on the state of one key, such as `https://example.com`.
    #[must_use]
    pub fn for_key(&self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self.clone() }
    }

    /// The state of this handle's key. With none, that of the requests with no key, and then each
    /// key's. A key that has had no call shows its initial state, and is not added.
    pub fn snapshot(&self) -> Vec<G::Snapshot> {
        let snapshot = |entry: &Arc<Entry<G>>| entry.state.snapshot(entry.reporter.key_text());
        self.states.select(self.key.as_ref().map(Key::new)).iter().map(snapshot).collect()
    }

    /// Applies `command` to each state that this handle covers.
    ///
    /// A key that receives its own command is not evicted until a command is applied to all keys.
    pub fn control(&self, command: impl Fn(&G)) {
        self.states.control(self.key.as_ref().map(Key::new), command);
    }

    /// The settings of this handle's key. With no key, those that all keys share.
    pub fn settings(&self) -> G::Settings {
        match &self.key {
            Some(key) => self.states.get_key_settings(&Key::new(key)),
            None => self.states.settings(),
        }
    }

    /// Replaces the settings of this handle's key. With no key, it replaces those that all keys
    /// share. States are kept, and calls in flight continue.
    ///
    /// A key's own settings override the shared ones in full, also after a later update of those,
    /// until [`remove_overrides`](Self::remove_overrides). Such a key is never evicted, and does not
    /// count towards `max_keys`, which is always read from the shared settings.
    ///
    /// # Errors
    /// Names a field that is out of range, and changes nothing.
    pub fn update(&self, settings: G::Settings) -> Result<(), SettingsError> {
        G::validate(&settings, self.can_wait)?;
        match &self.key {
            Some(key) => self.states.set_override(Key::new(key), settings),
            None => self.states.update(settings),
        }
        Ok(())
    }

    /// Returns this handle's key to the shared settings. With no key, it returns every key to them.
    pub fn remove_overrides(&self) {
        self.states.remove_overrides(self.key.as_ref().map(Key::new).as_ref());
    }
}

impl<G: Gate> Clone for GateHandle<G> {
    fn clone(&self) -> Self {
        Self { states: self.states.clone(), can_wait: self.can_wait, key: self.key.clone() }
    }
}
