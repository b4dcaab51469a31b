//! Idempotency keys across replicas, the gRPC preset's own channel, and bearer tokens.

mod addressing;
mod keys;
mod pings;
mod tls;
mod tokens;
