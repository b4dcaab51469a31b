//! The preset for servers.

use std::sync::Arc;
use std::time::Duration;

use crate::SettingsError;
use http::{HeaderName, StatusCode};
use parking_lot::Mutex;
use tower_layer::Layer;

use super::{Explanation, RouteSettings, ServerSettings, Telemetry, builder_basics};
use crate::bulkhead::{BulkheadSettings, BulkheadSnapshot};
use crate::context::Priority;
use crate::http::server::{Admitted, ServerPipeline};
use crate::http::{FromHyper, Head, Respond, RespondLayer, Server};
use crate::observe::Health;
use crate::pipeline::{Pipeline, ResolvedSettings};
use crate::rate_limit::RateLimitSettings;

/// Builds the server preset. Start with [`Keel::server`](super::Keel::server).
#[derive(Clone, Default)]
#[must_use]
pub struct ServerBuilder {
    settings: ServerSettings,
    rules: Server,
    respond: RespondLayer,
    telemetry: Telemetry,
}

opaque_debug!(ServerBuilder);
builder_basics!(ServerBuilder);

impl ServerBuilder {
    /// Limits the time to a response head. Default 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { settings: self.settings.timeout(timeout), ..self }
    }

    /// Gives the requests that match a [`Pattern`](crate::route::Pattern), such as
    /// `POST /reports/{id}`, a timeout, a concurrency limit or a rate limit of their own. The most
    /// specific pattern applies.
    pub fn route(mut self, pattern: impl Into<String>, settings: RouteSettings) -> Self {
        self.settings.routes.add(pattern, settings);
        self
    }

    /// The same, for only a timeout, which may be longer or shorter than the server's.
    pub fn route_timeout(self, pattern: impl Into<String>, timeout: Duration) -> Self {
        self.route(pattern, RouteSettings::default().deadline(timeout))
    }

    /// Limits the rate of all requests. Those over it get 429.
    pub fn rate_limit(self, rate_limit: RateLimitSettings) -> Self {
        Self { settings: self.settings.rate_limit(rate_limit), ..self }
    }

    /// Removes callers' deadline headers unread. Use it at a public edge, where any caller could
    /// otherwise cancel a running handler.
    pub fn ignore_deadline_headers(self) -> Self {
        Self { rules: self.rules.ignore_deadline_headers(), ..self }
    }

    /// Sets each request's priority. Under overload the lowest priority is rejected first, and the
    /// calls that a handler makes inherit its priority.
    pub fn priority(self, rank: impl Fn(Head<'_>) -> Priority + Send + Sync + 'static) -> Self {
        Self { rules: self.rules.priority(rank), ..self }
    }

    /// Trusts the priority that a caller sends. See [`Server::trust_priority_header`].
    pub fn trust_priority_header(self) -> Self {
        Self { rules: self.rules.trust_priority_header(), ..self }
    }

    /// Names each request's tenant. Under overload, one below its fair share has no request
    /// rejected.
    pub fn fair_by(self, tenant: impl Fn(Head<'_>) -> String + Send + Sync + 'static) -> Self {
        Self { rules: self.rules.fair_by(tenant), ..self }
    }

    /// Names routes yourself. See [`Server::route_by`].
    pub fn route_by(
        self,
        name: impl Fn(Head<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { rules: self.rules.route_by(name), ..self }
    }

    /// Makes the adaptive limit only report what it would reject.
    pub fn observe_only(self) -> Self {
        Self { settings: self.settings.observe_only(true), ..self }
    }

    /// Changes how many handlers may run and wait. It stays adaptive unless the settings disable
    /// that.
    pub fn bulkhead(self, bulkhead: BulkheadSettings) -> Self {
        Self { settings: self.settings.bulkhead(bulkhead), ..self }
    }

    /// Merges in the fields that `settings` sets. Apply a file that can change with
    /// [`reload`](ServerHandle::reload) instead, since what is given here stays under every reload.
    pub fn with(self, settings: ServerSettings) -> Self {
        Self { settings: self.settings.and(settings), ..self }
    }

    /// Replaces the HTTP status of a timeout. Default 504.
    pub fn timeout_status(self, status: StatusCode) -> Self {
        Self { respond: self.respond.timeout_status(status), ..self }
    }

    /// Also reads the caller's deadline, in milliseconds, from this header.
    pub fn deadline_header(self, name: HeaderName) -> Self {
        Self { rules: self.rules.deadline_header(Some(name)), ..self }
    }

    /// Makes the preset, and the state that all of its routes and connections share.
    ///
    /// # Errors
    /// Names a setting that is out of range or contradicts another.
    pub fn build(self) -> Result<ServerPreset, SettingsError> {
        let settings = ServerSettings::default().and(self.settings.clone());
        let pipeline = Pipeline::new(
            ResolvedSettings::for_server(&settings)?,
            self.telemetry.build_observer(),
        );
        let handle = ServerHandle(Arc::new(Controls {
            shared: Arc::new(ServerPipeline { pipeline, rules: self.rules }),
            builder_settings: self.settings,
            settings: Mutex::new(settings),
        }));
        Ok(ServerPreset { respond: self.respond, handle })
    }
}

/// The layer that [`Keel::server`](super::Keel::server) builds.
#[derive(Clone, Debug)]
pub struct ServerPreset {
    respond: RespondLayer,
    handle: ServerHandle,
}

/// The handler `S` under a [`ServerPreset`].
pub type ServerService<S> = Respond<Admitted<S>>;

impl ServerPreset {
    /// Wraps a tower service. The result is a hyper service too.
    pub fn layer<S>(&self, handler: S) -> ServerService<S> {
        self.respond.layer(Admitted::new(handler, self.handle.0.shared.clone()))
    }

    /// Wraps a hyper service, such as one from `hyper::service::service_fn`.
    pub fn hyper<S>(&self, handler: S) -> ServerService<FromHyper<S>> {
        self.layer(FromHyper(handler))
    }

    /// A handle on every service made from this preset.
    pub fn handle(&self) -> ServerHandle {
        self.handle.clone()
    }
}

impl<S> Layer<S> for ServerPreset {
    type Service = ServerService<S>;

    fn layer(&self, handler: S) -> ServerService<S> {
        Self::layer(self, handler)
    }
}

/// Reads and controls every service made from a server preset.
#[derive(Clone, Debug)]
pub struct ServerHandle(Arc<Controls>);

#[derive(Debug)]
struct Controls {
    shared: Arc<ServerPipeline>,
    /// The base of every reload.
    builder_settings: ServerSettings,
    settings: Mutex<ServerSettings>,
}

/// The state of a server preset.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ServerSnapshot {
    /// The preset's name.
    pub name: String,
    /// Its health, based on recent requests.
    pub health: Health,
    /// Its load and limit.
    pub bulkhead: BulkheadSnapshot,
}

impl ServerHandle {
    /// The server's health, based on recent requests.
    pub fn health(&self) -> Health {
        self.0.shared.pipeline.observer.get_health()
    }

    /// The load and the limit.
    pub fn snapshot(&self) -> ServerSnapshot {
        ServerSnapshot {
            name: self.0.shared.pipeline.observer.get_name().into(),
            health: self.health(),
            bulkhead: self.0.shared.pipeline.take_bulkhead_snapshots().swap_remove(0),
        }
    }

    /// The current settings.
    pub fn settings(&self) -> ServerSettings {
        self.0.settings.lock().clone()
    }

    /// Merges `overrides`, such as a file's, over the settings that the preset was built with, and
    /// applies the result. It replaces every earlier reload and update, so a field that `overrides`
    /// no longer sets returns to its value from the builder.
    ///
    /// # Errors
    /// Names a field that is out of range or contradicts another, and changes nothing.
    pub fn reload(&self, overrides: ServerSettings) -> Result<(), SettingsError> {
        self.update(self.0.builder_settings.clone().and(overrides))
    }

    /// Replaces all settings: a field that `settings` does not set returns to its default. To apply
    /// a file, use [`reload`](Self::reload). Requests in flight continue.
    ///
    /// # Errors
    /// Names a field that is out of range or contradicts another, and changes nothing.
    pub fn update(&self, settings: ServerSettings) -> Result<(), SettingsError> {
        let settings = ServerSettings::default().and(settings);
        let resolved = ResolvedSettings::for_server(&settings)?;
        let mut current = self.0.settings.lock();
        *current = settings;
        self.0.shared.pipeline.update_settings(resolved, current);
        Ok(())
    }

    /// The stack's order and limits, and the state of each route.
    pub fn explain(&self) -> Explanation {
        let mut explanation = Explanation::of_server(&self.settings());
        explanation.notes.extend(self.snapshot().bulkhead.routes.iter().map(ToString::to_string));
        explanation
    }
}
