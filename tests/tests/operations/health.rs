//! Health and metrics during an outage.

use keel_tests::messages::{RequestExt, get, request, scripted_backend};
use keel_tests::{call, ms};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::time::sleep;
use tower_keel::{Health, Keel, telemetry};

#[tokio::test(start_paused = true)]
async fn health_tracks_recent_calls() {
    let keel = Keel::http().build().unwrap();
    let after = async |reply| {
        for _ in 0..12 {
            let _ = call(&keel.layer(scripted_backend([reply]).0), request("POST", "/")).await;
        }
        keel.handle().health()
    };
    assert_eq!(keel.handle().health(), Health::Unknown);
    assert_eq!((after("404").await, after("503").await), (Health::Working, Health::Failing));
    sleep(ms(31_000)).await;
    assert_eq!((keel.handle().health(), after("200").await), (Health::Unknown, Health::Working));
}

#[tokio::test(start_paused = true)]
async fn stalled_backend_failing_before_completion() {
    let keel = Keel::http().deadline(ms(180_000)).build().unwrap();
    let client = keel.layer(scripted_backend(["200", "hang"]).0);
    call(&client, get()).await.unwrap();
    for _ in 0..11 {
        sleep(ms(1100)).await;
        tokio::spawn(call(&client, request("POST", "/")));
    }
    assert_eq!(keel.handle().health(), Health::Failing);
}

#[tokio::test(start_paused = true)]
async fn metrics_preregistered_and_rejections_untimed() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let assert_has_line = |line: &str| {
        let page = recorder.handle().render();
        assert!(page.contains(line), "no {line} in {page}");
    };
    let keel = Keel::http().name("bank").listen(telemetry::metrics).build().unwrap();
    assert_has_line("# HELP keel_calls Whole calls");
    assert_has_line(r#"keel_refusals{keel_name="bank",error_type="circuit_open"} 0"#);

    let client = keel.layer(scripted_backend(["200", "404"]).0);
    for _ in 0..2 {
        call(&client, get()).await.unwrap();
    }
    keel.handle().breaker().force_open();
    call(&client, get()).await.unwrap_err();
    assert_has_line(r#"outcome="success",status="2xx"} 1"#);
    assert_has_line(r#"status="4xx"} 1"#);
    assert_has_line(r#"keel_calls{keel_name="bank",outcome="refused"} 1"#);
    assert_has_line(r#"keel_attempt_duration_count{keel_name="bank"} 2"#);
    assert!(
        !recorder
            .handle()
            .render()
            .contains(r#"duration_count{keel_name="bank",outcome="refused""#)
    );
}

#[tokio::test(start_paused = true)]
async fn gauge_sums_origins() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let client = Keel::http()
        .listen(telemetry::metrics)
        .build()
        .unwrap()
        .layer(scripted_backend(["hang"]).0);
    for origin in ["http://a.test/", "http://a.test/", "http://b.test/"] {
        tokio::spawn(call(&client, request("POST", origin)));
    }
    for (wait, in_flight) in [(1, 3), (30_000, 0)] {
        sleep(ms(wait)).await;
        let page = recorder.handle().render();
        assert!(
            page.contains(&format!(r#"in_flight{{keel_name="default"}} {in_flight}"#)),
            "{page}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn dropped_or_single_slow_call_not_a_stall() {
    let keel = Keel::http().build().unwrap();
    let client = keel.layer(scripted_backend(["200", "hang"]).0);
    call(&client, get()).await.unwrap();
    sleep(ms(200)).await;
    tokio::time::timeout(ms(5), call(&client, get())).await.unwrap_err();
    for _ in 0..2 {
        sleep(ms(12_000)).await;
        assert_eq!(keel.handle().health(), Health::Working);
        tokio::spawn(call(&client, request("POST", "/")));
    }
}

#[tokio::test(start_paused = true)]
async fn unknown_grpc_method_and_call_error_labels() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let keel = Keel::server().listen(telemetry::metrics).build().unwrap();
    let send = async |path: &str, reply| {
        let request = request("POST", path).with_header("content-type", "application/grpc");
        call(&keel.layer(scripted_backend([reply]).0), request).await.unwrap();
    };
    for call_index in 0..300 {
        send(
            &format!("/junk/M{call_index}"),
            "200; content-type: application/grpc; grpc-status: 12",
        )
        .await;
    }
    send("/pay.Payments/Get", "200; content-type: application/grpc; grpc-status: 0").await;
    let store = Keel::call(|_: &std::io::Error| false).listen(telemetry::metrics).build().unwrap();
    store.once(async { Err::<(), _>(std::io::Error::other("no such row")) }).await.unwrap_err();

    let page = recorder.handle().render();
    assert!(
        page.contains("pay.Payments/Get")
            && !page.contains("junk")
            && page.contains("caller_fault"),
        "{page}"
    );
}
