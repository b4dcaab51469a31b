//! HTTP clients and servers: their rules, their options, and the bodies that go with them.

pub(crate) mod body;
pub(crate) mod client;
mod facts;
pub(crate) mod grpc_methods;
pub(crate) mod headers;
mod labels;
pub(crate) mod replay;
pub(crate) mod server;
mod verdict;

pub use self::body::{FromBody, ResponseBody};
#[cfg(feature = "reqwest")]
pub use self::client::ReqwestTransport;
pub use self::client::{
    Attempts, BearerToken, CallOptions, ClientRules, ConnectTimeout, ConnectTimeoutLayer,
    Destination, EndpointsLayer, Hops, Http, Origin, Outgoing, Prepare, PrepareLayer, ToEndpoints,
};
pub use self::labels::Head;
pub use self::replay::{Keep, ReplayBody, Replayable, Upload};
pub use self::server::{FromHyper, Respond, RespondLayer, Server};
pub use self::verdict::Answer;
pub(crate) use crate::problem::{Problem, Wire, code};

use crate::rules::named;

impl named::Is<client::Http> for named::Http {
    fn rules() -> client::Http {
        client::Http::default()
    }
}

impl named::Is<client::Grpc> for named::Grpc {
    fn rules() -> client::Grpc {
        client::Grpc::default()
    }
}

impl named::Is<server::Server> for named::Server {
    fn rules() -> server::Server {
        server::Server::default()
    }
}
