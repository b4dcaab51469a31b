//! The other layers, on calls that do not need them to act.

use std::time::Duration;

use http::Method;
use tower::Layer;
use tower_keel::{Error, FallbackLayer, HedgeLayer, IdempotencyKeyLayer, RateLimitLayer};
use tower_resilience::ratelimiter::RateLimiterLayer;

use super::presets::typical_request;
use super::stub::Stub;
use super::suite::Suite;
use super::work::{calls, calls_with};
use super::{KEEL, NONE, TIMEOUT, TOWER};
use crate::failure::Failure;
use crate::peers::resilience;
use crate::peers::seatbelt::{self, Seatbelt};

const STUB: Stub = Stub::Pending;

pub fn add(suite: &mut Suite) {
    add_hedges(suite);
    add_rate_limits(suite);
    add_fallbacks(suite);
    add_key_stamping(suite);
}

fn add_hedges(suite: &mut Suite) {
    let ours = || HedgeLayer::reads(|_: &u64| true, TIMEOUT);
    suite.add("hedge", KEEL, || calls(ours().layer(STUB)));
    suite.add("hedge", seatbelt::NAME, || calls(Seatbelt::start().hedge(TIMEOUT).layer(STUB)));
    suite.add("hedge", resilience::NAME, || {
        calls(tower_resilience::hedge::HedgeLayer::new(TIMEOUT).layer(STUB))
    });
    suite.add("hedge-percentile", KEEL, || {
        calls(ours().at_percentile(0.95).expect("a percentile between 0 and 1").layer(STUB))
    });
}

fn add_rate_limits(suite: &mut Suite) {
    const RATE: u32 = 1_000_000_000;
    const SECOND: Duration = Duration::from_secs(1);
    suite.add("rate-limit", KEEL, || {
        calls(RateLimitLayer::new(RATE, SECOND).expect("a rate above zero").layer(STUB))
    });
    // tower's cannot be cloned, so it shares nothing.
    suite.add("rate-limit", TOWER, || {
        calls(tower::limit::RateLimitLayer::new(RATE.into(), SECOND).layer(STUB))
    });
    suite.add("rate-limit", resilience::NAME, || {
        let limit = RateLimiterLayer::per_second(RATE as usize).build();
        calls(limit.expect("a rate above zero").layer(STUB))
    });
}

fn add_fallbacks(suite: &mut Suite) {
    suite.add("fallback", KEEL, || {
        let respond = |(), _| std::future::ready(Ok(0_u64));
        calls(FallbackLayer::when(|_: &Error| true, |_: &u64| (), respond).layer(STUB))
    });
    suite.add("fallback", seatbelt::NAME, || calls(Seatbelt::start().fallback(|| 0).layer(STUB)));
    suite.add("fallback", resilience::NAME, || {
        calls(tower_resilience::fallback::FallbackLayer::<u64, u64, Failure>::value(0).layer(STUB))
    });
}

fn add_key_stamping(suite: &mut Suite) {
    let mut request = typical_request();
    *request.method_mut() = Method::POST;
    let post = move || request.clone();
    suite.add("key-stamping", NONE, || calls_with(STUB, post.clone()));
    suite.add("key-stamping", KEEL, || calls_with(IdempotencyKeyLayer::http().layer(STUB), post));
}
