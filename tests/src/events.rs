//! Records the events that layers emit.

use std::sync::{Arc, Mutex};

use tower_keel::telemetry::{Event, Source};

/// The events that its listeners received.
#[derive(Clone, Debug, Default)]
pub struct Events(Arc<Mutex<Vec<Event>>>);

impl Events {
    /// Returns a listener to pass to a layer's `listen`.
    pub fn listener(&self) -> impl Fn(&Source<'_>, &Event) + Send + Sync + use<> {
        let events = self.0.clone();
        move |_, event| events.lock().unwrap().push(*event)
    }

    /// Returns the `Some` results of `extract` for the events, in order.
    pub fn filter_map<T>(&self, extract: impl FnMut(Event) -> Option<T>) -> Vec<T> {
        self.0.lock().unwrap().iter().copied().filter_map(extract).collect()
    }

    /// Counts the events that match `predicate`.
    pub fn count(&self, predicate: impl Fn(Event) -> bool) -> usize {
        self.filter_map(|event| predicate(event).then_some(())).len()
    }
}
