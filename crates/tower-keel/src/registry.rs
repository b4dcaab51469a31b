//! A layer's shared state: one for all calls, or one for each key in a bounded map.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use hashbrown::HashTable;
use parking_lot::RwLock;

use crate::key::Key;
use crate::random::FastHasher;
use crate::telemetry::{Listeners, Reporter};

pub(crate) use tower_keel_core::settings::DEFAULT_MAX_KEYS;

/// A full map evicts one entry in this many, so that each insertion takes amortized constant time.
const EVICTION_DIVISOR: usize = 8;

/// What a layer keeps for one key. [`Gate`](crate::gate::Gate) describes the methods.
pub(crate) trait State: Sized {
    type Settings: Clone + fmt::Debug;

    fn max_keys(settings: &Self::Settings) -> u32;
    fn new(settings: &Arc<Self::Settings>, reporter: &Reporter, unkeyed: Option<&Self>) -> Self;
    fn update(&self, settings: &Arc<Self::Settings>);
    fn is_holding_back(&self) -> bool;
    fn forget(&self) {}

    /// A key's own settings, after the `shared` ones have changed.
    fn rebase_override(own: &Arc<Self::Settings>, _shared: &Self::Settings) -> Arc<Self::Settings> {
        own.clone()
    }
}

/// One key's state.
#[derive(Debug)]
pub(crate) struct Entry<T> {
    pub(crate) state: T,
    pub(crate) reporter: Reporter,
}

#[derive(Debug)]
pub(crate) struct Registry<T: State> {
    /// For requests with no key.
    pub(crate) unkeyed: Arc<Entry<T>>,
    pub(crate) listeners: Listeners,
    hasher: FastHasher,
    map: RwLock<Map<T>>,
}

#[derive(Debug)]
struct Map<T: State> {
    settings: Arc<T::Settings>,
    slots: HashTable<Slot<T>>,
    /// The slots that have a `settings_override`. They do not count towards `max_keys`.
    override_count: usize,
    /// The insertions to skip before the next sweep, after one that evicted too few entries.
    sweep_delay: usize,
    /// A logical time that advances by two at each sweep. A new slot is stamped one earlier.
    clock: u64,
}

#[derive(Debug)]
struct Slot<T: State> {
    hash: u64,
    /// The map's `clock` at the last lookup.
    last_used_at: AtomicU64,
    /// Whether a command was applied to this key alone. Eviction would undo it.
    is_pinned: bool,
    /// Settings of this key alone. An entry that has them is never evicted.
    settings_override: Option<Arc<T::Settings>>,
    entry: Arc<Entry<T>>,
}

impl<T: State> Registry<T> {
    pub(crate) fn new(settings: T::Settings) -> Arc<Self> {
        Self::with_listeners(settings, Listeners::default())
    }

    pub(crate) fn with_listeners(settings: T::Settings, listeners: Listeners) -> Arc<Self> {
        let settings = Arc::new(settings);
        let reporter = listeners.reporter(None);
        Arc::new(Self {
            unkeyed: Arc::new(Entry { state: T::new(&settings, &reporter, None), reporter }),
            listeners,
            hasher: FastHasher::new(),
            map: RwLock::new(Map {
                settings,
                slots: HashTable::new(),
                override_count: 0,
                sweep_delay: 0,
                clock: 1,
            }),
        })
    }

    pub(crate) fn settings(&self) -> T::Settings {
        T::Settings::clone(&self.map.read().settings)
    }

    /// The settings of `key`: its override, or else the shared ones.
    pub(crate) fn get_key_settings(&self, key: &Key<'_>) -> T::Settings {
        T::Settings::clone(&self.find_settings(Some(&key.clone().limit_length())))
    }

    fn find_settings(&self, key: Option<&Key<'_>>) -> Arc<T::Settings> {
        let map = self.map.read();
        let slot = key.and_then(|key| {
            map.slots.find(self.hasher.hash_one(key.name()), |slot| slot.has_key(key))
        });
        let settings_override = slot.and_then(|slot| slot.settings_override.as_ref());
        settings_override.unwrap_or(&map.settings).clone()
    }

    /// Replaces the shared settings, which must be valid.
    pub(crate) fn update(&self, settings: T::Settings) {
        self.modify(|current| *current = settings);
    }

    /// Changes a part of the shared settings, without undoing a concurrent change to another.
    pub(crate) fn modify(&self, change: impl FnOnce(&mut T::Settings)) {
        self.store_settings(change);
        self.apply_settings(&self.all());
    }

