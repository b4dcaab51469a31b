//! All layers share one classification of the response, including its body.

use std::collections::BTreeSet;
use std::io;

use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::future::join_all;
use futures_util::stream;
use http::{Request, Response};
use http_body_util::BodyExt;
use keel_tests::messages::{
    HttpBackend, RequestExt, data, endless_body, frames, get, request, response, scripted_backend,
    text, trailer,
};
use keel_tests::{Backend, Events, call, measure_duration, ms};
use tower::{Layer, ServiceExt, service_fn};
use tower_keel::breaker::BreakerState;
use tower_keel::grpc::code;
use tower_keel::preset::{ClientSettings, HttpPreset};
use tower_keel::retry::AttemptResult;
use tower_keel::telemetry::Event;
use tower_keel::{
    CallOptions, Error, ErrorKind, FallbackLayer, Keel, Limit, RateLimitLayer, Verdict,
};

use crate::{error_kind, opens_after};

fn truncated_body() -> Body {
    let reset = io::Error::from(io::ErrorKind::ConnectionReset);
    Body::from_stream(stream::iter([Ok(Bytes::from("half")), Err(reset)]))
}

fn stalled_body() -> Body {
    endless_body(3_600_000)
}

/// Returns 200 with each body in order, then repeats the last.
fn body_backend<const N: usize>(bodies: [fn() -> Body; N]) -> HttpBackend {
    Backend::new(move |call_index, _| {
        std::future::ready(Ok(Response::new(bodies[call_index.min(N - 1)]())))
    })
}

fn get_call_and_failure_counts(keel: &HttpPreset) -> (u64, u64) {
    let counts = keel.handle().breaker().counts();
    (counts.calls, counts.failed)
}

#[tokio::test(start_paused = true)]
async fn stalled_or_truncated_body_opens_breaker() {
    for body in [stalled_body, truncated_body] {
        let keel = Keel::http().build().unwrap();
        let client = keel.layer(body_backend([body]));
        let read = async |index: u64| {
            tokio::time::sleep(ms(20 * index)).await;
            call(&client, get()).await?.collect().await
        };
        assert!(join_all((0..100).map(read)).await.iter().all(Result::is_err));
        assert_eq!(keel.handle().breaker().state(), BreakerState::Open);
    }
}

