//! A retry or a redirect waits for the client's `poll_ready` before it takes any permit.

use keel_tests::messages::{get, scripted_backend};
use keel_tests::{call, measure_duration, ms, start};
use tokio::time::sleep;
use tower_keel::{ErrorKind, Keel, RetrySettings};

#[tokio::test(start_paused = true)]
async fn unready_client_delays_admission() {
    for first_response in ["503", "302; location: /next"] {
        let retry = RetrySettings::default().fixed_wait(ms(0));
        let builder = Keel::http().deadline(ms(5000)).retry(retry).follow_redirects(1);
        let preset = builder.build().unwrap();
        let (backend, request_log) = scripted_backend([first_response, "200"]);
        let pending_call = start(&preset.layer(backend.clone()), get()).await;
        backend.set_ready(false);
        let pending_call = tokio::spawn(pending_call);
        sleep(ms(3000)).await;
        // A first attempt may hold the client's readiness while it waits for this permit.
        let bulkheads = preset.handle().snapshot().bulkheads;
        assert!(bulkheads.iter().all(|it| it.in_flight == 0), "{first_response}");

        backend.set_ready(true);
        assert_eq!(pending_call.await.unwrap().unwrap().status(), 200);
        let received = request_log.all();
        let header = received[1].header("x-envoy-expected-rq-timeout-ms").unwrap();
        assert!(header.parse::<u32>().unwrap() <= 2000, "{first_response}: {header}");
    }
}

#[tokio::test(start_paused = true)]
async fn open_breaker_rejects_retry_without_readiness() {
    let retry = RetrySettings::default().fixed_wait(ms(100));
    let preset = Keel::http().retry(retry).build().unwrap();
    let (backend, _) = scripted_backend(["503"]);
    let pending_call = tokio::spawn(measure_duration(call(&preset.layer(backend.clone()), get())));
    sleep(ms(50)).await;
    backend.set_ready(false);
    preset.handle().breaker().force_open();
    let (result, latency) = pending_call.await.unwrap();
    assert_eq!((result.unwrap_err().kind(), latency), (ErrorKind::CircuitOpen, ms(100)));
}
