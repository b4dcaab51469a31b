//! Delivers events to a layer's listeners.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::RwLock;

use super::{Event, Source};
use crate::key::Key;

type Listener = Arc<dyn Fn(&Source<'_>, &Event) + Send + Sync>;

/// A layer's name and listeners, shared by all of its clones.
#[derive(Clone, Default)]
pub struct Listeners(Arc<Shared>);

#[derive(Default)]
struct Shared {
    has_listeners: AtomicBool,
    registry: RwLock<Arc<Registry>>,
    #[cfg(feature = "metrics")]
    series_cache: super::series::SeriesCache,
}

#[derive(Clone, Default)]
struct Registry {
    name: Option<String>,
    listeners: Vec<Listener>,
}

opaque_debug!(Listeners);

impl Listeners {
    /// Sets the name that events carry.
    pub fn set_name(&self, name: impl Into<String>) {
        Arc::make_mut(&mut self.0.registry.write()).name = Some(name.into());
    }

    /// Adds a listener.
    pub fn add(&self, listener: impl Fn(&Source<'_>, &Event) + Send + Sync + 'static) {
        Arc::make_mut(&mut self.0.registry.write()).listeners.push(Arc::new(listener));
        self.0.has_listeners.store(true, Relaxed);
    }

    /// Whether there is a listener.
    #[inline]
    pub fn any(&self) -> bool {
        self.0.has_listeners.load(Relaxed)
    }

    /// Builds the event and delivers it, if there is a listener. No lock may be held.
    #[inline]
    pub fn emit(&self, event: impl FnOnce() -> Event) {
        self.emit_for(None, event);
    }

    #[inline]
    pub(crate) fn emit_for(&self, key: Option<&Key<'_>>, event: impl FnOnce() -> Event) {
        if self.any() {
            self.deliver(key, None, &event());
        }
    }

    pub(crate) fn emit_for_route(&self, route: Option<&str>, event: impl FnOnce() -> Event) {
        if self.any() {
            self.deliver(None, route, &event());
        }
    }

    pub(crate) fn reporter(&self, key: Option<Key<'static>>) -> Reporter {
        Reporter { listeners: self.clone(), key }
    }

    #[cold]
    fn deliver(&self, key: Option<&Key<'_>>, route: Option<&str>, event: &Event) {
        let registry = self.0.registry.read().clone();
        let source = Source {
            name: registry.name.as_deref().unwrap_or("default"),
            key,
            route,
            #[cfg(feature = "metrics")]
            series_cache: &self.0.series_cache,
        };
        for listener in &registry.listeners {
            // The panic hook has reported it, and a panicking listener must not fail the call.
            let _ = catch_unwind(AssertUnwindSafe(|| listener(&source, event)));
        }
    }
}

/// Reports the events of one key's state.
#[derive(Clone, Debug)]
pub struct Reporter {
    pub(crate) listeners: Listeners,
    key: Option<Key<'static>>,
}

impl Reporter {
    #[inline]
    pub(crate) fn key(&self) -> Option<&Key<'static>> {
        self.key.as_ref()
    }

    pub(crate) fn key_text(&self) -> Option<String> {
        self.key().map(Key::to_string)
    }

    /// Builds the event and delivers it, if there is a listener. Hold no lock, since a listener may use
    /// the layer's handle.
    #[inline]
    pub fn emit(&self, event: impl FnOnce() -> Event) {
        self.listeners.emit_for(self.key(), event);
    }
}
