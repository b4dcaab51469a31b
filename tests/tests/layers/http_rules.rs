use axum::body::Body;
use http::{Request, Response, Version};
use keel_tests::messages::{
    RequestExt, frames, get, request, response, scripted_backend, text, trailer,
};
use keel_tests::{Backend, call, measure_duration, ms};
use tokio::time::sleep;
use tower::{Layer, ServiceExt};
use tower_keel::breaker::BreakerState;
use tower_keel::http::{Attempts, Http};
use tower_keel::{
    CallOptions, CircuitBreakerLayer, Deadline, ErrorKind, Keel, Limit, RetryLayer, RetrySettings,
    TimeoutLayer, Verdict,
};

use crate::{error_kind, opens_after};

async fn count_attempts(request: Request<Body>, reply: &'static str) -> usize {
    let (backend, _) = scripted_backend([reply]);
    let _ = Keel::http().build().unwrap().layer(backend.clone()).oneshot(request).await;
    backend.call_count()
}

#[tokio::test(start_paused = true)]
async fn transient_statuses_retried_unless_server_forbids() {
    for reply in ["408", "429", "500", "502", "503", "504", "close"] {
        assert_eq!(count_attempts(get(), reply).await, 3, "{reply}");
    }
    assert_eq!(count_attempts(get(), "hang").await, 2, "the original and its hedge");
    for reply in
        ["200", "404", "409", "501", "503; should-retry: false", "500; idempotent-replayed: true"]
    {
        assert_eq!(count_attempts(get(), reply).await, 1, "{reply}");
    }
}

#[tokio::test(start_paused = true)]
async fn key_or_retry_hint_alone_does_not_retry_write() {
    for method in ["POST", "PATCH"] {
        let write = || request(method, "/");
        for reply in ["503", "hang", "close", "503; should-retry: true"] {
            assert_eq!(count_attempts(write().with_header("idempotency-key", "1"), reply).await, 1);
        }
        assert_eq!(
            count_attempts(write().with(CallOptions::new().repeatable(true)), "503").await,
            3
        );
    }
    assert_eq!(count_attempts(get().with(CallOptions::new().repeatable(false)), "503").await, 1);
    assert_eq!(count_attempts(get().with_header("should-retry", "false"), "503").await, 3);
}

