//! The types that a custom store implements and uses.
//!
//! A store keeps one record for each [`RecordId`]: a [`Token`], the end of a lease, an expiry time
//! and, once the handler has finished, an [`Outcome`]. Tokens and outcomes are opaque bytes, which
//! only the layer interprets. Check an implementation with [`conformance::check`].

pub use tower_keel_store::{
    Claim, Outcome, Record, RecordId, ScopeId, Store, StoreError, Token, conformance,
};
