use axum::Router;
use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method};
use keel_examples::{flaky_price, serve};

use crate::run_example;

#[tokio::test]
async fn prints_body_and_attempts() {
    let output = run_example("fetch", &[&flaky_price().await.unwrap()]).await;
    let lines: Vec<_> = output.stderr.lines().collect();
    assert_eq!((output.code, output.stdout.as_str(), lines.len()), (0, "120", 2));
    assert!(
        lines[0].starts_with("attempt 1: 503 after") && lines[0].contains("waiting"),
        "{output:?}"
    );
}

#[tokio::test]
async fn post_retry_requires_key() {
    assert_eq!(run_example("fetch", &["-d", "1", &flaky_price().await.unwrap()]).await.code, 1);
    assert_eq!(
        run_example("fetch", &["-d", "1", "--idempotency-keys", &flaky_price().await.unwrap()])
            .await
            .code,
        0
    );
}

#[tokio::test]
async fn sends_method_headers_and_body() {
    let echo = async |method: Method, headers: HeaderMap, body: String| {
        format!("{method} {:?} {body}", headers.get_all("x-tag").iter().collect::<Vec<_>>())
    };
    let origin = serve(Router::new().fallback(echo)).await.unwrap();
    let output = run_example(
        "fetch",
        &["-X", "put", "-H", "X-Tag: a:b", "-H", "x-tag:c", "-d", "-1", &origin],
    )
    .await;
    assert_eq!(output.stdout, r#"PUT ["a:b", "c"] -1"#);
}

#[tokio::test]
async fn error_exit_codes() {
    let stalls = async || {
        Body::from_stream(stream::iter([Ok::<_, std::io::Error>("half")]).chain(stream::pending()))
    };
    let origin = serve(Router::new().fallback(stalls)).await.unwrap();
    let output = run_example("fetch", &["--deadline", "1s", &origin]).await;
    assert_eq!((output.code, output.stdout.as_str()), (3, "half"));
    assert!(output.stderr.contains("the deadline passed"), "{output:?}");

    for invalid_args in
        [&["--deadline", "0s", &origin][..], &["-H", "no colon", &origin], &["127.0.0.1/price"]]
    {
        assert_eq!(run_example("fetch", invalid_args).await.code, 2, "{invalid_args:?}");
    }
}
