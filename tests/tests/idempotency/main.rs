//! The server's idempotency layer and its stores, in one process. The tests that kill replicas and
//! servers are in `examples/tests/payments`.

mod support;

mod composition;
mod failures;
mod fairness;
mod fingerprints;
mod limits;
mod loopback;
mod memory;
mod replay;
mod validation;

#[cfg(feature = "stores")]
mod batches;
#[cfg(feature = "stores")]
mod deployments;
#[cfg(feature = "stores")]
mod proxy;
#[cfg(feature = "stores")]
mod record_formats;
#[cfg(feature = "stores")]
mod recovery;
#[cfg(feature = "stores")]
mod savepoints;
#[cfg(feature = "stores")]
#[path = "../../../examples/tests/payments/servers.rs"]
mod servers;
#[cfg(feature = "stores")]
mod stores;
#[cfg(feature = "stores")]
mod transactions;
