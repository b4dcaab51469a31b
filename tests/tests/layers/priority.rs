//! Priorities, reserved permits and a server's route snapshots.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use http::{Request, Response};
use keel_scenarios::server::{Callers, Scenario, Shape};
use keel_tests::messages::{RequestExt, get, request, scripted_backend};
use keel_tests::{Backend, MockAction, call, ms};
use tokio::time::sleep;
use tower::{Layer, service_fn};
use tower_keel::bulkhead::RouteState;
use tower_keel::preset::ServerBuilder;
use tower_keel::telemetry::Event;
use tower_keel::{BulkheadLayer, BulkheadSettings, ErrorKind, Keel, Priority, RetryLayer};

/// Returns the priority of a handler's outbound call when the inbound request is marked critical.
async fn get_forwarded_priority(server: ServerBuilder) -> Option<String> {
    let sent = Arc::new(Mutex::new(None));
    let recorded = sent.clone();
    let client = Keel::http().build().unwrap().layer(service_fn(move |request: Request<Body>| {
        let header = request.headers().get("call-priority");
        *recorded.lock().unwrap() = header.map(|value| value.to_str().unwrap().to_owned());
        async { Ok::<_, Infallible>(Response::new(Body::empty())) }
    }));
    let proxy = server.build().unwrap().layer(service_fn(move |request| client.request(request)));
    let mut inbound_request = request("GET", "http://a.test/");
    inbound_request.headers_mut().insert("call-priority", " Critical".parse().unwrap());
    call(&proxy, inbound_request).await.unwrap();
    sent.lock().unwrap().take()
}

#[tokio::test(start_paused = true)]
async fn priority_inherited_and_header_trust_opt_in() {
    let sheddable = || Keel::server().priority(|_| Priority::Sheddable);
    assert_eq!(get_forwarded_priority(Keel::server()).await, None);
    assert_eq!(get_forwarded_priority(sheddable()).await.as_deref(), Some("sheddable"));
    assert_eq!(
        get_forwarded_priority(sheddable().trust_priority_header()).await.as_deref(),
        Some("critical")
    );
}

#[tokio::test(start_paused = true)]
async fn sheddable_retry_denied_first() {
    let service =
        RetryLayer::call().repeatable(|_: &MockAction| true).layer(Backend::from_requests());
    let attempts = async |priority: Priority| {
        priority
            .scope(async { call(&service, MockAction::Fail(1)).await })
            .await
            .unwrap_err()
            .attempts()
    };
    assert_eq!([attempts(Priority::Sheddable).await, attempts(Priority::Normal).await], [1, 3]);
    for _ in 0..200 {
        call(&service, MockAction::Succeed(0)).await.unwrap();
    }
    assert_eq!(attempts(Priority::Sheddable).await, 3);
}

#[tokio::test(start_paused = true)]
async fn reserved_permits_admit_critical_calls() {
    for queue in [0, 1] {
        let settings = BulkheadSettings::default().limit(3).reserved(1).queue(queue);
        let service =
            BulkheadLayer::call(0).with(settings).unwrap().layer(Backend::from_requests());
        for _ in 0..2 + queue {
            tokio::spawn(call(&service, MockAction::Succeed(500)));
        }
        sleep(ms(1)).await;
        let refused = call(&service, MockAction::Succeed(1)).await.unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::BulkheadFull);
        let critical =
            Priority::Critical.scope(async { call(&service, MockAction::Succeed(1)).await });
        tokio::time::timeout(ms(5), critical).await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn snapshot_and_explain_report_shedding() {
    let scenario = Scenario::new("with-health", Shape::from_seed(0));
    let keel = Keel::server().build().unwrap();
    let handle = keel.handle();
    let inspect_snapshot = async {
        sleep(scenario.warm_up + ms(4000)).await;
        (handle.snapshot().bulkhead.routes, handle.explain().to_string())
    };
    let (_, (routes, explained)) = tokio::join!(
        scenario.run(Callers::SendDeadline, ms(5000), |app| app.layer(keel)),
        inspect_snapshot
    );

    let states: Vec<_> = routes.iter().map(|route| (&*route.route, route.state)).collect();
    assert_eq!(
        states,
        [("GET /healthz", RouteState::Healthy), ("GET /work", RouteState::Overloaded)]
    );
    assert!(routes[1].queued > 0 && routes[1].refused > 0 && routes[1].limit < Some(50));
    assert!(explained.contains("GET /work: shedding, since calls miss their deadlines; limit "));

    // The limit lasts for four timeouts.
    sleep(ms(9000)).await;
    let after = handle.snapshot().bulkhead;
    assert_eq!((after.in_flight, after.queued), (0, 0));
    assert!(after.routes.iter().all(|route| route.limit.is_none() && route.in_flight == 0));
}

#[tokio::test(start_paused = true)]
async fn observe_mode_reports_without_rejecting() {
    let counts = Arc::new(Mutex::new((0, 0)));
    let counting = counts.clone();
    let bulkhead = BulkheadSettings::default().target_latency(ms(1000));
    let keel =
        Keel::server().bulkhead(bulkhead).observe_only().listen(move |_, event| match event {
            Event::WouldRefuse => counting.lock().unwrap().0 += 1,
            Event::Refused { .. } | Event::Waited { .. } => counting.lock().unwrap().1 += 1,
            _ => {}
        });
    let scenario = Scenario::new("one-route", Shape::from_seed(0));
    scenario.run(Callers::LongTimeout, ms(5000), |app| app.layer(keel.build().unwrap())).await;
    // 6,000 calls reach a backend with a capacity of 2,000.
    let (observed, enforced) = *counts.lock().unwrap();
    assert!((3000..4500).contains(&observed) && enforced == 0, "{observed}, {enforced}");
}

#[tokio::test(start_paused = true)]
async fn named_route_overrides_path() {
    let name = |head: tower_keel::http::Head<'_>| head.header("operation").map(str::to_owned);
    let server = Keel::server().route_by(name).build().unwrap();
    let client = Keel::http().route_by(name).build().unwrap();
    let proxy = server.layer(client.layer(scripted_backend(["200"]).0));
    call(&proxy, get().with_header("operation", "search")).await.unwrap();
    call(&proxy, request("GET", "http://backend.test/users/81723?page=3")).await.unwrap();

    for bulkhead in [&server.handle().snapshot().bulkhead, &client.handle().snapshot().bulkheads[1]]
    {
        let names: Vec<_> = bulkhead.routes.iter().map(|route| &route.route).collect();
        assert_eq!(names, ["GET /users/{id}", "search"]);
    }
}
