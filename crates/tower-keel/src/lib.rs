//! Tower middleware that keeps a service answering when what it calls is failing.
//!
//! [`Keel`] has a preset for HTTP clients, gRPC clients, any other async call, and servers:
//!
//! ```
//! # use std::time::Duration;
//! # use hyper_util::{client::legacy::{Client, connect::HttpConnector}, rt::TokioExecutor};
//! # let hyper_client: Client<HttpConnector, String> = Client::builder(TokioExecutor::new()).build_http();
//! use tower_keel::Keel;
//!
//! let client = Keel::http().deadline(Duration::from_secs(10)).build()?.layer(hyper_client);
//! # Ok::<(), tower_keel::SettingsError>(())
//! ```
//!
//! Each policy is also a single layer. These wrap any tower service, outermost first:
//!
//! ```
//! # use std::{io, time::Duration};
//! # let is_transient = |error: &io::Error| error.kind() == io::ErrorKind::ConnectionReset;
//! # let database = tower::service_fn(|_: &'static str| async { Ok::<u32, io::Error>(42) });
//! use tower_keel::{BulkheadLayer, CircuitBreakerLayer, RetryLayer, TimeoutLayer};
//!
//! let service = tower::ServiceBuilder::new()
//!     .layer(RetryLayer::when(is_transient).repeatable(|sql: &&str| sql.starts_with("SELECT")))
//!     .layer(CircuitBreakerLayer::when(is_transient))
//!     .layer(TimeoutLayer::call(Duration::from_secs(2)))
//!     .layer(BulkheadLayer::call(64))
//!     .service(database);
//! ```
//!
//! Every layer fails with the one [`Error`], in any order. A constructor says what its layer
//! wraps, `with` takes settings, `listen` a listener, and `handle` gives control while it runs.
//! Clones of a layer share its state and settings.
//!
//! # Features
//!
//! None is on by default.
//!
//! | Feature | Adds |
//! |---|---|
//! | `axum` | axum's body for retries and idempotency, and `?` on an [`Error`] in a handler |
//! | `tonic` | `Keel::grpc`, and `?` on an [`Error`] in a handler |
//! | `reqwest` | `HttpPreset::reqwest` |
//! | `reqwest-middleware` | `HttpPreset` as a middleware, for generated clients |
//! | `sqlite`, `postgres`, `redis` | durable idempotency stores |
//! | `serde` | settings from files, and snapshots as JSON |
//! | `tracing`, `metrics` | listeners in [`telemetry`], and with `tracing`, spans |

#[macro_use]
mod macros;

pub mod breaker;
pub mod bulkhead;
pub mod context;
pub mod endpoints;
pub mod fallback;
pub mod fault;
pub mod gate;
pub mod grpc;
pub mod hedge;
pub mod http;
pub mod idempotency;
pub mod observe;
pub mod pacing;
pub mod preset;
pub mod rate_limit;
#[cfg(feature = "reqwest")]
pub mod reqwest;
pub mod retry;
pub mod route;
pub mod rules;
pub mod telemetry;
pub mod time;
pub mod timeout;

mod code;
mod driver;
mod error;
mod key;
mod pipeline;
mod preset_settings;
mod problem;
mod random;
mod registry;
mod sync;

use tower_keel_core::settings;

#[doc(inline)]
pub use tower_keel_core::verdict;

pub use self::context::{Deadline, Priority, Scoped};
pub use self::error::{BoxError, Error, ErrorKind, Limit, Refusal};
pub use self::preset::Keel;
pub use self::random::seed_thread_rng;
pub use self::settings::SettingsError;
#[doc(no_inline)]
pub use self::{
    breaker::{BreakerSettings, CircuitBreakerLayer},
    bulkhead::{BulkheadLayer, BulkheadSettings},
    context::vouch,
    fallback::FallbackLayer,
    fault::{Fault, FaultLayer},
    hedge::HedgeLayer,
    http::{BearerToken, CallOptions, RespondLayer},
    idempotency::{IdempotencyKeyLayer, IdempotencyLayer, MemoryStore, Scope},
    observe::Health,
    preset::RouteSettings,
    rate_limit::{RateLimitLayer, RateLimitSettings},
    retry::{Budget, BudgetSettings, RetryLayer, RetrySettings},
    timeout::TimeoutLayer,
    verdict::Verdict,
};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
