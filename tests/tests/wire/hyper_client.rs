use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use axum::Router;
use axum::body::Body;
use bytes::Bytes;
use h2::Reason;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Full};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::capture_connection;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keel_tests::loopback::{
    VERSIONS, Version, bind_refusing_socket, hyper_client, serve, serve_goaway, serve_stream_resets,
};
use keel_tests::messages::{
    RequestExt, data, endless_body, frames, request, scripted_backend, text, trailer,
};
use keel_tests::{Backend, call, measure_duration, ms, wait_until};
use tokio::net::TcpStream;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_keel::breaker::BreakerState;
use tower_keel::http::ReplayBody;
use tower_keel::{CallOptions, ErrorKind, Limit, RetryLayer};

use crate::{http_keel, serve_app};

#[tokio::test]
async fn full_body_client_in_spawned_task() {
    for version in VERSIONS {
        let (backend, request_log) = scripted_backend(["503", "close", "200"]);
        let request =
            Request::put(serve(&backend).await).body(Full::new(Bytes::from("order"))).unwrap();
        let mut client = http_keel().build().unwrap().layer(hyper_client(version));

        let task =
            tokio::spawn(async move { client.ready().await?.call(request).await?.collect().await });

        assert_eq!(task.await.unwrap().unwrap().to_bytes(), "200");
        assert_eq!(request_log.all().iter().filter(|got| got.body == "order").count(), 3);
    }
}

#[tokio::test]
async fn streaming_body_replayed_with_trailers() {
    for version in VERSIONS {
        let (backend, request_log) = scripted_backend(["503", "503", "200"]);
        let body =
            frames(1, [data("one "), data("two "), data("three"), trailer("checksum", "abc")]);
        let request = request("PUT", &serve(&backend).await).with_header("trailer", "checksum");
        let client = http_keel().build().unwrap().layer(hyper_client(version));

        assert_eq!(
            client.oneshot(request.map(|_| ReplayBody::new(body))).await.unwrap().status(),
            200
        );

        assert_eq!(request_log.all().len(), 3);
        for received in request_log.all() {
            assert_eq!(received.body, "one two three");
            assert_eq!(received.trailers.unwrap()["checksum"], "abc", "{version:?}");
        }
    }
}

#[tokio::test]
async fn axum_proxy_replay_limit() {
    for (length, attempts, status) in [(300_000, 2, 200), (5_000_000, 1, 503)] {
        let (backend, request_log) = scripted_backend(["503", "200"]);
        let upstream: Uri = serve(&backend).await.parse().unwrap();
        let client = http_keel().build().unwrap().layer(hyper_client(Version::Http1));
        let proxy = Router::new().fallback(async move |mut request: Request<Body>| {
            *request.uri_mut() = upstream;
            client.oneshot(request).await
        });
        let upload: Bytes = (0..length).map(|call_index: usize| (call_index % 251) as u8).collect();
        let request = request("PUT", &serve_app(proxy).await).map(|_| Body::from(upload.clone()));

        assert_eq!(hyper_client(Version::Http1).request(request).await.unwrap().status(), status);
        assert_eq!(
            request_log.all().iter().map(|got| got.body == upload).collect::<Vec<_>>(),
            vec![true; attempts]
        );
    }
}

#[tokio::test]
async fn close_after_request_retries_only_get() {
    for version in VERSIONS {
        for (method, attempts) in [("GET", 3), ("POST", 1)] {
            let (backend, _) = scripted_backend(["close"]);
            let client = http_keel().build().unwrap().layer(hyper_client(version));
            let error = client.oneshot(request(method, &serve(&backend).await)).await.unwrap_err();
            assert_eq!(
                (backend.call_count(), error.may_have_run()),
                (attempts, true),
                "{version:?} {method}"
            );
        }
    }
}

#[tokio::test]
async fn connection_refused_retries_post() {
    let (origin, _reserved) = bind_refusing_socket();
    for version in VERSIONS {
        let preset = http_keel()
            .build()
            .unwrap()
            .layer(hyper_client(version))
            .oneshot(request("POST", &origin));
        let isolated =
            RetryLayer::http().layer(hyper_client(version)).oneshot(request("POST", &origin));
        for error in [preset.await.unwrap_err(), isolated.await.unwrap_err()] {
            assert_eq!((error.attempts(), error.may_have_run()), (3, false));
            assert_eq!(error.find::<io::Error>().unwrap().kind(), io::ErrorKind::ConnectionRefused);
        }
    }
}

#[tokio::test]
async fn only_refused_stream_reset_retries_post() {
    for (reason, requests) in
        [(Reason::REFUSED_STREAM, 3), (Reason::CANCEL, 1), (Reason::INTERNAL_ERROR, 1)]
    {
        let (origin, request_counter) = serve_stream_resets(2, reason).await;
        let client = http_keel().build().unwrap().layer(hyper_client(Version::Http2));
        let post = request("POST", &origin);
        let result = tokio::spawn(async move { client.request(post).await }).await.unwrap();
        assert_eq!(
            (request_counter.count(), result.is_ok()),
            (requests, requests == 3),
            "{reason:?}"
        );
    }
}

