//! Load balancing across replicas.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use http::Request;
use keel_tests::messages::{RequestExt, RequestLog, get, request, response, scripted_backend};
use keel_tests::{Backend, Events, MockAction, call, ms};
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_keel::endpoints::Endpoints;
use tower_keel::preset::{ClientBuilder, HttpOptions};
use tower_keel::telemetry::Event;
use tower_keel::{CallOptions, ErrorKind, Keel, RetryLayer, RetrySettings};

fn three_endpoints() -> ClientBuilder<HttpOptions> {
    Keel::http().endpoints(["http://a.test", "http://b.test:8080/", " https://c.test "])
}

fn hosts(request_log: &RequestLog) -> Vec<String> {
    request_log.all().iter().map(|received| received.head.uri.host().unwrap().into()).collect()
}

#[tokio::test(start_paused = true)]
async fn retry_and_hedge_switch_replica() {
    for first in ["503", "close", "hang"].repeat(10) {
        let (backend, request_log) = scripted_backend([first, "200"]);
        let keel =
            three_endpoints().retry(RetrySettings::default().hedge_after(ms(50))).build().unwrap();
        call(&keel.layer(backend), request("GET", "/stock?id=7")).await.unwrap();
        assert_ne!(hosts(&request_log)[0], hosts(&request_log)[1], "{first}");
        assert_eq!(request_log.all()[1].head.uri.path_and_query().unwrap(), "/stock?id=7");
    }
}

