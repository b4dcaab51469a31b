use keel_tests::messages::{get, request, scripted_backend};
use keel_tests::{call, measure_duration, ms};
use serde_json::json;
use tokio::time::sleep;
use tower_keel::breaker::BreakerState;
use tower_keel::{BreakerSettings, Keel, RetrySettings};

#[tokio::test(start_paused = true)]
async fn update_preserves_window_and_in_flight_calls() {
    let keel = Keel::http().attempt_timeout(ms(5000)).build().unwrap();
    let (client, handle) =
        (keel.layer(scripted_backend(["hang", "503", "503", "503", "hang"]).0), keel.handle());
    let in_flight =
        tokio::spawn(measure_duration(call(&client, request("POST", "http://other.test"))));
    sleep(ms(1)).await;
    call(&client, get()).await.unwrap();

    let stricter = BreakerSettings::default().minimum_calls(4).fixed_open_wait(ms(60_000));
    let single_attempt = RetrySettings::default().attempts(1);
    handle
        .update(handle.settings().attempt_timeout(ms(100)).breaker(stricter).retry(single_attempt))
        .unwrap();

    assert_eq!(measure_duration(call(&client, get())).await.1, ms(100));
    let breaker = handle.breaker().for_key("http://backend.test");
    assert_eq!((breaker.state(), breaker.counts().failed), (BreakerState::Open, 4));
    assert_eq!(in_flight.await.unwrap().1, ms(5000));
    handle.update(handle.settings().deadline(ms(9000))).unwrap();
    assert_eq!(breaker.state(), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn invalid_update_is_atomic() {
    let keel = Keel::http().build().unwrap();
    let (handle, before) = (keel.handle(), keel.handle().settings());
    let bad = before.clone().attempt_timeout(ms(1)).breaker(BreakerSettings::default().probes(0));

    assert_eq!(handle.update(bad).unwrap_err().field(), "breaker.probes");
    assert_eq!(handle.settings(), before);
    assert_eq!(
        measure_duration(call(&keel.layer(scripted_backend(["hang"]).0), request("POST", "/")))
            .await
            .1,
        ms(30_000)
    );
}

#[tokio::test(start_paused = true)]
async fn server_limits_update() {
    let keel = Keel::server().build().unwrap();
    let (server, handle) = (keel.layer(scripted_backend(["hang"]).0), keel.handle());
    let mut settings = handle.settings().timeout(ms(50));
    settings.bulkhead.limit = 1;
    handle.update(settings).unwrap();

    let ((first, elapsed), second) =
        tokio::join!(measure_duration(call(&server, get())), call(&server, get()));
    assert_eq!(
        (first.unwrap().status().as_u16(), elapsed, second.unwrap().status().as_u16()),
        (504, ms(50), 503)
    );
}

#[tokio::test(start_paused = true)]
async fn snapshot_serializes_stack() {
    let keel = Keel::http().name("prices").build().unwrap();
    let _open = call(&keel.layer(scripted_backend(["503", "200"]).0), get()).await.unwrap();
    let (snapshot, key) =
        (serde_json::to_value(keel.handle().snapshot()).unwrap(), "http://backend.test");

    let zero = json!({"secs": 0, "nanos": 0});
    assert_eq!(snapshot["name"], "prices");
    assert_eq!(
        [&snapshot["breakers"][1], &snapshot["budgets"][1], &snapshot["bulkheads"][1]],
        [
            &json!({"key": key, "state": "closed", "calls": 1, "failed": 1, "slow": 0, "refused": 0, "routes": [{
                "key": "GET /", "state": "closed", "calls": 1, "failed": 1, "slow": 0, "refused": 0, "routes": [],
            }]}),
            &json!({"key": key, "balance": 9.2}),
            &json!({"key": key, "in_flight": 1, "queued": 0, "streams": 0, "limit": 100_000, "routes": [{
                "route": "GET /", "state": "healthy", "limit": null, "in_flight": 0, "queued": 0,
                "refused": 0, "usual_latency": zero, "recent_latency": zero,
            }]}),
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn explained_worst_case_matches_behavior() {
    let waits = RetrySettings::default().backoff(ms(500)).jitter(false);
    let keel = Keel::http().attempt_timeout(ms(1000)).retry(waits).build().unwrap();
    let explanation = keel.handle().explain();

    assert_eq!((explanation.worst_case, explanation.max_load), (ms(4500), 1.2));
    assert_eq!(
        measure_duration(call(&keel.layer(scripted_backend(["hang"]).0), get())).await.1,
        ms(4500)
    );
    let shown = include_str!("../../../docs/settings.md");
    assert!(shown.contains(&explanation.to_string()), "{explanation}");
}
