//! Tracks the keyed requests that are in flight in one layer.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;

use crate::SettingsError;
use hashbrown::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::{Notify, Semaphore};
use tower_keel_store::{Claim, ScopeId, Token};

use super::settings::IdempotencySettings;
use super::uploads::UploadUsage;

/// Keeps the releases after an outage from delaying new requests.
const MAX_CONCURRENT_RELEASES: usize = 16;

/// Monitors the handlers, and changes the settings, of an [`IdempotencyLayer`](crate::idempotency::IdempotencyLayer).
#[derive(Clone)]
pub struct IdempotencyHandle(pub(super) Arc<RequestTracker>);

impl IdempotencyHandle {
    /// The current settings.
    pub fn settings(&self) -> IdempotencySettings {
        self.0.settings.read().clone()
    }

    /// Replaces the settings. Records keep the lease and retention that they were claimed with.
    ///
    /// # Errors
    /// Names a field that is out of range, and changes nothing.
    pub fn update(&self, settings: IdempotencySettings) -> Result<(), SettingsError> {
        settings.validate()?;
        *self.0.settings.write() = settings;
        Ok(())
    }

    /// How many handlers are running, or have a result that is not yet recorded.
    pub fn running(&self) -> usize {
        self.0.state.lock().running_count
    }

    /// Waits until every handler has finished and its result is recorded.
    ///
    /// A server's graceful shutdown waits only for requests whose callers are still connected, so
    /// call this after it. With the store down it can take as long as `store_retry_time`.
    pub async fn drained(&self) {
        loop {
            let on_drained = pin!(self.0.on_drained.notified());
            if self.0.state.lock().claims.is_empty() {
                return;
            }
            on_drained.await;
        }
    }
}

impl fmt::Debug for IdempotencyHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyHandle").field("running", &self.running()).finish()
    }
}

pub(super) struct RequestTracker {
    pub(super) settings: RwLock<IdempotencySettings>,
    state: Mutex<State>,
    on_drained: Notify,
    pub(super) release_permits: Semaphore,
    pub(super) uploads: Arc<Mutex<UploadUsage>>,
}

#[derive(Default)]
struct State {
    claims: HashMap<Token, ClaimStatus>,
    /// How many of `claims` are exempt from `max_pending`.
    exempt_count: usize,
    running_count: usize,
    running_by_scope: HashMap<ScopeId, usize>,
}

/// The status of a claim of this process, which may be more current than the store's.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum ClaimStatus {
    /// Its owner is running, even if its lease has ended.
    Active,
    /// It had no effect, and is waiting to be released.
    Releasing,
}

impl Default for RequestTracker {
    fn default() -> Self {
        let release_permits = Semaphore::new(MAX_CONCURRENT_RELEASES);
        Self {
            settings: RwLock::default(),
            state: Mutex::default(),
            on_drained: Notify::new(),
            release_permits,
            uploads: Arc::default(),
        }
    }
}

impl RequestTracker {
    /// Returns `None` if `max_pending` requests are in flight.
    pub(super) fn try_admit(
        self: &Arc<Self>,
        claim: &Claim,
        max_pending: usize,
    ) -> Option<RequestPermit> {
        let mut state = self.state.lock();
        if state.claims.len() - state.exempt_count >= max_pending {
            return None;
        }
        state.claims.insert(claim.token, ClaimStatus::Active);
        Some(RequestPermit {
            tracker: self.clone(),
            token: claim.token,
            scope: claim.scope,
            is_running: false,
            is_exempt: false,
        })
    }

    pub(super) fn get_claim_status(&self, token: &Token) -> Option<ClaimStatus> {
        self.state.lock().claims.get(token).copied()
    }
}

/// Counts one request as in flight until it is dropped.
pub(super) struct RequestPermit {
    tracker: Arc<RequestTracker>,
    token: Token,
    scope: Option<ScopeId>,
    is_running: bool,
    is_exempt: bool,
}

impl RequestPermit {
    /// Counts a running handler. Returns false if that would exceed `limits`.
    pub(super) fn try_start_handler(&mut self, limits: &IdempotencySettings) -> bool {
        let mut state = self.tracker.state.lock();
        if state.running_count >= limits.max_running {
            return false;
        }
        if let Some(scope) = self.scope {
            let running = state.running_by_scope.entry(scope).or_default();
            if *running >= limits.max_running_per_scope {
                return false;
            }
            *running += 1;
        }
        state.running_count += 1;
        self.is_running = true;
        true
    }

    /// Stops counting against `max_pending`, unless `max_exempt` requests are already exempt.
    pub(super) fn exempt_from_limit(&mut self, max_exempt: usize) {
        let mut state = self.tracker.state.lock();
        self.is_exempt = state.exempt_count < max_exempt;
        state.exempt_count += usize::from(self.is_exempt);
    }

    pub(super) fn mark_releasing(&self) {
        self.tracker.state.lock().claims.insert(self.token, ClaimStatus::Releasing);
    }
}

impl Drop for RequestPermit {
    fn drop(&mut self) {
        let mut state = self.tracker.state.lock();
        state.claims.remove(&self.token);
        state.exempt_count -= usize::from(self.is_exempt);
        if self.is_running {
            state.running_count -= 1;
            if let Some(scope) = self.scope {
                let decrement =
                    |_: &_, running: usize| Some(running - 1).filter(|&count| count > 0);
                state.running_by_scope.entry(scope).and_replace_entry_with(decrement);
            }
        }
        let is_drained = state.claims.is_empty();
        drop(state);
        if is_drained {
            self.tracker.on_drained.notify_waiters();
        }
    }
}
