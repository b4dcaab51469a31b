//! A write runs at most once, and an executed write is never reported as unsent.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use bytes::Bytes;
use h2::Reason;
use http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keel_tests::loopback::{
    Version, bind_refusing_socket, hyper_client, listen, serve, serve_goaway, serve_stream_resets,
};
use keel_tests::messages::{HttpBackend, request, scripted_backend};
use keel_tests::{Backend, MockAction, call, ms};
use tonic::Code;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http::trace::TraceLayer;
use tower_keel::context::Vouched;
use tower_keel::preset::HttpPreset;
use tower_keel::{
    CircuitBreakerLayer, Error, IdempotencyKeyLayer, Keel, RateLimitLayer, RetryLayer,
    TimeoutLayer, vouch,
};

use crate::{
    PaymentsClient, channel, grpc_keel, http_keel, order, payments, quick_retries, replaced_by,
    serve_till,
};

fn keel() -> HttpPreset {
    http_keel().build().unwrap()
}

async fn redirect_backend(status: u16, location: String) -> (String, HttpBackend) {
    let backend = Backend::new(move |_, _| {
        let response = Response::builder().status(status).header("location", &location);
        async { Ok(response.body(Body::empty())?) }
    });
    (serve(&backend).await, backend)
}

/// A caller-supplied reqwest client, whose redirects the preset cannot observe.
fn external_reqwest()
-> impl Service<Request<String>, Response = Response<reqwest::Body>, Error = BoxError> + Clone {
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    service_fn(move |request: Request<String>| {
        let client = client.clone();
        async move { Ok(client.execute(request.try_into()?).await?.into()) }
    })
}

fn keel_reqwest(keel: &HttpPreset) -> tower_keel::reqwest::Client {
    keel.reqwest(reqwest::Client::builder().no_proxy(), Default::default()).unwrap()
}

#[tokio::test]
async fn goaway_proof_requires_observed_body_read() {
    let (origin, request_counter) = serve_goaway(0, Reason::NO_ERROR).await;
    let post = Request::post(&origin).body(Full::new(Bytes::from("order"))).unwrap();
    let error = keel().layer(hyper_client(Version::Http2)).oneshot(post).await.unwrap_err();
    assert_eq!((request_counter.count(), error.may_have_run()), (1, true));
}

#[tokio::test]
async fn redirect_to_closed_port_may_have_run() {
    let (dead, _reserved) = bind_refusing_socket();
    let (origin, backend) = redirect_backend(303, dead).await;
    let hyper = || hyper_client::<Body>(Version::Http1);
    let follow = FollowRedirectLayer::new;
    let retry = RetryLayer::http().with(quick_retries()).unwrap();
    let post = || request("POST", &origin);

    let errors = [
        keel().layer(external_reqwest()).oneshot(post().map(|_| String::new())).await.unwrap_err(),
        (follow(), keel()).layer(hyper()).oneshot(post()).await.unwrap_err(),
        (follow(), retry).layer(hyper()).oneshot(post()).await.unwrap_err(),
        (keel(), follow()).layer(hyper()).oneshot(post()).await.unwrap_err(),
    ];
    assert_eq!((errors.map(|error| error.may_have_run()), backend.call_count()), ([true; 4], 4));

    let put = (keel(), follow()).layer(hyper()).oneshot(request("PUT", &origin)).await;
    assert!(put.unwrap_err().may_have_run());
}

#[tokio::test]
async fn rejection_after_redirect_not_unsent() {
    let (origin, _) = redirect_backend(303, "http://Shut.test:80/orders/../done?id=1".into()).await;
    let keel = keel();
    keel.handle().breaker().for_key("http://shut.test").force_open();
    let client = (FollowRedirectLayer::new(), &keel).layer(hyper_client::<Body>(Version::Http1));
    assert!(call(&client, request("POST", &origin)).await.unwrap_err().may_have_run());
}

#[tokio::test]
async fn key_untrusted_after_cross_origin_redirect() {
    for reply in ["502", "hang"] {
        let (other_origin, _) = scripted_backend([reply]);
        let (origin, _) = redirect_backend(307, serve(&other_origin).await).await;
        let keel = || http_keel().idempotency_keys().attempt_timeout(ms(300)).build().unwrap();
        let hyper = || hyper_client::<Body>(Version::Http1);
        let follow = FollowRedirectLayer::new;
        let single = (
            IdempotencyKeyLayer::http(),
            RetryLayer::http().with(quick_retries()).unwrap(),
            TimeoutLayer::http(ms(300)),
        );
        let post = || request("POST", &origin);

        let _ = keel_reqwest(&keel()).post(&origin).body("order").send().await;
        assert_eq!(other_origin.call_count(), 1, "{reply}");
        let _ = (follow(), keel()).layer(hyper()).oneshot(post()).await;
        assert_eq!(other_origin.call_count(), 2, "{reply}");
        let _ = (keel(), follow()).layer(hyper()).oneshot(post()).await;
        assert_eq!(other_origin.call_count(), 3, "{reply}");
        let _ = (single, follow()).layer(hyper()).oneshot(post()).await;
        assert_eq!(other_origin.call_count(), 4, "{reply}");
    }
}

