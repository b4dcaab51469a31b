//! The in-process store.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use crate::error::StoreError;
use crate::fair_share::has_capacity;
use crate::outcome::Outcome;
use crate::record::{Claim, Record, RecordId, ScopeId, Token};
use crate::store::Store;

/// A record's size without its outcome, including its table and expiry index entries.
const RECORD_BYTES: usize = 384;

/// The most expired records that one claim removes, which bounds how long it holds the lock.
const SWEEP_BATCH_SIZE: usize = 16_384;

/// The limits of a [`MemoryStore`]. Applications set them with tower-keel's `MemorySettings`.
#[derive(Clone, Debug)]
pub struct MemoryLimits {
    /// The total record count.
    pub max_records: usize,
    /// The total size.
    pub max_bytes: usize,
    /// The record count of one scope.
    pub max_records_per_scope: usize,
    /// The size of one scope's records.
    pub max_bytes_per_scope: usize,
}

impl MemoryLimits {
    /// The smallest limit in bytes that admits a record.
    pub const MIN_BYTES: usize = 2 * RECORD_BYTES;
}

impl Default for MemoryLimits {
    fn default() -> Self {
        Self {
            max_records: 1_000_000,
            max_bytes: 512 << 20,
            max_records_per_scope: usize::MAX,
            max_bytes_per_scope: usize::MAX,
        }
    }
}

/// A store in this process's memory, bounded in records and in bytes.
///
/// Its records are lost when the process ends, and other replicas cannot see them. When it is full
/// it rejects new keys, and never evicts a record that has not expired. Clones share their records.
#[derive(Clone, Default)]
pub struct MemoryStore {
    limits: MemoryLimits,
    table: Arc<Mutex<Table>>,
}

impl MemoryStore {
    /// Creates an empty store with the default limits.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the limits with `settings`, which is tower-keel's `MemorySettings`.
    ///
    /// # Errors
    ///
    /// Names a limit that is too low for one record.
    pub fn with<S: TryInto<MemoryLimits>>(self, settings: S) -> Result<Self, S::Error> {
        Ok(Self { limits: settings.try_into()?, ..self })
    }

    /// The record count. Expired records count until a later claim removes them.
    pub fn records(&self) -> usize {
        self.table.lock().total.record_count
    }

    /// The accounted size of those records, in bytes.
    pub fn bytes(&self) -> usize {
        self.table.lock().total.bytes
    }

    fn lock_table(&self) -> (MutexGuard<'_, Table>, Tick) {
        let mut table = self.table.lock();
        let now = Instant::now();
        let epoch = *table.epoch.get_or_insert(now);
        (table, to_ticks(now - epoch))
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").field("limits", &self.limits).finish_non_exhaustive()
    }
}

impl Store for MemoryStore {
    async fn claim(&self, claim: &Claim) -> Result<Record, StoreError> {
        let (mut table, now) = self.lock_table();
        table.claim(claim, now, &self.limits)
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        let (mut table, now) = self.lock_table();
        let lease_end = now + to_ticks(claim.lease);
        let Some(entry) = table.set_expiry(claim, now, lease_end) else { return Ok(false) };
        entry.lease_end = lease_end;
        Ok(true)
    }

    async fn complete(&self, claim: &Claim, outcome: &Outcome) -> Result<bool, StoreError> {
        let (mut table, now) = self.lock_table();
        Ok(table.complete(claim, outcome, now, &self.limits))
    }

    async fn release(&self, claim: &Claim) -> Result<bool, StoreError> {
        let (mut table, now) = self.lock_table();
        let is_held =
            table.entries.get(&claim.id).is_some_and(|entry| entry.is_held_by(claim, now));
        if is_held {
            table.remove(claim.id);
        }
        Ok(is_held)
    }
}

/// Nanoseconds since the table's first use. `MAX_DURATION` keeps sums from overflowing.
type Tick = u64;

fn to_ticks(time: Duration) -> Tick {
    time.as_nanos() as Tick
}

#[derive(Default)]
struct Table {
    epoch: Option<Instant>,
    /// Boxed, so that growing and probing a large table touch little memory.
    entries: HashMap<RecordId, Box<Entry>>,
    /// When to check each record: no later than its expiry, so that most are indexed only once.
    by_expiry: BTreeSet<(Tick, RecordId)>,
    total: Usage,
    by_scope: HashMap<ScopeId, Usage>,
}

struct Entry {
    token: Token,
    scope: Option<ScopeId>,
    lease_end: Tick,
    expiry: Tick,
    /// Its key in `by_expiry`.
    index_key: Tick,
    outcome: Option<Outcome>,
}

impl Entry {
    fn reindex(&mut self, id: RecordId, index: &mut BTreeSet<(Tick, RecordId)>) {
        index.remove(&(self.index_key, id));
        self.index_key = self.expiry;
        index.insert((self.index_key, id));
    }

    fn is_held_by(&self, claim: &Claim, now: Tick) -> bool {
        self.token == claim.token && self.outcome.is_none() && now < self.expiry
    }
}

#[derive(Clone, Copy, Default)]
struct Usage {
    record_count: usize,
    bytes: usize,
    max_outcome_bytes: usize,
}

