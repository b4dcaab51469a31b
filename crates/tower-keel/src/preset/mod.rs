//! Presets: every policy in one pipeline, with safe defaults.

mod breaker_handle;
mod call;
mod client;
mod explain;
#[cfg(feature = "tonic")]
mod grpc;
mod handle;
mod http;
#[cfg(feature = "reqwest-middleware")]
mod reqwest_middleware;
mod server;
mod wire;

use std::sync::Arc;

use crate::telemetry::{Event, Source};

pub use self::breaker_handle::PresetBreakerHandle;
pub use self::call::{Call, CallPreset, CallRule, Judge};
pub use self::client::ClientBuilder;
pub use self::explain::Explanation;
#[cfg(feature = "tonic")]
pub use self::grpc::{GrpcOnly, GrpcOptions, GrpcPreset, GrpcService};
pub use self::handle::{ClientHandle, ClientSnapshot};
pub use self::http::{HttpOnly, HttpOptions, HttpPreset, HttpService, SendsHttp};
pub use self::server::{ServerBuilder, ServerHandle, ServerPreset, ServerService, ServerSnapshot};
#[cfg(feature = "serde")]
pub use crate::preset_settings::Dependencies;
pub use crate::preset_settings::{ClientSettings, RouteSettings, Routes, ServerSettings};

pub use self::wire::WireOptions;
use crate::observe::Observer;

/// The entry point for building each preset.
#[derive(Debug)]
#[non_exhaustive]
pub struct Keel;

impl Keel {
    /// For an HTTP client: Retry(CircuitBreaker(Timeout(Bulkhead(call)))) under one deadline, with a
    /// breaker, a budget and a bulkhead for each origin.
    pub fn http() -> ClientBuilder<HttpOptions> {
        ClientBuilder::default()
    }

    /// The same for a tonic channel. No call that may have run is repeated until you declare which
    /// methods are [`idempotent`](ClientBuilder::idempotent).
    #[cfg(feature = "tonic")]
    pub fn grpc() -> ClientBuilder<GrpcOptions> {
        ClientBuilder::default()
    }

    /// For any async call, such as a query or an SDK's method. `is_transient` returns which of its
    /// errors another attempt might avoid. Those, and timeouts, also count against the breaker.
    pub fn call<E>(
        is_transient: impl Fn(&E) -> bool + Send + Sync + 'static,
    ) -> ClientBuilder<CallRule<E>> {
        let protocol = CallRule(Arc::new(is_transient));
        ClientBuilder {
            settings: ClientSettings::default(),
            telemetry: Telemetry::default(),
            protocol,
        }
    }

    /// For an axum, tonic or hyper server: a timeout that the caller's deadline can shorten, and an
    /// adaptive concurrency limit. Rejections become responses.
    pub fn server() -> ServerBuilder {
        ServerBuilder::default()
    }
}

type Listener = Arc<dyn Fn(&Source<'_>, &Event) + Send + Sync>;

/// The name and listeners that a preset has.
#[derive(Clone, Default)]
struct Telemetry {
    name: Option<String>,
    listeners: Vec<Listener>,
    has_spans: bool,
    has_span_urls: bool,
}

impl Telemetry {
    fn build_observer(&self) -> Observer {
        let mut observer = Observer::default();
        if let Some(name) = &self.name {
            observer.set_name(name.clone());
        }
        for listener in self.listeners.iter().cloned() {
            observer.get_listeners().add(move |source, event| listener(source, event));
        }
        observer.has_spans = self.has_spans || self.has_span_urls;
        observer.has_span_urls = self.has_span_urls;
        observer
    }
}

/// Never implemented. It gives a useful message when a builder is used as a layer.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "a tower-keel preset must be built before it is used as a layer",
    label = "this is still a builder",
    note = "add `.build()?`, which checks the settings: `Keel::server().build()?`"
)]
pub trait BuiltFirst {}

/// What both builders have: `name`, `listen`, and the message for a forgotten `build`.
macro_rules! builder_basics {
    ($builder:ty $(, $param:ident)?) => {
        impl$(<$param>)? $builder {
            /// Sets the name that errors, events, spans and snapshots carry.
            pub fn name(mut self, name: impl Into<String>) -> Self {
                self.telemetry.name = Some(name.into());
                self
            }

            /// Adds a listener for the events of every layer.
            pub fn listen(
                mut self,
                listener: impl Fn(&$crate::telemetry::Source<'_>, &$crate::telemetry::Event)
                + Send
                + Sync
                + 'static,
            ) -> Self {
                self.telemetry.listeners.push(::std::sync::Arc::new(listener));
                self
            }

            /// Runs each call, and each attempt at it, in a `tracing` span with the names of
            /// OpenTelemetry's conventions.
            #[cfg(feature = "tracing")]
            pub fn spans(mut self) -> Self {
                self.telemetry.has_spans = true;
                self
            }

            /// The same, with each request's URL in its span. A URL may hold secrets.
            #[cfg(feature = "tracing")]
            pub fn span_urls(mut self) -> Self {
                self.telemetry.has_span_urls = true;
                self
            }

            #[doc(hidden)]
            pub fn layer<S: $crate::preset::BuiltFirst>(&self, inner: S) -> S {
                inner
            }
        }

        #[doc(hidden)]
        impl<S: $crate::preset::BuiltFirst $(, $param)?> ::tower_layer::Layer<S> for $builder {
            type Service = S;

            fn layer(&self, inner: S) -> S {
                inner
            }
        }
    };
}
use builder_basics;
