//! Each core layer alone, beside the peers' same layer.

use tower::Layer;
use tower_keel::{BulkheadLayer, CircuitBreakerLayer, RetryLayer, TimeoutLayer};

use super::stub::Stub;
use super::suite::Suite;
use super::work::calls;
use super::{CONCURRENCY_LIMIT, KEEL, TIMEOUT, TOWER};
use crate::peers::seatbelt::{self, Seatbelt};
use crate::peers::{Shareable, resilience, tower_recloser};

pub fn add(suite: &mut Suite) {
    let mut timeout = LayerCases { suite, layer: "timeout" };
    timeout.add(KEEL, || TimeoutLayer::call(TIMEOUT));
    timeout.add(TOWER, || tower::timeout::TimeoutLayer::new(TIMEOUT));
    timeout.add(seatbelt::NAME, || Seatbelt::start().timeout(TIMEOUT));
    timeout.add(resilience::NAME, || resilience::timeout(TIMEOUT));

    let mut retry = LayerCases { suite, layer: "retry" };
    retry.add(KEEL, || RetryLayer::call().repeatable(|_: &u64| true));
    retry.add(TOWER, tower_recloser::budgeted_retry);
    retry.add(seatbelt::NAME, || Seatbelt::start().retry());
    retry.add(resilience::NAME, || resilience::budgeted_retry().build());

    let mut breaker = LayerCases { suite, layer: "breaker" };
    breaker.add(KEEL, CircuitBreakerLayer::call);
    breaker.add("recloser", tower_recloser::default_breaker);
    breaker.add(seatbelt::NAME, || Seatbelt::start().breaker());
    breaker.add(resilience::NAME, resilience::breaker);

    let mut bulkhead = LayerCases { suite, layer: "bulkhead" };
    bulkhead.add(KEEL, || BulkheadLayer::call(CONCURRENCY_LIMIT));
    bulkhead.add(TOWER, || tower_recloser::bulkhead(CONCURRENCY_LIMIT));
    bulkhead.add(resilience::NAME, || resilience::bulkhead(CONCURRENCY_LIMIT));
}

struct LayerCases<'a> {
    suite: &'a mut Suite,
    layer: &'static str,
}

impl LayerCases<'_> {
    fn add<L: Layer<Stub, Service: Shareable<u64>>>(
        &mut self,
        subject: &'static str,
        layer: impl Fn() -> L,
    ) {
        for (mode, stub) in [("ready", Stub::Ready), ("pending", Stub::Pending)] {
            let case = format!("layer-{}-{mode}", self.layer);
            self.suite.add(&case, subject, || calls(layer().layer(stub)));
        }
    }
}
