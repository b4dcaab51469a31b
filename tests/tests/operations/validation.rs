use std::time::Duration;

use keel_tests::messages::{get, scripted_backend};
use keel_tests::ms;
use tower::ServiceExt;
use tower_keel::breaker::Window;
use tower_keel::preset::ClientSettings;
use tower_keel::{
    BreakerSettings, Budget, BudgetSettings, BulkheadSettings, CircuitBreakerLayer, HedgeLayer,
    Keel, RateLimitLayer, RateLimitSettings, RetryLayer, RetrySettings, SettingsError,
};

fn get_invalid_field<T>(result: Result<T, SettingsError>) -> String {
    result.err().expect("the settings must be rejected").field().into()
}

#[test]
fn invalid_layer_setting_named() {
    let retry = |settings| get_invalid_field(RetryLayer::call().with(settings));
    let breaker = |settings| get_invalid_field(CircuitBreakerLayer::call().with(settings));
    let rate = |settings| get_invalid_field(RateLimitLayer::from_settings(settings));
    let (r, b, l) = (RetrySettings::default, BreakerSettings::default, RateLimitSettings::default);

    for number in [f64::NAN, f64::INFINITY, -1.0] {
        assert_eq!(retry(r().multiplier(number)), "multiplier");
        assert_eq!(
            get_invalid_field(Budget::new(BudgetSettings::default().ratio(number))),
            "ratio"
        );
    }
    for share in [f64::NAN, f64::INFINITY, -1.0, 0.0, 50.0] {
        assert_eq!(breaker(b().failure_rate(share)), "failure_rate");
        assert_eq!(breaker(b().slow_call_rate(share)), "slow_call_rate");
        assert_eq!(get_invalid_field(HedgeLayer::http(ms(1)).at_percentile(share)), "percentile");
    }
    for window in
        [Window::Calls(0), Window::Time(ms(0)), Window::Time(ms(1500)), Window::Time(Duration::MAX)]
    {
        assert_eq!(breaker(b().window(window)), "window");
    }
    assert_eq!(retry(r().attempts(0)), "attempts");
    assert_eq!(retry(r().backoff(ms(2)).max_wait(ms(1))), "backoff");
    assert_eq!(
        get_invalid_field(Budget::new(BudgetSettings::default().reserve(u32::MAX))),
        "reserve"
    );
    assert_eq!(breaker(b().minimum_calls(0)), "minimum_calls");
    assert_eq!(breaker(b().probes(0)), "probes");
    assert_eq!(breaker(b().max_half_open(ms(0))), "max_half_open");
    assert_eq!(breaker(b().max_keys(0)), "max_keys");
    assert_eq!(rate(l().calls(0)), "calls");
    assert_eq!(rate(l().per(ms(0))), "per");
    assert_eq!(rate(l().burst(0)), "burst");
    assert_eq!(rate(l().max_wait(Duration::MAX)), "max_wait");
}

#[test]
fn conflicting_preset_settings_rejected() {
    let short_deadline_builder = || Keel::http().deadline(ms(1000));
    let error = short_deadline_builder().attempt_timeout(ms(2000)).build().unwrap_err();
    assert_eq!(
        error.to_string(),
        "`attempt_timeout` is 2s, and must not exceed `deadline`, which is 1s"
    );
    assert_eq!(
        get_invalid_field(
            short_deadline_builder().retry(RetrySettings::default().fixed_wait(ms(1000))).build()
        ),
        "retry.backoff"
    );
    assert_eq!(
        get_invalid_field(
            short_deadline_builder()
                .breaker(BreakerSettings::default().slow_call_rate(0.5))
                .build()
        ),
        "breaker.slow_call"
    );
    assert_eq!(
        get_invalid_field(
            short_deadline_builder().retry(RetrySettings::default().attempts(0)).build()
        ),
        "retry.attempts"
    );
    let no_wait = BulkheadSettings::default().queue(5).queue_wait(ms(0));
    assert_eq!(get_invalid_field(Keel::server().bulkhead(no_wait).build()), "bulkhead.queue_wait");
    assert_eq!(get_invalid_field(Keel::server().timeout(ms(0)).build()), "timeout");
}

#[tokio::test(start_paused = true)]
async fn maximum_setting_values() {
    let (forever, maximum) = (Duration::MAX, u32::MAX);
    let breaker = BreakerSettings::default()
        .window(Window::Calls(maximum))
        .minimum_calls(maximum)
        .probes(maximum);
    let settings = ClientSettings::default()
        .deadline(forever)
        .attempt_timeout(forever)
        .connect_timeout(forever)
        .idle_timeout(forever)
        .retry(RetrySettings::default().attempts(maximum).multiplier(f64::MAX).max_wait(forever))
        .budget(
            BudgetSettings::default().ratio(5.0).reserve(maximum).cap(maximum).max_keys(maximum),
        )
        .breaker(breaker.slow_call(forever).fixed_open_wait(forever).max_half_open(forever))
        .bulkhead(
            BulkheadSettings::default()
                .limit(maximum)
                .queue(maximum)
                .queue_wait(forever)
                .adaptive(true),
        );
    let keel = Keel::http().with(settings).build().unwrap();
    let server = Keel::server().timeout(forever).build().unwrap();

    let response =
        keel.layer(server.layer(scripted_backend(["503", "200"]).0)).oneshot(get()).await;
    assert_eq!(response.unwrap().status(), 200);
    assert_eq!(keel.handle().explain().worst_case, forever);
}
