//! An idempotency key stays bound to the replica where it may have run.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use axum::body::Body;
use futures_util::future::join_all;
use http::Request;
use keel_tests::loopback::{
    Version, bind_refusing_socket, hyper_client, serve_goaway, serve_stream_resets,
};
use keel_tests::messages::{
    HttpBackend, RequestExt, RequestLog, request, response, scripted_backend,
};
use keel_tests::{Backend, Events, call, ms};
use tokio::time::sleep;
use tower_keel::endpoints::{Endpoints, PreviousAttempt};
use tower_keel::gate::Ending;
use tower_keel::preset::{ClientBuilder, HttpOptions};
use tower_keel::route::Route;
use tower_keel::telemetry::Event;
use tower_keel::time::Moment;
use tower_keel::{CallOptions, Deadline, Keel, RetrySettings};

const REPLICAS: [&str; 4] = ["http://a.test", "http://b.test", "http://c.test", "http://d.test"];

fn create_builder(origins: &[&str]) -> ClientBuilder<HttpOptions> {
    Keel::http().endpoints(origins.iter().copied()).idempotency_keys()
}

fn disable_retries(builder: ClientBuilder<HttpOptions>) -> ClientBuilder<HttpOptions> {
    builder.retry(RetrySettings::default().attempts(1))
}

fn create_write(key: impl ToString) -> Request<Body> {
    request("POST", "/charges").with_header("idempotency-key", &key.to_string())
}

fn list_hosts(request_log: &RequestLog) -> Vec<String> {
    request_log.all().iter().map(|received| received.head.uri.host().unwrap().into()).collect()
}

/// Responds with 200 after one second.
fn create_slow_backend(request_log: &RequestLog) -> HttpBackend {
    let request_log = request_log.clone();
    Backend::new(move |_, sent| {
        let request_log = request_log.clone();
        async move {
            request_log.read(sent).await?;
            sleep(ms(1000)).await;
            Ok(response("200"))
        }
    })
}

#[tokio::test(start_paused = true)]
async fn in_flight_key_survives_scale_up() {
    let request_log = RequestLog::default();
    let keel = create_builder(&REPLICAS[..2]).build().unwrap();
    let client = keel.layer(create_slow_backend(&request_log));
    let send_all = || join_all((0..40).map(|key| call(&client, create_write(key))));
    let first_calls = tokio::spawn(send_all());
    sleep(ms(10)).await;
    keel.handle().set_endpoints(REPLICAS).unwrap();
    send_all().await;
    first_calls.await.unwrap();

    let mut hosts_by_key = BTreeMap::<_, BTreeSet<_>>::new();
    for received in request_log.all() {
        let key = received.header("idempotency-key").unwrap().to_owned();
        hosts_by_key.entry(key).or_default().insert(received.head.uri.to_string());
    }
    assert_eq!(request_log.all().len(), 80);
    assert_eq!(hosts_by_key.values().filter(|hosts| hosts.len() > 1).count(), 0);
}

#[tokio::test(start_paused = true)]
async fn repeat_at_removed_replica_may_have_run() {
    let keel = create_builder(&REPLICAS[..1]).build().unwrap();
    let client = keel.layer(scripted_backend(["200"]).0);
    call(&client, create_write(7)).await.unwrap();
    keel.handle().set_endpoints(&REPLICAS[1..]).unwrap();
    let error = call(&client, create_write(7)).await.unwrap_err();
    assert_eq!(error.kind().as_str(), "endpoint_gone");
    assert!(error.may_have_run());
}