#[tokio::test(start_paused = true)]
async fn keyed_write_retries_with_one_key() {
    let (backend, request_log) =
        scripted_backend(["503", "409; should-retry: true", "201", "503", "422", "409"]);
    let client = Keel::http().idempotency_keys().build().unwrap().layer(backend);
    assert_eq!(call(&client, request("POST", "/")).await.unwrap().status(), 201);
    let own_key = request("POST", "/").with_header("idempotency-key", "mine");
    assert_eq!(call(&client, own_key).await.unwrap().status(), 422);
    call(&client, request("POST", "/")).await.unwrap();
    call(&client, get()).await.unwrap();

    let received = request_log.all();
    let keys: Vec<_> = received.iter().map(|request| request.header("idempotency-key")).collect();
    assert_eq!(keys, [keys[0], keys[0], keys[0], Some("mine"), Some("mine"), keys[5], None]);
    assert!(keys[0] != keys[5] && keys[0].unwrap().len() == 38);
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_minimum_delay() {
    let retry = RetryLayer::http().with(RetrySettings::default().fixed_wait(ms(1500))).unwrap();
    for (reply, wait) in [
        ("429; retry-after: 2", 2000),
        ("503; retry-after: 0", 1500),
        ("503; retry-after: x", 1500),
    ] {
        assert_eq!(
            measure_duration(retry.layer(scripted_backend([reply, "200"]).0).oneshot(get()))
                .await
                .1,
            ms(wait)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn excessive_retry_after_returns_without_budget_cost() {
    for (deadline, max_wait) in [(30_000, 120_000), (120_000, 30_000)] {
        let keel = Keel::http()
            .deadline(ms(deadline))
            .retry(RetrySettings::default().max_wait(ms(max_wait)));
        let keel = keel.build().unwrap();
        let (response, elapsed) = measure_duration(
            keel.layer(scripted_backend(["429; retry-after: 60"]).0).oneshot(get()),
        )
        .await;
        assert_eq!(
            (text(response.unwrap()).await.as_str(), elapsed),
            ("429; retry-after: 60", ms(0))
        );
        assert_eq!(keel.handle().snapshot().budgets[1].balance, Some(10.2));
    }
}

#[tokio::test(start_paused = true)]
async fn exhaustion_returns_last_response_and_attempts() {
    let client = Keel::http()
        .build()
        .unwrap()
        .layer(scripted_backend(["close", "502", "503; x-last: yes"]).0);
    let response = client.oneshot(get()).await.unwrap();
    let attempts: Vec<_> =
        Attempts::of(response.extensions()).iter().map(ToString::to_string).collect();
    assert!(attempts[0].starts_with("attempt 1: the call failed after 0.0ns, waiting"));
    assert_eq!(attempts[2], "attempt 3: 503 after 0.0ns");
    assert_eq!(text(response).await, "503; x-last: yes");
}

#[tokio::test(start_paused = true)]
async fn first_success_attempt_record_is_opt_in() {
    for always_record in [false, true] {
        let retry =
            RetryLayer::http().with(RetrySettings::default().always_record(always_record)).unwrap();
        let response = retry.layer(scripted_backend(["200"]).0).oneshot(get()).await.unwrap();
        assert_eq!(Attempts::of(response.extensions()).len(), usize::from(always_record));
    }
}

#[tokio::test(start_paused = true)]
async fn rejected_retry_carries_last_status() {
    let client =
        Keel::http().breaker(opens_after(1)).build().unwrap().layer(scripted_backend(["502"]).0);
    let error = client.oneshot(get()).await.unwrap_err();
    assert_eq!(
        error.to_string(),
        "the circuit breaker is open (after 2 attempts, last status 502)"
    );
}

#[tokio::test(start_paused = true)]
async fn attempts_start_from_original_head() {
    let (backend, request_log) = scripted_backend(["503", "503", "200"]);
    let signing =
        backend.map_request(|request: Request<Body>| request.with_header("signature", "s"));
    let mut original = get().with_header("accept", "a").with_header("accept", "b").with(7u8);
    *original.version_mut() = Version::HTTP_2;
    RetryLayer::http().layer(signing).oneshot(original).await.unwrap();

    assert_eq!(request_log.all().len(), 3);
    for received in request_log.all() {
        let count = |name| received.head.headers.get_all(name).iter().count();
        assert_eq!((count("signature"), count("accept")), (1, 2));
        assert_eq!(
            (received.head.version, received.head.extensions.get()),
            (Version::HTTP_2, Some(&7u8))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn attempts_advertise_remaining_time() {
    let (backend, request_log) = scripted_backend(["503", "200"]);
    let slow = backend
        .and_then(async |response| Ok::<_, tower::BoxError>((sleep(ms(400)).await, response).1));
    let keel = Keel::http().deadline(ms(1000)).retry(RetrySettings::default().fixed_wait(ms(100)));
    keel.build().unwrap().layer(slow).oneshot(get()).await.unwrap();
    let received = request_log.all();
    let advertised: Vec<_> =
        received.iter().map(|r| r.header("x-envoy-expected-rq-timeout-ms").unwrap()).collect();
    assert_eq!(advertised, ["1000", "500"]);
}

#[tokio::test(start_paused = true)]
async fn per_request_timeouts() {
    let client = Keel::http().build().unwrap().layer(scripted_backend(["hang"]).0);
    let post = || request("POST", "/");
    for (request, limit, time) in [
        (post(), Limit::Deadline, 30_000),
        (post().with(CallOptions::new().attempt_timeout(ms(20_000))), Limit::Attempt, 20_000),
        (post().with(CallOptions::new().deadline(ms(70))), Limit::Deadline, 70),
        (post().with_header("x-envoy-expected-rq-timeout-ms", "80"), Limit::Deadline, 80),
        (get(), Limit::Deadline, 30_000),
    ] {
        let (result, elapsed) = measure_duration(call(&client, request)).await;
        assert_eq!((error_kind(result), elapsed), (ErrorKind::Timeout(limit), ms(time)));
    }
}

#[tokio::test(start_paused = true)]
async fn stalled_backend_opens_with_deadline_only() {
    let keel = Keel::http().deadline(ms(1000)).breaker(opens_after(1)).build().unwrap();
    let client = keel.layer(scripted_backend(["hang"]).0);
    assert_eq!(error_kind(call(&client, get()).await), ErrorKind::Timeout(Limit::Deadline));
    assert_eq!(error_kind(call(&client, get()).await), ErrorKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn stalled_backend_opens_with_equal_caller_timeout() {
    let keel = Keel::http().attempt_timeout(ms(1000)).breaker(opens_after(1)).build().unwrap();
    let server = Keel::server()
        .timeout(ms(1000))
        .build()
        .unwrap()
        .layer(keel.layer(scripted_backend(["hang"]).0));
    assert_eq!(call(&server, get()).await.unwrap().status(), 504);
    assert_eq!(call(&server, get()).await.unwrap().status(), 503);
}

#[tokio::test(start_paused = true)]
async fn preset_budgets_apply_without_breaker() {
    let (keel, (backend, _)) = (Keel::http().build().unwrap(), scripted_backend(["503"]));
    keel.handle().breaker().disable();
    for _ in 0..1000 {
        keel.layer(backend.clone()).oneshot(get()).await.unwrap();
    }
    assert_eq!(backend.call_count(), 1210);

    let keel = Keel::grpc().idempotent(["/pay.Payments/Get"]).build().unwrap();
    let (channel, _) = scripted_backend(["200; grpc-status: 14"]);
    keel.handle().breaker().disable();
    for _ in 0..1000 {
        keel.layer(channel.clone()).oneshot(request("POST", "/pay.Payments/Get")).await.unwrap();
    }
    assert_eq!(channel.call_count(), 1210);
}

#[tokio::test(start_paused = true)]
async fn breaker_counts_only_backend_faults() {
    for (reply, calls_and_failures) in [
        ("200", (1, 0)),
        ("404", (1, 0)),
        ("408", (1, 1)),
        ("500", (1, 1)),
        ("501", (0, 0)),
        ("close", (1, 1)),
        ("429", (0, 0)),
        ("500; idempotent-replayed: true", (0, 0)),
    ] {
        let breaker = CircuitBreakerLayer::http();
        let _ = breaker.layer(scripted_backend([reply]).0).oneshot(get()).await;
        let counts = breaker.handle().counts();
        assert_eq!((counts.calls, counts.failed), calls_and_failures, "{reply}");
    }
}

#[tokio::test(start_paused = true)]
async fn reported_short_deadline_not_a_failure() {
    let breaker = CircuitBreakerLayer::http().with(opens_after(1)).unwrap();
    let client = (&breaker, TimeoutLayer::http(ms(1000))).layer(scripted_backend(["504"]).0);
    Deadline::after(ms(5)).scope(call(&client, get())).await.unwrap();
    assert_eq!(breaker.handle().state(), BreakerState::Closed);
    call(&client, get()).await.unwrap();
    assert_eq!(breaker.handle().state(), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn grpc_status_classified_in_head_or_trailers() {
    for (status, failed) in [("14", 2), ("13", 2), ("0", 0), ("5", 0), ("3", 0)] {
        let breaker = CircuitBreakerLayer::grpc();
        let client = breaker.layer(Backend::new(move |call_index, _: Request<Body>| async move {
            Ok(match call_index {
                0 => Response::builder().header("grpc-status", status).body(Body::empty())?,
                _ => Response::new(frames(1, [trailer("grpc-status", status)])),
            })
        }));
        call(&client, get()).await.unwrap();
        let with_trailers = call(&client, get()).await.unwrap();
        assert_eq!(breaker.handle().counts().calls, 1);
        text(with_trailers).await;
        assert_eq!(
            (breaker.handle().counts().calls, breaker.handle().counts().failed),
            (2, failed),
            "{status}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn custom_rules_and_key() {
    let rules = Http::default().deadline_header(None).judge(|reply, _| match reply.status {
        Some(http::StatusCode::NOT_FOUND) => Verdict::TRANSIENT,
        _ => Verdict::Success,
    });
    let tenant = |head: tower_keel::http::Head<'_>| head.uri.path().to_owned();
    let keel = Keel::http().rules(rules).per_key(tenant).build().unwrap();
    let (backend, request_log) = scripted_backend(["404", "503", "200"]);
    let reply = keel.layer(backend).oneshot(request("GET", "/acme")).await.unwrap();
    assert_eq!(text(reply).await, "503");
    assert!(request_log.all()[0].head.headers.is_empty());
    assert_eq!(keel.handle().breaker().for_key("/acme").counts().calls, 2);
}

#[tokio::test(start_paused = true)]
async fn short_deadline_ignores_only_late_failures() {
    for (response_delay, failures) in [(135, 0), (10, 1)] {
        let breaker = CircuitBreakerLayer::http();
        let backend = Backend::new(move |_, _| async move {
            Ok((sleep(ms(response_delay)).await, response("500")).1)
        });
        let client = (&breaker, TimeoutLayer::http(ms(1000))).layer(backend);
        Deadline::after(ms(150)).scope(call(&client, get())).await.unwrap();
        assert_eq!(breaker.handle().counts().failed, failures);
    }
}

#[tokio::test(start_paused = true)]
async fn late_deadline_exceeded_respects_no_retry() {
    let late = "200; grpc-status: 4; grpc-retry-pushback-ms: -1";
    let backend =
        Backend::new(move |_, _| async move { Ok((sleep(ms(9500)).await, response(late)).1) });
    let client = Keel::grpc().build().unwrap().layer(backend.clone());
    assert_eq!(client.oneshot(get()).await.unwrap().headers()["grpc-status"], "4");
    assert_eq!(backend.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn not_sent_visible_outside_preset() {
    let keel = Keel::http().build().unwrap();
    keel.handle().breaker().for_key("http://Backend.test:80/").force_open();
    let client = (TimeoutLayer::call(ms(1000)), &keel).layer(scripted_backend(["200"]).0);
    assert!(!client.oneshot(get()).await.unwrap_err().may_have_run());
    assert_eq!(keel.handle().breaker().state(), BreakerState::ForcedOpen);
}

#[tokio::test(start_paused = true)]
async fn grpc_open_breaker_skips_channel_readiness() {
    let (keel, (channel, _)) = (Keel::grpc().build().unwrap(), scripted_backend(["200"]));
    channel.set_ready(false);
    keel.handle().breaker().force_open();
    let (result, elapsed) = measure_duration(keel.layer(channel).oneshot(get())).await;
    assert_eq!(
        (error_kind(result.map_err(tower_keel::Error::from)), elapsed),
        (ErrorKind::CircuitOpen, ms(0))
    );
}

#[tokio::test(start_paused = true)]
async fn server_500_retains_cause() {
    let server = Keel::server().build().unwrap().layer(scripted_backend(["close"]).0);
    let response = server.oneshot(get()).await.unwrap();
    let error = response.extensions().get::<std::sync::Arc<tower_keel::Error>>().unwrap();
    assert_eq!(response.status(), 500);
    assert!(format!("{error:#}").ends_with("the call failed: connection reset"), "{error:#}");
}
