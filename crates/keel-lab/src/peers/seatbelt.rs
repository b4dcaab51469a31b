//! seatbelt's layers. Only what they require is set.

use std::time::Duration;

use seatbelt::breaker::{Breaker, BreakerLayer};
use seatbelt::fallback::{Fallback, FallbackLayer};
use seatbelt::hedging::{Hedging, HedgingLayer};
use seatbelt::retry::{Retry, RetryLayer};
use seatbelt::timeout::{Timeout, TimeoutLayer};
use seatbelt::{RecoveryInfo, ResilienceContext};
use tick::Clock;

use crate::failure::Failure;

pub const NAME: &str = "seatbelt";

type Outcome<Res> = Result<Res, Failure>;

/// Makes layers that share one clock.
pub struct Seatbelt<Req, Res>(ResilienceContext<Req, Outcome<Res>>);

/// Retry, breaker and timeout. seatbelt has no bulkhead or budget.
pub type Stack<Req, Res> = (
    RetryLayer<Req, Outcome<Res>>,
    BreakerLayer<Req, Outcome<Res>>,
    TimeoutLayer<Req, Outcome<Res>>,
);

impl<Req: Clone + Send + 'static, Res: Send + 'static> Seatbelt<Req, Res> {
    /// Starts the clock on the current runtime.
    pub fn start() -> Self {
        Self(ResilienceContext::new(Clock::new_tokio()))
    }

    pub fn stack(&self, attempt_timeout: Duration) -> Stack<Req, Res> {
        (self.retry(), self.breaker(), self.timeout(attempt_timeout))
    }

    pub fn retry(&self) -> RetryLayer<Req, Outcome<Res>> {
        Retry::layer("retry", &self.0)
            .clone_input()
            .recovery_with(|outcome, _| classify_outcome(outcome))
    }

    pub fn breaker(&self) -> BreakerLayer<Req, Outcome<Res>> {
        Breaker::layer("breaker", &self.0)
            .recovery_with(|outcome, _| classify_outcome(outcome))
            .rejected_input_error(|_, _| Failure::Refused)
    }

    pub fn timeout(&self, limit: Duration) -> TimeoutLayer<Req, Outcome<Res>> {
        Timeout::layer("timeout", &self.0).timeout(limit).timeout_error(|_| Failure::Timeout)
    }

    pub fn hedge(&self, delay: Duration) -> HedgingLayer<Req, Outcome<Res>> {
        Hedging::layer("hedge", &self.0)
            .clone_input()
            .recovery_with(|outcome, _| classify_outcome(outcome))
            .hedging_delay(delay)
    }

    pub fn fallback(&self, create_response: fn() -> Res) -> FallbackLayer<Req, Outcome<Res>> {
        Fallback::layer("fallback", &self.0)
            .should_fallback(Result::is_err)
            .fallback(move |_, _| Ok(create_response()))
    }
}

fn classify_outcome<Res>(outcome: &Outcome<Res>) -> RecoveryInfo {
    match outcome {
        Ok(_) | Err(Failure::Refused) => RecoveryInfo::never(),
        Err(Failure::Backend | Failure::Timeout) => RecoveryInfo::retry(),
    }
}
