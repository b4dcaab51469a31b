//! The idempotency layer with the other layers, on the server and on the client.

use std::convert::Infallible;
use std::future::ready;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::IntoResponse;
use futures_util::future::join_all;
use futures_util::{FutureExt, TryFutureExt};
use http::StatusCode;
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_http::trace::TraceLayer;
use tower_keel::{
    BulkheadLayer, CircuitBreakerLayer, Keel, RateLimitLayer, RespondLayer, RetrySettings,
    TimeoutLayer, vouch,
};

use crate::support::*;

const MILLISECOND: Duration = Duration::from_millis(1);

fn build_saturated_server() -> axum::Router {
    axum::Router::new().layer((RespondLayer::new(), BulkheadLayer::server(0)))
}

#[tokio::test(start_paused = true)]
async fn inner_rejection_not_stored() {
    let app = App::without_layer(|run, _| charge(run, SECOND)).wrap(|router| {
        router.layer((build_layer(), RespondLayer::new(), BulkheadLayer::server(1)))
    });
    let first = app.start(build_keyed_request("first")).await;
    assert_eq!(app.send(build_keyed_request("k")).await.status, 503);
    first.await.unwrap().assert_ran(1);
    app.send(build_keyed_request("k")).await.assert_ran(2);
}

#[tokio::test(start_paused = true)]
async fn propagated_rejection_is_stored() {
    let breaker = CircuitBreakerLayer::call();
    breaker.handle().force_open();
    let dependency = breaker.layer(service_fn(|()| ready(Ok::<_, Infallible>(()))));
    let handler = service_fn(move |_: Request| {
        dependency.clone().oneshot(()).map_ok(|()| StatusCode::CREATED.into_response())
    });
    let server = ServiceBuilder::new()
        .layer(build_layer())
        .layer(Keel::server().build().unwrap())
        .service(handler);
    for is_replayed in [false, true] {
        let response = server.clone().oneshot(build_keyed_request("k")).await.unwrap();
        assert_eq!(response.status(), 502);
        assert_eq!(response.headers().contains_key("idempotent-replayed"), is_replayed);
    }
}

