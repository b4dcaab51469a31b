//! The names and values that a file accepts.

use tower_keel::idempotency::IdempotencySettings;
use tower_keel::preset::{ClientSettings, ServerSettings};

fn parse_client(toml: &str) -> ClientSettings {
    toml::from_str(toml).unwrap_or_else(|error| panic!("{error}"))
}

fn get_error(toml: &str) -> String {
    toml::from_str::<ClientSettings>(toml).expect_err(toml).message().into()
}

#[test]
fn equivalent_values() {
    for (field, canonical, variants) in [
        ("breaker.failure_rate", "0.7", &["'0.7'", "'70%'", "' 70 % '", "'.7'", "'7e-1'"][..]),
        ("retry.hedge_percentile", "0.999", &["'99.9%'"]),
        ("retry.multiplier", "2.0", &["2", "'2'"]),
        ("bulkhead.limit", "64", &["'64'", "64.0", "'64.0'", "' 64 '", "'+64'"]),
        ("bulkhead.limit", "1000000", &["1e6", "'1e+06'", "'1_000_000'"]),
        ("buffered", "2097152", &["'2097152'", "'2 MiB'", "'2Mi'"]),
        ("breaker.window", "50", &["'50'", "50.0", "'50 calls'"]),
        ("pacing", "false", &["'false'", "'False'", "'off'", "'no'", "0", "'0'"]),
        ("budget.enabled", "true", &["'TRUE'", "'on'", "'yes'", "1"]),
        ("retry.backoff", "'0s'", &["0", "'0'"]),
        ("transient_statuses", "[423, 529]", &["['423', 529.0]", "'423, 529'"]),
    ] {
        let expected = parse_client(&format!("{field} = {canonical}"));
        for variant in variants {
            assert_eq!(parse_client(&format!("{field} = {variant}")), expected, "{variant}");
        }
    }
}

#[test]
fn equivalent_values_in_json_and_yaml() {
    let expected = parse_client("bulkhead.limit = 64\nbudget.ratio = 0.1\npacing = false");
    let json = r#"{"bulkhead": {"limit": 64.0}, "budget": {"ratio": "0.1"}, "pacing": "false"}"#;
    let yaml = "bulkhead: {limit: '64'}\nbudget: {ratio: 10%}\npacing: off";
    assert_eq!(serde_json::from_str::<ClientSettings>(json).unwrap(), expected);
    assert_eq!(serde_norway::from_str::<ClientSettings>(yaml).unwrap(), expected);

    let toml = "max_running = '64'\nmax_request_bytes = '1 MiB'";
    let expected = IdempotencySettings::default().max_running(64).max_request_bytes(1 << 20);
    assert_eq!(toml::from_str::<IdempotencySettings>(toml).unwrap(), expected);
}

#[test]
fn ambiguous_values_are_rejected() {
    for (field, values) in [
        ("bulkhead.limit", &["64.5", "1,000", "1.000", "-1", "70%", "4294967296", "", "true"][..]),
        ("breaker.failure_rate", &["0,5", "NaN", "%", "70%%"]),
        ("buffered", &["1.5", "-1 MiB", "1,5 MiB"]),
        ("pacing", &["2", "maybe"]),
        ("deadline", &["30"]),
    ] {
        for value in values {
            let error = get_error(&format!("{field} = '{value}'"));
            assert!(error.contains(field) && error.contains(&format!("\"{value}\"")), "{error}");
        }
    }
}

#[test]
fn builder_shorthands() {
    for (shorthand, fields) in [
        ("retry.fixed_wait = '1s'", "retry = { backoff = '1s', multiplier = 1, jitter = false }"),
        ("breaker.fixed_open_wait = '1m'", "breaker = { open_wait = '1m', max_open_wait = '1m' }"),
        ("hedge = '50ms'\nretry.attempts = 2", "retry = { hedge_after = '50ms', attempts = 2 }"),
        ("ride_out = '3s'", "retry.ride_out = '3s'"),
        ("routes.'/a'.timeout = '1m'", "routes.'/a'.deadline = '1m'"),
    ] {
        assert_eq!(parse_client(shorthand), parse_client(fields));
    }
    assert!(toml::from_str::<ServerSettings>("observe_only = true").unwrap().bulkhead.observe_only);
}

#[test]
fn conflicting_keys_are_rejected() {
    let error = get_error("retry = { backoff = '2s', fixed_wait = '1s' }");
    assert!(error.contains("`fixed_wait` conflicts with `backoff`"), "{error}");
    let json = r#"{"deadline": "1s", "deadline": "2s"}"#;
    let error = serde_json::from_str::<ClientSettings>(json).unwrap_err().to_string();
    assert!(error.contains("duplicate field `deadline`"), "{error}");
}

#[test]
fn code_only_options_are_explained() {
    let error = get_error("idempotency_keys = true");
    assert!(error.contains("`idempotency_keys` can be set only in code"), "{error}");
    let error = toml::from_str::<ServerSettings>("timeout_status = 503").unwrap_err();
    assert!(error.message().contains("`timeout_status` can be set only in code"), "{error}");
}

#[test]
fn documented_defaults_are_file_keys() {
    let page = include_str!("../../../docs/defaults.md");
    let rows: Vec<_> = page.lines().filter(|line| line.starts_with("| `")).collect();
    assert!(rows.len() > 20);
    for row in rows {
        // In `retry.backoff`, `jitter`, the second name is in the section of the first.
        let mut prefix = "";
        for name in row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2) {
            let (section, key) = name.split_once('.').unwrap_or((prefix, name));
            prefix = section;
            let yaml = match section {
                "" => format!("{key}:"),
                _ => format!("{section}:\n  {key}:"),
            };
            if let Err(error) = serde_norway::from_str::<ClientSettings>(&yaml) {
                panic!("{name}: {error}");
            }
        }
    }
}
