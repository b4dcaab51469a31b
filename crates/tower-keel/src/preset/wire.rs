//! What the HTTP and gRPC presets share.

use std::sync::Arc;
use std::time::Duration;

use super::handle::Transport;
use super::{ClientBuilder, ClientHandle, RouteSettings};
use crate::endpoints::Endpoints;
use crate::error::BoxError;
use crate::http::client::{ClientPipeline, IdempotencyKeyLayer, LivenessTracker, Protocol};
use crate::http::{
    Answer, BearerToken, ClientRules, Destination, Head, Origin, Outgoing, PrepareLayer, Wire,
};
use crate::settings::SettingsError;
use crate::verdict::Verdict;

type Judge = dyn Fn(&Answer<'_>, Verdict) -> Verdict + Send + Sync;
type RouteName = dyn Fn(Head<'_>) -> Option<String> + Send + Sync;

type TenantName = dyn Fn(Head<'_>) -> String + Send + Sync;

/// What a [`ClientBuilder`] holds for HTTP or gRPC. `Own` is what only one of them has.
#[derive(Clone, Default)]
pub struct WireOptions<Own> {
    judges: Vec<Arc<Judge>>,
    route: Option<Arc<RouteName>>,
    tenant: Option<Arc<TenantName>>,
    destination: Option<Destination>,
    pub(super) endpoints: Option<Vec<String>>,
    shares_store: bool,
    prepare: PrepareLayer,
    token: Option<BearerToken>,
    pub(super) own: Own,
}

opaque_debug!(WireOptions<Own>);

impl<Own> ClientBuilder<WireOptions<Own>> {
    /// Limits the time to get a connection. Default 2 s. The preset cannot observe how your own
    /// tonic `Channel` connects, so set its timeout on the `Endpoint`.
    pub fn connect_timeout(self, time: Duration) -> Self {
        Self { settings: self.settings.connect_timeout(time), ..self }
    }

    /// Limits the wait for each frame of a response body. Default 60 s.
    pub fn idle_timeout(self, time: Duration) -> Self {
        Self { settings: self.settings.idle_timeout(time), ..self }
    }

    /// Reads up to this many bytes of each response body inside its attempt, so that a download
    /// that is truncated is retried, and a [`judge`](Self::judge) sees the body.
    pub fn buffered(self, limit: usize) -> Self {
        Self { settings: self.settings.buffered(limit), ..self }
    }

    /// Gives the requests that match a [`Pattern`](crate::route::Pattern), such as
    /// `POST /reports/{id}`, settings of their own. The most specific pattern applies.
    pub fn route(mut self, pattern: impl Into<String>, settings: RouteSettings) -> Self {
        self.settings.routes.add(pattern, settings);
        self
    }

    /// Sends every call to one of these replicas, in place of the origin that it names. Each is an
    /// origin such as `http://10.0.0.1:8080`. See [`Endpoints`].
    pub fn endpoints(mut self, origins: impl IntoIterator<Item: Into<String>>) -> Self {
        self.protocol.endpoints = Some(origins.into_iter().map(Into::into).collect());
        self
    }

    /// Declares that the endpoints share one idempotency store, so that a keyed write may be
    /// repeated at any of them. Otherwise it stays with the one where it may have run.
    pub fn shared_store(mut self) -> Self {
        self.protocol.shares_store = true;
        self
    }

    /// Keeps a breaker, a budget and a bulkhead for each key of yours, and not for each origin.
    pub fn per_key(mut self, key: impl Fn(Head<'_>) -> String + Send + Sync + 'static) -> Self {
        self.protocol.destination = Some(Destination::by(key));
        self
    }

    /// Names routes yourself. See [`ClientRules::route_by`].
    pub fn route_by(
        mut self,
        name: impl Fn(Head<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.protocol.route = Some(Arc::new(name));
        self
    }

    /// Names each request's tenant. See [`ClientRules::fair_by`].
    pub fn fair_by(mut self, tenant: impl Fn(Head<'_>) -> String + Send + Sync + 'static) -> Self {
        self.protocol.tenant = Some(Arc::new(tenant));
        self
    }

    /// Adds a classifier of each response or error, for retries, the breaker and telemetry alike.
    /// See [`ClientRules::judge`].
    pub fn judge(
        mut self,
        judge: impl Fn(&Answer<'_>, Verdict) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        self.protocol.judges.push(Arc::new(judge));
        self
    }

    /// Runs `hook` just before each attempt is sent, inside its span, unless a redirect has left
    /// the origin that the caller addressed. See [`PrepareLayer`].
    pub fn prepare<F>(mut self, hook: impl Fn(Outgoing) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Outgoing, BoxError>> + Send + 'static,
    {
        self.protocol.prepare = self.protocol.prepare.hook(hook);
        self
    }

    /// Sends this token with each attempt, and renews it before it expires.
    pub fn bearer_token(mut self, token: BearerToken) -> Self {
        self.protocol.token = Some(token);
        self
    }

    /// `notes` are the lines that the protocol adds to the preset's explanation.
    pub(super) fn build_pipeline<P: Protocol>(
        self,
        mut rules: ClientRules<P>,
        idempotency_keys: Option<IdempotencyKeyLayer>,
        mut notes: Vec<String>,
    ) -> Result<(Arc<ClientPipeline<P>>, ClientHandle), SettingsError> {
        let options = self.protocol;
        let observer = self.telemetry.build_observer();
        for judge in options.judges {
            rules = rules.judge(move |answer, ours| judge(answer, ours));
        }
        if let Some(tenant) = options.tenant {
            rules = rules.fair_by(move |head| tenant(head));
        }
        if let Some(name) = options.route {
            rules = rules.route_by(move |head| name(head));
        }

        let mut endpoints = None;
        if let Some(origins) = options.endpoints {
            let mut replicas = Endpoints::with_listeners(
                Origin::parse_all(origins)?,
                observer.get_listeners().clone(),
            )?;
            if options.shares_store {
                replicas = replicas.shared_store();
            }
            rules = rules.with_endpoints(&replicas);
            endpoints = Some(replicas);
        }
        // The endpoints are one dependency, whatever origin a request names.
        let has_one_destination = endpoints.is_some() || P::WIRE == Wire::Grpc;
        let default_destination =
            if has_one_destination { Destination::single() } else { Destination::origin() };

        let mut prepare = options.prepare;
        if let Some(mut token) = options.token {
            if !token.has_named_origin() && has_one_destination {
                token = token.for_any_origin();
            } else if endpoints.is_some() {
                rules = rules.keep_addressed_uri();
            }
            token.validate()?;
            notes.push("each attempt gets a bearer token".into());
            prepare = prepare.bearer_token(token);
        }

        let transport = Transport { notes, wire: P::WIRE, endpoints: endpoints.clone() };
        let (pipeline, handle) = ClientHandle::build(Some(transport), self.settings, observer)?;
        let client = ClientPipeline {
            rules: rules.with_pipeline(&pipeline),
            pipeline,
            destination: options.destination.unwrap_or(default_destination),
            endpoints,
            prepare,
            idempotency_keys,
            liveness: Arc::new(LivenessTracker::new()),
        };
        Ok((Arc::new(client), handle))
    }
}
