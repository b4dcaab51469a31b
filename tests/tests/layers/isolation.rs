//! Isolation: one call never blocks or cancels another, or consumes its timeout.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use keel_tests::messages::{data, endless_body, frames, get, request, response, scripted_backend};
use keel_tests::{Backend, MockAction, call, measure_duration, ms, start};
use tokio::runtime::{Builder, Runtime};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_http::trace::TraceLayer;
use tower_keel::breaker::BreakerState;
use tower_keel::{
    BulkheadLayer, CircuitBreakerLayer, Error, FallbackLayer, Keel, RateLimitLayer, RespondLayer,
    RetryLayer, TimeoutLayer,
};

use crate::opens_after;

#[tokio::test(start_paused = true)]
async fn immediate_failure_loop_yields() {
    let open = CircuitBreakerLayer::call();
    open.handle().force_open();
    let exhausted_limiter =
        RateLimitLayer::new(1, ms(3_600_000)).unwrap().layer(Backend::from_requests());
    call(&exhausted_limiter, MockAction::Succeed(0)).await.unwrap();
    let failing = [
        TimeoutLayer::call(Duration::ZERO).layer(Backend::from_requests()).boxed_clone(),
        open.layer(Backend::from_requests()).boxed_clone(),
        BulkheadLayer::call(0).layer(Backend::from_requests()).boxed_clone(),
        exhausted_limiter.boxed_clone(),
    ];
    for service in failing {
        let other_task = tokio::spawn(async {});
        for _ in 0..1000 {
            call(&service, MockAction::Hang).await.unwrap_err();
        }
        assert!(other_task.is_finished());
    }
}

#[tokio::test]
async fn server_timeout_stops_looping_handler() {
    let client = Keel::http().build().unwrap().layer(scripted_backend(["hang"]).0);
    let handler = service_fn(move |_: Request<Body>| {
        let (client, start_time) = (client.clone(), tokio::time::Instant::now());
        async move {
            while call(&client, get()).await.is_err() && start_time.elapsed() < ms(2000) {}
            Ok::<_, Infallible>(response("200"))
        }
    });
    let server = Keel::server().timeout(ms(50)).build().unwrap().layer(handler);
    assert_eq!(server.oneshot(get()).await.unwrap().status(), 504);
}

#[tokio::test(start_paused = true)]
async fn short_deadline_does_not_cancel_shared_call() {
    let retry = RetryLayer::call().repeatable(|(): &()| true);
    let tokens = Backend::from_actions([MockAction::Fail(10), MockAction::Succeed(300)]);
    let client = (TimeoutLayer::call(ms(5000)).whole_call(), retry, TimeoutLayer::call(ms(1000)));
    let refresh = client.layer(tokens).oneshot(()).map(|result| result.is_ok()).boxed().shared();
    let waiting_for = |time| {
        let refresh = refresh.clone();
        let handler = service_fn(move |()| refresh.clone().map(Ok::<_, Infallible>));
        TimeoutLayer::call(ms(time)).layer(handler).oneshot(())
    };

    let mut long_timeout_call = Box::pin(waiting_for(30_000));
    assert!((&mut long_timeout_call).now_or_never().is_none());
    assert!(waiting_for(20).await.unwrap_err().is_timeout());
    assert!(long_timeout_call.await.unwrap());
}

#[test]
fn timeout_fires_after_runtime_switch() {
    let runtime =
        || Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let wait = |runtime: &Runtime, action| {
        let limited = TimeoutLayer::call(ms(200)).layer(Backend::from_requests());
        runtime.block_on(async { timeout(ms(5000), limited.oneshot(action)).await })
    };
    let both = move || {
        let (first, second) = (runtime(), runtime());
        wait(&first, MockAction::Succeed(1)).unwrap().unwrap();
        wait(&second, MockAction::Hang).unwrap().unwrap_err()
    };
    let outer = runtime();
    assert!(outer.block_on(outer.spawn_blocking(both)).unwrap().is_timeout());
}

