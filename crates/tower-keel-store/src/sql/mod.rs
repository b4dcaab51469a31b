//! The stores on SQL databases.
//!
//! Operations wait in a `queue`, from which a worker sends all that are pending as one `batch`.
//! Concurrent requests thus share a round trip and a commit, and a single request is not delayed.

mod batch;
mod dialect;
#[cfg(feature = "axum")]
mod extract;
mod fair_semaphore;
#[cfg(feature = "postgres")]
mod postgres;
mod queue;
mod session;
#[cfg(feature = "sqlite")]
mod sqlite;
mod store;
mod transaction;

#[cfg(feature = "postgres")]
pub use self::postgres::PostgresStore;
#[cfg(feature = "sqlite")]
pub use self::sqlite::SqliteStore;
pub use self::store::SqlStore;
pub use self::transaction::Transaction;
