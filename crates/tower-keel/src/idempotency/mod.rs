//! Idempotency keys, for clients and servers.
//!
//! On a client, [`IdempotencyKeyLayer`] gives each call a key. On a server, [`IdempotencyLayer`]
//! runs a handler at most once for each caller and key, with its records in a [`MemoryStore`], in a
//! [`store::Store`] of your own, or in the store of the `sqlite`, `postgres` or `redis` feature.

pub mod store;

#[cfg(feature = "axum")]
mod extract;
mod key;
mod scope;
mod server;
mod store_settings;

pub use crate::http::client::{IdempotencyKeyLayer, KeyStamp};
pub use key::RequestKey;
pub use scope::Scope;
pub use server::{
    Idempotency, IdempotencyBody, IdempotencyFuture, IdempotencyHandle, IdempotencyLayer,
    IdempotencySettings, Recovery,
};
pub use store_settings::MemorySettings;
#[cfg(feature = "redis")]
pub use store_settings::RedisSettings;
pub use tower_keel_store::MemoryStore;
#[cfg(feature = "postgres")]
pub use tower_keel_store::PostgresStore;
#[cfg(feature = "redis")]
pub use tower_keel_store::RedisStore;
#[cfg(feature = "sqlite")]
pub use tower_keel_store::SqliteStore;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use tower_keel_store::{SqlStore, Transaction};
