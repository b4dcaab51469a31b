//! The rules of a gRPC client.

#[cfg(feature = "tonic")]
mod channel;
#[cfg(feature = "tonic")]
mod channels;
#[cfg(feature = "tonic")]
mod keep_alive;

#[cfg(feature = "tonic")]
mod tls;

#[cfg(feature = "tonic")]
pub use self::channel::{GrpcChannel, GrpcChannelFuture, GrpcChannelLayer};
#[cfg(feature = "tonic")]
pub use self::channels::{Channels, ChannelsFuture};
#[cfg(feature = "tonic")]
pub use self::tls::require_tls_support;
pub use crate::http::grpc_methods::Methods;

pub use crate::http::client::Grpc;

/// The gRPC status codes.
pub mod code {
    pub use crate::code::*;
}