impl Usage {
    /// Whether a new record fits, after reserving capacity for the outcomes of running handlers.
    fn can_admit(&self, max_records: usize, max_bytes: usize, scope_usage: Option<Self>) -> bool {
        let reserved_bytes = self.max_outcome_bytes.clamp(max_bytes / 8, max_bytes / 2);
        let scope_records = scope_usage.map(|usage| usage.record_count);
        let scope_bytes = scope_usage.map(|usage| usage.bytes);
        has_capacity(max_records, self.record_count, scope_records, 1)
            && has_capacity(max_bytes - reserved_bytes, self.bytes, scope_bytes, RECORD_BYTES)
    }
}

impl Table {
    fn claim(
        &mut self,
        claim: &Claim,
        now: Tick,
        limits: &MemoryLimits,
    ) -> Result<Record, StoreError> {
        self.sweep(now);
        match self.entries.get(&claim.id) {
            Some(entry) if now < entry.expiry => {
                return Ok(Record::new(entry.token, entry.lease_end <= now, entry.outcome.clone()));
            }
            Some(_) => self.remove(claim.id),
            None => {}
        }
        let scope_usage = self.get_scope_usage(claim.scope);
        let is_within_quota = scope_usage.is_none_or(|usage| {
            usage.can_admit(limits.max_records_per_scope, limits.max_bytes_per_scope, None)
        });
        if !is_within_quota
            || !self.total.can_admit(limits.max_records, limits.max_bytes, scope_usage)
        {
            return Err(StoreError::Full);
        }

        let lease_end = now + to_ticks(claim.lease);
        let expiry = lease_end + to_ticks(claim.retention);
        let index_key = now + to_ticks(claim.retention);
        let Claim { id, token, scope, .. } = *claim;
        self.entries.insert(
            id,
            Box::new(Entry { token, scope, lease_end, expiry, index_key, outcome: None }),
        );
        self.by_expiry.insert((index_key, id));
        self.update_usage(claim.scope, |usage| {
            usage.record_count += 1;
            usage.bytes += RECORD_BYTES;
        });
        Ok(Record::new(claim.token, false, None))
    }

    fn complete(
        &mut self,
        claim: &Claim,
        outcome: &Outcome,
        now: Tick,
        limits: &MemoryLimits,
    ) -> bool {
        let outcome_bytes = outcome.size();
        let scope_bytes = self.get_scope_usage(claim.scope).map(|usage| usage.bytes);
        let fits = self.total.bytes + outcome_bytes <= limits.max_bytes
            && has_capacity(limits.max_bytes, self.total.bytes, scope_bytes, 0)
            && scope_bytes.is_none_or(|bytes| bytes + outcome_bytes <= limits.max_bytes_per_scope);
        let Some(entry) = self.set_expiry(claim, now, now) else { return false };
        let stored = if fits { outcome.clone() } else { outcome.without_response() };
        let bytes = get_accounted_bytes(&stored);
        entry.outcome = Some(stored);
        let scope = entry.scope;
        self.update_usage(scope, |usage| {
            usage.bytes += bytes;
            usage.max_outcome_bytes = usage.max_outcome_bytes.max(outcome_bytes);
        });
        true
    }

    /// If `claim` holds its record, sets the expiry to `from` plus the retention.
    fn set_expiry(&mut self, claim: &Claim, now: Tick, from: Tick) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(&claim.id).filter(|entry| entry.is_held_by(claim, now))?;
        entry.expiry = from + to_ticks(claim.retention);
        if entry.expiry < entry.index_key {
            entry.reindex(claim.id, &mut self.by_expiry);
        }
        Some(entry)
    }

    fn remove(&mut self, id: RecordId) {
        let Some(entry) = self.entries.remove(&id) else { return };
        self.by_expiry.remove(&(entry.index_key, id));
        self.update_usage(entry.scope, |usage| {
            usage.record_count -= 1;
            usage.bytes -= RECORD_BYTES + entry.outcome.as_ref().map_or(0, get_accounted_bytes);
        });
    }

    fn sweep(&mut self, now: Tick) {
        for _ in 0..SWEEP_BATCH_SIZE {
            let Some(&(_, id)) = self.by_expiry.first().filter(|(due, _)| *due <= now) else {
                break;
            };
            match self.entries.get_mut(&id) {
                Some(entry) if now < entry.expiry => entry.reindex(id, &mut self.by_expiry),
                _ => self.remove(id),
            }
        }
        if self.entries.capacity() > 1024.max(self.entries.len() * 8) {
            self.entries.shrink_to(self.entries.len() * 2);
            self.by_scope.shrink_to_fit();
        }
    }

    fn get_scope_usage(&self, scope: Option<ScopeId>) -> Option<Usage> {
        self.by_scope.get(&scope?).copied()
    }

    fn update_usage(&mut self, scope: Option<ScopeId>, update: impl Fn(&mut Usage)) {
        update(&mut self.total);
        if self.total.record_count == 0 {
            self.total = Usage::default();
        }
        let Some(scope) = scope else { return };
        let usage = self.by_scope.entry(scope).or_default();
        update(usage);
        if usage.record_count == 0 {
            self.by_scope.remove(&scope);
        }
    }
}

/// [`RECORD_BYTES`] includes the marker that replaces a response, so a marker always fits.
fn get_accounted_bytes(outcome: &Outcome) -> usize {
    if outcome.size() <= Outcome::MARKER_SIZE { 0 } else { outcome.size() }
}
