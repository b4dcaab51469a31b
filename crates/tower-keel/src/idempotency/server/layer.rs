//! The idempotency layer and its builder methods.

use std::fmt;
use std::sync::Arc;

use crate::SettingsError;
use crate::telemetry::{Event, Listeners, Source};
use bytes::Bytes;
use futures_util::FutureExt;
use http::Request;
use http::request::Parts;
use tower_keel_store::Store;
use tower_layer::Layer;

use super::config::{Config, Recovery};
use super::service::Idempotency;
use super::settings::IdempotencySettings;
use super::tracker::IdempotencyHandle;
use crate::idempotency::scope::Scope;

/// Starts a handler at most once for a caller and `Idempotency-Key`, and gives each repeat the first
/// response. It serves HTTP and unary gRPC.
///
/// | A request with | gets |
/// |---|---|
/// | a new key | the handler's response, which is stored, also if it is an error |
/// | a finished key | that response again, with `Idempotent-Replayed: true` |
/// | a key that is running | 409, with `Retry-After` and `Should-Retry: true` |
/// | a used key, but another method, path, query or body | 422 |
/// | a key whose process died in the handler | 500, "outcome unknown" |
/// | a malformed key | 400 |
/// | any key, while the store is down | 503 |
///
/// The handler runs on its own task, and continues if its caller disconnects. Requests with no key,
/// and GET, HEAD, OPTIONS, TRACE and QUERY, pass through. Put authentication outside this layer,
/// since a replay skips the inner layers. Clones share their limits and their
/// [`handle`](Self::handle).
///
/// ```
/// use axum::{Extension, Router, body::Body, http::Request, routing::post};
/// use tower::ServiceExt;
/// use tower_keel::idempotency::{IdempotencyLayer, MemoryStore, Scope};
///
/// type UserId = u64;
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let once = IdempotencyLayer::new(MemoryStore::new(), Scope::extension::<UserId>());
/// let app = Router::new()
///     .route("/charges", post(async || "charged").layer(once))
///     .layer(Extension(7 as UserId)); // in place of authentication
///
/// let charge = || Request::post("/charges").header("idempotency-key", "order-1").body(Body::empty());
/// let first = app.clone().oneshot(charge()?).await?;
/// let repeat = app.oneshot(charge()?).await?;
///
/// assert!(!first.headers().contains_key("idempotent-replayed"));
/// assert_eq!(repeat.headers()["idempotent-replayed"], "true");
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct IdempotencyLayer {
    config: Arc<Config>,
}

impl IdempotencyLayer {
    /// Keeps records in `store`, separately for each caller that `scope` identifies.
    pub fn new(store: impl Store, scope: Scope) -> Self {
        let config = Config {
            store: Arc::new(store),
            transactional_store: None,
            scope,
            skip: None,
            canonicalize: None,
            recover: None,
            tracker: Arc::default(),
            listeners: Listeners::default(),
        };
        Self { config: Arc::new(config) }
    }

    /// For routes whose handlers make all their changes through the store's
    /// [`Transaction`](crate::idempotency::Transaction). Those changes and the stored response commit together or
    /// not at all, and the response goes out only after the commit.
    ///
    /// An error status rolls the changes back. A 4xx is then stored. After a 5xx, a panic, a failed
    /// commit or a crash, a repeat runs the handler again, so give its outgoing calls
    /// [derived keys](crate::idempotency::RequestKey::derive). Each request needs a key.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub fn transactional(
        store: impl Store + tower_keel_store::TransactionalStore + Clone,
        scope: Scope,
    ) -> Self {
        let mut layer = Self::new(store.clone(), scope);
        layer.config_mut().transactional_store = Some(Arc::new(store));
        layer
    }

    /// Merges `settings` into those that clones of this layer share.
    ///
    /// # Errors
    ///
    /// Names the setting that is out of range.
    pub fn with(self, settings: IdempotencySettings) -> Result<Self, SettingsError> {
        let handle = self.handle();
        handle.update(handle.settings().and(settings))?;
        Ok(self)
    }

    /// Passes through the requests that match `predicate`, with or without a key.
    ///
    /// The layer reads a keyed request to its end before the handler starts. So on a tonic server,
    /// where a layer covers every method, skip the streaming ones.
    #[must_use]
    pub fn skip(mut self, predicate: impl Fn(&Parts) -> bool + Send + Sync + 'static) -> Self {
        self.config_mut().skip = Some(Arc::new(predicate));
        self
    }

    /// Compares repeats by the result of `canonicalize` on their bodies, for formats that can encode one
    /// request in several ways, such as a protobuf message with a map. The method, path and query
    /// still count. For `None` the body is compared as usual: byte for byte, except for the
    /// boundary of a multipart form.
    ///
    /// Keep the result the same from one deployment to the next, or repeats will get 422.
    ///
    /// ```
    /// # use tower_keel::idempotency::{IdempotencyLayer, MemoryStore, Scope};
    /// # let once = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant());
    /// // The order of a form's fields does not count.
    /// let once = once.fingerprint(|_head, body| {
    ///     let mut fields: Vec<_> = body.split(|&byte| byte == b'&').collect();
    ///     fields.sort();
    ///     Some(fields.join(&b'&'))
    /// });
    /// ```
    #[must_use]
    pub fn fingerprint<B: Into<Vec<u8>>>(
        mut self,
        canonicalize: impl Fn(&Parts, &[u8]) -> Option<B> + Send + Sync + 'static,
    ) -> Self {
        let canonicalize = move |head: &Parts, body: &[u8]| canonicalize(head, body).map(B::into);
        self.config_mut().canonicalize = Some(Arc::new(canonicalize));
        self
    }

    /// Decides what a repeat gets when the first handler crashed or timed out, instead of
    /// "outcome unknown".
    ///
    /// `decide` gets the repeat, with its [`RequestKey`](crate::idempotency::RequestKey) among the
    /// extensions. Several repeats may call it at once, so it should only read. If it panics or
    /// exceeds `handler_timeout`, the outcome stays unknown.
    #[must_use]
    pub fn recover<F>(
        mut self,
        decide: impl Fn(Request<Bytes>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Recovery> + Send + 'static,
    {
        self.config_mut().recover = Some(Arc::new(move |request| decide(request).boxed()));
        self
    }

    /// Sets the name that this layer's events carry.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        self.config.listeners.set_name(name);
        self
    }

    /// Adds a listener for this layer's events.
    #[must_use]
    pub fn listen(self, listener: impl Fn(&Source<'_>, &Event) + Send + Sync + 'static) -> Self {
        self.config.listeners.add(listener);
        self
    }

    /// A handle on the handlers that this layer and its clones are running.
    pub fn handle(&self) -> IdempotencyHandle {
        IdempotencyHandle(self.config.tracker.clone())
    }

    fn config_mut(&mut self) -> &mut Config {
        Arc::make_mut(&mut self.config)
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = Idempotency<S>;

    fn layer(&self, inner: S) -> Self::Service {
        Idempotency::new(inner, self.config.clone())
    }
}

impl fmt::Debug for IdempotencyLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.config.fmt(f)
    }
}