#[tokio::test(start_paused = true)]
async fn success_stored_after_rejected_forward() {
    let app = App::new(build_layer(), |run, request| {
        build_saturated_server().oneshot(request).then(move |_| charge(run, Duration::ZERO))
    });
    app.send(build_keyed_request("k")).await.assert_ran(1);
    app.send(build_keyed_request("k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn async_write_with_rejected_forward_runs_once() {
    let charges_first = App::new(build_layer(), |run, request| {
        charge(run, MILLISECOND).then(|_| build_saturated_server().oneshot(request))
    });
    let through_a_bulkhead = App::new(build_layer(), |run, request| {
        let next = BulkheadLayer::server(1).layer(build_saturated_server());
        charge(run, MILLISECOND).then(|_| next.oneshot(request))
    });
    let forwards_first = App::new(build_layer(), async |run, request| {
        let rejection = build_saturated_server().oneshot(request).await;
        charge(run, MILLISECOND).await;
        rejection
    });
    let mut run_count = Vec::new();
    for app in [charges_first, through_a_bulkhead, forwards_first] {
        for _ in 0..2 {
            assert_eq!(app.send(build_keyed_request("k")).await.status, 503);
        }
        run_count.push(app.run_count());
    }
    assert_eq!(run_count, [1, 1, 1]);
}

#[tokio::test(start_paused = true)]
async fn rejection_after_queueing_not_stored() {
    let limit = RateLimitLayer::new(1, SECOND * 10).unwrap();
    let queue = BulkheadLayer::server(1).queue(1, SECOND * 5);
    let app = App::without_layer(|run, _| charge(run, SECOND)).wrap(|router| {
        router.layer((
            build_layer(),
            RespondLayer::new(),
            queue,
            vouch(TraceLayer::new_for_http()),
            limit,
        ))
    });
    let first = app.start(build_keyed_request("first")).await;
    assert_eq!(app.send(build_keyed_request("k")).await.status, 429);
    first.await.unwrap().assert_ran(1);
    sleep(SECOND * 10).await;
    app.send(build_keyed_request("k")).await.assert_ran(2);
}

#[tokio::test(start_paused = true)]
async fn replayed_error_omits_retry_after() {
    let app = App::new(build_layer(), |_, _| {
        ready((StatusCode::SERVICE_UNAVAILABLE, [("retry-after", "1")]))
    });
    assert_eq!(app.send(build_keyed_request("k")).await.header("retry-after"), Some("1"));
    assert_eq!(app.send(build_keyed_request("k")).await.header("retry-after"), None);
}

#[tokio::test(start_paused = true)]
async fn detached_handler_holds_bulkhead_permit() {
    let app = App::with_latency(SECOND, build_layer())
        .wrap(|router| router.layer((RespondLayer::new(), BulkheadLayer::server(2))));
    for key in 0..20 {
        app.start(build_keyed_request(&key.to_string())).await.abort();
    }
    assert_eq!(app.run_count(), 2);
    sleep(SECOND).await;
    app.send(build_keyed_request("later")).await.assert_ran(3);
}

#[tokio::test(start_paused = true)]
async fn caller_deadline_does_not_cancel_handler() {
    let handler = |run, _| {
        let dependency = service_fn(|run| charge(run, MILLISECOND * 50).map(Ok::<_, Infallible>));
        TimeoutLayer::call(SECOND).layer(dependency).oneshot(run)
    };
    let server = || Keel::server().deadline_header("x-wait".parse().unwrap()).build().unwrap();
    for deadline in
        [("x-envoy-expected-rq-timeout-ms", "1"), ("x-wait", "1"), ("grpc-timeout", "1m")]
    {
        let outside =
            App::without_layer(handler).wrap(|router| router.layer((server(), build_layer())));
        let inside =
            App::without_layer(handler).wrap(|router| router.layer((build_layer(), server())));
        for (app, status) in [(outside, 504), (inside, 201)] {
            let short_deadline_request =
                start_request("ann", "k").header(deadline.0, deadline.1).body("120".into());
            assert_eq!(app.send(short_deadline_request.unwrap()).await.status, status);
            sleep(SECOND).await;
            app.send(build_keyed_request("k")).await.assert_replays(1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn client_retries_only_in_progress_409() {
    for status in [StatusCode::CREATED, StatusCode::CONFLICT] {
        let store_client = FaultyStore::default();
        let app = App::new(store_client.build_layer(), move |_, _| async move {
            sleep(MILLISECOND * 300).await;
            status
        });
        let retry = RetrySettings::default().attempts(10);
        let preset =
            Keel::http().idempotency_keys().attempt_timeout(MILLISECOND * 100).retry(retry);
        let order =
            Request::post("http://shop/charges").header("caller", "ann").body(Body::from("120"));
        let response =
            preset.build().unwrap().layer(app.router.clone()).oneshot(order.unwrap()).await;
        // One claim for each attempt (timed out, in progress, replayed), and one completion.
        assert_eq!(
            (response.unwrap().status(), app.run_count(), store_client.operation_count()),
            (status, 1, 4)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn routes_share_layer_limits() {
    let layer = build_layer_with(|settings| settings.max_running(2));
    let app = App::without_layer(|run, _| charge(run, SECOND)).wrap(|router| {
        axum::Router::new().nest("/a", router.clone()).nest("/b", router).layer(layer)
    });
    let orders = (0..20).map(|key| {
        let path = if key % 2 == 0 { "/a/charges" } else { "/b/charges" };
        app.send(start_request("ann", &key.to_string()).uri(path).body(Body::empty()).unwrap())
    });
    join_all(orders).await;
    assert_eq!(app.run_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn sync_write_with_rejected_forward_runs_once() {
    let app = App::new(build_layer(), |_, request| build_saturated_server().oneshot(request));
    for _ in 0..3 {
        assert_eq!(app.send(build_keyed_request("k")).await.status, 503);
    }
    assert_eq!(app.run_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn handler_task_survives_disconnect() {
    tokio::task_local!(static TENANT: u8);
    let app = App::new(build_layer(), async |run, _| {
        let get_task_context = || (TENANT.try_get().is_ok(), tokio::task::try_id());
        let before = get_task_context();
        let response = charge(run, SECOND).await;
        assert_eq!(get_task_context(), before);
        response
    });
    let disconnecting_call =
        tokio::time::timeout(MILLISECOND, TENANT.scope(7, app.send(build_keyed_request("k"))));
    assert!(disconnecting_call.await.is_err());
    sleep(SECOND * 2).await;
    app.send(build_keyed_request("k")).await.assert_replays(1);
}

#[tokio::test(start_paused = true)]
async fn only_linked_rejection_releases_key() {
    let build_exhausted_limit = async || {
        let limit = RateLimitLayer::new(1, SECOND).unwrap();
        limit.layer(service_fn(async |()| Ok::<_, Infallible>(()))).oneshot(()).await.unwrap();
        limit
    };
    let first = build_exhausted_limit().await;
    let second = build_exhausted_limit().await;
    let app = || App::without_layer(|run, _| charge(run, Duration::ZERO));
    let linked = app().wrap(|router| router.layer((RespondLayer::new(), build_layer(), first)));
    let unlinked =
        app().wrap(|router| router.layer((RespondLayer::new(), second)).layer(build_layer()));
    for app in [&linked, &unlinked] {
        assert_eq!(app.send(build_keyed_request("k")).await.status, 429);
    }
    sleep(SECOND).await;
    linked.send(build_keyed_request("k")).await.assert_ran(1);
    assert_eq!(unlinked.send(build_keyed_request("k")).await.status, 429);
}

#[tokio::test(start_paused = true)]
async fn client_receives_slow_write_result() {
    let app = App::with_latency(SECOND * 25, build_layer());
    let order =
        Request::post("http://shop/charges").header("caller", "ann").body(Body::from("120"));
    let client = Keel::http().idempotency_keys().build().unwrap().layer(app.router.clone());
    assert_eq!(
        (client.oneshot(order.unwrap()).await.unwrap().status().as_u16(), app.run_count()),
        (201, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn settings_update_reaches_clones() {
    let original = build_layer();
    let app = App::with_latency(Duration::ZERO, original.clone());
    let build_unkeyed_request =
        || Request::post("/charges").header("caller", "ann").body(Body::empty()).unwrap();
    let handle = original.handle();
    original.with(handle.settings().require_key(true)).unwrap();
    assert_eq!(app.send(build_unkeyed_request()).await.status, 400);
    handle.update(handle.settings().require_key(false)).unwrap();
    assert_eq!(app.send(build_unkeyed_request()).await.status, 201);
}
