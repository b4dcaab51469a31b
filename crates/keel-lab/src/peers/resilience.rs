//! tower-resilience's layers, in the order of its guide to composition.

use std::time::Duration;

use tower_resilience::bulkhead::BulkheadLayer;
use tower_resilience::circuitbreaker::CircuitBreakerLayer;
use tower_resilience::retry::{RetryBudgetBuilder, RetryConfigBuilder, RetryLayer};
use tower_resilience::timelimiter::{FixedTimeout, TimeLimiterLayer};

pub const NAME: &str = "tower-resilience";

/// The guide's standard stack for a client, without the outer timeout, which the caller applies.
pub fn standard_stack<Req, Res, E>(
    attempt_timeout: Duration,
) -> (RetryLayer<Req, Res, E>, CircuitBreakerLayer, TimeLimiterLayer<FixedTimeout>) {
    (RetryLayer::exponential_backoff().build(), breaker(), timeout(attempt_timeout))
}

pub fn budgeted_retry<Req, Res, E>() -> RetryConfigBuilder<Req, Res, E> {
    let budget = RetryBudgetBuilder::new().token_bucket().build().expect("valid defaults");
    RetryLayer::exponential_backoff().budget(budget)
}

pub fn breaker() -> CircuitBreakerLayer {
    CircuitBreakerLayer::builder().build().expect("valid defaults")
}

pub fn timeout(limit: Duration) -> TimeLimiterLayer<FixedTimeout> {
    TimeLimiterLayer::builder().timeout_duration(limit).build()
}

pub fn bulkhead(limit: u32) -> BulkheadLayer {
    let builder = BulkheadLayer::builder().max_concurrent_calls(limit as usize);
    builder.reject_when_full().build().expect("a limit above zero")
}
