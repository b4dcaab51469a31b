//! A `Keel::call` whose closure calls through another preset.

use keel_tests::{MockAction, measure_duration, ms};
use tower_keel::preset::{CallPreset, CallRule, ClientBuilder};
use tower_keel::{BoxError, Error, ErrorKind, Keel, Limit};

fn create_inner_builder() -> ClientBuilder<CallRule<BoxError>> {
    Keel::call(|_: &BoxError| true)
}

fn create_outer_preset() -> CallPreset<Error> {
    Keel::call(|_: &Error| false).deadline(ms(1000)).build().unwrap()
}

#[tokio::test(start_paused = true)]
async fn inner_rejection_is_inner_error() {
    let inner = create_inner_builder().build().unwrap();
    inner.handle().breaker().force_open();
    let error =
        create_outer_preset().once(inner.once(MockAction::Succeed(0).run())).await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Inner);
    // The closure may have done other work before the rejection.
    assert!(error.may_have_run());
}

#[tokio::test(start_paused = true)]
async fn inner_timeout_is_inner_error() {
    for builder in
        [create_inner_builder().deadline(ms(100)), create_inner_builder().attempt_timeout(ms(100))]
    {
        let inner = builder.build().unwrap();
        let outer = create_outer_preset();
        let (result, latency) =
            measure_duration(outer.repeatable(|| inner.once(MockAction::Hang.run()))).await;
        assert_eq!((result.unwrap_err().kind(), latency), (ErrorKind::Inner, ms(100)));
        assert_eq!(outer.handle().breaker().counts().failed, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn shared_deadline_is_outer_timeout() {
    let inner = create_inner_builder().build().unwrap();
    let outer = create_outer_preset();
    let (result, latency) = measure_duration(outer.once(inner.once(MockAction::Hang.run()))).await;
    let error = result.unwrap_err();
    assert_eq!((error.kind(), latency), (ErrorKind::Timeout(Limit::Deadline), ms(1000)));
    assert!(error.may_have_run());
    assert_eq!(outer.handle().breaker().counts().failed, 1);
}
