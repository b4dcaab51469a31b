use std::convert::Infallible;

use axum::Router;
use axum::body::Body;
use axum::routing::{MethodRouter, any, get};
use futures_util::future::join_all;
use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use keel_tests::loopback::{VERSIONS, Version, hyper_client, listen};
use keel_tests::messages::{RequestExt, endless_body, request, text};
use keel_tests::{Backend, MockAction, call, ms, wait_until};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;
use tower::{Layer, ServiceExt};
use tower_keel::preset::ServerPreset;
use tower_keel::{
    BreakerSettings, BulkheadLayer, BulkheadSettings, CircuitBreakerLayer, Deadline, Error, Keel,
    RateLimitLayer, RespondLayer, RetryLayer,
};

use crate::{PaymentsClient, channel, order, replaced_by, serve_app, serve_till};

fn server_with_limit(limit: u32) -> ServerPreset {
    Keel::server().bulkhead(BulkheadSettings::default().limit(limit)).build().unwrap()
}

async fn send(request: Request<Body>) -> Response<Incoming> {
    hyper_client(Version::Http1).request(request).await.unwrap()
}

fn run_action(action: MockAction, backend: &Backend<MockAction, ()>) -> MethodRouter {
    let backend = backend.clone();
    any(async move || call(&backend, action).await.map_err(Error::other))
}

/// Two routes, under `$layer` in each of the three ways that axum can apply it.
macro_rules! each_way {
    ($layer:expr, $route:expr) => {{
        let routes = || Router::new().route("/0", $route).route("/1", $route);
        let shared = $layer;
        let on_methods = Router::new()
            .route("/0", $route.layer(shared.clone()))
            .route("/1", $route.layer(shared));
        [routes().layer($layer), routes().route_layer($layer), on_methods]
    }};
}

#[tokio::test]
async fn axum_limit_shared_across_routes_and_connections() {
    let backend = Backend::from_requests();
    for app in each_way!(server_with_limit(2), run_action(MockAction::Hang, &backend)) {
        let origin = serve_app(app).await;
        let mut requests = tokio::task::JoinSet::new();
        for call_index in 0..20 {
            requests.spawn(send(request("GET", &format!("{origin}/{}", call_index % 2))));
        }
        for _ in 0..18 {
            assert_eq!(requests.join_next().await.unwrap().unwrap().status(), 503);
        }
        assert_eq!((backend.in_flight_count(), backend.peak_in_flight()), (2, 2));
        drop(requests);
        wait_until("the handlers have stopped", || backend.in_flight_count() == 0).await;
    }
}

#[tokio::test]
async fn axum_breaker_and_budget_shared() {
    let settings = BreakerSettings::default().minimum_calls(4).fixed_open_wait(ms(60_000));
    let breaker =
        || (RespondLayer::new(), CircuitBreakerLayer::http().with(settings.clone()).unwrap());
    let retry = || (RespondLayer::new(), RetryLayer::http().with(crate::quick_retries()).unwrap());
    let backend = Backend::from_requests();
    let breakers =
        each_way!(breaker(), run_action(MockAction::Fail(0), &backend)).map(|app| (app, 4));
    let budgets =
        each_way!(retry(), run_action(MockAction::Fail(0), &backend)).map(|app| (app, 20 + 4 + 10));

    for (app, calls) in breakers.into_iter().chain(budgets) {
        let (origin, before) = (serve_app(app).await, backend.call_count());
        for call_index in 0..20 {
            send(request("GET", &format!("{origin}/{}", call_index % 2))).await;
        }
        assert_eq!(backend.call_count() - before, calls);
    }
}

#[tokio::test]
async fn tonic_shared_limit_and_status() {
    let stalled = Backend::<_, Response<tonic::body::Body>>::new(|_, _| std::future::pending());
    let keel = Keel::server().timeout(ms(1000)).bulkhead(BulkheadSettings::default().limit(2));
    let origin = serve_till!(keel.build().unwrap(), replaced_by(&stalled));

    let calls = (0..20).map(async |_| {
        PaymentsClient::new(channel(&origin)).get(order(1)).await.unwrap_err().code()
    });
    let codes = join_all(calls).await;

    let count = |wanted| codes.iter().filter(|&&code| code == wanted).count();
    assert_eq!(
        (count(Code::DeadlineExceeded), count(Code::Unavailable), stalled.peak_in_flight()),
        (2, 18, 2)
    );
}