    /// The first half of [`modify`](Self::modify), which calls no listener.
    pub(crate) fn store_settings(&self, change: impl FnOnce(&mut T::Settings)) {
        let map = &mut *self.map.write();
        let mut settings = T::Settings::clone(&map.settings);
        change(&mut settings);
        map.settings = Arc::new(settings);
        for slot in &mut map.slots {
            if let Some(own) = &mut slot.settings_override {
                *own = T::rebase_override(own, &map.settings);
            }
        }
    }

    /// Gives each of `entries` its stored settings. No lock is held, since a listener may be called.
    pub(crate) fn apply_settings(&self, entries: &[Arc<Entry<T>>]) {
        for entry in entries {
            loop {
                let settings = self.find_settings(entry.reporter.key());
                entry.state.update(&settings);
                // Otherwise this may have overwritten a concurrent, newer update.
                if Arc::ptr_eq(&settings, &self.find_settings(entry.reporter.key())) {
                    break;
                }
            }
        }
    }

    /// The state of `key`, which is not added. With `None`, every state.
    pub(crate) fn select(&self, key: Option<Key<'_>>) -> Vec<Arc<Entry<T>>> {
        key.map_or_else(|| self.all(), |key| vec![self.peek_entry(key.limit_length())])
    }

    /// Applies `command` to the state of `key`, which is then not evicted until a command is applied
    /// to all. With `None`, applies it to every state.
    pub(crate) fn control(&self, key: Option<Key<'_>>, command: impl Fn(&T)) {
        if let Some(key) = key {
            return command(&self.pin_entry(key.limit_length()).state);
        }
        // First, since a key that is added meanwhile inherits from it.
        command(&self.unkeyed.state);
        self.unpin_all();
        for slot in self.all().iter().skip(1) {
            command(&slot.state);
        }
    }

    /// Gives `key` its own settings, which must be valid. The key is added even to a full map.
    pub(crate) fn set_override(&self, key: Key<'_>, settings: T::Settings) {
        let key = key.limit_length();
        let hash = self.hasher.hash_one(key.name());
        let mut map = self.map.write();
        let settings = T::rebase_override(&Arc::new(settings), &map.settings);
        let slot = match map.slots.find_mut(hash, |slot| slot.has_key(&key)) {
            Some(slot) => slot,
            None => map.add_slot(hash, &self.create_entry(&settings, key), false),
        };
        let entry = slot.entry.clone();
        if slot.settings_override.replace(settings).is_none() {
            map.override_count += 1;
        }
        drop(map);
        self.apply_settings(&[entry]);
    }

    /// Returns `key`, or with `None` every key, to the shared settings.
    pub(crate) fn remove_overrides(&self, key: Option<&Key<'_>>) {
        let key = key.cloned().map(Key::limit_length);
        let key = key.as_ref();
        let mut map = self.map.write();
        let mut entries = Vec::new();
        for slot in map.slots.iter_mut().filter(|slot| key.is_none_or(|key| slot.has_key(key))) {
            if slot.settings_override.take().is_some() {
                entries.push(slot.entry.clone());
            }
        }
        map.override_count -= entries.len();
        drop(map);
        self.apply_settings(&entries);
    }

    /// The state for a call with this key.
    #[inline]
    pub(crate) fn get(&self, key: Option<Key<'_>>) -> Arc<Entry<T>> {
        key.map_or_else(
            || self.unkeyed.clone(),
            |key| self.find_or_insert_entry(&key.limit_length()),
        )
    }

    #[inline]
    fn find_or_insert_entry(&self, key: &Key<'_>) -> Arc<Entry<T>> {
        let hash = self.hasher.hash_one(key.name());
        let found = self.map.read().find_entry(hash, key);
        found.unwrap_or_else(|| self.insert_entry(hash, key.clone()))
    }

    /// A key's state, or its initial state. The key is not added.
    fn peek_entry(&self, key: Key<'_>) -> Arc<Entry<T>> {
        let map = self.map.read();
        map.find_entry(self.hasher.hash_one(key.name()), &key)
            .unwrap_or_else(|| self.create_entry(&map.settings, key))
    }

    /// A key's own state, which is added even to a full map, and is then never evicted.
    fn pin_entry(&self, key: Key<'_>) -> Arc<Entry<T>> {
        let hash = self.hasher.hash_one(key.name());
        let mut map = self.map.write();
        if let Some(slot) = map.slots.find_mut(hash, |slot| slot.has_key(&key)) {
            slot.is_pinned = true;
            return slot.entry.clone();
        }
        let entry = self.create_entry(&map.settings, key);
        map.add_slot(hash, &entry, true);
        entry
    }

