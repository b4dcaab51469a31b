//! The rate limiter: the generic cell rate algorithm (GCRA), capped by a sliding window.

mod gcra;
mod settings;

pub use self::gcra::Gcra;
pub use self::settings::RateLimitSettings;