#[tokio::test(start_paused = true)]
async fn unsent_repeat_may_have_run() {
    // The repeat fails in the `prepare` hook, or times out while it waits there.
    for failure in ["error", "hang"] {
        for is_store_shared in [false, true] {
            let mut builder = create_builder(&REPLICAS).prepare(async |attempt| {
                match attempt.head.headers.get("failure").map(|value| value.as_bytes()) {
                    None => Ok(attempt),
                    Some(b"hang") => std::future::pending().await,
                    Some(_) => Err(io::Error::other("no signing key").into()),
                }
            });
            if is_store_shared {
                builder = builder.shared_store();
            }
            let client =
                disable_retries(builder).build().unwrap().layer(scripted_backend(["200"]).0);
            call(&client, create_write(7)).await.unwrap();
            for (key, expected) in [(7, true), (8, false)] {
                let write = create_write(key).with_header("failure", failure);
                let error = call(&client, write).await.unwrap_err();
                assert_eq!(error.may_have_run(), expected, "{failure} {is_store_shared} {key}");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn returning_replica_keeps_keys() {
    let (backend, request_log) = scripted_backend(["200"]);
    let keel = create_builder(&REPLICAS[..1]).build().unwrap();
    let client = keel.layer(backend);
    call(&client, create_write(7)).await.unwrap();
    keel.handle().set_endpoints(&REPLICAS[1..]).unwrap();
    keel.handle().set_endpoints(REPLICAS).unwrap();
    call(&client, create_write(7)).await.unwrap();
    assert_eq!(list_hosts(&request_log), ["a.test", "a.test"]);
}

#[tokio::test(start_paused = true)]
async fn returning_replica_receives_pinned_retry() {
    let (backend, request_log) = scripted_backend(["hang", "200"]);
    let keel = Keel::http().endpoints(["http://a.test"]).attempt_timeout(ms(500)).build().unwrap();
    let write = request("POST", "/").with(CallOptions::new().keyed());
    let write = tokio::spawn(call(&keel.layer(backend), write));
    sleep(ms(10)).await;
    keel.handle().set_endpoints(&REPLICAS[1..]).unwrap();
    keel.handle().set_endpoints(REPLICAS).unwrap();
    write.await.unwrap().unwrap();
    assert_eq!(list_hosts(&request_log), ["a.test", "a.test"]);
    assert!(keel.handle().snapshot().endpoints.iter().all(|replica| replica.in_flight == 0));
}

#[tokio::test]
async fn goaway_keeps_binding() {
    for last_stream_id in [0, 1] {
        let (origin, _) = serve_goaway(last_stream_id, h2::Reason::NO_ERROR).await;
        let (other_origin, other_requests) = serve_stream_resets(0, h2::Reason::NO_ERROR).await;
        let keel = disable_retries(create_builder(&[&origin])).build().unwrap();
        // The progress of a `String` body is not observable, so a GOAWAY proves nothing.
        let client = keel.layer(hyper_client::<String>(Version::Http2));
        let send = || call(&client, create_write(7).map(|_| String::from("120")));
        assert!(send().await.unwrap_err().may_have_run());
        keel.handle().set_endpoints([other_origin]).unwrap();
        assert_eq!(send().await.unwrap_err().kind().as_str(), "endpoint_gone");
        assert_eq!(other_requests.count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn cancellation_keeps_binding() {
    // hyper reports a request on a closed connection as cancelled.
    let backend: HttpBackend = Backend::new(async |_, sent: Request<Body>| {
        let socket = hyper_util::rt::TokioIo::new(tokio::io::duplex(64).0);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
        drop(connection);
        let error = sender.send_request(sent).await.unwrap_err();
        assert!(error.is_canceled());
        Err(error.into())
    });
    let keel = disable_retries(create_builder(&REPLICAS[..1])).build().unwrap();
    let client = keel.layer(backend);
    assert!(call(&client, create_write(7)).await.unwrap_err().may_have_run());
    keel.handle().set_endpoints(&REPLICAS[1..]).unwrap();
    let error = call(&client, create_write(7)).await.unwrap_err();
    assert_eq!(error.kind().as_str(), "endpoint_gone");
}

#[tokio::test]
async fn proof_of_unsent_releases_binding() {
    let (refuses_connections, _socket) = bind_refusing_socket();
    let (refuses_streams, _) = serve_stream_resets(usize::MAX, h2::Reason::REFUSED_STREAM).await;
    for origin in [refuses_connections, refuses_streams] {
        let (other_origin, _) = serve_stream_resets(0, h2::Reason::NO_ERROR).await;
        let keel = disable_retries(create_builder(&[&origin])).build().unwrap();
        let client = keel.layer(hyper_client(Version::Http2));
        assert!(!call(&client, create_write(7)).await.unwrap_err().may_have_run());
        keel.handle().set_endpoints([other_origin]).unwrap();
        assert_eq!(call(&client, create_write(7)).await.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn rendezvous_hash_is_stable() {
    let (backend, request_log) = scripted_backend(["200"]);
    let client = create_builder(&REPLICAS).build().unwrap().layer(backend);
    for key in 0..16 {
        call(&client, create_write(format!("order-{key}"))).await.unwrap();
    }
    // Computed with the reference implementation of XXH3. A change moves keys during a deployment.
    let initials: String = list_hosts(&request_log).iter().map(|host| &host[..1]).collect();
    assert_eq!(initials, "bdbcbbccbaaadaab");
}

#[tokio::test(start_paused = true)]
async fn repeated_key_does_not_eject_replica() {
    for repeat_response in
        ["409; should-retry: true", "409", "422", "500; idempotent-replayed: true"]
    {
        let backend = Backend::new(move |nth, sent: Request<Body>| async move {
            let is_repeat = nth > 0 && sent.headers()["idempotency-key"] == "repeated";
            Ok(response(if is_repeat { repeat_response } else { "200" }))
        });
        let events = Events::default();
        let builder = disable_retries(create_builder(&REPLICAS)).listen(events.listener());
        let client = builder.build().unwrap().layer(backend);
        call(&client, create_write("repeated")).await.unwrap();
        for key in 0..40 {
            call(&client, create_write(key)).await.unwrap();
        }
        for _ in 0..20 {
            call(&client, create_write("repeated")).await.unwrap();
        }
        assert_eq!(events.count(|event| event == Event::EndpointPutOut), 0, "{repeat_response}");
    }
}

#[tokio::test(start_paused = true)]
async fn keyed_conflict_is_not_a_failure() {
    // Another process sent the first request with this key.
    let keel = disable_retries(create_builder(&REPLICAS[..1])).build().unwrap();
    call(&keel.layer(scripted_backend(["409"]).0), create_write(7)).await.unwrap();
    assert_eq!(keel.handle().snapshot().endpoints[0].failing, 0.0);
}

#[tokio::test(start_paused = true)]
async fn read_with_key_is_not_bound() {
    let (backend, request_log) = scripted_backend(["503", "200"]);
    let client = Keel::http().endpoints(REPLICAS).build().unwrap().layer(backend);
    call(&client, request("GET", "/").with_header("idempotency-key", "7")).await.unwrap();
    assert_ne!(list_hosts(&request_log)[0], list_hosts(&request_log)[1]);
}

#[tokio::test(start_paused = true)]
async fn lease_without_link() {
    let endpoints = Endpoints::new([("a", 'a'), ("b", 'b')]).unwrap();
    let acquire = |key, previous| {
        endpoints.acquire_lease(Moment::now(), Deadline::NEVER, &Route::ALL, key, previous).unwrap()
    };
    let (first_target, lease) = acquire(Some(b"7"), None);
    assert!(endpoints.is_key_bound(b"\"7\""));
    for is_pinned in [false, true] {
        let previous = PreviousAttempt { endpoint: lease.endpoint_id(), is_pinned };
        assert_eq!(acquire(None, Some(previous)).0 == first_target, is_pinned);
    }
    lease.complete(Ending::Unreachable, true);
    assert!(!endpoints.is_key_bound(b"7"));

    drop(acquire(Some(b"7"), None));
    assert!(endpoints.is_key_bound(b"7"));
    assert!(acquire(Some(b"7"), None).1.has_other_attempt());
}