#[tokio::test(start_paused = true)]
async fn keyed_write_pinned_unless_store_shared() {
    for first in ["503", "close", "hang"] {
        for (keel, replicas) in [
            (three_endpoints().attempt_timeout(ms(500)), 1),
            (three_endpoints().attempt_timeout(ms(500)).shared_store(), 2),
        ] {
            let (backend, request_log) = scripted_backend([first, "200"]);
            let client = keel.idempotency_keys().build().unwrap().layer(backend);
            call(&client, request("POST", "/")).await.unwrap();
            assert_eq!(BTreeSet::from_iter(hosts(&request_log)).len(), replicas, "{first}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn pinned_replica_removed_fails_call() {
    let keel = Keel::http()
        .endpoints(["http://a.test"])
        .attempt_timeout(ms(500))
        .idempotency_keys()
        .build()
        .unwrap();
    let (backend, _) = scripted_backend(["hang", "200"]);
    let write = tokio::spawn(call(&keel.layer(backend.clone()), request("POST", "/")));
    sleep(ms(10)).await;
    keel.handle().set_endpoints(["http://b.test"]).unwrap();
    let error = write.await.unwrap().unwrap_err();
    assert_eq!(
        (error.kind().as_str(), error.may_have_run(), backend.call_count()),
        ("endpoint_gone", true, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn same_key_selects_same_replica() {
    let (backend, request_log) = scripted_backend(["200"]);
    for _ in 0..20 {
        let client = three_endpoints().idempotency_keys().build().unwrap().layer(backend.clone());
        call(&client, request("POST", "/").with_header("idempotency-key", "order-7"))
            .await
            .unwrap();
    }
    assert_eq!(BTreeSet::from_iter(hosts(&request_log)).len(), 1);
}

#[tokio::test(start_paused = true)]
async fn ejected_replica_returns_through_single_probes() {
    tower_keel::seed_thread_rng(1);
    let start = Instant::now();
    let attempt_times = Arc::new(Mutex::new(Vec::new()));
    let recorded_times = attempt_times.clone();
    let backend = Backend::new(move |_, sent: Request<Body>| {
        let is_faulty_host = sent.uri().host() == Some("a.test");
        if is_faulty_host {
            recorded_times.lock().unwrap().push(start.elapsed().as_secs());
        }
        let is_failure = is_faulty_host && start.elapsed() < ms(20_000);
        async move { Ok(response(if is_failure { "503" } else { "200" })) }
    });
    let events = Events::default();
    let keel = three_endpoints().listen(events.listener()).build().unwrap();
    let client = keel.layer(backend);
    for call_index in 0..4000 {
        assert_eq!(call(&client, get()).await.unwrap().status(), 200);
        if call_index == 1000 {
            assert_eq!(keel.handle().snapshot().endpoints[0].weight, 0.0);
        }
        sleep(ms(10)).await;
    }
    let attempt_times = attempt_times.lock().unwrap();
    assert_eq!(attempt_times[..5], [0; 5]);
    let probe_intervals: Vec<_> =
        attempt_times[4..10].windows(2).map(|pair| pair[1] - pair[0]).collect();
    assert_eq!(probe_intervals, [1, 2, 4, 8, 16]);
    assert!(attempt_times.len() > 100, "{} attempts", attempt_times.len());
    assert_eq!(events.count(|event| event == Event::EndpointPutOut), 1);
    assert_eq!(keel.handle().snapshot().endpoints[0].weight, 1.0);
}

#[tokio::test(start_paused = true)]
async fn replica_with_failed_route_serves_other_routes() {
    let backend = Backend::new(async |_, sent: Request<Body>| {
        let is_faulty_host = sent.uri().host() == Some("a.test");
        Ok(response(match (is_faulty_host, sent.uri().path()) {
            (true, "/broken") => "500",
            (true, _) => "201",
            (false, _) => "200",
        }))
    });
    let client = three_endpoints().build().unwrap().layer(backend);
    let mut statuses = Vec::new();
    for path in ["/broken", "/healthy"].repeat(600) {
        statuses.push(call(&client, request("POST", path)).await.unwrap().status());
    }
    let count_status =
        |expected: u16| statuses.iter().filter(|&&status| status == expected).count();
    assert_eq!(count_status(500), 5);
    assert!(count_status(201) > 100, "{} of 600 calls", count_status(201));
}

#[tokio::test(start_paused = true)]
async fn shared_fault_opens_breaker_without_ejection() {
    let keel = three_endpoints().build().unwrap();
    let client = keel.layer(scripted_backend(["503"]).0);
    for _ in 0..10 {
        tokio::time::sleep(ms(120)).await;
        call(&client, request("POST", "/")).await.unwrap();
    }
    let error = call(&client, request("POST", "/")).await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::CircuitOpen, false));
    assert!(keel.handle().snapshot().endpoints.iter().all(|replica| replica.weight > 0.0));
}

#[test]
fn invalid_list_rejected_with_password_redacted() {
    for origins in [
        &[][..],
        &["10.0.0.1:80"],
        &["http://a.test/api"],
        &["http://u:secret@a.test"],
        &["ftp://a.test"],
    ] {
        let error = Keel::http().endpoints(origins.iter().copied()).build().unwrap_err();
        assert!(error.field() == "endpoints" && !error.to_string().contains("secret"), "{error}");
        assert!(three_endpoints().build().unwrap().handle().set_endpoints(origins).is_err());
    }
    assert!(Keel::http().build().unwrap().handle().set_endpoints(["http://a.test"]).is_err());
}

#[tokio::test(start_paused = true)]
async fn generic_services_balanced_and_replaced() {
    let (bad, good) = (
        Backend::from_actions([MockAction::Fail(1)]),
        Backend::from_actions([MockAction::Succeed(1)]),
    );
    let replicas = Endpoints::new([("bad", bad.clone()), ("good", good)]).unwrap();
    let service = RetryLayer::call().repeatable(|(): &()| true).layer(replicas.balancer());
    for _ in 0..100 {
        call(&service, ()).await.unwrap();
    }
    assert!(bad.call_count() < 15);

    let new = Backend::from_actions([MockAction::Succeed(1)]);
    replicas.set([("new", new.clone())]).unwrap();
    call(&service, ()).await.unwrap();
    assert_eq!(new.call_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn key_stays_pinned_after_ejection() {
    let request_log = RequestLog::default();
    let reader = request_log.clone();
    let backend = Backend::new(move |_, sent| {
        let reader = reader.clone();
        async move {
            Ok(response(if reader.read(sent).await?.head.uri.host() == Some("a.test") {
                "500"
            } else {
                "200"
            }))
        }
    });
    let client = three_endpoints()
        .idempotency_keys()
        .retry(RetrySettings::default().attempts(1))
        .build()
        .unwrap()
        .layer(backend);
    for key in (0..60).chain(0..60) {
        call(&client, request("POST", "/").with_header("idempotency-key", &key.to_string()))
            .await
            .unwrap();
    }
    assert_eq!(hosts(&request_log)[..60], hosts(&request_log)[60..]);
}

#[tokio::test(start_paused = true)]
async fn rare_route_failure_or_all_404_ejects() {
    for (bad_path, reply) in [("/rare", "500"), ("/", "404")] {
        let backend = Backend::new(move |_, sent: Request<Body>| async move {
            let is_bad =
                sent.uri().host() == Some("a.test") && sent.uri().path().starts_with(bad_path);
            Ok(response(if is_bad { reply } else { "200" }))
        });
        let (client, mut lost) = (three_endpoints().build().unwrap().layer(backend), 0);
        for call_index in 0..3000 {
            let response = call(
                &client,
                request("POST", if call_index % 10 == 0 { "/rare" } else { "/usual" }),
            )
            .await;
            lost += usize::from(response.unwrap().status() != 200);
            sleep(ms(1)).await;
        }
        assert!(lost < 30, "{lost} lost to {reply}");
    }
}

#[tokio::test(start_paused = true)]
async fn custom_key_header_pins_replica() {
    let (backend, request_log) = scripted_backend(["503", "200"]);
    let write = request("POST", "/").with(CallOptions::new().keyed());
    call(&three_endpoints().build().unwrap().layer(backend), write).await.unwrap();
    assert_eq!(hosts(&request_log)[0], hosts(&request_log)[1]);
}
