//! The operations that every store implements.

use futures_util::future::BoxFuture;

use crate::error::StoreError;
use crate::outcome::Outcome;
use crate::record::{Claim, Record};

/// Storage for idempotency records.
///
/// Each method is atomic, also between processes that share the store, and measures time on the
/// store's clock. An expired record counts as absent, and no other record may be evicted. A claim
/// *holds* a record while the record has the claim's token and no outcome, whether or not its lease
/// has ended.
///
/// The caller applies [`Claim::timeout`] to each operation, and may cancel or repeat it.
pub trait Store: Send + Sync + 'static {
    /// Creates a record for `claim` unless one exists, and returns the current record.
    ///
    /// A new record's lease ends after [`Claim::lease`], and it expires [`Claim::retention`] after
    /// that. An existing record is not modified.
    fn claim(&self, claim: &Claim) -> impl Future<Output = Result<Record, StoreError>> + Send;

    /// If `claim` holds its record, sets the lease and the expiry as for a new record. Returns
    /// whether it did.
    fn renew(&self, claim: &Claim) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// If `claim` holds its record, adds `outcome`, to expire after [`Claim::retention`]. Returns
    /// whether it did.
    fn complete(
        &self,
        claim: &Claim,
        outcome: &Outcome,
    ) -> impl Future<Output = Result<bool, StoreError>> + Send;

    /// If `claim` holds its record, removes the record. Returns whether it did.
    fn release(&self, claim: &Claim) -> impl Future<Output = Result<bool, StoreError>> + Send;
}

/// A boxed store operation.
pub type StoreFuture<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

/// The dyn-compatible form of [`Store`], implemented for every store.
pub trait DynStore: Send + Sync {
    /// See [`Store::claim`].
    fn claim<'a>(&'a self, claim: &'a Claim) -> StoreFuture<'a, Record>;
    /// See [`Store::renew`].
    fn renew<'a>(&'a self, claim: &'a Claim) -> StoreFuture<'a, bool>;
    /// See [`Store::complete`].
    fn complete<'a>(&'a self, claim: &'a Claim, outcome: &'a Outcome) -> StoreFuture<'a, bool>;
    /// See [`Store::release`].
    fn release<'a>(&'a self, claim: &'a Claim) -> StoreFuture<'a, bool>;
}

impl<S: Store> DynStore for S {
    fn claim<'a>(&'a self, claim: &'a Claim) -> StoreFuture<'a, Record> {
        Box::pin(Store::claim(self, claim))
    }

    fn renew<'a>(&'a self, claim: &'a Claim) -> StoreFuture<'a, bool> {
        Box::pin(Store::renew(self, claim))
    }

    fn complete<'a>(&'a self, claim: &'a Claim, outcome: &'a Outcome) -> StoreFuture<'a, bool> {
        Box::pin(Store::complete(self, claim, outcome))
    }

    fn release<'a>(&'a self, claim: &'a Claim) -> StoreFuture<'a, bool> {
        Box::pin(Store::release(self, claim))
    }
}
