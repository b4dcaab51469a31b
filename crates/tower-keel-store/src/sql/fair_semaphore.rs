//! A semaphore that is fair between scopes.

use std::sync::{Arc, Weak};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::record::ScopeId;

/// Each scope has its own semaphore in front of the shared one, so at most `permit_count` of a busy
/// scope's requests are queued ahead of another scope's.
pub(super) struct FairSemaphore {
    permit_count: usize,
    shared: Arc<Semaphore>,
    by_scope: Mutex<HashMap<Option<ScopeId>, Weak<Semaphore>>>,
}

pub(super) struct FairPermit {
    _shared: OwnedSemaphorePermit,
    _scope: OwnedSemaphorePermit,
}

impl FairSemaphore {
    pub(super) fn new(permit_count: usize) -> Self {
        let shared = Arc::new(Semaphore::new(permit_count));
        Self { permit_count, shared, by_scope: Mutex::default() }
    }

    pub(super) async fn acquire(&self, scope: Option<ScopeId>) -> FairPermit {
        let scope_permit = acquire_permit(self.get_scope_semaphore(scope)).await;
        let shared_permit = acquire_permit(self.shared.clone()).await;
        FairPermit { _shared: shared_permit, _scope: scope_permit }
    }

    fn get_scope_semaphore(&self, scope: Option<ScopeId>) -> Arc<Semaphore> {
        let mut by_scope = self.by_scope.lock();
        if let Some(semaphore) = by_scope.get(&scope).and_then(Weak::upgrade) {
            return semaphore;
        }
        if by_scope.len() == by_scope.capacity() {
            by_scope.retain(|_, semaphore| semaphore.strong_count() > 0);
            let live_count = by_scope.len();
            by_scope.reserve(live_count);
        }
        let semaphore = Arc::new(Semaphore::new(self.permit_count));
        by_scope.insert(scope, Arc::downgrade(&semaphore));
        semaphore
    }
}

pub(super) async fn acquire_permit(semaphore: Arc<Semaphore>) -> OwnedSemaphorePermit {
    semaphore.acquire_owned().await.expect("the semaphore is never closed")
}
