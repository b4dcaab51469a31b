//! A validation error names the field and its value.

use tower_keel::Keel;

#[test]
fn message_has_field_and_value() {
    for (toml, expected) in [
        ("retry.attempts = 0", "`retry.attempts` is 0, and must be at least 1"),
        ("retry.multiplier = 0.5", "`retry.multiplier` is 0.5, and must be a finite number"),
        ("retry.max_wait = '1ms'", "`retry.backoff` is 100ms, and must not exceed `max_wait`"),
        ("budget.cap = 0", "`budget.cap` is 0, and must be at least 1"),
        ("breaker.failure_rate = 50", "`breaker.failure_rate` is 50.0, and must be above 0"),
        ("breaker.window = '1.5s'", "`breaker.window` is 1.5s, and must be a whole number"),
        ("breaker.slow_call_rate = 1\ndeadline = '2s'", "`breaker.slow_call` is 5s, and must"),
        ("bulkhead = { limit = 4, reserved = 4 }", "`bulkhead.reserved` is 4, and must be under"),
        ("rate_limit = { calls = 1, per = 'never' }", "`rate_limit.per` is \"never\", and must"),
        ("idle_timeout = '0s'", "`idle_timeout` is 0ns, and must be above zero"),
        ("transient_statuses = [200]", "`transient_statuses` is [200], and must"),
        ("routes.'/a'.attempts = 0", "`routes.\"/a\".attempts` is 0, and must be at least 1"),
    ] {
        let error = Keel::http().with(toml::from_str(toml).unwrap()).build().unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}
