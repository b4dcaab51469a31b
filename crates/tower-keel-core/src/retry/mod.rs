//! Retry and hedge policies: exponential backoff with full jitter, limited by a token bucket.

mod budget;
mod give_up;
pub mod latency;
pub mod plan;
mod settings;

pub use self::budget::{Balance, BudgetSettings};
pub use self::give_up::GiveUp;
pub use self::settings::RetrySettings;
