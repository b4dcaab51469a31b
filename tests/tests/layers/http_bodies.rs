use std::sync::{Arc, Mutex};

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use keel_tests::messages::{
    HttpBackend, RequestExt, RequestLog, data, endless_body, frames, get, request, response,
    scripted_backend, text, trailer,
};
use keel_tests::{Backend, call, measure_duration, ms};
use tower::{Layer, ServiceExt};
use tower_keel::http::Http;
use tower_keel::{
    BulkheadLayer, BulkheadSettings, CallOptions, ErrorKind, Keel, Limit, RetryLayer,
};

use crate::error_kind;

fn put(body: Body) -> Request<Body> {
    request("PUT", "/").map(|_| body)
}

fn streaming_backend(body: impl Fn() -> Body + Send + Sync + 'static) -> HttpBackend {
    Backend::new(move |_, _| std::future::ready(Ok(Response::new(body()))))
}

#[tokio::test(start_paused = true)]
async fn replay_limit_boundary() {
    for (length, attempts, status) in [(99, 2, 200), (100, 2, 200), (101, 1, 503)] {
        let (backend, request_log) = scripted_backend(["503", "200"]);
        let body = frames(1, [data(vec![1; 60]), data(vec![2; length - 60])]);
        let retry = RetryLayer::new(Http::default().replay_limit(100));
        assert_eq!(retry.layer(backend).oneshot(put(body)).await.unwrap().status(), status);
        assert_eq!(
            request_log.all().iter().map(|got| got.body.len()).collect::<Vec<_>>(),
            vec![length; attempts]
        );
        assert_eq!(retry.budget().balance(), Some(11.2 - attempts as f64));
    }
}

#[tokio::test(start_paused = true)]
async fn replay_complete_after_partial_read() {
    for frames_read in 0..=2 {
        let (request_log, retained) = (RequestLog::default(), Arc::new(Mutex::new(None)));
        let (reader, retained_bodies) = (request_log.clone(), retained.clone());
        let backend = Backend::new(move |call_index, mut request: Request<Body>| {
            let (reader, retained_bodies) = (reader.clone(), retained_bodies.clone());
            async move {
                if call_index > 0 {
                    return reader.read(request).await.map(|_| response("200"));
                }
                for _ in 0..frames_read {
                    request.frame().await;
                }
                *retained_bodies.lock().unwrap() = Some(request);
                Ok(response("503"))
            }
        });
        let body = frames(500, [data("ab"), data("cd")]);
        assert_eq!(
            RetryLayer::http().layer(backend).oneshot(put(body)).await.unwrap().status(),
            200
        );
        assert_eq!(request_log.all()[0].body, "abcd");
    }
}

