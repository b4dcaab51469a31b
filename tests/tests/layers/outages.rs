//! Waiting for a backend to recover from an outage.

use std::time::Duration;

use axum::body::Body;
use futures_util::TryFutureExt;
use futures_util::future::join_all;
use http::Request;
use keel_tests::messages::{HttpBackend, RequestExt, get, request, response, scripted_backend};
use keel_tests::{Backend, call, measure_duration, ms};
use tokio::time::{Instant, sleep};
use tower::Layer;
use tower_keel::breaker::BreakerState;
use tower_keel::http::Attempts;
use tower_keel::{
    BreakerSettings, CallOptions, CircuitBreakerLayer, ErrorKind, Keel, RetryLayer, RetrySettings,
};

use crate::error_kind;

fn backend_with_outage(time: Duration) -> HttpBackend {
    let recovery_time = Instant::now() + time;
    Backend::new(move |_, _: Request<Body>| async move {
        Ok(response(if Instant::now() < recovery_time { "503" } else { "200" }))
    })
}

fn post() -> Request<Body> {
    request("POST", "http://backend.test/")
}

#[tokio::test(start_paused = true)]
async fn single_call_waits_for_restart_when_enabled() {
    let (plain, outage_wait_options) = (CallOptions::new(), CallOptions::new().ride_out(ms(3000)));
    for (keel, options, status) in [
        (Keel::http().ride_out(ms(3000)), plain, 200),
        (Keel::http(), outage_wait_options, 200),
        (Keel::http(), plain, 503),
    ] {
        let client = keel.build().unwrap().layer(backend_with_outage(ms(2000)));
        assert_eq!(call(&client, get().with(options)).await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn rejected_writes_wait_and_resume_gradually() {
    let client =
        Keel::http().ride_out(ms(6000)).build().unwrap().layer(backend_with_outage(ms(3200)));
    for _ in 0..10 {
        sleep(ms(120)).await;
        assert_eq!(
            call(&client, post()).await.unwrap().status(),
            503,
            "an executed write must not be retried"
        );
    }
    let status =
        async |_| measure_duration(async { call(&client, post()).await.unwrap().status() }).await;
    let waited = join_all((0..1000).map(status)).await;
    let mut times: Vec<_> = waited
        .into_iter()
        .filter(|(status, _)| status == &200)
        .map(|(_, elapsed)| elapsed)
        .collect();
    times.sort();
    assert!(times.len() > 970, "only the probes fail, and {} passed", times.len());
    assert!(times[900] - times[100] > ms(500));
}

#[tokio::test(start_paused = true)]
async fn old_outage_fails_fast_and_deadline_bounds_wait() {
    let client =
        Keel::http().ride_out(ms(3000)).build().unwrap().layer(backend_with_outage(ms(60_000)));
    let short_deadline_request = || get().with(CallOptions::new().deadline(ms(500)));
    assert!(
        join_all((0..50).map(|_| measure_duration(call(&client, short_deadline_request()))))
            .await
            .iter()
            .all(|(_, t)| *t <= ms(500))
    );
    assert!(measure_duration(call(&client, get())).await.1 <= ms(3100));
    sleep(ms(1000)).await;
    // This call uses the route's probe.
    let _ = call(&client, get()).await;
    let (result, elapsed) = measure_duration(call(&client, get())).await;
    assert_eq!((error_kind(result), elapsed), (ErrorKind::CircuitOpen, ms(0)));
}

#[tokio::test(start_paused = true)]
async fn no_wait_on_overload_or_forced_open() {
    let keel = || Keel::http().attempt_timeout(ms(100)).ride_out(ms(20_000)).build().unwrap();
    let (stalled, forced) = (keel(), keel());
    let client = stalled.layer(scripted_backend(["hang"]).0);
    while stalled.handle().breaker().state() != BreakerState::Open {
        call(&client, post()).await.unwrap_err();
    }
    forced.handle().breaker().force_open();
    for keel in [stalled, forced] {
        let (result, elapsed) =
            measure_duration(call(&keel.layer(scripted_backend(["200"]).0), post())).await;
        assert_eq!((error_kind(result), elapsed), (ErrorKind::CircuitOpen, ms(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn waiter_count_bounded() {
    let client =
        Keel::http().ride_out(ms(3000)).build().unwrap().layer(backend_with_outage(ms(1250)));
    for _ in 0..10 {
        sleep(ms(120)).await;
        call(&client, post()).await.unwrap();
    }
    let calls: Vec<_> =
        (0..10_100).map(|_| tokio::spawn(call(&client, post()).map_ok(drop))).collect();
    assert_eq!(
        join_all(calls).await.iter().flatten().filter(|result| result.is_err()).count(),
        100
    );
}

#[tokio::test(start_paused = true)]
async fn burst_above_budget_survives_restart() {
    let client =
        Keel::http().ride_out(ms(3000)).build().unwrap().layer(backend_with_outage(ms(2000)));
    for result in join_all((0..200).map(|_| call(&client, get()))).await {
        assert_eq!(result.unwrap().status(), 200);
    }
}

#[tokio::test(start_paused = true)]
async fn slow_route_probes_do_not_delay_recovery() {
    let recovery_time = Instant::now() + ms(3000);
    let backend: HttpBackend = Backend::new(move |_, request: Request<Body>| async move {
        if Instant::now() < recovery_time {
            return Ok(response("503"));
        }
        sleep(ms(if request.uri().path() == "/slow" { 8000 } else { 0 })).await;
        Ok(response("200"))
    });
    let client = Keel::http().build().unwrap().layer(backend);
    let to = |path| request("POST", &format!("http://backend.test/{path}"));
    for path in ["slow", "quick"].repeat(20) {
        let _ = call(&client, to(path)).await;
        sleep(ms(60)).await;
    }
    sleep(ms(2000)).await;
    for _ in 0..100 {
        tokio::spawn(client.request(to("slow")));
        sleep(ms(10)).await;
    }
    assert_eq!(call(&client, to("quick")).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn isolated_failure_is_not_an_outage() {
    let backend = Backend::new(async |_, sent: Request<Body>| {
        Ok(response(if sent.uri().query().is_some() { "503" } else { "200" }))
    });
    let keel = Keel::http().ride_out(ms(3000)).retry(RetrySettings::default().jitter(false));
    let client = keel.build().unwrap().layer(backend);
    let others = async {
        for _ in 0..1000 {
            call(&client, get()).await.unwrap();
            sleep(ms(5)).await;
        }
    };
    let (failed, ()) =
        tokio::join!(call(&client, request("GET", "http://backend.test/?bad")), others);
    assert_eq!(Attempts::of(failed.unwrap().extensions()).len(), 3);
}

#[tokio::test(start_paused = true)]
async fn probe_count_bounded_per_route() {
    let backend: HttpBackend = Backend::new(async |_, _| {
        sleep(ms(2000)).await;
        Ok(response("503"))
    });
    let client = Keel::http().build().unwrap().layer(backend.clone());
    let send_load = async |calls| {
        for call_index in 0..calls {
            tokio::spawn(client.request(request("POST", &format!("/r{}", call_index % 50))));
            sleep(ms(20)).await;
        }
        backend.call_count()
    };
    // The first calls wait under the adaptive limit, and are sent during the second minute.
    let (early, late) = (send_load(6000).await, send_load(3000).await);
    // Each of the 50 routes has a breaker of its own, which probes about every 3 s by then.
    assert!(late - early < 50 * 20, "{} of 3,000 got through", late - early);
}

#[tokio::test(start_paused = true)]
async fn single_retry_layer_waits_for_restart() {
    let create_retry =
        || RetryLayer::http().with(RetrySettings::default().ride_out(ms(5000))).unwrap();
    let client = create_retry().layer(backend_with_outage(ms(2000)));
    assert_eq!(call(&client, get()).await.unwrap().status(), 200);

    let breaker = CircuitBreakerLayer::http().with(BreakerSettings::default().minimum_calls(5));
    let client = (create_retry(), breaker.unwrap()).layer(backend_with_outage(ms(2000)));
    // A probe ends with its response body, so each response is dropped at once.
    let get_status = async |_| call(&client, get()).await.unwrap().status();
    assert!(join_all((0..200).map(get_status)).await.iter().all(|status| status == &200));
}
