//! The URI and the `Host` header that a replica receives.

use keel_tests::call;
use keel_tests::loopback::{VERSIONS, Version, hyper_client, serve};
use keel_tests::messages::{RequestExt, request, scripted_backend};
use tower_keel::Keel;

#[tokio::test]
async fn host_matches_authority() {
    for version in VERSIONS {
        let (backend, request_log) = scripted_backend(["200"]);
        let origin = serve(&backend).await;
        let client =
            Keel::http().endpoints([&origin]).build().unwrap().layer(hyper_client(version));
        let sent = request("GET", "http://stock/items").with_header("host", "stock");
        call(&client, sent).await.unwrap();

        let received = &request_log.all()[0];
        let expected = origin.strip_prefix("http://");
        if version == Version::Http2 {
            assert_eq!(received.head.uri.authority().map(|it| it.as_str()), expected);
            assert_eq!(received.header("host"), None);
        } else {
            assert_eq!(received.header("host"), expected);
        }
    }
}

#[tokio::test]
async fn prepare_hook_sets_virtual_host() {
    let (backend, request_log) = scripted_backend(["200"]);
    let builder = Keel::http().endpoints([serve(&backend).await]).prepare(async |mut attempt| {
        attempt.head.headers.insert("host", "stock".parse()?);
        Ok(attempt)
    });
    let client = builder.build().unwrap().layer(hyper_client(Version::Http1));
    call(&client, request("GET", "/items")).await.unwrap();
    assert_eq!(request_log.all()[0].header("host"), Some("stock"));
}
