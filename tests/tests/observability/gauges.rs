//! A gauge returns to zero when the state that it counts is gone.

use std::sync::{Arc, Mutex, OnceLock};

use keel_tests::messages::{request, scripted_backend};
use keel_tests::{Backend, MockAction, call, ms};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tokio::time::sleep;
use tower::Layer;
use tower_keel::breaker::BreakerState;
use tower_keel::preset::PresetBreakerHandle;
use tower_keel::telemetry::{self, Event};
use tower_keel::{BulkheadLayer, Keel};

/// The sum of all series of `metric`.
pub fn sum_series(recorder: &PrometheusRecorder, metric: &str) -> f64 {
    let page = recorder.handle().render();
    let prefix = format!("{metric}{{");
    let lines: Vec<_> = page.lines().filter(|line| line.starts_with(&prefix)).collect();
    assert!(!lines.is_empty(), "no {metric} in {page}");
    lines.iter().map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
}

#[tokio::test(start_paused = true)]
async fn breaker_gauge_resets_on_preset_drop() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let orders: [fn(&PresetBreakerHandle); 4] = [
        PresetBreakerHandle::force_open,
        PresetBreakerHandle::disable,
        PresetBreakerHandle::metrics_only,
        |_| {},
    ];
    for order in orders {
        let keel = Keel::http().listen(telemetry::metrics).build().unwrap();
        for _ in 0..10 {
            sleep(ms(120)).await;
            let client = keel.layer(scripted_backend(["500"]).0);
            call(&client, request("POST", "http://shop.test/orders")).await.unwrap();
        }
        order(keel.handle().breaker());
        assert!(sum_series(&recorder, "keel_breakers") >= 1.0);
        drop(keel);
        assert_eq!(sum_series(&recorder, "keel_breakers"), 0.0);
    }
}

#[tokio::test(start_paused = true)]
async fn breaker_gauge_ignores_state_of_unknown_key() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let keel = Keel::http().listen(telemetry::metrics).build().unwrap();
    keel.handle().breaker().force_open();
    let state = keel.handle().breaker().for_key("http://unknown.test").state();
    assert_eq!(state, BreakerState::ForcedOpen);
    keel.handle().breaker().close();
    assert_eq!(sum_series(&recorder, "keel_breakers"), 0.0);
}

#[tokio::test(start_paused = true)]
async fn breaker_gauge_resets_on_route_prune() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    // A listener that reads the route table would deadlock if it ran under the table's lock.
    let handle = Arc::new(OnceLock::<PresetBreakerHandle>::new());
    let states = Arc::new(Mutex::new(Vec::new()));
    let listener = {
        let handle = handle.clone();
        let states = states.clone();
        move |_: &telemetry::Source<'_>, event: &Event| {
            if let Event::BreakerChanged { .. } = event {
                let state = handle.get().unwrap().state();
                states.lock().unwrap().push(state);
            }
        }
    };
    let keel = Keel::http().listen(telemetry::metrics).listen(listener).build().unwrap();
    handle.set(keel.handle().breaker().clone()).unwrap();
    let send_request = async |path: &str, status| {
        let uri = format!("http://shop.test{path}");
        call(&keel.layer(scripted_backend([status]).0), request("POST", &uri)).await.unwrap();
    };
    for _ in 0..10 {
        sleep(ms(120)).await;
        send_request("/broken", "500").await;
    }
    assert_eq!(sum_series(&recorder, "keel_breakers"), 1.0);

    // A success would close the stale route, and a 501 does not.
    sleep(ms(601_000)).await;
    for index in 0..70 {
        send_request(&format!("/r{index}"), "501").await;
    }
    assert_eq!(sum_series(&recorder, "keel_breakers"), 0.0);
    assert_eq!(*states.lock().unwrap(), [BreakerState::Open, BreakerState::Closed]);
}

#[tokio::test(start_paused = true)]
async fn bulkhead_gauges_reset_on_cancellation() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _guard = metrics::set_default_local_recorder(&recorder);
    let bulkhead = BulkheadLayer::call(2).queue(3, ms(1000)).listen(telemetry::metrics);
    let service = bulkhead.layer(Backend::from_requests());
    let read_gauges = || {
        ["keel_bulkhead_in_flight", "keel_bulkhead_queued", "keel_waiting"]
            .map(|metric| sum_series(&recorder, metric))
    };
    let tasks: Vec<_> =
        (0..5).map(|_| tokio::spawn(call(&service, MockAction::Succeed(500)))).collect();
    sleep(ms(1)).await;
    assert_eq!(read_gauges(), [2.0, 3.0, 3.0]);
    for task in tasks {
        task.abort();
    }
    sleep(ms(1)).await;
    assert_eq!(read_gauges(), [0.0; 3]);
}
