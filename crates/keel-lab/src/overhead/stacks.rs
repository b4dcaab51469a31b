//! Retry with a budget, breaker, timeout and bulkhead, stacked.

use tower::Layer;
use tower_keel::{BulkheadLayer, CircuitBreakerLayer, RetryLayer, TimeoutLayer};

use super::stub::Stub;
use super::suite::{Setup, Suite};
use super::work::{Clones, Spawned, calls};
use super::{CONCURRENCY_LIMIT, KEEL, NONE, TIMEOUT};
use crate::peers::seatbelt::{self, Seatbelt};
use crate::peers::{Shareable, resilience, tower_recloser};

pub fn add(suite: &mut Suite) {
    add_subject(suite, NONE, |stub| stub);
    add_subject(suite, KEEL, |stub| {
        keel(CircuitBreakerLayer::call(), BulkheadLayer::call(CONCURRENCY_LIMIT), stub)
    });
    add_subject(suite, tower_recloser::NAME, |stub| {
        let retry = tower_recloser::budgeted_retry();
        let breaker = tower_recloser::default_breaker();
        let timeout = tower::timeout::TimeoutLayer::new(TIMEOUT);
        (retry, breaker, timeout, tower_recloser::bulkhead(CONCURRENCY_LIMIT)).layer(stub)
    });
    add_subject(suite, seatbelt::NAME, |stub| Seatbelt::start().stack(TIMEOUT).layer(stub));
    add_subject(suite, resilience::NAME, |stub| {
        let retry = resilience::budgeted_retry().build();
        let breaker = resilience::breaker();
        (retry, breaker, resilience::timeout(TIMEOUT), resilience::bulkhead(CONCURRENCY_LIMIT))
            .layer(stub)
    });
}

/// Our four layers, with every request safe to repeat, as it is for the peers.
pub fn keel(
    breaker: CircuitBreakerLayer,
    bulkhead: BulkheadLayer,
    stub: Stub,
) -> impl Shareable<u64> {
    let retry = RetryLayer::call().repeatable(|_: &u64| true);
    (retry, breaker, TimeoutLayer::call(TIMEOUT), bulkhead).layer(stub)
}

fn add_subject<S: Shareable<u64>>(suite: &mut Suite, subject: &'static str, stack: fn(Stub) -> S) {
    let pending = || calls(stack(Stub::Pending));
    suite.add("stack-ready", subject, || calls(stack(Stub::Ready)));
    suite.add("stack-pending", subject, pending);
    suite.add_setup("stack-contended", subject, || Setup {
        threads: vec![pending(); 2],
        bytes: None,
    });
    suite.add("stack-spawned", subject, || Spawned(pending()));
    suite.add("clone-stack", subject, || Clones(stack(Stub::Pending)));
}
