//! Health, events and spans for whole calls or single attempts.

mod health;
mod observer;
mod service;
#[cfg(feature = "tracing")]
mod span;

use std::borrow::Cow;
use std::sync::Arc;

use tower_layer::Layer;

pub use self::health::Health;
pub use self::observer::ResponseSummary;
pub(crate) use self::observer::{Observation, Observer};
pub use self::service::Observe;
use crate::rules::Plain;
use crate::telemetry::{Event, Source};
pub use crate::telemetry::{Outcome, Protocol};
use crate::verdict::Verdict;

/// Reports how each call ended, keeps the dependency's [`Health`], and puts its name on errors.
/// Put it outside the other layers. A preset does the same by itself.
///
/// ```
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::observe::{Health, ObserveLayer};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let observe = ObserveLayer::call().name("ledger");
/// let service = observe.layer(service_fn(async |()| Err::<(), _>("the disk is full")));
///
/// assert_eq!(service.oneshot(()).await.unwrap_err().dependency(), Some("ledger"));
/// assert_eq!(observe.handle().health(), Health::Failing);
/// # }
/// ```
#[derive(Clone)]
pub struct ObserveLayer<P = Plain> {
    rules: P,
    observer: Observer,
}

/// Reads what an [`ObserveLayer`] has seen.
#[derive(Clone)]
pub struct ObserveHandle(Observer);

opaque_debug!(ObserveLayer<P>, ObserveHandle);

impl ObserveHandle {
    /// The dependency's health, based on recent calls. It sends no request.
    pub fn health(&self) -> Health {
        self.0.get_health()
    }
}

impl ObserveLayer {
    /// For a plain call.
    pub fn call() -> Self {
        Self::new(Plain)
    }
}

impl<P> ObserveLayer<P> {
    named_constructors!(clients());
    named_constructors!(server());

    /// With the given rules.
    pub fn new(rules: P) -> Self {
        Self { rules, observer: Observer::default() }
    }

    /// Sets the name that errors, events and spans carry.
    #[must_use]
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.observer.set_name(name.into());
        self
    }

    /// Adds a listener for the end of each call.
    #[must_use]
    pub fn listen(self, listener: impl Fn(&Source<'_>, &Event) + Send + Sync + 'static) -> Self {
        self.observer.get_listeners().add(listener);
        self
    }

    /// Emits [`Event::Started`] to the current listeners, so that metrics exist before the first
    /// call.
    pub fn announce(&self) {
        self.observer.get_listeners().emit(|| Event::Started);
    }

    /// Runs each call in a `tracing` span, with the names of OpenTelemetry's conventions.
    #[cfg(feature = "tracing")]
    #[must_use]
    pub fn spans(mut self) -> Self {
        self.observer.has_spans = true;
        self
    }

    /// Also puts each request's URL in its span, without its credentials or the values of sensitive
    /// query parameters. Its path is not redacted.
    #[cfg(feature = "tracing")]
    #[must_use]
    pub fn span_urls(mut self) -> Self {
        self.observer.has_span_urls = true;
        self.spans()
    }

    /// A handle on every service made from this layer.
    pub fn handle(&self) -> ObserveHandle {
        ObserveHandle(self.observer.clone())
    }
}

impl<S, P: Clone> Layer<S> for ObserveLayer<P> {
    type Service = Observe<S, P>;

    fn layer(&self, inner: S) -> Observe<S, P> {
        Observe { inner, layer: Arc::new(self.clone()) }
    }
}

/// How an [`ObserveLayer`] describes a protocol's requests and responses.
pub trait ObserveRules<Req, Res> {
    /// The request's telemetry attributes. It is called only for a listener or a span.
    fn facts<'r>(&self, _request: &'r Req, _with_url: bool) -> Facts<'r> {
        Facts::default()
    }

    /// Classifies a response.
    fn summarize_response(&self, _response: &Res) -> ResponseSummary {
        ResponseSummary::new(Verdict::Success, None)
    }
}

impl<Req, Res> ObserveRules<Req, Res> for Plain {}

/// A request's telemetry attributes. Only `url` may hold a secret.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Facts<'a> {
    /// Its protocol.
    pub protocol: Protocol,
    /// Whether it is an inbound request.
    pub is_server: bool,
    /// Its HTTP method, or `_OTHER` if that is not a standard one.
    pub method: &'a str,
    /// A router's pattern, a gRPC method, or a name that the user gave.
    pub route: Option<Cow<'a, str>>,
    /// The scheme that its caller used.
    pub scheme: Option<&'a str>,
    /// The host that it is sent to.
    pub host: Option<&'a str>,
    /// The port that it is sent to.
    pub port: Option<u16>,
    /// Its URL, if `with_url` was set.
    pub url: Option<String>,
}
