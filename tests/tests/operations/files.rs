use std::time::Duration;

use keel_tests::ms;
use tower_keel::breaker::Window;
use tower_keel::preset::{ClientSettings, Dependencies, ServerSettings};

const TOML: &str = r#"
# Shared by all.
[defaults]
deadline = "1m 30s"
retry.backoff = "250ms"

[dependencies.payments]
attempt_timeout = "1.5s"
retry = { attempts = 5 }
breaker = { window = "10s", failure_rate = 1 }
bulkhead.limit = 64

[dependencies.search]
"#;

const YAML: &str = "
---
dependencies:
  payments:
    attempt_timeout: 1500 ms  # Their p99 is 1 s.
    retry:
      attempts: 5
    breaker: {window: 10s, failure_rate: 1.0}
    bulkhead:
      limit: 64
    budget:
      # ratio: 0.1
  search:
    deadline:
defaults:
  deadline: 90 Seconds
  retry:
    backoff: '250ms '
";

const JSON: &str = r#"{
  "defaults": { "deadline": "1m30s", "retry": { "backoff": "0.25s" } },
  "dependencies": {
    "payments": {
      "attempt_timeout": "1s 500ms",
      "retry": { "attempts": 5 },
      "breaker": { "window": "10s", "failure_rate": 1, "slow_call_rate": null },
      "bulkhead": { "limit": 64 }
    },
    "search": {}
  }
}"#;

fn toml_error(text: &str) -> String {
    toml::from_str::<Dependencies>(text).unwrap_err().to_string()
}

#[test]
fn dependency_overrides_defaults_per_field() {
    let mut defaults = ClientSettings::default().deadline(ms(90_000));
    defaults.retry.backoff = ms(250);
    let mut payments = defaults.clone().attempt_timeout(ms(1500));
    payments.retry.attempts = 5;
    payments.breaker = payments.breaker.window(Window::Time(ms(10_000))).failure_rate(1.0);
    payments.bulkhead.limit = 64;

    for line_end in ["\n", "\r\n"] {
        let saved = |text: &str| text.replace('\n', line_end);
        let files: [Dependencies; 3] = [
            toml::from_str(&saved(TOML)).unwrap(),
            serde_norway::from_str(&saved(YAML)).unwrap(),
            serde_json::from_str(&saved(JSON)).unwrap(),
        ];
        for file in files {
            assert_eq!(
                (file.get("payments").unwrap(), file.get("search").unwrap()),
                (payments.clone(), defaults.clone())
            );
            assert!(file.get("payments").unwrap().bulkhead.adaptive);
        }
    }
}

#[test]
fn empty_file_uses_defaults() {
    assert_eq!(toml::from_str::<Dependencies>("").unwrap(), Dependencies::default());
    assert_eq!(
        toml::from_str::<ServerSettings>("timeout = 'Never'").unwrap().timeout,
        Duration::MAX
    );
    assert_eq!(toml::from_str::<ServerSettings>("timeout = '5M'").unwrap().timeout, ms(300_000));
}

#[test]
fn invalid_field_error_has_path_and_reason() {
    for (line, expected) in [
        ("retry.atempts = 3", ["dependencies.payments.retry", "unknown field `atempts`"]),
        ("deadline = 30", ["dependencies.payments.deadline", "a duration with a unit"]),
        ("deadline = '30'", ["dependencies.payments.deadline", "a duration with a unit"]),
        ("retry.attempts = -1", ["dependencies.payments.retry.attempts", "-1"]),
        (
            "breaker.failure_rate = 50",
            ["dependencies.payments.breaker.failure_rate", "write 50% as 0.5"],
        ),
        ("breaker.window = 'big'", ["dependencies.payments.breaker.window", "a number of calls"]),
        (
            "attempt_timeout = '1m'\ndeadline = '30s'",
            ["dependencies.payments.attempt_timeout", "`deadline`, which is 30s"],
        ),
    ] {
        let error = toml_error(&format!("[dependencies.payments]\n{line}"));
        assert!(expected.iter().all(|part| error.contains(part)), "{error}");
    }
    assert!(toml_error("[default]").contains("unknown field `default`"));
    let error =
        serde_json::from_str::<ClientSettings>(r#"{"retry": {"jitter": "maybe"}}"#).unwrap_err();
    assert!(error.to_string().starts_with("retry.jitter: invalid value"), "{error}");
}

#[test]
fn duplicate_section_rejected_and_blank_inherited() {
    let read = serde_norway::from_str::<Dependencies>;
    let error = read("dependencies: {stock: {deadline: 5s}, stock: {}}").unwrap_err().to_string();
    assert!(error.starts_with("dependencies: `stock` has two sections"), "{error}");
    let file = read("defaults: {attempt_timeout: 1s}\ndependencies: {stock: {attempt_timeout: }}")
        .unwrap();
    assert_eq!(file.get("stock").unwrap().attempt_timeout, Some(ms(1000)));
}

#[test]
fn unknown_dependency_rejected() {
    let error = toml::from_str::<Dependencies>(TOML).unwrap().get("payment").unwrap_err();
    assert!(error.to_string().ends_with(r#"only ["payments", "search"]"#));
}
