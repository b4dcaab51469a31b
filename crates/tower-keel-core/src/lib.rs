//! The policies of `tower-keel`, as state machines with no I/O.
//!
//! None reads a clock, takes a lock or wakes a task. Each takes the current
//! [`Timestamp`](time::Timestamp) as an argument, and a random number generator if it needs one.
//!
//! Depend on `tower-keel`. Only the items that it re-exports are stable.
#![expect(missing_docs, reason = "accessors that only `tower-keel` calls need no documentation")]

pub mod breaker;
pub mod endpoints;
pub mod health;
pub mod limiter;
pub mod pacing;
pub mod priority;
pub mod rate_limit;
pub mod retry;
pub mod settings;
pub mod sync;
pub mod time;
pub mod verdict;
pub mod wait_queue;

#[cfg(test)]
fn create_test_rng() -> rand::rngs::StdRng {
    rand::SeedableRng::seed_from_u64(7)
}
