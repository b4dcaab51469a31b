//! Stores that commit a handler's writes and its outcome in one transaction.

use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Extensions;

use crate::outcome::Outcome;
use crate::record::Claim;
use crate::store::StoreFuture;

/// A store that can share a transaction with a handler: `PostgresStore` or `SqliteStore`.
pub trait TransactionalStore: Send + Sync {
    /// Waits for a permit, and begins a transaction that may last `max_duration`. Fails if it
    /// detects that `claim` no longer holds its record.
    fn begin<'a>(
        &'a self,
        claim: &'a Claim,
        max_duration: Duration,
    ) -> StoreFuture<'a, Box<dyn TransactionGuard>>;
}

/// An open transaction, which is rolled back on drop.
pub trait TransactionGuard: Send + Sync {
    /// Makes the transaction available to the handler through its request's `extensions`.
    fn attach(&self, extensions: &mut Extensions);

    /// Whether renewing the lease during the transaction would make the commit fail.
    fn conflicts_with_renewal(&self) -> bool;

    /// Resolves once the connection is presumed lost, since a handler's query on it would hang.
    fn wait_for_connection_loss(&self) -> BoxFuture<'static, ()>;

    /// Adds `outcome` and commits. Commits nothing unless `claim` still holds its record.
    fn commit<'a>(self: Box<Self>, claim: &'a Claim, outcome: &'a Outcome) -> StoreFuture<'a, ()>;
}
