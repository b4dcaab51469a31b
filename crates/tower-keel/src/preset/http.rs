//! The preset for HTTP clients.

use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use tower::util::Oneshot;
use tower::{Service, ServiceExt};
use tower_layer::Layer;

use super::wire::WireOptions;
use super::{ClientBuilder, ClientHandle};
use crate::context::Link;
use crate::error::{BoxError, Error};
#[cfg(feature = "reqwest")]
use crate::http::ReqwestTransport;
use crate::http::client::{
    Client, ClientPipeline, HttpProtocol, IdempotencyKeyLayer, RedirectPolicy,
};
use crate::http::{Http, Replayable};
use crate::settings::SettingsError;

/// What a [`ClientBuilder`] holds for HTTP.
pub type HttpOptions = WireOptions<HttpOnly>;

/// The part of [`HttpOptions`] that gRPC does not have.
#[derive(Clone, Debug, Default)]
pub struct HttpOnly {
    rules: Http,
    keys: bool,
    max_hops: Option<u32>,
}

impl ClientBuilder<HttpOptions> {
    /// Declares that the destinations honour `Idempotency-Key`. Each POST or PATCH then gets a key,
    /// and is retried with it.
    pub fn idempotency_keys(mut self) -> Self {
        self.protocol.own.keys = true;
        self
    }

    /// Follows up to `max_hops` redirects in a call, and returns any further one as the response.
    ///
    /// Each hop has its own retries and its own origin's state, and all share one deadline. Once a
    /// hop leaves the origin that the caller addressed, it carries no credential header, no `prepare`
    /// hook runs, and a keyed write is not retried.
    ///
    /// It replaces the policy that is given to `reqwest`. Under reqwest-middleware, it is your promise
    /// that the client was built with `Policy::none()`.
    pub fn follow_redirects(mut self, max_hops: u32) -> Self {
        self.protocol.own.max_hops = Some(max_hops);
        self
    }

    /// Adds statuses to those that are transient.
    pub fn transient_statuses(mut self, statuses: impl IntoIterator<Item = u16>) -> Self {
        self.settings.transient_statuses.extend(statuses);
        self
    }

    /// Replaces the rules, which hold the replay limits and the deadline header.
    pub fn rules(mut self, rules: Http) -> Self {
        self.protocol.own.rules = rules;
        self
    }

    /// Makes the preset, and the state that all of its services share.
    ///
    /// # Errors
    /// Names a setting that is out of range or contradicts another.
    pub fn build(self) -> Result<HttpPreset, SettingsError> {
        let HttpOnly { rules, keys, max_hops } = self.protocol.own.clone();
        let mut notes =
            Vec::from_iter(keys.then(|| "writes get an idempotency key, and are retried".into()));
        notes.extend(max_hops.map(|max_hops| format!("follows up to {max_hops} redirects")));
        let (shared, handle) =
            self.build_pipeline(rules, keys.then(IdempotencyKeyLayer::http), notes)?;
        Ok(HttpPreset { shared, handle, max_hops })
    }
}

/// The layer that [`Keel::http`](super::Keel::http) builds.
#[derive(Clone, Debug)]
pub struct HttpPreset {
    shared: Arc<ClientPipeline<HttpProtocol>>,
    handle: ClientHandle,
    /// `None` unless `follow_redirects` was called.
    pub(crate) max_hops: Option<u32>,
}

impl HttpPreset {
    /// Wraps a hyper-util client, or any service from `http::Request` to `http::Response`.
    pub fn layer<S: Clone>(&self, client: S) -> HttpService<S> {
        self.build_service(client, false)
    }

    /// `adds_credentials` is true if `client` may add credentials to a request for any origin.
    pub(crate) fn build_service<S: Clone>(
        &self,
        client: S,
        adds_credentials: bool,
    ) -> HttpService<S> {
        let max_hops = self.max_hops.unwrap_or(0);
        let policy = RedirectPolicy { max_hops, is_same_origin_only: adds_credentials };
        HttpService(Client::new(client, self.shared.clone(), policy))
    }

