//! The metrics listener reuses series handles, and follows the current recorder.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use keel_tests::messages::{get, request, scripted_backend};
use keel_tests::{call, ms};
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tower_keel::Keel;
use tower_keel::telemetry::{self, Event, Listeners};

use crate::gauges::sum_series;

/// Counts registrations. Other tests use local recorders, and so never reach it.
struct CountingRecorder {
    inner: PrometheusRecorder,
    registration_count: AtomicUsize,
}

impl Recorder for CountingRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        self.registration_count.fetch_add(1, Relaxed);
        self.inner.register_counter(key, metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.registration_count.fetch_add(1, Relaxed);
        self.inner.register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.registration_count.fetch_add(1, Relaxed);
        self.inner.register_histogram(key, metadata)
    }
}

/// One test, since a process can install a global recorder only once.
#[tokio::test(start_paused = true)]
async fn global_recorder_handles_are_cached() {
    let keel = Keel::http().route_by(|head| Some(head.uri.path().to_owned()));
    let client =
        keel.listen(telemetry::metrics).build().unwrap().layer(scripted_backend(["200"]).0);
    call(&client, get()).await.unwrap();

    // A recorder that is installed after the first call gets the later ones.
    let inner = PrometheusBuilder::new().build_recorder();
    let global = Arc::new(CountingRecorder { inner, registration_count: AtomicUsize::new(0) });
    assert!(metrics::set_global_recorder(global.clone()).is_ok());
    call(&client, get()).await.unwrap();
    assert_eq!(sum_series(&global.inner, "keel_calls"), 1.0);

    global.registration_count.store(0, Relaxed);
    for _ in 0..100 {
        call(&client, get()).await.unwrap();
    }
    assert_eq!(global.registration_count.load(Relaxed), 0);
    assert_eq!(sum_series(&global.inner, "keel_calls"), 101.0);

    // Each of these local recorders has the same address.
    for _ in 0..3 {
        let local = PrometheusBuilder::new().build_recorder();
        let _guard = metrics::set_default_local_recorder(&local);
        call(&client, get()).await.unwrap();
        assert_eq!(sum_series(&local, "keel_calls"), 1.0);
    }
    assert_eq!(sum_series(&global.inner, "keel_calls"), 101.0);

    // An exporter may have removed an idle series.
    tokio::time::sleep(ms(1001)).await;
    call(&client, get()).await.unwrap();
    assert!(global.registration_count.load(Relaxed) > 0);

    call(&client, request("GET", "http://backend.test/other")).await.unwrap();
    let page = global.inner.handle().render();
    assert!(page.contains(r#"route="/",status="2xx"} 102"#), "{page}");
    assert!(page.contains(r#"route="/other",status="2xx"} 1"#), "{page}");

    assert_cache_is_bounded(&global);
}

/// Series beyond the cache's 1,024 handles are registered on each event, and lose nothing.
fn assert_cache_is_bounded(global: &CountingRecorder) {
    let listeners = Listeners::default();
    listeners.add(telemetry::metrics);
    let names: Vec<&'static str> = (0..1100).map(|index| &*index.to_string().leak()).collect();
    for expected_registrations in [1100, 1100 - 1024] {
        global.registration_count.store(0, Relaxed);
        for &name in &names {
            listeners.emit(|| Event::Custom { name, value: None });
        }
        assert_eq!(global.registration_count.load(Relaxed), expected_registrations);
    }
    assert_eq!(sum_series(&global.inner, "keel_events"), 2200.0);
}