#[tokio::test]
async fn rejections_are_problem_json_with_retry_after() {
    let hang = || get(std::future::pending::<()>);
    let short_timeout_builder = || Keel::server().timeout(ms(20));
    let exhausted_limiter = RateLimitLayer::new(1, ms(3_600_000)).unwrap();
    call(&exhausted_limiter.layer(Backend::from_requests()), MockAction::Succeed(0)).await.unwrap();
    let app = Router::new()
        .route("/timeout", hang().layer(short_timeout_builder().build().unwrap()))
        .route(
            "/timeout-503",
            hang().layer(
                short_timeout_builder()
                    .timeout_status(StatusCode::SERVICE_UNAVAILABLE)
                    .build()
                    .unwrap(),
            ),
        )
        .route("/full", hang().layer((RespondLayer::new(), BulkheadLayer::server(0))))
        .route("/rate", hang().layer((server_with_limit(1), exhausted_limiter)));
    let origin = serve_app(app).await;

    for version in VERSIONS {
        for (path, status, code, wait) in [
            ("/timeout", 504, "deadline", 1..=1),
            ("/timeout-503", 503, "deadline", 1..=1),
            ("/full", 503, "bulkhead_full", 1..=1),
            ("/rate", 429, "rate_limited", 3500..=3600),
        ] {
            let response = hyper_client(version)
                .request(request("GET", &format!("{origin}{path}")))
                .await
                .unwrap();
            assert_eq!(response.status(), status);
            assert_eq!(response.headers()["content-type"], "application/problem+json");
            assert!(
                wait.contains(
                    &response.headers()["retry-after"].to_str().unwrap().parse().unwrap()
                )
            );
            let problem: serde_json::Value = serde_json::from_str(&text(response).await).unwrap();
            assert_eq!((&problem["status"], &problem["code"]), (&status.into(), &code.into()));
        }
    }
}

#[tokio::test]
async fn grpc_rate_limit_is_resource_exhausted() {
    let origin = serve_till!(server_with_limit(9), RateLimitLayer::new(1, ms(3_600_000)).unwrap());
    let mut payments = PaymentsClient::new(channel(&origin));
    payments.get(order(1)).await.unwrap();
    let status = payments.get(order(1)).await.unwrap_err();
    assert_eq!(
        (status.code(), status.message()),
        (Code::ResourceExhausted, "the rate limit was reached")
    );
    assert!(status.metadata().contains_key("grpc-retry-pushback-ms"));
}

#[tokio::test]
async fn handler_error_hides_cause() {
    let secret = || Error::other("password=hunter2");
    let origin = serve_app(Router::new().fallback(async move || Err::<(), _>(secret()))).await;
    let response = send(request("GET", &origin)).await;
    assert_eq!(response.status(), 502);
    assert!(!text(response).await.contains("hunter2"));

    let status = tonic::Status::from(secret());
    assert_eq!((status.code(), status.message()), (Code::Internal, "the call failed"));
}

#[tokio::test]
async fn caller_deadline_only_shortens_timeout() {
    let keel = Keel::server()
        .timeout(ms(20_000))
        .deadline_header("x-wait-ms".parse().unwrap())
        .build()
        .unwrap();
    let seconds_left =
        async || Deadline::current().remaining().unwrap().as_secs_f64().round().to_string();
    let origin = serve_app(Router::new().fallback(seconds_left).layer(keel)).await;
    for (name, value, seconds) in [
        ("grpc-timeout", "5S", "5"),
        ("x-envoy-expected-rq-timeout-ms", "6000", "6"),
        ("x-wait-ms", "7000", "7"),
        ("grpc-timeout", "99999999H", "20"),
        ("x-wait-ms", "99999999999999999999999", "20"),
        ("x-wait-ms", "0", "20"),
        ("x-wait-ms", "soon", "20"),
    ] {
        assert_eq!(
            text(send(request("GET", &origin).with_header(name, value)).await).await,
            seconds,
            "{value}"
        );
    }
}

#[tokio::test]
async fn serves_hyper_and_tower_services() {
    let keel = Keel::server().timeout(ms(20)).build().unwrap();
    let hang =
        |_: Request<Incoming>| std::future::pending::<Result<Response<String>, Infallible>>();
    let (from_hyper, from_tower) =
        (keel.hyper(hyper::service::service_fn(hang)), keel.layer(tower::service_fn(hang)));
    let origins = [
        listen(move |socket| {
            http1::Builder::new().serve_connection(TokioIo::new(socket), from_hyper.clone())
        })
        .await,
        listen(move |socket| {
            http1::Builder::new().serve_connection(TokioIo::new(socket), from_tower.clone())
        })
        .await,
    ];
    for origin in origins {
        assert_eq!(send(request("GET", &origin)).await.status(), 504);
    }
}

#[tokio::test]
async fn upgrades_and_event_streams_exempt_from_limits() {
    let echo = async |request: Request<Body>| {
        tokio::spawn(async {
            let (mut from, mut to) =
                tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await.unwrap()));
            tokio::io::copy(&mut from, &mut to).await
        });
        (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "websocket")])
    };
    let keel = Keel::server().timeout(ms(200)).bulkhead(BulkheadSettings::default().limit(1));
    let app = Router::new()
        .route("/ws", get(echo))
        .route("/events", get(async || endless_body(10)))
        .fallback("page");
    let origin = serve_app(app.layer(keel.build().unwrap())).await;

    let upgrade = request("GET", &format!("{origin}/ws"))
        .with_header("connection", "upgrade")
        .with_header("upgrade", "websocket");
    let client =
        crate::http_keel().deadline(ms(200)).build().unwrap().layer(hyper_client(Version::Http1));
    let mut socket =
        TokioIo::new(hyper::upgrade::on(client.oneshot(upgrade).await.unwrap()).await.unwrap());
    let mut events = send(request("GET", &format!("{origin}/events"))).await;
    for _ in 0..40 {
        events.frame().await.unwrap().unwrap();
    }

    assert_eq!(text(send(request("GET", &origin)).await).await, "page");
    socket.write_u8(7).await.unwrap();
    assert_eq!(socket.read_u8().await.unwrap(), 7);
}
