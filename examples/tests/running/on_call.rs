use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;

async fn wait_for_text(url: &str, expected: &str) {
    let mut page = String::new();
    for _ in 0..600 {
        page = reqwest::get(url).await.unwrap().text().await.unwrap();
        if page.contains(expected) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    panic!("{url} does not contain {expected} after 600 requests: {page}");
}

#[tokio::test]
async fn metrics_snapshot_and_controls() {
    let mut command = Command::new(crate::common::find_example("on_call"));
    command.args(["--listen", "127.0.0.1:0"]).stdout(Stdio::piped()).kill_on_drop(true);
    let mut example = command.spawn().unwrap();
    let origin =
        BufReader::new(example.stdout.take().unwrap()).lines().next_line().await.unwrap().unwrap();
    let metrics = format!("{origin}/metrics");
    let snapshot = format!("{origin}/keel");
    let client = reqwest::Client::new();
    let post =
        async |path, body| client.post(format!("{origin}{path}")).body(body).send().await.unwrap();

    wait_for_text(&origin, "<h1>On call</h1>").await;
    post("/fault/stock/count/failing", "").await;
    wait_for_text(&metrics, r#"keel_breakers{keel_name="stock",state="open"} 1"#).await;
    wait_for_text(&metrics, r#"keel_calls{keel_name="stock",outcome="refused",route="/count"}"#)
        .await;
    wait_for_text(&snapshot, r#""state":"open""#).await;

    wait_for_text(&snapshot, r#""health":"failing""#).await;
    post("/fault/stock/count/healthy", "").await;
    wait_for_text(&metrics, r#"keel_breaker_transitions{keel_name="stock",state="closed"} 1"#)
        .await;

    post("/keel/stock/breaker/open", "").await;
    wait_for_text(&snapshot, r#""state":"forced_open""#).await;
    assert_eq!(post("/keel/stock/settings", "deadline = 0").await.status(), 422);
    let explained = post("/keel/stock/settings", "deadline = '7s'").await.text().await.unwrap();
    assert!(explained.contains("deadline: 7s"), "{explained}");
}
