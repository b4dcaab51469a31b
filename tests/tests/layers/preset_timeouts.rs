//! A preset's timeouts do not cancel a call that could have succeeded.

use std::time::Duration;

use axum::body::Body;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use keel_tests::messages::{
    HttpBackend, RequestExt, data, frames, get, request, response, scripted_backend, text,
};
use keel_tests::{Backend, call, measure_duration, ms};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_keel::{BudgetSettings, CallOptions, Deadline, ErrorKind, Keel, Limit, RetrySettings};

use crate::error_kind;

const SECOND: Duration = ms(1000);

/// Reads the request, and responds after `seconds`.
fn delayed_backend(seconds: u32) -> HttpBackend {
    Backend::new(move |_, request: Request<Body>| async move {
        request.collect().await?;
        sleep(SECOND * seconds).await;
        Ok(response("200"))
    })
}

fn steady_body(seconds: usize) -> Body {
    frames(1000, (0..seconds).map(|_| data("x")))
}

#[tokio::test(start_paused = true)]
async fn final_attempt_gets_full_deadline() {
    let keel = || Keel::http().deadline(SECOND * 120);
    for (keel, method) in [
        (keel(), "POST"),
        (keel().retry(RetrySettings::default().attempts(1)), "GET"),
        (keel().budget(BudgetSettings::default().reserve(0)), "GET"),
    ] {
        let (result, duration) = measure_duration(
            keel.build().unwrap().layer(delayed_backend(119)).oneshot(request(method, "/")),
        )
        .await;
        assert!(result.is_ok() && duration == SECOND * 119);
    }
}

