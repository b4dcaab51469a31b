//! Client disconnects, handler failures, process crashes and store outages.

use std::future::pending;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use bytes::Bytes;
use http::{Response, StatusCode};
use tokio::time::{Instant, sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_keel::idempotency::{IdempotencySettings, Recovery, RequestKey};

use crate::support::*;

fn get_request_key<B>(request: &Request<B>) -> &RequestKey {
    request.extensions().get().unwrap()
}

/// Starts key `k` on a replica that then loses its store connection. Returns another replica's client.
async fn simulate_crash() -> FaultyStore {
    let store_client = FaultyStore::default();
    App::with_latency(Duration::MAX, store_client.build_layer())
        .start(build_keyed_request("k"))
        .await;
    store_client.set_state(StoreState::Down);
    store_client.connect_replica()
}

#[tokio::test(start_paused = true)]
async fn disconnect_runs_once() {
    let store_client = FaultyStore::default();
    let app = App::with_latency(LEASE * 3, store_client.build_layer());
    let other = App::without_latency(store_client.connect_replica().build_layer());
    timeout(SECOND, app.send(build_keyed_request("k"))).await.unwrap_err();
    other.send(build_keyed_request("k")).await.assert_in_progress();
    sleep(LEASE * 2).await;
    other.send(build_keyed_request("k")).await.assert_in_progress();
    sleep(LEASE).await;
    other.send(build_keyed_request("k")).await.assert_replays(1);
    assert_eq!((app.run_count(), other.run_count()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn disconnect_during_claim_completes_record() {
    let store_client = FaultyStore::default();
    let app = App::without_latency(store_client.build_layer());
    store_client.set_state(StoreState::Delaying(SECOND));
    timeout(SECOND / 2, app.send(build_keyed_request("k"))).await.unwrap_err();
    sleep(SECOND * 2).await;
    app.send(build_keyed_request("k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn drained_waits_for_detached_handlers() {
    let layer = build_layer();
    let handle = layer.handle();
    let app = App::with_latency(SECOND * 9, layer);
    let start = Instant::now();
    app.start(build_keyed_request("k")).await.abort();
    assert_eq!(handle.running(), 1);
    handle.drained().await;
    assert_eq!((start.elapsed().as_secs(), handle.running()), (9, 0));
    app.send(build_keyed_request("k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn handler_timeout_is_outcome_unknown() {
    let app = App::with_latency(
        Duration::MAX,
        build_layer_with(|settings| settings.handler_timeout(SECOND)),
    );
    app.send(build_keyed_request("k")).await.assert_outcome_unknown();
    app.send(build_keyed_request("k")).await.assert_outcome_unknown();
    assert_eq!(app.run_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn error_replayed_as_permanent() {
    for status in [StatusCode::BAD_REQUEST, StatusCode::CONFLICT, StatusCode::SERVICE_UNAVAILABLE] {
        let app = App::new(build_layer(), move |_, _| async move {
            (status, [("should-retry", "true")], "no")
        });
        app.send(build_keyed_request("k")).await;
        let repeat = app.send(build_keyed_request("k")).await;
        assert_eq!(
            (repeat.status, &repeat.body[..], repeat.is_replayed()),
            (status, &b"no"[..], true)
        );
        assert_eq!((repeat.header("should-retry"), app.run_count()), (Some("false"), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn panic_and_body_error_are_stored() {
    let panics = App::new(build_layer(), async |run, _| assert_eq!(run, 0, "this handler panics"));
    let breaks = App::new(build_layer(), async |_, _| {
        Body::from_stream(futures_util::stream::iter([Ok("half"), Err(io::Error::other("cut"))]))
    });
    for app in [panics, breaks] {
        app.send(build_keyed_request("k")).await.assert_problem(500, "handler failed");
        let repeat = app.send(build_keyed_request("k")).await;
        repeat.assert_problem(500, "handler failed");
        assert_eq!(
            (repeat.is_replayed(), repeat.header("should-retry"), app.run_count()),
            (true, Some("false"), 1)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn service_error_replayed_as_500() {
    let service =
        build_layer().layer(service_fn(async |_: Request| Err::<Response<Body>, _>("broken")));
    assert_eq!(service.clone().oneshot(build_keyed_request("k")).await.unwrap_err(), "broken");
    let repeat = service.oneshot(build_keyed_request("k")).await.unwrap();
    assert_eq!(repeat.status(), 500);
    assert_eq!(repeat.headers()["idempotent-replayed"], "true");
}

#[tokio::test(start_paused = true)]
async fn released_key_runs_again() {
    let app = App::new(build_layer(), async |run, request| {
        if run != 2 {
            get_request_key(&request).release();
        }
        assert_ne!(run, 3, "this run panics");
        charge(run, SECOND).await
    });
    app.send(build_keyed_request("k")).await.assert_ran(1);
    app.send(build_keyed_request("k")).await.assert_ran(2);
    app.send(build_keyed_request("k")).await.assert_replays(2);

    app.send(build_keyed_request("released, then panicked")).await;
    assert!(app.send(build_keyed_request("released, then panicked")).await.is_replayed());
}

#[tokio::test(start_paused = true)]
async fn crash_is_outcome_unknown_after_lease() {
    let app = App::without_latency(simulate_crash().await.build_layer());
    app.send(build_keyed_request("k")).await.assert_in_progress();
    sleep(LEASE).await;
    app.send(build_keyed_request("k")).await.assert_outcome_unknown();
    assert_eq!(app.run_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn recover_hook_response_is_stored() {
    let store_client = simulate_crash().await;
    let app = App::without_latency(store_client.build_layer().recover(async |request| {
        assert_eq!((get_request_key(&request).as_str(), &request.body()[..]), ("k", &b"120"[..]));
        Recovery::Respond(Response::builder().status(201).body(Bytes::from("run 7")).unwrap())
    }));
    app.send(build_keyed_request("k")).await.assert_in_progress();
    sleep(LEASE).await;
    app.send(build_keyed_request("k")).await.assert_replays(7);
    App::without_latency(store_client.build_layer())
        .send(build_keyed_request("k"))
        .await
        .assert_replays(7);
    assert_eq!(app.run_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn recovered_grpc_status_moves_to_trailers() {
    let app = App::without_latency(simulate_crash().await.build_layer().recover(async |_| {
        Recovery::Respond(
            Response::builder().header("grpc-status", 0).body("message".into()).unwrap(),
        )
    }));
    sleep(LEASE).await;
    let response = app.send(build_keyed_request("k")).await;
    assert_eq!((response.header("grpc-status"), &response.body[..]), (None, &b"message"[..]));
    assert_eq!(response.trailers.unwrap()["grpc-status"], "0");
}

#[tokio::test(start_paused = true)]
async fn failed_recover_hook_is_outcome_unknown() {
    let store_client = simulate_crash().await;
    sleep(LEASE).await;
    let layers = [
        store_client.build_layer().recover(async |_| Recovery::Unknown),
        store_client.build_layer().recover(|_| pending()),
        store_client.build_layer().recover(async |_| panic!("this hook panics")),
    ];
    for layer in layers {
        App::without_latency(layer).send(build_keyed_request("k")).await.assert_outcome_unknown();
    }
}

#[tokio::test(start_paused = true)]
async fn expired_owner_cannot_overwrite_successor() {
    for releases in [false, true] {
        let store_client = FaultyStore::default();
        let expired = App::new(store_client.build_layer(), move |_, request| async move {
            if releases {
                get_request_key(&request).release();
            }
            charge(99, LEASE * 2).await
        });
        let first = expired.start(build_keyed_request("k")).await;
        store_client.set_state(StoreState::Down);
        sleep(LEASE).await;

        let successor = App::with_latency(
            LEASE * 2,
            store_client.connect_replica().build_layer().recover(async |_| Recovery::Rerun),
        );
        let second = successor.start(build_keyed_request("k")).await;
        sleep(SECOND * 2).await;
        store_client.set_state(StoreState::Up);
        first.await.unwrap().assert_ran(99);
        expired.send(build_keyed_request("k")).await.assert_in_progress();
        second.await.unwrap().assert_ran(1);
        expired.send(build_keyed_request("k")).await.assert_replays(1);
    }
}

#[tokio::test(start_paused = true)]
async fn unavailable_store_returns_503() {
    let store_client = FaultyStore::default();
    let app = App::without_latency(store_client.build_layer());
    store_client.set_state(StoreState::Down);
    let response = app.send(build_keyed_request("k")).await;
    response.assert_problem(503, "not started");
    assert!(!format!("{response:?}").contains("secret-host"));
    store_client.set_state(StoreState::Up);
    app.send(build_keyed_request("k")).await.assert_ran(1);
}

#[tokio::test(start_paused = true)]
async fn completion_retried_after_outage() {
    let store_client = FaultyStore::default();
    let app = App::with_latency(SECOND, store_client.build_layer());
    let first = app.start(build_keyed_request("k")).await;
    store_client.set_state(StoreState::Down);
    first.await.unwrap().assert_ran(1);
    sleep(LEASE * 2).await;
    store_client.set_state(StoreState::Up);
    // The lease has ended, but this process is still retrying the completion.
    app.send(build_keyed_request("k")).await.assert_in_progress();
    sleep(SECOND).await;
    app.send(build_keyed_request("k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn grace_period_after_outage() {
    for finished in [true, false] {
        let store_client = FaultyStore::default();
        let handler_time = if finished { SECOND } else { LEASE * 3 };
        App::with_latency(handler_time, store_client.build_layer())
            .start(build_keyed_request("k"))
            .await;
        store_client.set_state(StoreState::Down);
        sleep(LEASE * 2 + SECOND).await;
        let repeat = App::without_latency(store_client.connect_replica().build_layer())
            .start(build_keyed_request("k"))
            .await;
        store_client.set_state(StoreState::Up);
        let repeat = repeat.await.unwrap();
        if finished { repeat.assert_replays(1) } else { repeat.assert_in_progress() }
    }
}

#[tokio::test(start_paused = true)]
async fn unacknowledged_claim_is_released() {
    for same_replica in [true, false] {
        let store_client = FaultyStore::default();
        let app = App::without_latency(store_client.build_layer());
        store_client.set_state(StoreState::DroppingReplies);
        let first = app.start(build_keyed_request("k")).await;
        store_client.set_state(StoreState::Down);
        first.await.unwrap().assert_problem(503, "not started");
        sleep(LEASE * 2).await;
        store_client.set_state(StoreState::Up);
        if same_replica {
            app.send(build_keyed_request("k")).await.assert_ran(1);
        } else {
            sleep(SECOND).await;
            App::without_latency(store_client.connect_replica().build_layer())
                .send(build_keyed_request("k"))
                .await
                .assert_ran(1);
        }
        sleep(LEASE).await;
        app.send(build_keyed_request("k")).await.assert_replays(1);
    }
}

#[tokio::test(start_paused = true)]
async fn delayed_claim_is_released() {
    let store_client = FaultyStore::default();
    store_client.set_state(StoreState::Delaying(SECOND * 7));
    let first =
        App::without_latency(store_client.build_layer()).start(build_keyed_request("k")).await;
    store_client.set_state(StoreState::Up);
    first.await.unwrap().assert_problem(503, "not started");
    sleep(LEASE * 2).await;
    App::without_latency(store_client.connect_replica().build_layer())
        .send(build_keyed_request("k"))
        .await
        .assert_ran(1);
}

#[tokio::test(start_paused = true)]
async fn background_retries_are_bounded() {
    let store_client = FaultyStore::default();
    let layer =
        store_client.build_layer().with(IdempotencySettings::default().max_pending(3)).unwrap();
    let handle = layer.handle();
    let app = App::without_latency(layer);
    let start = Instant::now();
    store_client.set_state(StoreState::Down);
    for key in ["a", "b", "c"] {
        app.send(build_keyed_request(key)).await.assert_problem(503, "store");
    }
    app.send(build_keyed_request("d")).await.assert_problem(503, "Too many");
    handle.drained().await;
    assert_eq!(start.elapsed().as_secs(), 5 * 60);
}
