//! A setting means the same in code, in a file and in the environment, and none is ignored.

use keel_tests::ms;
use tower::{Layer, ServiceExt, service_fn};
use tower_keel::preset::{ClientSettings, Dependencies};
use tower_keel::{BulkheadSettings, CircuitBreakerLayer, Keel, TimeoutLayer};

fn from_variables<T: serde::de::DeserializeOwned>(variables: &[(&str, &str)]) -> T {
    let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    let source =
        config::Environment::with_prefix("KEEL").separator("__").source(Some(variables.collect()));
    config::Config::builder().add_source(source).build().unwrap().try_deserialize().unwrap()
}

#[test]
fn variables_match_file() {
    let file = r#"
        deadline = "2s"
        pacing = false
        transient_statuses = [423, 529]
        breaker = { window = 50, failure_rate = 0.5 }
        rate_limit.calls = 10
    "#;
    let variables: Dependencies = from_variables(&[
        ("KEEL__DEFAULTS__DEADLINE", "2s"),
        ("KEEL__DEPENDENCIES__BANK__PACING", "false"),
        ("KEEL__DEPENDENCIES__BANK__TRANSIENT_STATUSES", "423, 529"),
        ("KEEL__DEPENDENCIES__BANK__BREAKER__WINDOW", "50"),
        ("KEEL__DEPENDENCIES__BANK__BREAKER__FAILURE_RATE", "0.5"),
        ("KEEL__DEPENDENCIES__BANK__RATE_LIMIT__CALLS", "10"),
    ]);
    assert_eq!(variables.get("bank").unwrap(), toml::from_str::<ClientSettings>(file).unwrap());
}

#[test]
fn list_not_parsed_as_section() {
    assert!(toml::from_str::<ClientSettings>("retry = [5]").is_err());
}

#[test]
fn partial_file_matches_code() {
    let file = toml::from_str("bulkhead.limit = 64").unwrap();
    let in_code = Keel::http().deadline(ms(2000)).bulkhead(BulkheadSettings::default().limit(64));
    let [from_file, in_code] = [Keel::http().deadline(ms(2000)).with(file), in_code]
        .map(|keel| keel.build().unwrap().handle().settings());
    assert_eq!((from_file.deadline, from_file.bulkhead.adaptive), (ms(2000), true));
    assert_eq!(from_file, in_code);
}

#[test]
fn ineffective_setting_rejected() {
    assert_eq!(Keel::grpc().connect_timeout(ms(1)).build().unwrap_err().field(), "connect_timeout");
    for (file, field) in [
        ("rate_limit.max_wait = '1s'", "rate_limit.calls"),
        ("rate_limit = { calls = 100, max_keys = 5 }", "rate_limit.max_keys"),
        ("deadline = '2s'\nroutes.'/a'.attempt_timeout = '1m'", r#"routes."/a".attempt_timeout"#),
    ] {
        assert_eq!(
            Keel::http().with(toml::from_str(file).unwrap()).build().unwrap_err().field(),
            field
        );
    }
    let for_grpc = toml::from_str("transient_codes = ['ABORTED']").unwrap();
    assert_eq!(Keel::http().with(for_grpc).build().unwrap_err().field(), "transient_codes");
}

#[tokio::test]
async fn borrowing_inner_service() {
    let price = String::from("120");
    let borrowing = service_fn(async |()| Ok::<_, std::io::Error>(price.len()));
    let service = (CircuitBreakerLayer::call(), TimeoutLayer::call(ms(1000))).layer(borrowing);
    assert_eq!(service.oneshot(()).await.unwrap(), 3);
}
