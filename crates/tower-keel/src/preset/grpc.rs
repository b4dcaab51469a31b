//! The preset for tonic clients.

use std::sync::Arc;

use crate::SettingsError;
use crate::http::client::{Client, ClientPipeline, GrpcProtocol, RedirectPolicy};
use tonic::transport::{Channel, Endpoint};
use tower_layer::Layer;

use super::wire::WireOptions;
use super::{ClientBuilder, ClientHandle};
use crate::IdempotencyKeyLayer;
use crate::grpc::{Channels, Grpc, GrpcChannel, GrpcChannelLayer, Methods, require_tls_support};
use crate::http::Origin;

/// What a [`ClientBuilder`] holds for gRPC.
pub type GrpcOptions = WireOptions<GrpcOnly>;

/// The part of [`GrpcOptions`] that HTTP does not have.
#[derive(Clone, Debug, Default)]
pub struct GrpcOnly {
    rules: Grpc,
    reads: Vec<String>,
    idempotent: Vec<String>,
    keyed: Vec<String>,
    streaming: Vec<String>,
}

/// Methods are written `/package.Service/Method`, or `/package.Service/*` for all of a service.
impl ClientBuilder<GrpcOptions> {
    /// Adds read-only methods, which can be retried and hedged.
    pub fn reads(mut self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        self.protocol.own.reads.extend(methods.into_iter().map(Into::into));
        self
    }

    /// Adds methods that are safe to repeat.
    pub fn idempotent(mut self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        self.protocol.own.idempotent.extend(methods.into_iter().map(Into::into));
        self
    }

    /// Adds unary methods whose server honours `idempotency-key`. Each call gets a key, and is
    /// retried with it.
    pub fn keyed(mut self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        self.protocol.own.keyed.extend(methods.into_iter().map(Into::into));
        self
    }

    /// Adds methods that respond with a long stream. After the response head, only the idle timeout
    /// and the call's own `grpc-timeout` apply to them.
    pub fn streaming(mut self, methods: impl IntoIterator<Item: Into<String>>) -> Self {
        self.protocol.own.streaming.extend(methods.into_iter().map(Into::into));
        self
    }

    /// Adds gRPC [codes](crate::grpc::code) to those that are transient.
    pub fn transient_codes(mut self, codes: impl IntoIterator<Item = u16>) -> Self {
        self.settings.transient_codes.0.extend(codes);
        self
    }

    /// Replaces the rules, which hold the replay limit.
    pub fn rules(mut self, rules: Grpc) -> Self {
        self.protocol.own.rules = rules;
        self
    }

    /// Makes the preset, and the state that all of its services share.
    ///
    /// # Errors
    /// Names a malformed method, a setting that is out of range or contradicts another, or the tonic
    /// feature that an `https://` endpoint needs.
    pub fn build(self) -> Result<GrpcPreset, SettingsError> {
        let GrpcOnly { rules, reads, idempotent, keyed, streaming } = &self.protocol.own.clone();
        let methods = |paths, list| Methods::new(paths).map_err(|error| error.within(list));
        let mut notes = vec![format!(
            "reads: {reads:?}; idempotent: {idempotent:?}; keyed: {keyed:?}; streaming: {streaming:?}"
        )];
        match &self.protocol.endpoints {
            Some(origins) => require_tls_support(&Origin::parse_all(origins)?)?,
            None => notes.push("a tonic channel has its endpoint's connect limit instead".into()),
        }
        let channel = GrpcChannelLayer::new()
            .reads(methods(reads, "reads")?)
            .idempotent(methods(idempotent, "idempotent")?)
            .streaming(methods(streaming, "streaming")?);
        let keys = IdempotencyKeyLayer::grpc(methods(keyed, "keyed")?);
        let (shared, handle) = self.build_pipeline(rules.clone(), Some(keys), notes)?;
        Ok(GrpcPreset { channel, shared, handle })
    }
}

/// The layer that [`Keel::grpc`](super::Keel::grpc) builds.
#[derive(Clone, Debug)]
pub struct GrpcPreset {
    channel: GrpcChannelLayer,
    shared: Arc<ClientPipeline<GrpcProtocol>>,
    handle: ClientHandle,
}

/// The channel `S` under a [`GrpcPreset`]. By default it is the preset's own [`channel`](GrpcPreset::channel).
pub type GrpcService<S = Channels> = GrpcChannel<Client<S, GrpcProtocol>>;

impl GrpcPreset {
    /// Wraps a tonic `Channel`, for a generated client's `new`.
    ///
    /// # Panics
    /// If the preset has endpoints, which one `Channel` cannot reach. Use [`channel`](Self::channel).
    pub fn layer<S: Clone>(&self, channel: S) -> GrpcService<S> {
        let is_fixed = typeid::of::<S>() == typeid::of::<Channel>();
        assert!(
            !is_fixed || self.handle().snapshot().endpoints.is_empty(),
            "a `Channel` goes to one address, so a preset with `endpoints` needs `channel()` in place of `layer(..)`"
        );
        self.channel.layer(Client::new(channel, self.shared.clone(), RedirectPolicy::default()))
    }

    /// A channel to the preset's [`endpoints`](ClientBuilder::endpoints), for a generated client's
    /// `new`. Each connection has the preset's connect timeout, and keep-alive pings. An `https://`
    /// endpoint uses TLS, with the root certificates that tonic's features enable.
    pub fn channel(&self) -> GrpcService<Channels> {
        self.channel_with(Ok)
    }

    /// The same, with each tonic `Endpoint` passed through `configure`, which can set a private CA
    /// or a client certificate.
    pub fn channel_with(
        &self,
        configure: impl Fn(Endpoint) -> Result<Endpoint, tonic::transport::Error>
        + Send
        + Sync
        + 'static,
    ) -> GrpcService<Channels> {
        let connect_timeout = self.handle().settings().connect_timeout;
        self.layer(Channels::new(connect_timeout, move |endpoint| Ok(configure(endpoint)?)))
    }

    /// A handle on every service made from this preset.
    pub fn handle(&self) -> ClientHandle {
        self.handle.clone()
    }
}

impl<S: Clone> Layer<S> for GrpcPreset {
    type Service = GrpcService<S>;

    fn layer(&self, channel: S) -> GrpcService<S> {
        Self::layer(self, channel)
    }
}
