//! Idempotency records in memory, SQLite, PostgreSQL and Redis.
//!
//! Applications depend on [tower-keel](https://docs.rs/tower-keel), which re-exports what they need
//! in its `idempotency` module. This crate holds the [`Store`] trait, the record format, the stores
//! and their [`conformance`] suite.

pub mod conformance;
pub mod fair_share;

mod error;
mod memory;
mod outcome;
mod record;
#[cfg(feature = "redis")]
mod redis;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
mod sql;
mod store;
mod transactional;

pub use self::error::StoreError;
pub use self::memory::{MemoryLimits, MemoryStore};
pub use self::outcome::{DecodedOutcome, Outcome};
pub use self::record::{
    Claim, Fingerprint, FormatVersion, MAX_DURATION, Record, RecordId, ScopeId, Token,
};
#[cfg(feature = "redis")]
pub use self::redis::{RedisOptions, RedisStore};
#[cfg(feature = "postgres")]
pub use self::sql::PostgresStore;
#[cfg(feature = "sqlite")]
pub use self::sql::SqliteStore;
#[cfg(any(feature = "postgres", feature = "sqlite"))]
pub use self::sql::{SqlStore, Transaction};
pub use self::store::{DynStore, Store, StoreFuture};
pub use self::transactional::{TransactionGuard, TransactionalStore};