#[tokio::test]
async fn key_untrusted_after_external_reqwest_redirect() {
    let (other_origin, _) = scripted_backend(["502"]);
    let (origin, _) = redirect_backend(307, serve(&other_origin).await).await;
    let client = http_keel().idempotency_keys().build().unwrap().layer(external_reqwest());
    client.oneshot(Request::post(origin).body("order".into()).unwrap()).await.unwrap();
    assert_eq!(other_origin.call_count(), 1);
}

#[tokio::test]
async fn key_trusted_after_same_origin_redirect() {
    let (backend, _) = scripted_backend(["307; location: /v2", "502", "307; location: /v2", "201"]);
    let keel = http_keel().idempotency_keys().build().unwrap();
    let response = keel_reqwest(&keel).post(serve(&backend).await).body("order").send().await;
    assert_eq!(response.unwrap().status(), 201);
}

#[tokio::test]
async fn handler_does_not_propagate_refused_stream() {
    let (downstream, _) = serve_stream_resets(usize::MAX, Reason::REFUSED_STREAM).await;
    let bank = keel().layer(hyper_client(Version::Http2));
    let charges = Backend::from_requests();
    let counted = charges.clone();
    let handler = hyper::service::service_fn(move |_: Request<Incoming>| {
        let (charge, debit) =
            (call(&counted, MockAction::Succeed(0)), bank.request(request("GET", &downstream)));
        async move {
            charge.await.unwrap();
            let error = debit.await.unwrap_err();
            assert_eq!(error.find::<h2::Error>().unwrap().reason(), Some(Reason::REFUSED_STREAM));
            Err::<Response<String>, Error>(error)
        }
    });
    let origin = listen(move |socket| {
        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .serve_connection(TokioIo::new(socket), handler.clone())
    })
    .await;

    let client = keel().layer(hyper_client(Version::Http2));
    let error = client.oneshot(request("POST", &origin)).await.unwrap_err();
    assert_eq!((charges.call_count(), error.may_have_run()), (1, true));
}

/// A breaker rejection, a rate-limit rejection, a timeout, a connect timeout and an inner error.
async fn dependency_errors() -> [Error; 5] {
    let breaker = CircuitBreakerLayer::call();
    breaker.handle().force_open();
    let limited = RateLimitLayer::new(1, ms(3_600_000)).unwrap().layer(Backend::from_requests());
    call(&limited, MockAction::Succeed(0)).await.unwrap();
    let stalled =
        service_fn(|_| std::future::pending::<std::io::Result<TokioIo<tokio::net::TcpStream>>>());
    let stalled = hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build(stalled);
    [
        breaker.layer(Backend::from_requests()).oneshot(MockAction::Hang).await.unwrap_err(),
        call(&limited, MockAction::Hang).await.unwrap_err(),
        TimeoutLayer::call(ms(1))
            .layer(Backend::from_requests())
            .oneshot(MockAction::Hang)
            .await
            .unwrap_err(),
        keel().layer(stalled).oneshot(request("GET", "http://127.0.0.1/")).await.unwrap_err(),
        Error::other("the bank is down"),
    ]
}

#[tokio::test(start_paused = true)]
async fn handler_error_status_not_proxy_retryable() {
    const STATUSES: [u16; 5] = [502, 502, 504, 504, 502];
    const LATE: Code = Code::DeadlineExceeded;
    const CODES: [Code; 5] = [Code::Internal, Code::Internal, LATE, LATE, Code::Internal];

    let from_axum = |error| axum::response::IntoResponse::into_response(error).status();
    assert_eq!(dependency_errors().await.map(from_axum), STATUSES);
    let from_tonic = |error| tonic::Status::from(error).code();
    assert_eq!(dependency_errors().await.map(from_tonic), CODES);

    for (error, status) in dependency_errors().await.into_iter().zip(STATUSES).take(4) {
        let handler = service_fn(async |mut request: Request<Option<Error>>| {
            Err::<Response<String>, _>(request.body_mut().take().unwrap())
        });
        let server = Keel::server().build().unwrap().layer(handler);
        let response: Result<_, Infallible> = server.oneshot(Request::new(Some(error))).await;
        assert_eq!(response.unwrap().status(), status);
    }
}

