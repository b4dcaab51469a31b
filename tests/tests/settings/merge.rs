//! Single cases of the merge rule.

use keel_tests::messages::{get, scripted_backend};
use keel_tests::{call, measure_duration, ms};
use tower_keel::preset::{ClientSettings, Dependencies};
use tower_keel::{BulkheadSettings, Keel, RateLimitSettings, RetrySettings};

#[test]
fn adaptive_false_survives_later_setters() {
    let fixed = BulkheadSettings::default().adaptive(false);
    let rate = RateLimitSettings::default().calls(5);
    let client = Keel::http().bulkhead(fixed.clone()).rate_limit(rate.clone());
    let client = client.with(toml::from_str("deadline = '2s'").unwrap()).build().unwrap();
    let server = Keel::server().bulkhead(fixed).rate_limit(rate).build().unwrap();
    assert!(!client.handle().settings().bulkhead.adaptive);
    assert!(!server.handle().settings().bulkhead.adaptive);
}

#[test]
fn assigned_fields_are_explicit() {
    let mut assigned_field = ClientSettings::default();
    assigned_field.bulkhead.adaptive = false;
    let mut assigned_section = ClientSettings::default();
    assigned_section.bulkhead = BulkheadSettings::default().limit(64);

    for (settings, expected) in [(assigned_field, false), (assigned_section, true)] {
        let built = Keel::http().with(settings.clone()).build().unwrap().handle();
        assert_eq!(built.settings().bulkhead.adaptive, expected);
        let updated = Keel::http().build().unwrap().handle();
        updated.update(settings).unwrap();
        assert_eq!(updated.settings().bulkhead.adaptive, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn fixed_wait_overrides_earlier_backoff() {
    let file = toml::from_str("retry.backoff = '250ms'").unwrap();
    let keel = Keel::http().with(file).retry(RetrySettings::default().fixed_wait(ms(100)));
    let client = keel.build().unwrap().layer(scripted_backend(["503", "503", "200"]).0);
    assert_eq!(measure_duration(call(&client, get())).await.1, ms(200));
}

#[tokio::test(start_paused = true)]
async fn long_fixed_wait_raises_only_default_max_wait() {
    let fixed = RetrySettings::default().fixed_wait(ms(20_000));
    let keel = Keel::http().retry(fixed.clone()).build().unwrap();
    let client = keel.layer(scripted_backend(["503", "200"]).0);
    assert_eq!(measure_duration(call(&client, get())).await.1, ms(20_000));

    let keel = Keel::http().retry(RetrySettings::default().max_wait(ms(25_000))).retry(fixed);
    assert_eq!(keel.build().unwrap().handle().settings().retry.max_wait, ms(25_000));
}

#[test]
fn lists_merge_as_sets() {
    let file =
        "defaults.transient_statuses = [423]\ndependencies.a.transient_statuses = [409, 404]";
    let file: Dependencies = toml::from_str(file).unwrap();
    let keel = Keel::http().transient_statuses([404]).with(file.get("a").unwrap());
    assert_eq!(keel.build().unwrap().handle().settings().transient_statuses, [404, 423, 409]);
}

#[test]
fn idempotency_with_merges() {
    use tower_keel::idempotency::IdempotencySettings;
    use tower_keel::{IdempotencyLayer, MemoryStore, Scope};

    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::single_tenant());
    let layer = layer.with(IdempotencySettings::default().require_key(true)).unwrap();
    let layer = layer.with(IdempotencySettings::default().max_running(7)).unwrap();
    let expected = IdempotencySettings::default().require_key(true).max_running(7);
    assert_eq!(layer.handle().settings(), expected);
}
