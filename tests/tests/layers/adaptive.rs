use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, TryFutureExt};
use keel_tests::messages::{get, response};
use keel_tests::{Backend, MockAction, call, ms};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt};
use tower_keel::bulkhead::BulkheadHandle;
use tower_keel::{BulkheadLayer, BulkheadSettings, Deadline, Error, Keel, TimeoutLayer};

type Limited<Req> = BoxCloneService<Req, (), Error>;

fn limited_service<Req: Send + 'static>(
    backend: Backend<Req, ()>,
) -> (Limited<Req>, BulkheadHandle) {
    let bulkhead = BulkheadLayer::call(10_000).adaptive();
    ((TimeoutLayer::call(ms(1000)), &bulkhead).layer(backend).boxed_clone(), bulkhead.handle())
}

/// Completes one call per `service_time`, in FIFO order, including cancelled calls.
fn serial_backend(service_time: Duration) -> Backend<(), ()> {
    let available_at = Arc::new(Mutex::new(Instant::now()));
    Backend::new(move |_, ()| {
        let mut available_at = available_at.lock().unwrap();
        *available_at = Instant::now().max(*available_at) + service_time;
        let completion = sleep_until(*available_at);
        completion.map(Ok)
    })
}

/// Sends `calls` requests, `interval` apart, and returns the success count.
async fn send_load<F>(calls: usize, interval: Duration, mut call: impl FnMut(usize) -> F) -> usize
where
    F: Future<Output = Result<(), Error>> + Send + 'static,
{
    let mut tasks = Vec::new();
    for call_index in 0..calls {
        tasks.push(tokio::spawn(call(call_index)));
        sleep(interval).await;
    }
    join_all(tasks).await.into_iter().filter(|result| matches!(result, Ok(Ok(())))).count()
}

#[tokio::test(start_paused = true)]
async fn overload_goodput_and_recovery() {
    let (service, handle) = limited_service(serial_backend(ms(10)));
    let served = send_load(10_000, ms(3), |_| call(&service, ())).await;
    assert!(served > 2700, "served {served} calls of a capacity of 3,000");
    assert!(handle.counts().routes[0].limit.is_some_and(|limit| limit < 100));

    assert_eq!(send_load(500, ms(20), |_| call(&service, ())).await, 500);
    assert_eq!(handle.counts().routes[0].limit, None);
}

#[tokio::test(start_paused = true)]
async fn queue_growth_detected_at_high_rate() {
    let (service, _) = limited_service(serial_backend(Duration::from_micros(200)));
    let ten_callers = (0..10).map(|_| send_load(4000, ms(1), |_| call(&service, ())));
    let served: usize = join_all(ten_callers).await.into_iter().sum();
    assert!(served > 20_000, "served {served} calls of a capacity of 20,000 and the queue");
}

#[tokio::test(start_paused = true)]
async fn short_bursts_not_rejected() {
    let (service, _) = limited_service(serial_backend(ms(10)));
    for _ in 0..10 {
        let (burst, low_rate_successes) = tokio::join!(
            join_all((0..80).map(|_| call(&service, ()))),
            send_load(40, ms(50), |_| call(&service, ()))
        );
        assert!(burst.iter().all(Result::is_ok) && low_rate_successes == 40);
    }
}

#[tokio::test(start_paused = true)]
async fn shift_to_slow_route_not_rejected() {
    let (service, _) = limited_service(Backend::from_requests());
    let action = |call_index: usize| {
        MockAction::Succeed(if (call_index / 1000).is_multiple_of(2) { 2 } else { 850 })
    };
    assert_eq!(send_load(4000, ms(2), |call_index| call(&service, action(call_index))).await, 4000);
}

