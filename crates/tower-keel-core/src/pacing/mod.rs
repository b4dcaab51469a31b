//! Client-side throttling, for a backend that reports an exceeded quota.

mod hold;
mod pace;

pub use self::hold::RetryAfterHold;
pub use self::pace::AdaptiveRate;
