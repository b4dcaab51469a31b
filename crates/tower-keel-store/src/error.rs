//! The error of a store operation.

use std::error::Error;
use std::fmt;

/// Why a store operation failed. It is logged, and never sent to a client.
#[derive(Debug)]
#[non_exhaustive]
pub enum StoreError {
    /// The store, or the scope's quota, has no capacity for another record. Nothing was written.
    Full,
    /// Any other failure. The write may or may not have happened.
    Failed(Box<dyn Error + Send + Sync>),
}

impl StoreError {
    /// Creates a [`Failed`](Self::Failed) with `cause`.
    pub fn failed(cause: impl Into<Box<dyn Error + Send + Sync>>) -> Self {
        Self::Failed(cause.into())
    }
}

impl fmt::Display for StoreError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full => f.write_str("the idempotency store is full"),
            Self::Failed(cause) => write!(f, "the idempotency store failed: {cause}"),
        }
    }
}

impl Error for StoreError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Full => None,
            Self::Failed(cause) => Some(cause.as_ref()),
        }
    }
}