#[tokio::test(start_paused = true)]
async fn cancelled_readiness_wait_not_inherited() {
    for still_unready_for in [0, 300] {
        let backend = Backend::from_requests();
        let mut service = TimeoutLayer::call(ms(1000)).layer(backend.clone());
        backend.set_ready(false);
        timeout(ms(600), service.ready()).await.unwrap_err();
        sleep(ms(300)).await;
        let recover = async {
            sleep(ms(still_unready_for)).await;
            backend.set_ready(true);
        };
        tokio::join!(recover, service.oneshot(MockAction::Succeed(690))).1.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn key_override_isolated_and_read_inserts_nothing() {
    let layer = CircuitBreakerLayer::call().with(opens_after(9).max_keys(1)).unwrap();
    let backend = Backend::new(|_, (_, action): (u32, MockAction)| action.run());
    let handle = layer.handle();
    let service = layer.per_key(|request: &(u32, MockAction)| request.0).layer(backend);
    assert_eq!(handle.for_key("unseen").state(), BreakerState::Closed);
    assert_eq!(handle.snapshot().len(), 1);

    let in_flight = start(&service, (1, MockAction::Hang)).await;
    handle.for_key("2").force_open();
    drop(in_flight);
    for key in 3..100 {
        call(&service, (key, MockAction::Succeed(0))).await.unwrap();
    }
    call(&service, (2, MockAction::Succeed(0))).await.unwrap_err();
}

#[tokio::test(start_paused = true)]
async fn server_rejection_status_survives_middleware() {
    let traced = || (RespondLayer::new(), TraceLayer::new_for_http());
    let limited = (traced(), RateLimitLayer::new(1, ms(60_000)).unwrap());
    let limited = limited.layer(scripted_backend(["200"]).0);
    call(&limited, get()).await.unwrap();
    assert_eq!(call(&limited, get()).await.unwrap().status(), 429);

    let queued =
        (traced(), BulkheadLayer::server(0).queue(1, ms(10))).layer(scripted_backend(["200"]).0);
    assert_eq!(call(&queued, get()).await.unwrap().status(), 503);
}

#[tokio::test(start_paused = true)]
async fn upload_stall_ignored_without_retry_layer() {
    let breaker = CircuitBreakerLayer::http();
    let client = (&breaker, TimeoutLayer::http(ms(1000))).layer(scripted_backend(["hang"]).0);
    call(&client, request("PUT", "/").map(|_| endless_body(3_600_000))).await.unwrap_err();
    assert_eq!(breaker.handle().counts().failed, 0);
}

#[tokio::test(start_paused = true)]
async fn recorded_upload_releases_read_buffers() {
    let buffers: Vec<_> = (0..100).map(|_| Bytes::from(vec![7; 8192])).collect();
    let chunks: Vec<_> = buffers.iter().map(|buffer| data(buffer.slice(..16))).collect();
    let backend = Backend::new(async |_, request: Request<Body>| {
        request.collect().await?;
        std::future::pending::<Result<Response<Body>, _>>().await
    });
    let upload = request("PUT", "/").map(|_| frames(0, chunks));
    let mut waiting = Box::pin(RetryLayer::http().layer(backend).oneshot(upload));
    timeout(ms(10), &mut waiting).await.unwrap_err();
    assert!(buffers.iter().all(Bytes::is_unique));
}

#[tokio::test(start_paused = true)]
async fn total_replay_limit_enforced_and_released() {
    let backend = Backend::new(async |_, request: Request<Body>| {
        let length = request.collect().await?.aggregate();
        assert!([5, 2 << 20].contains(&bytes::Buf::remaining(&length)));
        sleep(ms(100)).await;
        Ok(response("503"))
    });
    let budget = tower_keel::BudgetSettings::default().enabled(false);
    let keel = Keel::http().budget(budget).build().unwrap();
    keel.handle().breaker().disable();
    let (client, chunk) = (keel.layer(backend), Bytes::from(vec![1; 256 << 10]));
    let is_retried = async |body: Body| {
        let (_, duration) =
            measure_duration(call(&client, request("PUT", "/").map(|_| body))).await;
        duration > ms(200)
    };
    let large = || frames(0, vec![chunk.clone(); 8].into_iter().map(data));

    let uploads = (0..100).map(|_| large()).chain([frames(0, [data("small")])]);
    let retried = join_all(uploads.map(&is_retried)).await;
    let retained = retried.iter().filter(|&&retried| retried).count();
    assert!((25..=33).contains(&retained) && retried[100], "retained: {retained}");
    assert!(is_retried(large()).await);
}

#[tokio::test(start_paused = true)]
async fn fallback_keeps_not_sent_only_for_original_error() {
    let full = || BulkheadLayer::call(0).layer(Backend::from_requests());
    let clone_request = |action: &MockAction| *action;
    let returns_error =
        FallbackLayer::when(Error::is_refusal, clone_request, async |_, error| Err(error));
    let outer = (TimeoutLayer::call(ms(9)), returns_error).layer(full()).oneshot(MockAction::Hang);
    assert!(!outer.await.unwrap_err().may_have_run());

    let side_effect_handler =
        FallbackLayer::when(Error::is_refusal, clone_request, move |action, _| {
            full().oneshot(action)
        });
    assert!(
        side_effect_handler
            .layer(full())
            .oneshot(MockAction::Hang)
            .await
            .unwrap_err()
            .may_have_run()
    );
}
