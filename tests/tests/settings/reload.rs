//! A reload merges a file over the builder's settings.

use keel_tests::messages::{get, request, scripted_backend};
use keel_tests::{call, measure_duration, ms};
use tower_keel::{Keel, RetrySettings};

#[tokio::test(start_paused = true)]
async fn client_reload() {
    let keel = Keel::http().deadline(ms(2000)).build().unwrap();
    let client = keel.layer(scripted_backend(["hang"]).0);
    for (file, expected) in [
        ("retry.attempts = 5", 2000),
        ("deadline = '5s'", 5000),
        ("deadline = '30s'", 30_000),
        ("routes.'/a'.deadline = '1s'", 1000),
        ("", 2000),
    ] {
        keel.handle().reload(toml::from_str(file).unwrap()).unwrap();
        assert_eq!(
            measure_duration(call(&client, request("POST", "/a"))).await.1,
            ms(expected),
            "{file}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn server_reload() {
    let keel = Keel::server().timeout(ms(2000)).build().unwrap();
    let server = keel.layer(scripted_backend(["hang"]).0);
    for (file, expected) in [("bulkhead.limit = 5", 2000), ("timeout = '5s'", 5000), ("", 2000)] {
        keel.handle().reload(toml::from_str(file).unwrap()).unwrap();
        assert_eq!(measure_duration(call(&server, get())).await.1, ms(expected), "{file}");
    }
}

#[test]
fn reload_equals_with() {
    let builder =
        Keel::http().transient_statuses([423]).retry(RetrySettings::default().attempts(2));
    let handle = builder.clone().build().unwrap().handle();
    handle.update(handle.settings().deadline(ms(1000))).unwrap();
    for file in [
        "transient_statuses = [404]\nrate_limit.calls = 5\nbulkhead.adaptive = false",
        "retry = { attempts = 3, fixed_wait = '1s' }",
        "",
    ] {
        handle.reload(toml::from_str(file).unwrap()).unwrap();
        let expected = builder.clone().with(toml::from_str(file).unwrap()).build().unwrap();
        assert_eq!(handle.settings(), expected.handle().settings(), "{file}");
    }
}

#[test]
fn invalid_reload_changes_nothing() {
    let handle = Keel::http().deadline(ms(2000)).build().unwrap().handle();
    handle.reload(toml::from_str("retry.attempts = 5").unwrap()).unwrap();
    let expected = handle.settings();
    let error = handle.reload(toml::from_str("attempt_timeout = '3s'").unwrap()).unwrap_err();
    assert_eq!(error.field(), "attempt_timeout");
    assert_eq!(handle.settings(), expected);
}