#[tokio::test(start_paused = true)]
async fn short_deadline_keeps_limit() {
    let (service, handle) = limited_service(Backend::from_requests());
    send_load(10, ms(1), |_| call(&service, MockAction::Succeed(20))).await;
    let short_deadline_call =
        |_| Deadline::after(ms(1)).scope(call(&service, MockAction::Succeed(20)));
    assert_eq!(send_load(1000, ms(1), short_deadline_call).await, 0);
    assert_eq!(handle.counts().routes[0].limit, None);
}

#[tokio::test(start_paused = true)]
async fn cancellations_do_not_starve_long_deadlines() {
    // Sequential calls form no queue. With concurrent calls, the first long deadline removes the limit.
    for (interval, min_served) in [(201, 300), (20, 240)] {
        let (service, _) = limited_service(Backend::from_requests());
        send_load(5, ms(5), |_| call(&service, MockAction::Succeed(2))).await;
        let disconnect = |_| {
            let call = tokio::time::timeout(ms(200), call(&service, MockAction::Succeed(500)));
            async { call.await.unwrap_or(Ok(())) }
        };
        send_load(30, ms(interval), disconnect).await;
        let served = send_load(300, ms(10), |_| call(&service, MockAction::Succeed(500))).await;
        assert!(served >= min_served, "{served}");
    }
}

#[tokio::test(start_paused = true)]
async fn burst_near_timeout_not_rejected() {
    for burst in [1200, 1600] {
        let workers = Arc::new(Semaphore::new(20));
        let backend = Backend::new(move |_, _: http::Request<axum::body::Body>| {
            let workers = workers.clone();
            async move {
                let _worker = workers.acquire().await;
                sleep(ms(50)).await;
                Ok(response("200"))
            }
        });
        let client = Keel::http().attempt_timeout(ms(5000)).build().unwrap().layer(backend);
        let mut calls = Vec::new();
        for tick in 0..3000 {
            let start = |_| tokio::spawn(call(&client, get()).map_ok(drop));
            calls.extend((0..if tick == 1000 { burst } else { 1 }).map(start));
            sleep(ms(5)).await;
        }
        for call in calls {
            call.await.unwrap().unwrap();
        }
    }
}

/// Calls a backend with `worker_count` workers that each take 50 ms for a call.
fn create_pool(worker_count: usize) -> impl Fn() -> BoxFuture<'static, io::Result<()>> + Clone {
    let workers = Arc::new(Semaphore::new(worker_count));
    move || {
        let workers = workers.clone();
        async move {
            let _worker = workers.acquire().await;
            sleep(ms(50)).await;
            Ok(())
        }
        .boxed()
    }
}

#[tokio::test(start_paused = true)]
async fn closed_loop_not_rejected() {
    let preset = Keel::call(|_: &io::Error| true).build().unwrap();
    let send = create_pool(20);
    let run_worker = async |_| {
        for _ in 0..5 {
            preset.once(send()).await.unwrap();
        }
    };
    join_all((0..1000).map(run_worker)).await;
}

#[tokio::test(start_paused = true)]
async fn client_fair_by_protects_quiet_tenant() {
    let preset = Keel::call(|_: &io::Error| true).deadline(ms(2000)).build().unwrap();
    let send = create_pool(10);
    let call_as = |tenant: &'static str| {
        let preset = preset.clone();
        let response = send();
        async move { preset.call().fair_by(tenant).once(response).await }
    };
    let (noisy_count, quiet_count) = tokio::join!(
        send_load(5000, ms(2), |_| call_as("noisy")),
        send_load(200, ms(50), |_| call_as("quiet"))
    );
    assert!(noisy_count < 3000 && quiet_count == 200, "{noisy_count}, {quiet_count}");
}

#[test]
fn invalid_target_latency_rejected() {
    let settings = || BulkheadSettings::default().target_latency(ms(100));
    for invalid in [settings().target_latency(ms(0)), settings().adaptive(false)] {
        let error = Keel::server().bulkhead(invalid).build().unwrap_err();
        assert!(error.to_string().contains("bulkhead.target_latency"), "{error}");
    }
}
