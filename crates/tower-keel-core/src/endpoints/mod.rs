//! Load balancing over replicas, with outlier detection.

pub mod health;
pub mod keys;
pub mod pool;