#[tokio::test(start_paused = true)]
async fn dropped_body_not_a_failure() {
    let keel = Keel::http().build().unwrap();
    drop(keel.layer(body_backend([stalled_body])).oneshot(get()).await.unwrap());
    let mut waiting = keel.layer(body_backend([stalled_body])).oneshot(get()).await.unwrap();
    tokio::time::timeout(ms(2000), waiting.frame()).await.unwrap_err();
    drop(waiting);
    assert_eq!(get_call_and_failure_counts(&keel), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn stalled_body_cancelled_late_is_failure() {
    let keel = Keel::http().build().unwrap();
    let response = keel.layer(body_backend([stalled_body])).oneshot(get()).await.unwrap();
    tokio::time::timeout(ms(20_000), response.collect()).await.unwrap_err();
    assert_eq!(get_call_and_failure_counts(&keel), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn late_body_read_not_a_failure() {
    let keel = Keel::http().build().unwrap();
    let ready = body_backend([|| frames(0, [data("all "), data("of it")])]);
    let response = keel.layer(ready).oneshot(get()).await.unwrap();
    tokio::time::sleep(ms(31_000)).await;
    response.collect().await.unwrap_err();
    assert_eq!(get_call_and_failure_counts(&keel).1, 0);
}

#[tokio::test(start_paused = true)]
async fn buffering_keeps_failure_head_on_body_error() {
    let backend =
        Backend::new(async |_, _: Request<Body>| Ok(response("400").map(|_| truncated_body())));
    let client = Keel::http().buffered(1024).build().unwrap().layer(backend.clone());
    let response = client.oneshot(get()).await.unwrap();
    assert_eq!((response.status().as_u16(), backend.call_count()), (400, 1));
    assert!(response.collect().await.unwrap_err().find::<io::Error>().is_some());
}

#[tokio::test(start_paused = true)]
async fn in_progress_responses_excluded_from_window() {
    let keel = Keel::http().idempotency_keys().build().unwrap();
    let running = scripted_backend(["409; should-retry: true"]).0;
    keel.layer(running).oneshot(request("POST", "/")).await.unwrap();
    assert_eq!(get_call_and_failure_counts(&keel), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn long_stream_reports_outcome_early() {
    let (plain, streaming) = (CallOptions::new(), CallOptions::new().streaming());
    for (body, options) in
        [((|| endless_body(100)) as fn() -> Body, plain), (stalled_body, streaming)]
    {
        let keel = Keel::http().build().unwrap();
        let response = keel.layer(body_backend([body])).oneshot(get().with(options)).await.unwrap();
        let reader = tokio::spawn(response.collect());
        tokio::time::sleep(ms(1200)).await;
        assert_eq!((get_call_and_failure_counts(&keel), reader.is_finished()), ((1, 0), false));
    }
}

#[tokio::test(start_paused = true)]
async fn probe_body_error_keeps_breaker_open() {
    let keel = Keel::http().breaker(opens_after(1)).build().unwrap();
    for _ in 0..2 {
        keel.layer(body_backend([truncated_body]))
            .oneshot(get())
            .await
            .unwrap()
            .collect()
            .await
            .unwrap_err();
        assert_eq!(keel.handle().breaker().state(), BreakerState::Open);
        tokio::time::sleep(ms(1001)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn buffered_body_failure_retried() {
    let whole = || frames(1, [data("all "), data("of it"), trailer("checksum", "abc")]);
    let builder = || Keel::http().idle_timeout(ms(500));
    let for_all = builder().buffered(1024).build().unwrap();
    let for_one = (builder().build().unwrap(), CallOptions::new().buffered(1024));
    for (keel, options) in [(for_all, CallOptions::new()), for_one] {
        let client = keel.layer(body_backend([truncated_body, stalled_body, whole]));
        let body = client.oneshot(get().with(options)).await.unwrap().collect().await.unwrap();
        assert_eq!(body.trailers().unwrap()["checksum"], "abc");
        assert_eq!(
            (body.to_bytes(), get_call_and_failure_counts(&keel)),
            ("all of it".into(), (3, 2))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn buffering_write_size_and_idle_limits() {
    let keel = Keel::http().buffered(5).idle_timeout(ms(500)).build().unwrap();
    let error =
        keel.layer(body_backend([truncated_body])).oneshot(request("POST", "/")).await.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (1, true));

    let long = body_backend([|| frames(1, [data("four"), data(" and"), data(" more")])]);
    assert_eq!(text(keel.layer(long).oneshot(get()).await.unwrap()).await, "four and more");

    let (result, elapsed) =
        measure_duration(keel.layer(body_backend([stalled_body])).oneshot(request("POST", "/")))
            .await;
    assert_eq!((error_kind(result), elapsed), (ErrorKind::Timeout(Limit::Idle), ms(500)));
}

#[tokio::test(start_paused = true)]
async fn classifier_failure_in_200_applies_to_all_layers() {
    let (events, marker) = (Events::default(), Bytes::from("error"));
    let keel = Keel::http().buffered(1024).listen(events.listener()).judge(move |reply, ours| {
        if reply.body == Some(&marker) { Verdict::TRANSIENT.after(ms(2000)) } else { ours }
    });
    let keel = keel.build().unwrap();
    let client = keel.layer(body_backend([|| "error".into(), || "120".into()]));

    let (response, elapsed) = measure_duration(client.oneshot(get())).await;
    assert_eq!(text(response.unwrap()).await, "120");
    assert!(elapsed >= ms(2000) && get_call_and_failure_counts(&keel) == (2, 1));
    let verdicts = events.filter_map(|event| match event {
        Event::Attempted { attempt, .. } => match attempt.result {
            AttemptResult::Response { verdict, .. } => Some(verdict.as_str()),
            _ => None,
        },
        _ => None,
    });
    assert_eq!(verdicts, ["transient", "success"]);
}

#[tokio::test(start_paused = true)]
async fn classifier_receives_trailers_and_errors() {
    let keel = Keel::http().judge(|reply, ours| match reply.header("x-result") {
        Some("failed") if reply.status == Some(http::StatusCode::OK) => Verdict::TRANSIENT,
        _ if reply.error.is_some() => Verdict::Lasting,
        _ => ours,
    });
    let keel = keel.build().unwrap();
    let failing = body_backend([|| frames(1, [data("half"), trailer("x-result", "failed")])]);
    text(keel.layer(failing).oneshot(get()).await.unwrap()).await;
    let error = keel.layer(scripted_backend(["close"]).0).oneshot(get()).await.unwrap_err();
    assert_eq!((error.attempts(), get_call_and_failure_counts(&keel)), (1, (1, 1)));
}

#[tokio::test(start_paused = true)]
async fn classifier_not_executed_respects_retry_after() {
    let keel = Keel::http().judge(|reply, ours| match reply.header("x-reason") {
        Some("quota") => Verdict::THROTTLED.not_run(),
        _ => ours,
    });
    let (backend, _) = scripted_backend(["400; x-reason: quota; retry-after: 3", "503", "200"]);
    let (response, elapsed) =
        measure_duration(keel.build().unwrap().layer(backend).oneshot(request("POST", "/"))).await;
    assert!(response.unwrap().status() == 503 && elapsed >= ms(3000));
}

#[tokio::test(start_paused = true)]
async fn extra_statuses_and_codes_are_additive() {
    let settings: ClientSettings = toml::from_str("transient_statuses = [404]").unwrap();
    let updated = Keel::http().build().unwrap();
    updated.handle().update(settings.clone()).unwrap();
    let in_code = Keel::http().transient_statuses([404]).build().unwrap();
    for keel in [in_code, Keel::http().with(settings.clone()).build().unwrap(), updated] {
        let client = keel.layer(scripted_backend(["404", "503", "200"]).0);
        assert_eq!(client.oneshot(get()).await.unwrap().status(), 200);
    }

    let codes = [code::ABORTED, code::NOT_FOUND, code::INTERNAL];
    let file = r#"transient_codes = ["aborted", "NotFound", 13]"#;
    assert_eq!(toml::from_str::<ClientSettings>(file).unwrap().transient_codes.0, codes);
    let (channel, _) = scripted_backend(["200; grpc-status: 13", "200; grpc-status: 14", "200"]);
    let keel = Keel::grpc().transient_codes(codes).idempotent(["/a.B/*"]).build().unwrap();
    keel.layer(channel.clone()).oneshot(request("POST", "/a.B/C")).await.unwrap();
    assert_eq!(channel.call_count(), 3);

    let misspelt = toml::from_str::<ClientSettings>(r#"transient_codes = ["ABORT"]"#).unwrap_err();
    assert!(misspelt.to_string().contains("`ABORT` is not a gRPC code"), "{misspelt}");
    assert_eq!(
        Keel::http().transient_statuses([200]).build().unwrap_err().field(),
        "transient_statuses"
    );
}

#[tokio::test(start_paused = true)]
async fn retry_after_respected_with_jitter() {
    for reply in [
        "429; retry-after: 1.0",
        "503; retry-after-ms: 1000",
        "403; x-ratelimit-remaining: 0; x-ratelimit-reset: 1",
    ] {
        let keel = Keel::http().build().unwrap();
        let wait = async |_| {
            measure_duration(keel.layer(scripted_backend([reply, "200"]).0).oneshot(get())).await.1
        };
        let waits: BTreeSet<_> = join_all((0..10).map(wait)).await.into_iter().collect();
        assert!(waits.len() > 5 && waits.iter().all(|wait| (ms(1000)..=ms(1251)).contains(wait)));
    }
}

#[tokio::test(start_paused = true)]
async fn permanent_failure_skips_retry_and_breaker() {
    let (keel, (backend, _)) = (Keel::http().build().unwrap(), scripted_backend(["501"]));
    for _ in 0..100 {
        assert_eq!(keel.layer(backend.clone()).oneshot(get()).await.unwrap().status(), 501);
    }
    assert_eq!(backend.call_count(), 100);
}

#[tokio::test(start_paused = true)]
async fn upstream_404_maps_to_permanent_502() {
    for (upstream, attempts) in [(404, 1), (401, 1), (409, 1), (505, 1), (503, 3)] {
        let handler = Backend::new(move |_, _: Request<Body>| async move {
            let upstream = Response::builder().status(upstream).body("")?;
            let error = reqwest::Response::from(upstream).error_for_status().unwrap_err();
            Ok(Error::from(error).into_response())
        });
        let keel = Keel::http().build().unwrap();
        assert_eq!(keel.layer(handler.clone()).oneshot(get()).await.unwrap().status(), 502);
        assert_eq!(
            (handler.call_count(), get_call_and_failure_counts(&keel).1 > 0),
            (attempts, attempts > 1)
        );
    }
    let forwarded = tonic::Status::from(Error::from(tonic::Status::not_found("")));
    assert_eq!(forwarded.metadata().get("failure-kind").unwrap(), "lasting");
}

#[tokio::test(start_paused = true)]
async fn exhausted_marker_stops_only_5xx_retries() {
    for (own_response, retry_hint) in [("429; retry-after: 1", None), ("500", Some("false"))] {
        let optional = Keel::http().build().unwrap().layer(scripted_backend(["503"]).0);
        let handler = service_fn(move |_: Request<Body>| {
            let optional = call(&optional, get());
            async move { optional.await.map(|_| response(own_response)) }
        });
        let reply = Keel::server().build().unwrap().layer(handler).oneshot(get()).await.unwrap();
        for name in ["should-retry", "x-should-retry", "stripe-should-retry"] {
            assert_eq!(reply.headers().get(name).map(|value| value.to_str().unwrap()), retry_hint);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn per_minute_limit_and_exact_retry_after() {
    let limit = RateLimitLayer::new(10, ms(60_000)).unwrap();
    let server = (tower_keel::RespondLayer::new(), limit).layer(scripted_backend(["200"]).0);
    let mut responses = Vec::new();
    for _ in 0..120 {
        responses.push(call(&server, get()).await.unwrap());
        tokio::time::sleep(ms(500)).await;
    }
    assert_eq!(responses.iter().filter(|reply| reply.status() == 200).count(), 10);
    let last = responses[119].headers();
    assert_eq!((&last["retry-after-ms"], &last["retry-after"]), (&500.into(), &1.into()));
}

#[tokio::test(start_paused = true)]
async fn fallback_on_readiness_error() {
    let dead = tower::buffer::Buffer::pair(Backend::<(), u8>::new(async |_, ()| Ok(1)), 1).0;
    let fallback = FallbackLayer::when(|_| true, |(): &()| (), async |(), _| Ok(2));
    assert_eq!(fallback.layer(dead).oneshot(()).await.unwrap(), 2);
}

#[tokio::test(start_paused = true)]
async fn event_stream_bypasses_buffering() {
    let events = Backend::new(async |_, _: Request<Body>| {
        Ok(response("200; content-type: text/event-stream").map(|_| endless_body(1000)))
    });
    let client = Keel::http().buffered(1 << 20).build().unwrap().layer(events);
    let (result, elapsed) = measure_duration(call(&client, get())).await;
    assert_eq!((result.is_ok(), elapsed), (true, ms(0)));
}