#[tokio::test(start_paused = true)]
async fn failed_request_body_not_replayed() {
    let broken = futures_util::stream::iter([Ok("ab"), Err(std::io::Error::other("upload broke"))]);
    let backend = Backend::new(async |_, request: Request<Body>| {
        let _ = request.collect().await;
        Ok(response("503"))
    });
    RetryLayer::http()
        .layer(backend.clone())
        .oneshot(put(Body::from_stream(broken)))
        .await
        .unwrap();
    assert_eq!(backend.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn replay_is_zero_copy() {
    let (original, (backend, request_log)) =
        (Bytes::from(vec![7; 1 << 20]), scripted_backend(["503", "200"]));
    RetryLayer::http().layer(backend).oneshot(put(original.clone().into())).await.unwrap();
    assert_eq!(
        request_log.all().iter().map(|got| got.body.as_ptr()).collect::<Vec<_>>(),
        [original.as_ptr(); 2]
    );
}

#[tokio::test(start_paused = true)]
async fn wrappers_forward_all_frames() {
    let bodies: [fn() -> Vec<Frame<Bytes>>; 3] = [
        || vec![data("a"), data("b"), trailer("grpc-status", "0")],
        || vec![trailer("grpc-status", "0")],
        Vec::new,
    ];
    for sent in bodies {
        let wrappers = (
            Keel::server().build().unwrap(),
            Keel::grpc().build().unwrap(),
            Keel::http().build().unwrap(),
        );
        let mut body = wrappers
            .layer(streaming_backend(move || frames(1, sent())))
            .oneshot(get())
            .await
            .unwrap();
        let mut received = Vec::new();
        while let Some(frame) = body.frame().await {
            received.push(frame.unwrap());
        }
        assert_eq!(format!("{received:?}"), format!("{:?}", sent()));
    }
}

#[tokio::test(start_paused = true)]
async fn wrappers_forward_size_hint_and_end_stream() {
    for content in ["", "twelve bytes"] {
        let client = Keel::http().build().unwrap().layer(streaming_backend(move || content.into()));
        let body = client.oneshot(get()).await.unwrap().into_body();
        assert_eq!(
            (body.size_hint().exact(), body.is_end_stream()),
            (Some(content.len() as u64), content.is_empty())
        );
    }
}

#[tokio::test(start_paused = true)]
async fn discarded_response_releases_permit_before_backoff() {
    let backend = Backend::new(async |call_index, _: Request<Body>| {
        Ok(if call_index == 0 {
            response("503; retry-after: 1").map(|_| endless_body(1))
        } else {
            response("200")
        })
    });
    let bulkhead = BulkheadLayer::http(1);
    let call = tokio::spawn((RetryLayer::http(), &bulkhead).layer(backend).oneshot(get()));
    tokio::time::sleep(ms(500)).await;
    assert_eq!(bulkhead.handle().counts().in_flight, 0);
    assert_eq!(call.await.unwrap().unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn client_permit_held_until_body_ends() {
    let keel = Keel::http().bulkhead(BulkheadSettings::default().limit(1)).build().unwrap();
    let ending = keel.layer(streaming_backend(|| frames(1, [data("a"), trailer("x", "y")])));
    let stalled_client = keel.layer(streaming_backend(|| endless_body(3_600_000)));
    let is_full =
        async || call(&ending, get()).await.is_err_and(|e| e.kind() == ErrorKind::BulkheadFull);

    let mut ended = call(&ending, get()).await.unwrap();
    ended.frame().await;
    assert!(is_full().await);
    ended.frame().await;
    let mut failed = call(&stalled_client, get()).await.unwrap();
    failed.frame().await.unwrap().unwrap_err();
    let dropped = call(&stalled_client, get()).await.unwrap();
    assert!(is_full().await);
    drop(dropped);
    assert!(!is_full().await);
}

#[tokio::test(start_paused = true)]
async fn body_timeouts_and_streaming_idle_timeout() {
    let keel = Keel::http().attempt_timeout(ms(1000)).idle_timeout(ms(300)).build().unwrap();
    let read = async |interval, options: CallOptions| {
        let ticks = streaming_backend(move || frames(interval, (0..20).map(|_| data("tick"))));
        let response = keel.layer(ticks).oneshot(get().with(options)).await.unwrap();
        let (result, elapsed) = measure_duration(response.collect()).await;
        (result.err().map(|error| error.kind()), elapsed.as_millis())
    };
    let (plain, expired) = (CallOptions::new(), |limit| Some(ErrorKind::Timeout(limit)));

    assert_eq!(read(150, plain).await, (expired(Limit::Attempt), 1000));
    assert_eq!(read(150, plain.deadline(ms(700))).await, (expired(Limit::Deadline), 700));
    assert_eq!(read(400, plain).await, (expired(Limit::Idle), 300));
    assert_eq!(read(400, plain.streaming()).await, (expired(Limit::Idle), 300));
    assert_eq!(read(5000, plain.streaming().idle_timeout(ms(6000))).await, (None, 100_000));
}

#[tokio::test(start_paused = true)]
async fn ready_body_times_out_unless_complete() {
    let keel = Keel::http().attempt_timeout(ms(1000)).build().unwrap();
    let mut flood = keel.layer(streaming_backend(|| endless_body(0))).oneshot(get()).await.unwrap();
    let small = keel.layer(streaming_backend(|| "120".into())).oneshot(get()).await.unwrap();
    tokio::time::sleep(ms(2000)).await;
    assert_eq!(error_kind(flood.frame().await.unwrap()), ErrorKind::Timeout(Limit::Attempt));
    assert_eq!(text(small).await, "120");
}

#[tokio::test(start_paused = true)]
async fn server_open_stream_limit() {
    let keel =
        Keel::server().bulkhead(BulkheadSettings::default().limit(1).streams(2)).build().unwrap();
    let (events, page) = (
        keel.layer(streaming_backend(|| endless_body(1))),
        keel.layer(streaming_backend(|| "page".into())),
    );
    let mark = |mut response: http::Response<_>| {
        response
            .headers_mut()
            .insert("content-type", "Text/Event-Stream; charset=utf-8".parse().unwrap());
        response
    };
    let (of_unknown_length, events) = (
        events,
        keel.layer(tower::ServiceExt::map_response(streaming_backend(|| endless_body(1)), mark)),
    );
    let open = [call(&events, get()).await.unwrap(), call(&events, get()).await.unwrap()];

    assert_eq!(call(&events, get()).await.unwrap().status(), 503);
    assert_eq!(call(&page, get()).await.unwrap().status(), 200);
    // A compressed response also has no content length.
    assert_eq!(call(&of_unknown_length, get()).await.unwrap().status(), 200);
    // The response to a write is never discarded. It retains its permit instead.
    let written = call(&events, request("POST", "/")).await.unwrap();
    assert_eq!((written.status().as_u16(), keel.handle().snapshot().bulkhead.in_flight), (200, 1));

    drop((open, written));
    let load = keel.handle().snapshot().bulkhead;
    assert_eq!((load.in_flight, load.streams), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn upload_stall_ignored_and_response_stall_counted() {
    let keel =
        Keel::http().retry(tower_keel::RetrySettings::default().attempts(1)).build().unwrap();
    let client = keel.layer(scripted_backend(["hang"]).0);
    let failures = || keel.handle().breaker().counts().failed;

    call(&client, put(endless_body(3_600_000))).await.unwrap_err();
    tokio::time::timeout(ms(9000), call(&client, put(endless_body(3_600_000)))).await.unwrap_err();
    assert_eq!(failures(), 0);
    call(&client, put(frames(10, [data("all of it")]))).await.unwrap_err();
    assert_eq!(failures(), 1);
}

#[tokio::test(start_paused = true)]
async fn unreplayable_stream_not_retained() {
    let chunk = Bytes::from(vec![1; 10]);
    let echo =
        Backend::new(async |_, request: Request<Body>| Ok(Response::new(request.into_body())));
    let upload = put(frames(1, [data(chunk.clone()), data("more"), data("and more")]));
    let mut response = RetryLayer::http().layer(echo).oneshot(upload).await.unwrap();
    response.frame().await;
    response.frame().await;
    assert!(chunk.is_unique());
}

#[tokio::test(start_paused = true)]
async fn server_upload_timeout_not_a_failure() {
    let keel =
        Keel::http().retry(tower_keel::RetrySettings::default().attempts(1)).build().unwrap();
    let upload_timeout_backend = Backend::new(async |_, mut request: Request<Body>| {
        tokio::time::timeout(ms(100), request.frame()).await.unwrap_err();
        Ok(keel_tests::messages::response("408"))
    });
    assert_eq!(
        call(&keel.layer(upload_timeout_backend), put(endless_body(3_600_000)))
            .await
            .unwrap()
            .status(),
        408
    );
    assert_eq!(keel.handle().breaker().counts().failed, 0);
}
