//! The state and hooks that a layer shares with its services.

use std::fmt;
use std::sync::Arc;

use crate::telemetry::{Event, IdempotencyResult, Listeners};
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::request::Parts;
use http::{Request, Response};
use tower_keel_store::{DynStore, TransactionalStore};

use super::settings::IdempotencySettings;
use super::tracker::RequestTracker;
use crate::idempotency::scope::Scope;

/// What to do about a key whose handler never finished: see
/// [`IdempotencyLayer::recover`](crate::idempotency::IdempotencyLayer::recover).
#[derive(Debug)]
#[non_exhaustive]
pub enum Recovery {
    /// Respond with "outcome unknown", and call the hook again at the next repeat.
    Unknown,
    /// Run the handler again. The first run may still be alive, partitioned from the store; its
    /// result is then not recorded.
    Rerun,
    /// The outcome was looked up. Store this response and replay it. For gRPC, put `grpc-status`
    /// among its headers.
    Respond(Response<Bytes>),
}

type SkipFn = dyn Fn(&Parts) -> bool + Send + Sync;
type CanonicalizeFn = dyn Fn(&Parts, &[u8]) -> Option<Vec<u8>> + Send + Sync;
type RecoverFn = dyn Fn(Request<Bytes>) -> BoxFuture<'static, Recovery> + Send + Sync;

#[derive(Clone)]
pub(super) struct Config {
    pub(super) store: Arc<dyn DynStore>,
    pub(super) transactional_store: Option<Arc<dyn TransactionalStore>>,
    pub(super) scope: Scope,
    pub(super) skip: Option<Arc<SkipFn>>,
    pub(super) canonicalize: Option<Arc<CanonicalizeFn>>,
    pub(super) recover: Option<Arc<RecoverFn>>,
    pub(super) tracker: Arc<RequestTracker>,
    pub(super) listeners: Listeners,
}

impl Config {
    pub(super) fn settings(&self) -> IdempotencySettings {
        self.tracker.settings.read().clone()
    }

    pub(super) fn is_transactional(&self) -> bool {
        self.transactional_store.is_some()
    }

    pub(super) fn emit_result(&self, result: IdempotencyResult) {
        self.listeners.emit(|| Event::idempotency(result));
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IdempotencyLayer")
            .field("transactional", &self.is_transactional())
            .field("settings", &self.settings())
            .finish_non_exhaustive()
    }
}
