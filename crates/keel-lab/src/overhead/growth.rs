//! Cost and memory as windows, origins and calls in flight grow.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;
use tokio::runtime::Handle;
use tower::{Layer, ServiceExt};
use tower_keel::breaker::Window;
use tower_keel::preset::{ClientSettings, HttpPreset};
use tower_keel::{
    BreakerSettings, BulkheadLayer, CircuitBreakerLayer, Keel, RetryLayer, TimeoutLayer,
};

use super::KEEL;
use super::stub::{Stub, get};
use super::suite::{Setup, Suite};
use super::work::{Work, calls, calls_with};
use crate::allocator;
use crate::failure::Failure;
use crate::peers::Shareable;

const SMALL_COUNT: u32 = 10;
const LARGE_COUNT: u32 = 100_000;
/// Long enough that the calls in flight outlast the run.
const HOUR: Duration = Duration::from_secs(3_600);

pub fn add(suite: &mut Suite) {
    for size in [SMALL_COUNT, 1_000, LARGE_COUNT] {
        suite.add(&format!("window-healthy-{size}"), KEEL, || {
            calls(breaker(size).layer(Stub::Pending))
        });
    }
    for size in [SMALL_COUNT, 1_000, LARGE_COUNT] {
        suite.add(&format!("window-failing-{size}"), KEEL, || with_some_failures(size));
    }
    for count in [SMALL_COUNT, LARGE_COUNT] {
        suite.add_setup(&format!("origins-{count}"), KEEL, || across_origins(count));
    }
    for count in [SMALL_COUNT, LARGE_COUNT] {
        suite.add_setup(&format!("in-flight-stack-{count}"), KEEL, || {
            let retry = RetryLayer::call().repeatable(|_: &u64| true);
            let timeout = TimeoutLayer::call(HOUR);
            let bulkhead = BulkheadLayer::call(2 * LARGE_COUNT);
            with_hung_calls(count, (retry, CircuitBreakerLayer::call(), timeout, bulkhead), 1)
        });
    }
    for count in [SMALL_COUNT, LARGE_COUNT] {
        suite.add_setup(&format!("in-flight-http-{count}"), KEEL, || {
            with_hung_calls(
                count,
                build_high_limit_preset(),
                get(Uri::from_static("http://backend.test/")),
            )
        });
    }
}

fn breaker(window: u32) -> CircuitBreakerLayer {
    let settings = BreakerSettings::default().window(Window::Calls(window));
    CircuitBreakerLayer::call().with(settings).expect("a window above zero")
}

/// One call in ten fails, so the breaker has to keep its window, and stays closed.
fn with_some_failures(window: u32) -> impl Work {
    let backend = tower::service_fn(|number: u64| {
        Stub::Pending.respond(if number.is_multiple_of(10) {
            Err(Failure::Backend)
        } else {
            Ok(())
        })
    });
    let service = breaker(window).layer(backend).map_result(|result| match result {
        Err(error) if error.is_refusal() => Err(error),
        _ => Ok(()),
    });
    let mut number = 0;
    calls_with(service, move || {
        number += 1;
        number
    })
}

/// Calls each origin in turn.
fn across_origins(count: u32) -> Setup<impl Work> {
    // The list is as long for few origins as for many, so that reading it costs both the same.
    let uri = |index| format!("http://host-{:06}.test/", index % count).parse().expect("a URI");
    let uris: Arc<[Uri]> = (0..LARGE_COUNT).map(uri).collect();
    let mut next = 0;
    let mut work = calls_with(build_high_limit_preset().layer(Stub::Pending), move || {
        next = (next + 1) % uris.len();
        get(uris[next].clone())
    });
    let bytes = measure_bytes_per_item(count, async {
        for _ in 0..count {
            work.run_once().await;
        }
    });
    Setup { threads: vec![work], bytes }
}

/// Calls through `layer` while it holds `count` other calls, each in a task of its own.
fn with_hung_calls<L, Req>(count: u32, layer: L, request: Req) -> Setup<impl Work>
where
    L: Layer<Stub, Service: Shareable<Req>>,
    Req: Clone + Send + 'static,
{
    let hung = layer.layer(Stub::Hung);
    let bytes = measure_bytes_per_item(count, async {
        for _ in 0..count {
            let (began, has_begun) = tokio::sync::oneshot::channel();
            let mut service = hung.clone();
            let request = request.clone();
            tokio::spawn(async move {
                assert!(service.ready().await.is_ok());
                let mut call = std::pin::pin!(tower::Service::call(&mut service, request));
                assert!(
                    std::future::poll_fn(|cx| call.as_mut().poll(cx).is_pending().into()).await
                );
                _ = began.send(());
                _ = call.await;
            });
            has_begun.await.expect("the call is admitted");
        }
    });
    Setup { threads: vec![calls_with(layer.layer(Stub::Pending), move || request.clone())], bytes }
}

/// The heap that `fill` leaves in use, for each of the `count` items that it creates.
fn measure_bytes_per_item(count: u32, fill: impl Future<Output = ()>) -> Option<usize> {
    let ((), usage) = allocator::count(|| Handle::current().block_on(fill));
    usize::try_from(usage.retained_bytes).ok().map(|bytes| bytes / count as usize)
}

/// The HTTP preset, with its bounds raised past what these cases need.
fn build_high_limit_preset() -> HttpPreset {
    let ClientSettings { budget, breaker, bulkhead, .. } = ClientSettings::default();
    let builder = Keel::http()
        .deadline(HOUR)
        .attempt_timeout(HOUR)
        .budget(budget.max_keys(2 * LARGE_COUNT))
        .breaker(breaker.max_keys(2 * LARGE_COUNT))
        .bulkhead(bulkhead.max_keys(2 * LARGE_COUNT).limit(2 * LARGE_COUNT));
    builder.build().expect("valid settings")
}
