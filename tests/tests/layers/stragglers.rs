//! A straggler, a read that later reads have overtaken, is resent.

use std::time::Duration;

use axum::body::Body;
use http::{Request, Response};
use keel_tests::messages::{
    HttpBackend, RequestExt, data, frames, request, response, scripted_backend,
};
use keel_tests::{Backend, call, measure_duration, ms};
use tokio::time::sleep;
use tower::{Layer, Service};
use tower_keel::{CallOptions, HedgeLayer, Keel};

/// Delays the first request with a `takes` header by that many milliseconds, and others by 10 ms.
fn slow_once_backend() -> HttpBackend {
    let is_first = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(true));
    Backend::new(move |_, sent: Request<Body>| {
        let latency =
            sent.headers().get("takes").map(|value| value.to_str().unwrap().parse().unwrap());
        let latency = latency.filter(|_| is_first.swap(false, std::sync::atomic::Ordering::SeqCst));
        async move { Ok((sleep(ms(latency.unwrap_or(10))).await, response("200")).1) }
    })
}

/// Returns a slow request's latency among `others` fast requests, after 100 warm-up requests.
async fn measure_straggler_latency<S>(
    client: &S,
    sent: impl Fn() -> Request<Body>,
    others: usize,
) -> Duration
where
    S: Service<Request<Body>, Error: std::fmt::Debug> + Clone,
{
    let traffic = async |calls| {
        for _ in 0..calls {
            call(client, sent()).await.unwrap();
        }
    };
    traffic(100).await;
    tokio::join!(
        measure_duration(call(client, sent().with_header("takes", "5000"))),
        traffic(others)
    )
    .0
    .1
}

#[tokio::test(start_paused = true)]
async fn only_reads_resent() {
    let plain = CallOptions::new();
    for (method, options, is_resent) in [
        ("GET", plain, true),
        ("POST", plain.read(), true),
        ("GET", plain.repeatable(false), false),
        ("PUT", plain, false),
        ("POST", plain.repeatable(true), false),
        ("POST", plain.keyed(), false),
    ] {
        let client = Keel::http().build().unwrap().layer(slow_once_backend());
        let elapsed =
            measure_straggler_latency(&client, || request(method, "/").with(options), 50).await;
        assert_eq!(elapsed < ms(300), is_resent, "{method} {options:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn grpc_read_requires_listing() {
    for (keel, is_resent) in
        [(Keel::grpc().reads(["/a.B/*"]), true), (Keel::grpc().idempotent(["/a.B/*"]), false)]
    {
        let client = keel.build().unwrap().layer(slow_once_backend());
        assert_eq!(
            measure_straggler_latency(&client, || request("POST", "/a.B/C"), 50).await < ms(300),
            is_resent
        );
    }
}

#[tokio::test(start_paused = true)]
async fn read_not_resent_unless_overtaken() {
    let client = Keel::http().build().unwrap().layer(slow_once_backend());
    assert_eq!(measure_straggler_latency(&client, || request("GET", "/"), 10).await, ms(5000));
}

#[tokio::test(start_paused = true)]
async fn slow_attempt_runs_to_completion() {
    for (method, expected_count) in [("GET", 2), ("PUT", 1), ("POST", 1)] {
        let backend = Backend::new(async |_, _: Request<Body>| {
            sleep(ms(25_000)).await;
            Ok(response("200"))
        });
        let client = Keel::http().build().unwrap().layer(backend.clone());
        let (result, elapsed) = measure_duration(call(&client, request(method, "/"))).await;
        assert_eq!((result.unwrap().status().as_u16(), elapsed), (200, ms(25_000)), "{method}");
        assert_eq!(backend.call_count(), expected_count, "{method}");

        // The route's latency is now known, so the next read is not hedged.
        call(&client, request(method, "/")).await.unwrap();
        assert_eq!(backend.call_count(), expected_count + 1, "{method}");
    }
}

#[tokio::test(start_paused = true)]
async fn hung_read_hedged_at_half_deadline() {
    for deadline in [2000, 30_000] {
        let (backend, _) = scripted_backend(["hang", "200"]);
        let client = Keel::http().deadline(ms(deadline)).build().unwrap().layer(backend);
        let (result, elapsed) = measure_duration(call(&client, request("GET", "/"))).await;
        assert_eq!((result.unwrap().status().as_u16(), elapsed), (200, ms(deadline / 2)));
    }
}

#[tokio::test(start_paused = true)]
async fn hedge_delay_per_route() {
    let backend = Backend::new(async |_, sent: Request<Body>| {
        sleep(ms(if sent.uri().path() == "/report" { 500 } else { 10 })).await;
        Ok(response("200"))
    });
    let client = HedgeLayer::http(ms(1000)).at_percentile(0.9).unwrap().layer(backend.clone());
    for round in 0..2000 {
        call(&client, request("GET", if round % 20 == 0 { "/report" } else { "/" })).await.unwrap();
    }
    assert_eq!(backend.call_count(), 2000);
}

#[tokio::test(start_paused = true)]
async fn read_with_active_body_not_resent() {
    let backend = Backend::new(async |_, sent: Request<Body>| {
        let interval = if sent.headers().contains_key("takes") { 100 } else { 1 };
        Ok(Response::new(frames(interval, [(); 10].map(|()| data("x")))))
    });
    let client = Keel::http().buffered(1024).build().unwrap().layer(backend.clone());
    measure_straggler_latency(&client, || request("GET", "/"), 50).await;
    assert_eq!(backend.call_count(), 151);
}
