//! The layer that runs a handler at most once for a caller and key.
//!
//! A keyed request is buffered (`request`) and compared with its record (`decision`). If its key is
//! new, the handler runs (`handler`) and its result is recorded (`claim_guard`). `response` and
//! `rejection` build the responses that do not come from the handler.

mod body;
mod cancel;
mod claim_guard;
mod config;
mod decision;
mod fingerprint;
mod handler;
mod layer;
mod rejection;
mod request;
mod response;
mod service;
mod settings;
mod tracker;
mod uploads;

pub use self::body::IdempotencyBody;
pub use self::config::Recovery;
pub use self::layer::IdempotencyLayer;
pub use self::service::{Idempotency, IdempotencyFuture};
pub use self::settings::IdempotencySettings;
pub use self::tracker::IdempotencyHandle;
