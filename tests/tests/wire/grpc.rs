use std::error::Error as _;
use std::time::Duration;

use axum::body::Body;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Request, Response};
use keel_tests::loopback::{bind_refusing_socket, serve, serve_stream_resets};
use keel_tests::messages::{RequestLog, frames, trailer};
use keel_tests::{Backend, measure_duration, ms};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::service::interceptor::InterceptedService;
use tonic::{Code, Status};
use tower::ServiceExt;
use tower_keel::breaker::BreakerState;
use tower_keel::{BreakerSettings, BulkheadSettings, Error, ErrorKind, Keel, Limit};

use crate::{PaymentsClient, channel, grpc_keel, order, payments, serve_till, till};

const ALL: [&str; 1] = ["/pay.Payments/*"];

/// Fails with each mode in order, then succeeds. A mode is `hang`, `close`, `trailers N`, or
/// a status code with an optional pushback.
async fn failing_backend<const N: usize>(ways: [&'static str; N]) -> (String, RequestLog) {
    let request_log = RequestLog::default();
    let reader = request_log.clone();
    let backend = Backend::new(move |call_index, request: Request<Body>| {
        let reader = reader.clone();
        async move {
            let received = reader.read(request).await?;
            let grpc = Response::builder().header("content-type", "application/grpc");
            let failure_mode: Vec<_> = ways
                .get(call_index)
                .map_or(Vec::new(), |failure_mode| failure_mode.split(' ').collect());
            Ok(match failure_mode[..] {
                [] => {
                    let request = Request::from_parts(received.head, Body::from(received.body));
                    till().oneshot(request).await?.map(Body::new)
                }
                ["hang"] => std::future::pending().await,
                ["close"] => return Err("reset".into()),
                ["trailers", code] => grpc.body(frames(1, [trailer("grpc-status", code)]))?,
                [code] => grpc.header("grpc-status", code).body(Body::empty())?,
                [code, wait, ..] => grpc
                    .header("grpc-status", code)
                    .header("grpc-retry-pushback-ms", wait)
                    .body(Body::empty())?,
            })
        }
    });
    (serve(&backend).await, request_log)
}

fn find_keel_error(status: &Status) -> &Error {
    status.source().and_then(|source| source.downcast_ref()).expect("our error is the source")
}

#[tokio::test]
async fn unary_and_one_way_streams_replayed() {
    let retried =
        async || payments(grpc_keel().idempotent(ALL), &failing_backend(["14", "close"]).await.0);
    let mut unary = retried().await;
    let receipt = tokio::spawn(async move { unary.get(order(120)).await }).await.unwrap();
    assert_eq!(receipt.unwrap().into_inner().amount, 120);

    let batch = retried().await.batch(stream::iter([1, 2, 3].map(order))).await;
    assert_eq!(batch.unwrap().into_inner().amount, 6);

    let receipts = retried().await.watch(order(3)).await.unwrap().into_inner();
    assert_eq!(
        receipts.map_ok(|receipt| receipt.amount).try_collect::<Vec<_>>().await.unwrap(),
        [1, 2, 3]
    );
}

#[tokio::test]
async fn bidirectional_stream_retry() {
    let backend = Backend::new(async |call_index, mut request: Request<Body>| {
        if call_index == 0 {
            http_body_util::BodyExt::frame(&mut request).await;
            return Ok(Status::unavailable("starting").into_http());
        }
        Ok(till().oneshot(request).await?.map(Body::new))
    });
    let mut payments = payments(grpc_keel().idempotent(ALL).streaming(ALL), &serve(&backend).await);
    let (orders, sent) = tokio::sync::mpsc::unbounded_channel();
    orders.send(order(1)).unwrap();

    let mut receipts =
        payments.session(UnboundedReceiverStream::new(sent)).await.unwrap().into_inner();
    for amount in 1..=5 {
        assert_eq!(receipts.message().await.unwrap().unwrap().amount, amount);
        orders.send(order(amount + 1)).unwrap();
    }
    assert_eq!(backend.call_count(), 2);
}

#[tokio::test]
async fn retry_requires_idempotency_and_no_response() {
    let charge = ["/pay.Payments/Charge"];
    for (keel, failure_mode, requests, code) in [
        (grpc_keel().idempotent(["/pay.Payments/Get"]), "14", 1, Code::Unavailable),
        (grpc_keel().idempotent(charge), "14", 2, Code::Ok),
        (grpc_keel().keyed(charge), "14", 2, Code::Ok),
        (grpc_keel().idempotent(charge), "13", 1, Code::Internal),
        (grpc_keel().idempotent(charge), "trailers 14", 1, Code::Unavailable),
        (grpc_keel().idempotent(charge), "14 -1", 1, Code::Unavailable),
    ] {
        let (origin, request_log) = failing_backend([failure_mode]).await;
        let ended =
            payments(keel, &origin).charge(order(1)).await.map_or_else(|s| s.code(), |_| Code::Ok);
        assert_eq!((request_log.all().len(), ended), (requests, code), "{failure_mode}");
    }
}

#[tokio::test]
async fn retry_pushback_and_metadata() {
    for streaming in [vec![], ALL.to_vec()] {
        let (origin, request_log) = failing_backend(["14 100", "14 100"]).await;
        let mut request = tonic::Request::new(order(1));
        request.set_timeout(ms(5000));
        payments(grpc_keel().keyed(ALL).streaming(streaming), &origin)
            .charge(request)
            .await
            .unwrap();

        let received = request_log.all();
        let header = |name| received.iter().map(|got| got.header(name)).collect::<Vec<_>>();
        assert_eq!(header("grpc-previous-rpc-attempts"), [None, Some("1"), Some("2")]);
        assert_eq!(header("idempotency-key"), [Some(header("idempotency-key")[0].unwrap()); 3]);
        let micros =
            |value: Option<&str>| value.unwrap().trim_end_matches('u').parse::<u64>().unwrap();
        let remaining: Vec<_> = header("grpc-timeout").into_iter().map(micros).collect();
        assert!(
            remaining[0] <= 5_000_000
                && remaining[1] <= remaining[0] - 100_000
                && remaining[2] <= remaining[1] - 100_000,
            "{remaining:?}"
        );
    }
}

#[tokio::test]
async fn deadline_spans_attempts() {
    let (origin, _) = failing_backend(["14 100", "hang", "hang"]).await;
    let mut request = tonic::Request::new(order(1));
    request.set_timeout(ms(500));
    let status = payments(grpc_keel().idempotent(ALL), &origin).get(request).await.unwrap_err();
    let error = find_keel_error(&status);
    assert_eq!(
        (status.code(), error.kind()),
        (Code::DeadlineExceeded, ErrorKind::Timeout(Limit::Deadline))
    );
    assert_eq!(error.attempts(), 2);
}

#[tokio::test]
async fn client_or_server_attempt_timeout_retried() {
    let stalled_backend = || {
        Backend::<Request<tonic::body::Body>, Response<tonic::body::Body>>::new(|_, _| {
            std::future::pending()
        })
    };
    let (plain, guarded) = (stalled_backend(), stalled_backend());
    let origins = [
        serve_till!(crate::replaced_by(&plain)),
        serve_till!(Keel::server().build().unwrap(), crate::replaced_by(&guarded)),
    ];
    for origin in origins {
        let mut payments = payments(grpc_keel().idempotent(ALL).attempt_timeout(ms(150)), &origin);
        let status = payments.get(order(1)).await.unwrap_err();
        assert_eq!(
            (status.code(), find_keel_error(&status).attempts()),
            (Code::DeadlineExceeded, 3)
        );
    }
}

#[tokio::test]
async fn unsent_call_retried_then_unavailable() {
    let ((dead, _reserved), (refuses_streams, request_counter)) =
        (bind_refusing_socket(), serve_stream_resets(9, h2::Reason::REFUSED_STREAM).await);
    for origin in [dead, refuses_streams] {
        let status = payments(grpc_keel(), &origin).charge(order(1)).await.unwrap_err();
        let error = find_keel_error(&status);
        assert_eq!(
            (status.code(), error.attempts(), error.may_have_run()),
            (Code::Unavailable, 3, false)
        );
    }
    assert_eq!(request_counter.count(), 3);
}

#[tokio::test]
async fn broken_connection_unavailable_without_retry() {
    let (origin, request_counter) =
        keel_tests::loopback::serve_goaway(1, h2::Reason::NO_ERROR).await;
    let status = payments(grpc_keel(), &origin).charge(order(1)).await.unwrap_err();
    assert_eq!((status.code(), request_counter.count()), (Code::Unavailable, 1));
}

#[tokio::test]
async fn trailer_failures_open_breaker() {
    let (origin, _) = failing_backend(["5", "trailers 14", "13"]).await;
    let settings =
        BreakerSettings::default().minimum_calls(3).failure_rate(0.6).fixed_open_wait(ms(60_000));
    let keel = grpc_keel().breaker(settings).build().unwrap();
    let mut payments =
        PaymentsClient::new(InterceptedService::new(keel.layer(channel(&origin)), Ok));
    for _ in 0..3 {
        payments.get(order(1)).await.unwrap_err();
    }
    assert_eq!(keel.handle().breaker().state(), BreakerState::Open);
    let status = payments.get(order(1)).await.unwrap_err();
    assert_eq!(
        (status.code(), find_keel_error(&status).kind()),
        (Code::Unavailable, ErrorKind::CircuitOpen)
    );
}

#[tokio::test]
async fn stream_holds_permit_and_deadline_exemption_opt_in() {
    let origin = serve_till!(Keel::server().timeout(ms(300)).build().unwrap());
    let keel = || grpc_keel().deadline(ms(300)).bulkhead(BulkheadSettings::default().limit(1));
    let slow_stream = || {
        stream::iter(1..=10).then(async |amount| {
            tokio::time::sleep(ms(60)).await;
            order(amount)
        })
    };

    let mut marked = payments(keel().streaming(["/pay.Payments/Session"]), &origin);
    let receipts = marked.session(slow_stream()).await.unwrap().into_inner();
    let rejection = marked.get(order(1)).await.unwrap_err();
    assert_eq!(
        (rejection.code(), find_keel_error(&rejection).kind()),
        (Code::Unavailable, ErrorKind::BulkheadFull)
    );
    assert_eq!(receipts.try_collect::<Vec<_>>().await.unwrap().len(), 10);

    let receipts = payments(keel(), &origin).session(slow_stream()).await.unwrap().into_inner();
    assert_eq!(receipts.try_collect::<Vec<_>>().await.unwrap_err().code(), Code::DeadlineExceeded);
}

#[tokio::test]
async fn idle_stream_probe_closes_breaker() {
    let backend = Backend::new(async |call_index, request: Request<Body>| match call_index {
        0 => Ok(Status::unavailable("down").into_http()),
        _ => Ok(till().oneshot(request).await?.map(Body::new)),
    });
    let settings =
        BreakerSettings::default().minimum_calls(1).fixed_open_wait(Duration::from_nanos(1));
    let keel = grpc_keel().streaming(ALL).breaker(settings).build().unwrap();
    let mut payments = PaymentsClient::new(keel.layer(channel(&serve(&backend).await)));
    payments.session(stream::pending()).await.unwrap_err();

    let (_open, _) = measure_duration(payments.session(stream::pending())).await;
    assert_eq!(keel.handle().breaker().state(), BreakerState::Closed);
}

#[tokio::test]
async fn hedge_replays_message() {
    let (origin, request_log) = failing_backend(["hang"]).await;
    let no_retries = tower_keel::RetrySettings::default().attempts(1);
    let hedged = tower::Layer::layer(&tower_keel::HedgeLayer::grpc(ms(500)), channel(&origin));
    let mut payments = PaymentsClient::new(
        grpc_keel().reads(ALL).retry(no_retries).build().unwrap().layer(hedged),
    );
    assert_eq!(payments.get(order(120)).await.unwrap().into_inner().amount, 120);
    assert_eq!(request_log.all()[1].header("grpc-previous-rpc-attempts"), Some("1"));
}

#[tokio::test(start_paused = true)]
async fn connector_timeout_named_and_retried() {
    type Socket = hyper_util::rt::TokioIo<tokio::net::TcpStream>;
    // Times out as tonic's connector does at the endpoint's `connect_timeout`.
    let stalled = tower::service_fn(|_| async {
        tokio::time::timeout(ms(300), std::future::pending::<Socket>())
            .await
            .map_err(std::io::Error::from)
    });
    let endpoint = tonic::transport::Endpoint::from_static("http://127.0.0.1");
    let channel = grpc_keel().build().unwrap().layer(endpoint.connect_with_connector_lazy(stalled));
    let status = PaymentsClient::new(channel).charge(order(1)).await.unwrap_err();
    let error = find_keel_error(&status);
    assert_eq!(
        (status.code(), error.kind()),
        (Code::Unavailable, ErrorKind::Timeout(Limit::Connect))
    );
    assert_eq!((error.attempts(), error.may_have_run()), (3, false));
}

#[test]
fn invalid_method_rejected_at_build() {
    let error = Keel::grpc().keyed(["Charge"]).build().unwrap_err();
    assert_eq!(error.field(), "keyed.methods");
}
