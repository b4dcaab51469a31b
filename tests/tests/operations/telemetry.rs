use std::sync::{Arc, Mutex};

use keel_tests::messages::{RequestExt, get, request, scripted_backend};
use keel_tests::{Backend, Events, MockAction, call, ms};
use metrics_exporter_prometheus::PrometheusBuilder;
use tower::Layer;
use tower_keel::retry::GiveUp;
use tower_keel::telemetry::{self, Event};
use tower_keel::{BreakerSettings, BudgetSettings, BulkheadLayer, Keel};

#[tokio::test(start_paused = true)]
async fn listener_receives_retry_skip_reason() {
    let no_budget = || Keel::http().budget(BudgetSettings::default().reserve(0));
    for (keel, request, reply, expected) in [
        (Keel::http(), get(), "503", GiveUp::Attempts),
        (Keel::http(), request("POST", "/"), "503", GiveUp::Unsafe),
        (Keel::http(), get(), "503; should-retry: false", GiveUp::Told),
        (Keel::http(), get(), "503; retry-after: 11", GiveUp::WaitTooLong),
        (Keel::http().deadline(ms(900)), get(), "503; retry-after: 1", GiveUp::Deadline),
        (no_budget(), get(), "503", GiveUp::Budget),
        (
            Keel::http().breaker(BreakerSettings::default().minimum_calls(1)),
            get(),
            "503",
            GiveUp::Refused,
        ),
    ] {
        let events = Events::default();
        let _ = call(
            &keel.listen(events.listener()).build().unwrap().layer(scripted_backend([reply]).0),
            request,
        )
        .await;
        let reasons = events
            .filter_map(|e| if let Event::GaveUp { reason, .. } = e { Some(reason) } else { None });
        assert_eq!(reasons, [expected]);
    }
}

#[tokio::test(start_paused = true)]
async fn listener_receives_queue_events() {
    let events = Events::default();
    let service = BulkheadLayer::call(1)
        .queue(1, ms(1000))
        .listen(events.listener())
        .layer(Backend::from_requests());
    let _ = tokio::join!(
        call(&service, MockAction::Succeed(30)),
        call(&service, MockAction::Succeed(30))
    );

    let loads = events.filter_map(|event| match event {
        Event::BulkheadChanged { in_flight, queued, .. } => Some((in_flight, queued)),
        _ => None,
    });
    assert_eq!(loads, [(1, 0), (1, 1), (1, 0), (0, 0)]);
    assert_eq!(
        events.count(|event| matches!(event, Event::Waited { time, .. } if time == ms(30))),
        1
    );
}

#[tokio::test(start_paused = true)]
async fn timeout_reported_once_by_owning_layer() {
    for keel in [Keel::http().deadline(ms(100)), Keel::http().attempt_timeout(ms(100))] {
        let events = Events::default();
        let client =
            keel.listen(events.listener()).build().unwrap().layer(scripted_backend(["hang"]).0);
        call(&client, request("POST", "/")).await.unwrap_err();
        assert_eq!(events.count(|event| matches!(event, Event::TimedOut { .. })), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn metric_cardinality_bounded() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let failing = Backend::<_, http::Response<String>>::new(async |call_index, _| {
        Err(std::io::Error::other(format!("message {call_index}")).into())
    });
    let client =
        Keel::http().idempotency_keys().listen(telemetry::metrics).build().unwrap().layer(failing);

    let mut lines = Vec::new();
    for call_index in 0..10_000 {
        call(&client, request("POST", &format!("http://host{call_index}.test/{call_index}")))
            .await
            .unwrap_err();
        if call_index == 0 || call_index == 9_999 {
            lines.push(recorder.handle().render().lines().count());
        }
    }
    assert_eq!(lines[0], lines[1]);
    assert!(recorder.handle().render().contains(r#"keel_retries{keel_name="default"} 20000"#));
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn log_redacts_keys_credentials_and_queries() {
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(tracing::Level::TRACE)
        .with_writer(move || writer.clone());
    let _installed = tracing::subscriber::set_default(subscriber.finish());

    let keel = || Keel::http().name("prices").idempotency_keys().listen(telemetry::tracing);
    for keel in [keel(), keel().per_key(|head| head.uri.to_string())] {
        let request = request("POST", "http://user:secret@backend.test/secret?token=secret");
        let request =
            request.with_header("idempotency-key", "secret").with_header("authorization", "secret");
        call(&keel.build().unwrap().layer(scripted_backend(["503", "200"]).0), request)
            .await
            .unwrap();
    }

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    assert!(
        log.contains(r#"retrying keel.name="prices" keel.origin=http://backend.test status=503"#),
        "{log}"
    );
    assert!(log.contains("http.request.resend_count=1") && !log.contains("secret"), "{log}");
}
