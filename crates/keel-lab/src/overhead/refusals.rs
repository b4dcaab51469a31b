//! Rejected calls. These should allocate nothing.

use std::time::Duration;

use http::Uri;
use tower::{Layer, Service};
use tower_keel::{BulkheadLayer, CircuitBreakerLayer, Keel, RateLimitLayer};

use super::stub::{Stub, get};
use super::suite::Suite;
use super::work::{calls, calls_with};
use super::{CONCURRENCY_LIMIT, KEEL, stacks};

pub fn add(suite: &mut Suite) {
    suite.add("refuse-breaker", KEEL, || calls(open_breaker().layer(Stub::Ready)).expect_failure());
    suite.add("refuse-bulkhead", KEEL, || {
        calls(BulkheadLayer::call(0).layer(Stub::Ready)).expect_failure()
    });
    suite.add("refuse-rate-limit", KEEL, || {
        let hourly = RateLimitLayer::new(1, Duration::from_secs(3_600)).expect("a rate above zero");
        let mut service = hourly.layer(Stub::Ready);
        let first_result = tokio::runtime::Handle::current().block_on(service.call(1_u64));
        first_result.expect("the first call is allowed");
        calls(service).expect_failure()
    });
    suite.add("refuse-stack-open", KEEL, || {
        calls(stacks::keel(open_breaker(), BulkheadLayer::call(CONCURRENCY_LIMIT), Stub::Ready))
            .expect_failure()
    });
    suite.add("refuse-stack-full", KEEL, || {
        calls(stacks::keel(CircuitBreakerLayer::call(), BulkheadLayer::call(0), Stub::Ready))
            .expect_failure()
    });
    suite.add("refuse-http-open", KEEL, || {
        let preset = Keel::http().build().expect("valid defaults");
        preset.handle().breaker().force_open();
        let uri = Uri::from_static("http://backend.test/");
        calls_with(preset.layer(Stub::Ready), move || get(uri.clone())).expect_failure()
    });
}

fn open_breaker() -> CircuitBreakerLayer {
    let breaker = CircuitBreakerLayer::call();
    breaker.handle().force_open();
    breaker
}