#[tokio::test]
async fn goaway_retries_post_above_last_stream() {
    for reason in [Reason::NO_ERROR, Reason::INTERNAL_ERROR] {
        // The first two graceful closes do not count as attempts.
        let rejected = if reason == Reason::NO_ERROR { 5 } else { 3 };
        for (last_stream, requests) in [(0, rejected), (1, 1), (i32::MAX as u32, 1)] {
            let (origin, request_counter) = serve_goaway(last_stream, reason).await;
            let keel =
                http_keel().retry(crate::quick_retries().fixed_wait(ms(50))).build().unwrap();
            let error = keel
                .layer(hyper_client(Version::Http2))
                .oneshot(request("POST", &origin))
                .await
                .unwrap_err();
            assert_eq!(
                (request_counter.count(), error.may_have_run()),
                (requests, requests == 1),
                "{error:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn connect_timeout_named_and_retries_post() {
    let stalled = service_fn(|_: Uri| std::future::pending::<io::Result<TokioIo<TcpStream>>>());
    let client =
        http_keel().build().unwrap().layer(Client::builder(TokioExecutor::new()).build(stalled));
    for (options, limit, each) in [
        (CallOptions::new(), Limit::Connect, 2000),
        (CallOptions::new().connect_timeout(ms(300)), Limit::Connect, 300),
        (CallOptions::new().attempt_timeout(ms(100)), Limit::Attempt, 100),
    ] {
        let error =
            call(&client, request("POST", "http://127.0.0.1/").with(options)).await.unwrap_err();
        assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Timeout(limit), false));
        assert_eq!(
            error.history().iter().map(|attempt| attempt.took).collect::<Vec<_>>(),
            [ms(each); 3]
        );
    }
}

#[tokio::test]
async fn slow_response_not_a_connect_timeout() {
    let (backend, _) = scripted_backend(["hang"]);
    let origin = serve(&backend).await;
    let keel = http_keel().connect_timeout(ms(300)).attempt_timeout(ms(600)).build().unwrap();
    let hyper = hyper_client::<Body>(Version::Http1);

    let mut user_observed = request("POST", &origin);
    let connection = capture_connection(&mut user_observed);
    let inner = hyper.clone();
    let rebuilding = service_fn(move |old: Request<Body>| {
        inner.request(request("POST", &old.uri().to_string()))
    });
    let results = tokio::join!(
        keel.layer(hyper.clone()).oneshot(request("POST", &origin)),
        keel.layer(hyper).oneshot(user_observed),
        keel.layer(rebuilding).oneshot(request("POST", &origin)),
    );

    for error in <[_; 3]>::from(results).map(Result::unwrap_err) {
        assert_eq!((error.kind(), error.attempts()), (ErrorKind::Timeout(Limit::Attempt), 1));
    }
    assert!(connection.connection_metadata().is_some());
}

#[tokio::test]
async fn stalled_body_fails_and_closes_connection() {
    for version in VERSIONS {
        let streams = Arc::new(());
        let open = streams.clone();
        let backend = Backend::new(move |_, _| {
            let open = open.clone();
            let body = endless_body(60_000).map_frame(move |frame| (frame, &open).0);
            std::future::ready(Ok(Response::new(Body::new(body))))
        });
        let client = http_keel().idle_timeout(ms(50)).build().unwrap().layer(hyper_client(version));
        let mut response = client.oneshot(request("GET", &serve(&backend).await)).await.unwrap();

        let error = response.frame().await.unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout(Limit::Idle));
        wait_until("the server has dropped the stream", || Arc::strong_count(&streams) == 2).await;
    }
}

#[tokio::test]
async fn host_failures_isolated() {
    let ((dead, _reserved), live) =
        (bind_refusing_socket(), serve(&scripted_backend(["503", "200"]).0).await);
    let breaker =
        tower_keel::BreakerSettings::default().failures_in_a_row(10).fixed_open_wait(ms(60_000));
    let keel = http_keel().breaker(breaker).build().unwrap();
    let client = keel.layer(hyper_client(Version::Http1));
    for _ in 0..20 {
        call(&client, request("GET", &dead)).await.unwrap_err();
    }
    assert_eq!(keel.handle().breaker().for_key(dead).state(), BreakerState::Open);
    assert_eq!(text(call(&client, request("GET", &live)).await.unwrap()).await, "200");
}

#[tokio::test]
async fn caller_errors_not_retried_or_counted() {
    for version in VERSIONS {
        let origin = serve(&scripted_backend(["200"]).0).await;
        let keel = http_keel().build().unwrap();
        let client = keel.layer(hyper_client(version));
        let reads = AtomicUsize::new(0);
        let broken = frames(20, [data("a"), data("b")]).into_data_stream();
        let broken =
            futures_util::StreamExt::map(broken, move |chunk| match reads.fetch_add(1, SeqCst) {
                0 => Ok(chunk.unwrap()),
                _ => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
            });

        for request in
            [request("GET", "/no-host"), request("PUT", &origin).map(|_| Body::from_stream(broken))]
        {
            let (result, _) = measure_duration(call(&client, request)).await;
            assert_eq!(result.unwrap_err().attempts(), 1);
        }
        assert!(
            keel.handle().snapshot().breakers.iter().all(|breaker| breaker.calls == 0),
            "{version:?}"
        );
    }
}
