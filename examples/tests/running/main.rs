//! Runs each example as a user would.

#[path = "../common/mod.rs"]
mod common;
mod fetch;
mod on_call;

use std::time::Duration;

use tokio::process::Command;

#[derive(Debug)]
struct ProcessOutput {
    code: i32,
    stdout: String,
    stderr: String,
}

async fn run_example(example: &str, args: &[&str]) -> ProcessOutput {
    let output = Command::new(common::find_example(example)).args(args).kill_on_drop(true).output();
    let output = tokio::time::timeout(Duration::from_secs(120), output).await.unwrap().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    ProcessOutput {
        code: output.status.code().unwrap(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

#[tokio::test]
async fn examples_print_expected_output() {
    for (example, expected) in [
        ("hyper_client", &["attempt 1: 503", "attempt 2: 200", r#"price: b"120""#][..]),
        ("reqwest_client", &["price: 120"]),
        ("axum_server", &["/quote: 200 120", "/hang: 504"]),
        ("tonic_service", &["amount: 120"]),
        ("replicas_from_dns", &["in stock"]),
        ("last_good_value", &["call 19: the call failed: down", "call 20: 120 from the cache"]),
        (
            "gateway",
            &[
                "200  the profile, read with token-2",
                "200  A keel keeps a ship upright.",
                "200  120",
                "200  7 in stock",
                "404  no such",
            ],
        ),
        ("query", &["rope: 120", "anchor: not sold here"]),
        ("own_gate", &[r#"name: "lockout""#, "a: too many failed attempts", "b: welcome"]),
        ("own_protocol", &["INCR: Done\n", "INCR: Failed\n", "GET: Done", "counted 2 failures"]),
    ] {
        let output = run_example(example, &[]).await;
        assert!(
            output.code == 0 && expected.iter().all(|part| output.stdout.contains(part)),
            "{example}: {output:?}"
        );
    }
}

#[tokio::test]
#[ignore = "needs Redis: use tests/run"]
async fn query_on_redis() {
    let output = run_example("query", &[&std::env::var("KEEL_REDIS_URL").unwrap()]).await;
    assert!(output.code == 0 && output.stdout.contains("visits: "), "{output:?}");
}

#[tokio::test]
async fn checkout_prevents_duplicate_charges() {
    let output = run_example("checkout", &[]).await;
    let parse_row = |strategy| -> Vec<u32> {
        let counts = output.stdout.lines().find_map(|line| line.strip_prefix(strategy)).unwrap();
        counts.split_whitespace().map(|count| count.parse().unwrap()).collect()
    };
    let bare = parse_row("no retries");
    let naive = parse_row("naive retries");
    let keel = parse_row("tower-keel");
    assert!(bare[0] < 950 && naive[1] > 0 && keel[0] >= 990 && output.code == 0, "{output:?}");
    assert!(
        output.stdout.ends_with(&format!("orders=1000 confirmed={} double_charged=0\n", keel[0]))
    );
}