#[tokio::test(start_paused = true)]
async fn hung_read_hedged_without_breaker_failure() {
    for deadline in [24, 120] {
        let keel = Keel::http().deadline(SECOND * deadline).build().unwrap();
        let client = keel.layer(scripted_backend(["hang", "200"]).0);
        let (result, duration) = measure_duration(client.oneshot(get())).await;
        assert!(result.is_ok() && duration == SECOND * deadline / 2, "{duration:?}");
        assert_eq!(keel.handle().breaker().counts().failed, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_backend_does_not_open_breaker() {
    let keel = Keel::http().build().unwrap();
    let client = keel.layer(delayed_backend(12));
    let results = join_all((0..200).map(|_| call(&client, get()))).await;
    assert!(results.iter().all(Result::is_ok));
    assert_eq!(keel.handle().breaker().counts().failed, 0);
}

#[tokio::test(start_paused = true)]
async fn no_attempt_timeout_when_breaker_blocks_retry() {
    let keel = Keel::http().breaker(crate::opens_after(1)).build().unwrap();
    keel.layer(scripted_backend(["503"]).0).oneshot(request("GET", "/")).await.unwrap_err();
    sleep(SECOND * 2).await;
    let probe = keel.layer(delayed_backend(12)).oneshot(request("GET", "/"));
    assert_eq!(measure_duration(probe).await.1, SECOND * 12);

    let slow = tokio::spawn(keel.layer(delayed_backend(12)).oneshot(request("GET", "/")));
    sleep(SECOND).await;
    keel.handle().breaker().force_open();
    slow.await.unwrap().unwrap();
}

#[tokio::test(start_paused = true)]
async fn default_deadline_without_attempt_timeout() {
    let unlimited = get().with(CallOptions::new().attempt_timeout(Duration::MAX));
    let client = Keel::http().build().unwrap().layer(delayed_backend(3600));
    assert_eq!(measure_duration(client.oneshot(unlimited)).await.1, SECOND * 30);
}

#[tokio::test(start_paused = true)]
async fn plain_conflict_backoff() {
    let completion_time = tokio::time::Instant::now() + SECOND * 14;
    let backend = Backend::new(move |call_index, _: Request<Body>| async move {
        if call_index == 0 {
            std::future::pending::<()>().await;
        }
        Ok(response(if completion_time.elapsed().is_zero() { "409" } else { "201" }))
    });
    let client = Keel::http()
        .attempt_timeout(SECOND * 10)
        .idempotency_keys()
        .build()
        .unwrap()
        .layer(backend);
    assert_eq!(client.oneshot(request("POST", "/")).await.unwrap().status(), 201);
}

#[tokio::test(start_paused = true)]
async fn only_preset_deadline_expiry_is_failure() {
    let late_retry = RetrySettings::default().fixed_wait(ms(1500));
    for (callers, failures) in [(Duration::MAX, 2), (ms(1900), 1)] {
        let keel = Keel::http().deadline(ms(2000)).retry(late_retry.clone()).build().unwrap();
        let client = keel.layer(scripted_backend(["503", "hang"]).0);
        let result = Deadline::after(callers).scope(client.oneshot(get())).await;
        assert_eq!(error_kind(result), ErrorKind::Timeout(Limit::Deadline));
        assert_eq!(keel.handle().breaker().counts().failed, failures);
    }
}

#[tokio::test(start_paused = true)]
async fn progressing_transfer_not_timed_out() {
    for buffered in [0, 1024] {
        let keel = Keel::http().buffered(buffered).build().unwrap();
        let download = Backend::new(async |_, _: Request<Body>| Ok(Response::new(steady_body(25))));
        assert_eq!(text(call(&keel.layer(download.clone()), get()).await.unwrap()).await.len(), 25);
        let upload = delayed_backend(3);
        keel.layer(upload.clone())
            .oneshot(request("PUT", "/").map(|_| steady_body(25)))
            .await
            .unwrap();
        assert_eq!((download.call_count(), upload.call_count()), (1, 1));
    }
}

#[tokio::test(start_paused = true)]
async fn large_body_extends_timeout() {
    let backend = Backend::new(async |_, _: Request<String>| {
        Ok((sleep(SECOND * 15).await, response("200")).1)
    });
    let upload = request("PUT", "/").map(|_| "x".repeat(1 << 20));
    Keel::http().build().unwrap().layer(backend.clone()).oneshot(upload).await.unwrap();
    assert_eq!(backend.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn streaming_timeouts_exclude_upload() {
    let upload =
        || request("POST", "/").map(|_| steady_body(100)).with(CallOptions::new().streaming());
    for (keel, limit) in [(Keel::http(), 30), (Keel::http().attempt_timeout(SECOND * 5), 5)] {
        let keel = keel.build().unwrap();
        keel.layer(delayed_backend(limit - 1)).oneshot(upload()).await.unwrap();
        let (result, duration) =
            measure_duration(keel.layer(delayed_backend(3600)).oneshot(upload())).await;
        assert!(
            result.unwrap_err().is_timeout() && duration == SECOND * (100 + limit),
            "{duration:?}"
        );
        let short_deadline = Deadline::after(SECOND * 50)
            .scope(measure_duration(keel.layer(delayed_backend(0)).oneshot(upload())));
        assert_eq!(short_deadline.await.1, SECOND * 50);
    }
}

#[tokio::test(start_paused = true)]
async fn longer_timeout_raises_only_default_deadline() {
    let long_timeout_request = || get().with(CallOptions::new().attempt_timeout(SECOND * 60));
    let unset = Keel::http().build().unwrap().layer(delayed_backend(50));
    assert_eq!(measure_duration(call(&unset, long_timeout_request())).await.1, SECOND * 50);
    let set = Keel::http().deadline(SECOND * 30).build().unwrap().layer(delayed_backend(50));
    assert_eq!(measure_duration(call(&set, long_timeout_request())).await.1, SECOND * 30);

    Keel::http()
        .attempt_timeout(SECOND * 60)
        .build()
        .unwrap()
        .layer(delayed_backend(50))
        .oneshot(get())
        .await
        .unwrap();
    let grpc = request("POST", "/a.B/C").with_header("grpc-timeout", "60S");
    Keel::grpc().build().unwrap().layer(delayed_backend(50)).oneshot(grpc).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn server_route_timeout_override() {
    let keel = Keel::server().route_timeout("/reports/{id}", SECOND * 120).build().unwrap();
    let server = keel.layer(delayed_backend(100));
    assert_eq!(call(&server, request("GET", "/reports/7?full")).await.unwrap().status(), 200);
    assert_eq!(call(&server, request("GET", "/orders/7")).await.unwrap().status(), 504);
    assert_eq!(keel.handle().explain().worst_case, SECOND * 120);
}

#[tokio::test(start_paused = true)]
async fn public_edge_ignores_caller_deadlines() {
    let proxy = Keel::http().build().unwrap().layer(delayed_backend(1));
    let server = Keel::server().ignore_deadline_headers().build().unwrap().layer(proxy);
    let short_deadline =
        get().with_header("x-envoy-expected-rq-timeout-ms", "5").with_header("grpc-timeout", "5m");
    assert_eq!(server.oneshot(short_deadline).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn in_progress_keyed_write_polled_without_cost() {
    const RUNNING: &str = "409; should-retry: true; retry-after: 1";
    let keel = Keel::http().idempotency_keys().build().unwrap();
    let backend = Backend::new(async |call_index, _: Request<Body>| {
        Ok(response(if call_index < 20 { RUNNING } else { "201" }))
    });
    let post = || request("POST", "http://backend.test/");
    let (created, duration) = measure_duration(keel.layer(backend).oneshot(post())).await;
    assert!(created.unwrap().status() == 201 && duration >= SECOND * 20);
    assert_eq!(keel.handle().snapshot().budgets[1].balance, Some(10.2));

    let (always_in_progress, request_log) = scripted_backend([RUNNING]);
    let (last, duration) = measure_duration(keel.layer(always_in_progress).oneshot(post())).await;
    assert!((SECOND * 29..SECOND * 30).contains(&duration));
    assert_eq!(
        last.unwrap().headers()["idempotency-key"],
        request_log.all()[0].header("idempotency-key").unwrap()
    );
}

#[tokio::test(start_paused = true)]
async fn conflict_after_keyed_timeout_retried_and_charged() {
    let keel = Keel::http().attempt_timeout(SECOND * 10).idempotency_keys().build().unwrap();
    let client = keel.layer(scripted_backend(["hang", "409", "201"]).0);
    assert_eq!(
        client.oneshot(request("POST", "http://backend.test/")).await.unwrap().status(),
        201
    );
    assert_eq!(keel.handle().snapshot().budgets[1].balance, Some(8.2));
}

#[tokio::test(start_paused = true)]
async fn key_readable_from_error_and_grpc_status() {
    let (backend, request_log) = scripted_backend(["hang"]);
    let http = Keel::http().idempotency_keys().build().unwrap().layer(backend.clone());
    let error = http.oneshot(request("POST", "/")).await.unwrap_err();
    assert_eq!(
        error.idempotency_key().unwrap(),
        request_log.all()[0].header("idempotency-key").unwrap()
    );

    let grpc = Keel::grpc().keyed(["/a.B/*"]).build().unwrap().layer(backend);
    let own_key = request("POST", "/a.B/C").with_header("idempotency-key", "mine");
    let error = tower_keel::Error::from(grpc.oneshot(own_key).await.unwrap_err());
    assert_eq!(error.idempotency_key(), Some("mine"));
}

#[tokio::test(start_paused = true)]
async fn slow_idempotent_write_awaited() {
    let client = Keel::http().build().unwrap().layer(delayed_backend(15));
    let (result, duration) = measure_duration(client.oneshot(request("PUT", "/"))).await;
    assert!(result.is_ok() && duration == SECOND * 15, "{duration:?}");
}

#[tokio::test(start_paused = true)]
async fn write_attempts_never_overlap() {
    let (backend, _) = scripted_backend(["hang"]);
    call(&Keel::http().build().unwrap().layer(backend.clone()), request("PUT", "/"))
        .await
        .unwrap_err();
    assert_eq!((backend.call_count(), backend.peak_in_flight()), (1, 1));
}
