//! Fault injection.

use std::io::ErrorKind::ConnectionReset;

use keel_tests::messages::{get, request, scripted_backend};
use keel_tests::{Backend, MockAction, call, measure_duration, ms};
use tower::Layer;
use tower_keel::{ErrorKind, Fault, FaultLayer, Keel, Limit};

#[tokio::test(start_paused = true)]
async fn disabled_by_default_and_seeded() {
    let failures = async |seed| {
        let faults = FaultLayer::call(seed);
        let service = faults.layer(Backend::from_requests());
        call(&service, MockAction::Succeed(0)).await.unwrap();
        faults.handle().inject([(0.2, Fault::Error(ConnectionReset))]).unwrap();
        let mut failed = Vec::new();
        for call_index in 0..1000 {
            failed.extend(
                call(&service, MockAction::Succeed(0)).await.is_err().then_some(call_index),
            );
        }
        faults.handle().stop();
        for _ in 0..50 {
            call(&service, MockAction::Succeed(0)).await.unwrap();
        }
        failed
    };
    let failed = failures(1).await;
    assert!((160..240).contains(&failed.len()), "{}", failed.len());
    assert!(failed == failures(1).await && failed != failures(2).await);
}

#[tokio::test(start_paused = true)]
async fn preset_treats_injected_faults_as_real() {
    let (faults, (backend, _)) = (FaultLayer::http(0), scripted_backend(["200"]));
    let client =
        Keel::http().deadline(ms(2000)).build().unwrap().layer(faults.layer(backend.clone()));
    let inject = |fault| faults.handle().inject([(1.0, fault)]).unwrap();

    inject(Fault::Status(503));
    let response = call(&client, get()).await.unwrap();
    assert_eq!(
        (response.status().as_u16(), tower_keel::http::Attempts::of(response.extensions()).len()),
        (503, 3)
    );
    inject(Fault::Error(ConnectionReset));
    let error = call(&client, request("POST", "/")).await.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (1, true));
    inject(Fault::Hang);
    assert_eq!(call(&client, get()).await.unwrap_err().kind(), ErrorKind::Timeout(Limit::Deadline));
    assert_eq!(backend.call_count(), 0);
    inject(Fault::Delay(ms(300)));
    let (response, elapsed) = measure_duration(call(&client, get())).await;
    assert_eq!(
        (response.unwrap().status().as_u16(), elapsed, backend.call_count()),
        (200, ms(300), 1)
    );
}

#[test]
fn invalid_ratios_rejected() {
    for ratios in [[5.0, 0.0], [0.6, 0.6], [-0.1, 0.5], [f64::NAN, 0.0]] {
        assert!(
            FaultLayer::call(0).handle().inject(ratios.map(|share| (share, Fault::Hang))).is_err()
        );
    }
}
