//! HTTP and gRPC clients: the presets' service, and the rules and layers for single use.

mod buffered;
mod caller;
pub(crate) mod cause;
mod connect;
mod connection_watch;
mod destination;
mod exchange;
mod follow;
mod header_copy;
mod hops;
mod idempotency_key;
mod limits;
mod options;
mod prepare;
mod recent_redirects;
mod redirect;
mod replicas;
#[cfg(feature = "reqwest")]
mod reqwest;
mod rules;
mod saved;
mod service;
mod silence;
mod stages;
mod token;

pub(crate) use self::buffered::BufferedBody;
pub use self::connect::{ConnectTimeout, ConnectTimeoutLayer};
pub use self::destination::Destination;
pub(crate) use self::follow::RedirectPolicy;
pub use self::hops::Hops;
pub use self::idempotency_key::{IdempotencyKeyLayer, KeyStamp};
pub use self::options::{Attempts, CallOptions};
#[cfg(feature = "reqwest-middleware")]
pub(crate) use self::prepare::UnobservedRedirects;
pub use self::prepare::{Outgoing, Prepare, PrepareLayer};
pub use self::replicas::{EndpointsLayer, Origin, ToEndpoints};
#[cfg(feature = "reqwest")]
pub(crate) use self::reqwest::ReqwestFuture;
#[cfg(feature = "reqwest")]
pub use self::reqwest::ReqwestTransport;
#[cfg(feature = "reqwest-middleware")]
pub(crate) use self::reqwest::from_reqwest;
#[cfg(feature = "tonic")]
pub(crate) use self::rules::GrpcProtocol;
pub use self::rules::{ClientRules, Grpc, Http};
pub(crate) use self::rules::{HttpProtocol, Protocol};
pub(crate) use self::service::{Client, ClientPipeline};
pub(crate) use self::silence::LivenessTracker;
pub use self::token::BearerToken;
