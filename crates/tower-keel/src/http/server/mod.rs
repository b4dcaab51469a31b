//! The rules of an HTTP or gRPC server, and rejections as responses.

mod preset;
mod respond;
mod rules;
mod serving;

pub(crate) use self::preset::{Admitted, ServerPipeline};
pub use self::respond::{FromHyper, Respond, RespondLayer};
pub(crate) use self::rules::OutlivesCaller;
pub use self::rules::Server;
pub(crate) use self::serving::HeldPermits;
