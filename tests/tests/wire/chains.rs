use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Body;
use http::{Request, Response, StatusCode};
use keel_tests::loopback::{Version, hyper_client, serve};
use keel_tests::messages::{RequestExt, request, scripted_backend};
use keel_tests::{Backend, call, ms, wait_until};
use tower_keel::preset::HttpPreset;
use tower_keel::{BreakerSettings, Keel};

use crate::{grpc_keel, http_keel, order, payments, replaced_by, serve_app, serve_till};

#[tokio::test]
async fn deadline_propagates_across_hops() {
    let (last, request_log) = scripted_backend(["hang"]);
    let last_origin = serve(&last).await;

    let client = http_keel().build().unwrap().layer(hyper_client(Version::Http1));
    let abandoned = Arc::new(Mutex::new(Vec::new()));
    let log = abandoned.clone();
    let middle = Backend::new(move |_, _: Request<tonic::body::Body>| {
        let (call, log) = (call(&client, request("GET", &last_origin)), log.clone());
        async move {
            let error = call.await.unwrap_err();
            log.lock().unwrap().push(error.to_string());
            Ok(tonic::Status::from(error).into_http::<tonic::body::Body>())
        }
    });
    let payments =
        payments(grpc_keel(), &serve_till!(Keel::server().build().unwrap(), replaced_by(&middle)));
    let first = Router::new().fallback(async move || {
        payments.clone().get(order(1)).await.map(drop).map_err(tower_keel::Error::other)
    });
    let origin = serve_app(first.layer(Keel::server().build().unwrap())).await;

    // This caller never disconnects, so only its deadline can cancel the downstream calls.
    let short_deadline =
        request("GET", &origin).with_header("x-envoy-expected-rq-timeout-ms", "200");
    assert_eq!(hyper_client(Version::Http1).request(short_deadline).await.unwrap().status(), 504);

    wait_until("every hop has stopped", || middle.in_flight_count() + last.in_flight_count() == 0)
        .await;
    let advertised: u64 =
        request_log.all()[0].header("x-envoy-expected-rq-timeout-ms").unwrap().parse().unwrap();
    assert!(
        advertised < 165,
        "each of two hops must subtract a margin, but {advertised} ms were advertised"
    );
    assert!(abandoned.lock().unwrap().iter().all(|error| error == "the deadline passed"));
    assert_eq!((middle.call_count(), last.call_count()), (1, 1));
}

/// Serves a handler that calls `next` and responds with its own status.
async fn serve_hop(keel: &HttpPreset, next: String) -> String {
    let client = keel.layer(hyper_client::<Body>(Version::Http1));
    let handler = async move || match call(&client, request("GET", &next)).await {
        Ok(response) if response.status().is_success() => StatusCode::OK,
        _ => StatusCode::BAD_GATEWAY,
    };
    serve_app(Router::new().fallback(handler).layer(Keel::server().build().unwrap())).await
}

#[tokio::test]
async fn chain_retries_at_one_hop() {
    for (budgets_and_breakers, maximum) in [(false, 900), (true, 375)] {
        let keel =
            http_keel().budget(tower_keel::BudgetSettings::default().enabled(budgets_and_breakers));
        let keel = keel.build().unwrap();
        if !budgets_and_breakers {
            keel.handle().breaker().disable();
        }
        let (dead, _) = scripted_backend(["503"]);
        let mut origin = serve(&dead).await;
        for _ in 0..3 {
            origin = serve_hop(&keel, origin).await;
        }

        let client = hyper_client(Version::Http1);
        for _ in 0..300 {
            assert_eq!(client.request(request("GET", &origin)).await.unwrap().status(), 502);
        }
        println!("{} calls reached the dead service", dead.call_count());
        assert!(dead.call_count() <= maximum);
    }
}

#[tokio::test]
async fn grpc_server_forbids_retry_after_own_retries() {
    let (dead, _) = scripted_backend(["503"]);
    let (client, origin) =
        (http_keel().build().unwrap().layer(hyper_client(Version::Http1)), serve(&dead).await);
    let middle = Backend::<_, Response<tonic::body::Body>>::new(move |_, _| {
        let call = call(&client, request("GET", &origin));
        async { Ok(tonic::Status::unavailable(call.await?.status().as_str()).into_http()) }
    });
    let origin = serve_till!(Keel::server().build().unwrap(), replaced_by(&middle));
    let status = payments(grpc_keel().idempotent(["/pay.Payments/Get"]), &origin)
        .get(order(1))
        .await
        .unwrap_err();
    assert_eq!((status.message(), dead.call_count()), ("503", 3));
}

#[tokio::test]
async fn short_deadline_leaves_breaker_and_limit_unchanged() {
    let healthy =
        Backend::new(async |_, _| Ok((tokio::time::sleep(ms(20)).await, Response::default()).1));
    let keel = http_keel()
        .breaker(BreakerSettings::default().minimum_calls(1).failure_rate(0.01))
        .build()
        .unwrap();
    let origin = serve_hop(&keel, serve(&healthy).await).await;
    let client = hyper_client(Version::Http2);
    let status = async |request| client.request(request).await.unwrap().status();

    assert_eq!(status(request("GET", &origin)).await, 200);
    for _ in 0..1000 {
        status(request("GET", &origin).with_header("x-envoy-expected-rq-timeout-ms", "1")).await;
    }
    assert_eq!(status(request("GET", &origin)).await, 200);
    let snapshot = keel.handle().snapshot();
    assert_eq!((snapshot.breakers[1].failed, snapshot.bulkheads[1].limit), (0, 100_000));
}
