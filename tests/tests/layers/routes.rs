//! A preset's breakers, by origin and by route.

use axum::body::Body;
use http::Request;
use keel_tests::messages::{HttpBackend, request, response};
use keel_tests::{Backend, Events, call, ms};
use tokio::time::sleep;
use tower_keel::breaker::BreakerState::{Closed, Open};
use tower_keel::telemetry::Event;
use tower_keel::{ErrorKind, Keel};

use crate::error_kind;

/// Fails the paths that start with `/bad`.
fn partly_failing_backend() -> HttpBackend {
    Backend::new(async |_, sent: Request<Body>| {
        Ok(response(if sent.uri().path().starts_with("/bad") { "500" } else { "200" }))
    })
}

fn post(path: &str) -> Request<Body> {
    request("POST", &format!("http://shop.test{path}"))
}

#[tokio::test(start_paused = true)]
async fn healthy_route_admitted_among_failing_routes() {
    for bad in [&["/bad"][..], &["/bad/a", "/bad/b", "/bad/c"]] {
        let client = Keel::http().build().unwrap().layer(partly_failing_backend());
        for round in 0..2000 {
            let _ = call(&client, post(bad[round % bad.len()])).await;
            sleep(ms(10)).await;
            if round % 500 == 499 {
                assert_eq!(call(&client, post("/good")).await.unwrap().status(), 200, "{bad:?}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn route_failures_leave_origin_closed() {
    let (keel, backend) = (Keel::http().build().unwrap(), partly_failing_backend());
    for route in 0..60 {
        call(&keel.layer(backend.clone()), post(&format!("/bad/r{route}"))).await.unwrap();
        sleep(ms(100)).await;
    }
    assert_eq!(keel.handle().breaker().for_key("http://shop.test").state(), Closed);
}

#[tokio::test(start_paused = true)]
async fn origin_handle_controls_routes() {
    let keel = Keel::http().build().unwrap();
    let (client, breaker) =
        (keel.layer(partly_failing_backend()), keel.handle().breaker().for_key("http://shop.test"));
    call(&client, post("/good")).await.unwrap();
    for _ in 0..10 {
        sleep(ms(120)).await;
        call(&client, post("/bad/7")).await.unwrap();
    }
    let routes: Vec<_> =
        breaker.counts().routes.into_iter().map(|r| (r.key.unwrap(), r.state)).collect();
    assert_eq!(routes, [("POST /bad/{id}".into(), Open), ("POST /good".into(), Closed)]);

    breaker.close();
    call(&client, post("/bad/8")).await.unwrap();
    breaker.force_open();
    assert_eq!(error_kind(call(&client, post("/good")).await), ErrorKind::CircuitOpen);
}

#[tokio::test(start_paused = true)]
async fn idle_route_outage_expires() {
    let events = Events::default();
    let client =
        Keel::http().listen(events.listener()).build().unwrap().layer(partly_failing_backend());
    for _ in 0..10 {
        sleep(ms(120)).await;
        call(&client, post("/bad")).await.unwrap();
    }
    sleep(ms(11_000)).await;
    call(&client, post("/good")).await.unwrap();
    let states = events.filter_map(|event| match event {
        Event::BreakerChanged { to, .. } => Some(to),
        _ => None,
    });
    assert_eq!(states, [Open, Closed]);
}

#[tokio::test(start_paused = true)]
async fn single_connection_failure_stays_closed() {
    let backend = Backend::new(async |call_index, _: Request<Body>| {
        sleep(ms(20)).await;
        if (100..140).contains(&call_index) {
            Err(std::io::Error::other("broken pipe").into())
        } else {
            Ok(response("200"))
        }
    });
    let client = Keel::http().build().unwrap().layer(backend);
    for concurrency in [100, 40] {
        futures_util::future::join_all((0..concurrency).map(|_| call(&client, post("/orders"))))
            .await;
    }
    assert_eq!(call(&client, post("/orders")).await.unwrap().status(), 200);
}