#[tokio::test]
async fn tonic_handler_does_not_propagate_unavailable() {
    let (dead, _reserved) = bind_refusing_socket();
    let bank = payments(grpc_keel(), &dead);
    let handler = Backend::<_, Response<tonic::body::Body>>::new(move |_, _| {
        let mut bank = bank.clone();
        async move { Ok(bank.charge(order(1)).await.unwrap_err().into_http()) }
    });
    let origin = serve_till!(Keel::server().build().unwrap(), replaced_by(&handler));
    let status = PaymentsClient::new(channel(&origin)).charge(order(1)).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);
}

#[tokio::test]
async fn connection_refused_unsent_requires_trusted_middleware() {
    let (dead, _reserved) = bind_refusing_socket();
    let hyper = || hyper_client::<Body>(Version::Http1);
    let (trace, post) = (TraceLayer::new_for_http, || request("POST", &dead));
    let errors = [
        (keel(), trace()).layer(hyper()).oneshot(post()).await.err(),
        (keel(), vouch(trace())).layer(hyper()).oneshot(post()).await.err(),
        keel().layer(Vouched::new(hyper().boxed_clone())).oneshot(post()).await.err(),
        (keel(), vouch(trace()), FollowRedirectLayer::new())
            .layer(hyper())
            .oneshot(post())
            .await
            .err(),
    ];
    let reported =
        errors.map(|error| error.map(|error| (error.attempts(), error.may_have_run())).unwrap());
    assert_eq!(reported, [(1, true), (3, false), (3, false), (1, true)]);
}

#[tokio::test]
async fn goaway_not_proof_under_trusted_middleware() {
    let (origin, request_counter) = serve_goaway(0, Reason::NO_ERROR).await;
    let client = (keel(), vouch(TraceLayer::new_for_http())).layer(hyper_client(Version::Http2));
    let error = client.oneshot(request("POST", &origin)).await.err().unwrap();
    assert_eq!((request_counter.count(), error.may_have_run()), (1, true));
}

#[tokio::test]
async fn classifier_not_executed_ignored_after_redirect() {
    let (backend, _) = scripted_backend(["303; location: /", "429"]);
    let keel = http_keel().judge(|_, ours| ours.not_run()).build().unwrap();
    let response = keel_reqwest(&keel).post(serve(&backend).await).body("order").send().await;
    assert_eq!((response.unwrap().status().as_u16(), backend.call_count()), (429, 2));
}

#[tokio::test]
async fn rebuilt_request_not_a_connect_timeout() {
    let limits = [http_keel().connect_timeout(ms(100)), http_keel().attempt_timeout(ms(100))];
    for keel in limits {
        let (backend, _) = scripted_backend(["hang"]);
        let audit_log = Arc::new(Mutex::new(Vec::new()));
        let rebuild = |sent: Request<Body>| {
            let rebuilt = request("POST", &sent.uri().to_string());
            audit_log.lock().unwrap().push(sent.into_parts().0);
            rebuilt
        };
        let client = keel.build().unwrap().layer(hyper_client(Version::Http1).map_request(rebuild));
        let error = client.oneshot(request("POST", &serve(&backend).await)).await.unwrap_err();
        assert_eq!((backend.call_count(), error.may_have_run()), (1, true));
    }
}

#[tokio::test]
async fn external_reqwest_error_never_proves_unsent() {
    let (dead, _reserved) = bind_refusing_socket();
    let (origin, backend) = redirect_backend(303, dead).await;
    let post = |origin| Request::post(origin).body("order".into()).unwrap();
    let error =
        keel().layer(Vouched::new(external_reqwest())).oneshot(post(origin)).await.unwrap_err();
    assert_eq!((backend.call_count(), error.may_have_run()), (1, true));

    let (other_origin, _) = scripted_backend(["close"]);
    let (origin, _) = redirect_backend(307, serve(&other_origin).await).await;
    let keyed = http_keel().idempotency_keys().build().unwrap().layer(external_reqwest());
    keyed.oneshot(post(origin)).await.unwrap_err();
    assert_eq!(other_origin.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn redirect_record_persists_and_is_target_scoped() {
    let keel = keel();
    let redirect_backend = scripted_backend(["307; location: /v1/jobs:run"]).0;
    keel.layer(redirect_backend).oneshot(request("POST", "http://a.test/")).await.unwrap();
    keel.handle().breaker().force_open();
    tokio::time::sleep(ms(30_000)).await;
    for (url, may_have_run) in
        [("http://a.test/v1/jobs:run", true), ("http://a.test/", false), ("http://b.test/", false)]
    {
        let refused = keel.layer(scripted_backend(["200"]).0).oneshot(request("POST", url)).await;
        assert_eq!(refused.unwrap_err().may_have_run(), may_have_run, "{url}");
    }
}