    /// Builds a reqwest client under this preset, with reqwest's own retries off.
    ///
    /// `redirects` replaces the builder's policy, and is ignored if the preset [follows
    /// redirects](ClientBuilder::follow_redirects) itself. The builder's connect timeout and HTTP/2
    /// keep-alive are replaced too.
    ///
    /// # Errors
    /// Those of [`reqwest::ClientBuilder::build`].
    #[cfg(feature = "reqwest")]
    pub fn reqwest(
        &self,
        builder: reqwest::ClientBuilder,
        redirects: reqwest::redirect::Policy,
    ) -> reqwest::Result<crate::reqwest::Client> {
        self.reqwest_with(builder, redirects, tower_layer::Identity::new())
    }

    /// The same, with tower layers between the preset and reqwest, where they see each attempt. A write
    /// that was never sent is retried only if you [`vouch`](crate::vouch) for them.
    ///
    /// # Errors
    /// Those of [`reqwest::ClientBuilder::build`].
    #[cfg(feature = "reqwest")]
    pub fn reqwest_with<L, R>(
        &self,
        builder: reqwest::ClientBuilder,
        redirects: reqwest::redirect::Policy,
        layers: L,
    ) -> reqwest::Result<crate::reqwest::Client>
    where
        L: Layer<ReqwestTransport>,
        L::Service: Service<Request<reqwest::Body>, Response = http::Response<R>>
            + Clone
            + Send
            + Sync
            + 'static,
        <L::Service as Service<Request<reqwest::Body>>>::Error: Into<crate::BoxError> + Send,
        <L::Service as Service<Request<reqwest::Body>>>::Future: Send,
        R: http_body::Body<Data = bytes::Bytes, Error: Into<crate::BoxError>>
            + Send
            + Sync
            + 'static,
    {
        let attempt_timeout = self.handle.settings().get_liveness_timeout();
        let redirects =
            if self.max_hops.is_some() { reqwest::redirect::Policy::none() } else { redirects };
        let transport = ReqwestTransport::new(
            builder,
            redirects,
            self.shared.pipeline.clone(),
            attempt_timeout,
        )?;
        let plain = transport.client().clone();
        let adds_credentials = transport.has_default_credentials();
        let service = self.build_service(layers.layer(transport), adds_credentials);
        Ok(crate::reqwest::Client::new(plain, move |request| {
            let sent = service.request(request);
            Box::pin(futures_util::TryFutureExt::map_ok(sent, |response| {
                response.map(reqwest::Body::wrap).into()
            }))
        }))
    }

    /// A handle on every service made from this preset.
    pub fn handle(&self) -> ClientHandle {
        self.handle.clone()
    }
}

impl<S: Clone> Layer<S> for HttpPreset {
    type Service = HttpService<S>;

    fn layer(&self, client: S) -> HttpService<S> {
        Self::layer(self, client)
    }
}

/// The client `S` under an [`HttpPreset`]. It is a tower service, and clones share their state.
#[derive(Clone, Debug)]
pub struct HttpService<S>(Client<S, HttpProtocol>);

/// Any service that takes an `http::Request`. It exists to give other types a clear compile error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not take an `http::Request<{B}>`, so the HTTP preset cannot wrap it",
    note = "for reqwest, give its builder to the preset: `keel.reqwest(reqwest::Client::builder(), Default::default())`"
)]
pub trait SendsHttp<B> {}

#[diagnostic::do_not_recommend]
impl<S: Service<Request<B>>, B> SendsHttp<B> for S {}

impl<S: Clone> HttpService<S> {
    /// Sends a request, as hyper-util's `Client::request` does.
    pub fn request<B: Replayable>(&self, request: Request<B>) -> Oneshot<Self, Request<B>>
    where
        S: SendsHttp<B>,
        Self: Service<Request<B>>,
    {
        self.clone().oneshot(request)
    }
}

impl<S, B, R> Service<Request<B>> for HttpService<S>
where
    S: SendsHttp<B>,
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    B: Replayable,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    type Response = <Client<S, HttpProtocol> as Service<Request<B>>>::Response;
    type Error = Error;
    type Future = <Client<S, HttpProtocol> as Service<Request<B>>>::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.0.send(request, Link::join::<Self, S>())
    }
}
