//! Updates metric series through cached handles, since a registry lookup costs more than the update.

use std::cell::Cell;
use std::hash::BuildHasher;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{ptr, thread};

use hashbrown::{DefaultHashBuilder, HashTable};
use metrics::{Counter, Gauge, Histogram, IntoF64, Label, counter, gauge, histogram};
use parking_lot::RwLock;

use super::Source;
use crate::time::Moment;

/// An exporter may delete an idle series, after which its handle records nothing. Handles are
/// registered again this often, which is safe with any idle timeout that is at least as long.
const HANDLE_TTL: Duration = Duration::from_secs(1);
/// The maximum number of handles of one metric kind that a layer caches: four for each of its 256
/// routes. Any other series is registered on each update.
const MAX_HANDLES: usize = 1024;

/// A metric's name and its labels other than `keel.name`, which come in the order of these fields.
#[derive(Clone, Copy)]
pub(super) struct Series<'a> {
    pub(super) metric: &'static str,
    pub(super) label: Option<(&'static str, &'static str)>,
    pub(super) route: Option<&'a str>,
    pub(super) status: Option<&'static str>,
}

impl Series<'_> {
    pub(super) fn new(metric: &'static str) -> Self {
        Self { metric, label: None, route: None, status: None }
    }

    pub(super) fn with_label(metric: &'static str, key: &'static str, value: &'static str) -> Self {
        Self { label: Some((key, value)), ..Self::new(metric) }
    }

    fn build_labels(&self, layer_name: &str) -> Vec<Label> {
        let mut labels = vec![Label::new("keel.name", Arc::<str>::from(layer_name))];
        labels.extend(self.label.map(|(key, value)| Label::new(key, value)));
        labels.extend(self.route.map(|route| Label::new("route", route.to_owned())));
        labels.extend(self.status.map(|status| Label::new("status", status)));
        labels
    }

    /// Identifies the static strings by address and length, which is quicker than by content. Equal
    /// strings at two addresses only cache one handle twice.
    fn get_static_id(&self) -> StaticId {
        let (key, value) = self.label.unzip();
        [Some(self.metric), key, value, self.status]
            .map(|text| text.map_or((0, 0), |text| (text.as_ptr().addr(), text.len())))
    }
}

type StaticId = [(usize, usize); 4];

/// Updates the series of one event's source.
pub(super) struct SeriesWriter<'a> {
    layer_name: &'a str,
    cache: &'a SeriesCache,
    /// `None` under a thread-local recorder, whose handles are not cached.
    recorder_address: Option<usize>,
    now: Moment,
}

impl<'a> SeriesWriter<'a> {
    pub(super) fn new(source: &Source<'a>) -> Self {
        Self {
            layer_name: source.name,
            cache: source.series_cache,
            recorder_address: get_global_recorder_address(),
            now: Moment::now(),
        }
    }

    pub(super) fn increment_counter(&self, series: Series<'_>, amount: u64) {
        let register = |labels| counter!(series.metric, labels);
        self.update_series(&self.cache.counters, series, register, |handle| {
            handle.increment(amount);
        });
    }

    pub(super) fn increment_gauge(&self, series: Series<'_>, amount: impl IntoF64) {
        let register = |labels| gauge!(series.metric, labels);
        self.update_series(&self.cache.gauges, series, register, |handle| handle.increment(amount));
    }

    pub(super) fn set_gauge(&self, series: Series<'_>, value: impl IntoF64) {
        let register = |labels| gauge!(series.metric, labels);
        self.update_series(&self.cache.gauges, series, register, |handle| handle.set(value));
    }

    pub(super) fn record_histogram(&self, series: Series<'_>, value: impl IntoF64) {
        let register = |labels| histogram!(series.metric, labels);
        self.update_series(&self.cache.histograms, series, register, |handle| handle.record(value));
    }

    fn update_series<H>(
        &self,
        table: &RwLock<HandleTable<H>>,
        series: Series<'_>,
        register: impl FnOnce(Vec<Label>) -> H,
        update: impl FnOnce(&H),
    ) {
        let Some(recorder_address) = self.recorder_address else {
            return update(&register(series.build_labels(self.layer_name)));
        };
        let static_id = series.get_static_id();
        let hash =
            self.cache.hasher.hash_one((static_id.map(|(address, _)| address), series.route));
        let is_match = |entry: &Entry<H>| {
            entry.static_id == static_id
                && entry.route.as_deref() == series.route
                && *entry.layer_name == *self.layer_name
        };
        let cached = table.read();
        if cached.is_valid(recorder_address, self.now)
            && let Some(entry) = cached.entries.find(hash, is_match)
        {
            return update(&entry.handle);
        }
        drop(cached);

        let handle = register(series.build_labels(self.layer_name));
        update(&handle);
        let mut table = table.write();
        if !table.is_valid(recorder_address, self.now) {
            table.entries.clear();
            table.recorder_address = recorder_address;
            table.expires_at = self.now + HANDLE_TTL;
        }
        if table.entries.len() < MAX_HANDLES {
            let layer_name = self.layer_name.into();
            let route = series.route.map(Box::from);
            let entry = Entry { hash, static_id, layer_name, route, handle };
            table.entries.entry(hash, is_match, |entry| entry.hash).insert(entry);
        }
    }
}

/// The handles that one layer has registered with the global recorder.
#[derive(Default)]
pub(super) struct SeriesCache {
    hasher: DefaultHashBuilder,
    counters: RwLock<HandleTable<Counter>>,
    gauges: RwLock<HandleTable<Gauge>>,
    histograms: RwLock<HandleTable<Histogram>>,
}

opaque_debug!(SeriesCache);

// A panic can at most lose an entry, and `Source` is unwind safe without the `metrics` feature.
impl RefUnwindSafe for SeriesCache {}

struct HandleTable<H> {
    recorder_address: usize,
    expires_at: Moment,
    entries: HashTable<Entry<H>>,
}

struct Entry<H> {
    hash: u64,
    static_id: StaticId,
    layer_name: Box<str>,
    route: Option<Box<str>>,
    handle: H,
}

impl<H> HandleTable<H> {
    fn is_valid(&self, recorder_address: usize, now: Moment) -> bool {
        self.recorder_address == recorder_address && now < self.expires_at
    }
}

impl<H> Default for HandleTable<H> {
    fn default() -> Self {
        Self { recorder_address: 0, expires_at: Moment::PAST, entries: HashTable::new() }
    }
}

/// The current recorder's address, unless it is thread-local.
///
/// The global recorder and the no-op one before it are never freed, so an address identifies them.
/// A local recorder often has the address of an earlier one, and would inherit its handles.
fn get_global_recorder_address() -> Option<usize> {
    static GLOBAL_ADDRESS: AtomicUsize = AtomicUsize::new(0);
    thread_local!(static LOCAL_ADDRESS: Cell<usize> = const { Cell::new(0) });

    let address = get_recorder_address();
    if address == GLOBAL_ADDRESS.load(Relaxed) {
        return Some(address);
    }
    if address == LOCAL_ADDRESS.get() {
        return None;
    }
    // `metrics` exposes only the current recorder, which on a new thread is the global one.
    let probe = thread::Builder::new().spawn(get_recorder_address);
    if probe.ok().and_then(|probe| probe.join().ok()) == Some(address) {
        GLOBAL_ADDRESS.store(address, Relaxed);
        return Some(address);
    }
    LOCAL_ADDRESS.set(address);
    None
}

fn get_recorder_address() -> usize {
    metrics::with_recorder(|recorder| ptr::from_ref(recorder).addr())
}