    fn unpin_all(&self) {
        for slot in &mut self.map.write().slots {
            slot.is_pinned = false;
        }
    }

    /// The state for requests with no key, then each key's.
    pub(crate) fn all(&self) -> Vec<Arc<Entry<T>>> {
        let map = self.map.read();
        let keyed = map.slots.iter().map(|slot| &slot.entry);
        [&self.unkeyed].into_iter().chain(keyed).cloned().collect()
    }

    #[cold]
    fn insert_entry(&self, hash: u64, key: Key<'_>) -> Arc<Entry<T>> {
        let mut map = self.map.write();
        if let Some(entry) = map.find_entry(hash, &key) {
            return entry;
        }
        let evicted = map.evict_entries();
        // With a call in flight on every key, a new one shares the state of requests with no key.
        let mut entry = self.unkeyed.clone();
        if map.has_capacity() {
            entry = self.create_entry(&map.settings, key);
            map.add_slot(hash, &entry, false);
        }
        drop(map);
        for evicted_entry in evicted {
            evicted_entry.state.forget();
        }
        entry
    }

    fn create_entry(&self, settings: &Arc<T::Settings>, key: Key<'_>) -> Arc<Entry<T>> {
        let reporter = self.listeners.reporter(Some(key.into_owned()));
        Arc::new(Entry { state: T::new(settings, &reporter, Some(&self.unkeyed.state)), reporter })
    }
}

impl<T: State> Slot<T> {
    #[inline]
    fn has_key(&self, key: &Key<'_>) -> bool {
        self.entry.reporter.key() == Some(key)
    }

    /// A call in flight holds a clone of `entry`.
    fn is_evictable(&self) -> bool {
        !self.is_pinned && self.settings_override.is_none() && Arc::strong_count(&self.entry) == 1
    }
}

impl<T: State> Map<T> {
    #[inline]
    fn find_entry(&self, hash: u64, key: &Key<'_>) -> Option<Arc<Entry<T>>> {
        let slot = self.slots.find(hash, |slot| slot.has_key(key))?;
        if slot.last_used_at.load(Relaxed) != self.clock {
            slot.last_used_at.store(self.clock, Relaxed);
        }
        Some(slot.entry.clone())
    }

    fn add_slot(&mut self, hash: u64, entry: &Arc<Entry<T>>, is_pinned: bool) -> &mut Slot<T> {
        let slot = Slot {
            hash,
            last_used_at: AtomicU64::new(self.clock - 1),
            is_pinned,
            settings_override: None,
            entry: entry.clone(),
        };
        self.slots.insert_unique(hash, slot, |slot| slot.hash).into_mut()
    }

    fn has_capacity(&self) -> bool {
        self.slots.len() - self.override_count < T::max_keys(&self.settings) as usize
    }

    /// Evicts a batch from a full map. Entries that restrict calls are evicted last, and among
    /// equals the most recently used. An entry with a call in flight is never evicted.
    fn evict_entries(&mut self) -> Vec<Arc<Entry<T>>> {
        self.sweep_delay = self.sweep_delay.saturating_sub(1);
        if self.has_capacity() || self.sweep_delay > 0 {
            return Vec::new();
        }
        let max_keys = T::max_keys(&self.settings) as usize;
        let batch_size = max_keys.div_ceil(EVICTION_DIVISOR);
        let target_count = max_keys - batch_size;
        let surplus = self.slots.len() - self.override_count - target_count;
        let mut candidates = Vec::new();
        for slot in self.slots.iter().filter(|slot| slot.is_evictable()) {
            let rank = (slot.entry.state.is_holding_back(), slot.last_used_at.load(Relaxed));
            candidates.push((rank, slot.hash, Arc::as_ptr(&slot.entry)));
        }
        candidates.sort_unstable();
        let mut evicted = Vec::new();
        for (_, hash, address) in candidates.into_iter().take(surplus) {
            let found = self.slots.find_entry(hash, |slot| Arc::as_ptr(&slot.entry) == address);
            if let Ok(occupied) = found {
                let (slot, _) = occupied.remove();
                evicted.push(slot.entry);
            }
        }
        self.clock += 2;
        self.sweep_delay = batch_size.saturating_sub(evicted.len());
        evicted
    }
}
