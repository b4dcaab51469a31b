//! Secrets in a URL stay out of errors and snapshots.

use std::error::Error as _;
use std::io;

use anyhow::Context;
use keel_tests::call;
use keel_tests::loopback::{bind_refusing_socket, serve};
use keel_tests::messages::{request, scripted_backend};
use tower_keel::{Error, Keel};

const SECRET_PATH: &str = "/hooks/secret-(path)?token=secret-query#secret-fragment";

fn create_client() -> reqwest::Client {
    reqwest::Client::builder().no_proxy().build().unwrap()
}

fn assert_formats_redacted(error: &Error, origin: &str) {
    for text in [format!("{error:#}"), format!("{error:?}"), format!("{error:#?}")] {
        assert!(text.contains(origin), "{text}");
        assert!(!text.contains("secret"), "{text}");
    }
}

fn assert_chain_redacted(error: &Error) {
    assert!(error.source().is_some());
    for cause in std::iter::successors(error.source(), |&cause| cause.source()) {
        let text = format!("{cause} {cause:?}");
        assert!(!text.contains("secret"), "{text}");
    }
}

#[tokio::test]
async fn transport_error_url() {
    let (origin, _socket) = bind_refusing_socket();
    let keel = Keel::http().build().unwrap();
    let client = keel.reqwest(reqwest::Client::builder().no_proxy(), Default::default()).unwrap();
    let error = client.get(format!("{origin}{SECRET_PATH}")).send().await.unwrap_err();
    assert_formats_redacted(&error, &origin);
    assert_chain_redacted(&error);
    assert!(error.find::<reqwest::Error>().unwrap().is_connect());
}

#[tokio::test]
async fn middleware_error_url() {
    let (origin, _socket) = bind_refusing_socket();
    let client = reqwest_middleware::ClientBuilder::new(create_client())
        .with(Keel::http().build().unwrap())
        .build();
    let error = client.get(format!("{origin}{SECRET_PATH}")).send().await.unwrap_err();
    let text = format!("{error:?} {:?}", anyhow::Error::msg(format!("{error:#}")));
    assert!(text.contains(&origin), "{text}");
    assert!(!text.contains("secret"), "{text}");
}

#[tokio::test]
async fn wrapped_error_url() {
    let origin = serve(&scripted_backend(["404"]).0).await;
    let create_error = async || {
        let response = create_client().get(format!("{origin}{SECRET_PATH}")).send().await;
        response.unwrap().error_for_status().unwrap_err()
    };
    let errors = [
        Error::from(create_error().await),
        Error::other(Err::<(), _>(create_error().await).context("no price").unwrap_err()),
        Error::other(io::Error::other(create_error().await)),
    ];
    for error in errors {
        assert_formats_redacted(&error, &origin);
        assert_chain_redacted(&error);
        assert_eq!(error.find::<reqwest::Error>().unwrap().status().unwrap(), 404);
    }
}

#[test]
fn url_in_error_message() {
    let error =
        Error::other("GET (https://ann:secret@a.test:8443/secret?secret): see http://b.test/");
    assert_formats_redacted(&error, "https://a.test:8443");
    assert_eq!(
        format!("{error:#}"),
        "the call failed: GET (https://a.test:8443/REDACTED): see http://b.test/"
    );
}

/// The route's name in a client's snapshot and in a server's explanation.
async fn assert_route_name(path: &str, expected: &str) {
    let client = Keel::http().build().unwrap();
    let uri = format!("http://shop.test{path}");
    call(&client.layer(scripted_backend(["200"]).0), request("GET", &uri)).await.unwrap();
    let routes = client.handle().breaker().for_key("http://shop.test").counts().routes;
    assert_eq!(routes[0].key.as_deref(), Some(&*format!("GET {expected}")));

    let server = Keel::server().build().unwrap();
    call(&server.layer(scripted_backend(["200"]).0), request("GET", path)).await.unwrap();
    let explanation = server.handle().explain().to_string();
    assert!(explanation.contains(&format!("GET {expected}: ")), "{explanation}");
}

#[tokio::test(start_paused = true)]
async fn route_name_masks_identifiers() {
    for segment in [
        "ann@example.com",
        "ann%40example.com",
        "+15550100",
        "555-0100",
        "10.1.2.3",
        "cus_48213",
        "eyJhbGciOiJub25lIn0.eyJzdWIiOiJhbm4ifQ.c2ln",
        "bot12:AAHdqTcvCH1vGWJxfSeofSAs.json",
        "qZtRwKpLxVbNmHsDfGjY",
        "cart;session=abc",
    ] {
        assert_route_name(&format!("/users/{segment}/feed"), "/users/{id}/feed").await;
    }
}

#[tokio::test(start_paused = true)]
async fn route_name_keeps_words() {
    for path in [
        "/v2/oauth2/access_token",
        "/.well-known/openid-configuration",
        "/google.cloud.speech.v1p1beta1.Speech/LongRunningRecognize",
        "/shop.v1.Users/GetUserByIdAndName",
        "/v1/models/gemini-1.5-pro:generateContent",
        "/odata/$batch",
        "/blobs/sha256/index.html",
    ] {
        assert_route_name(path, path).await;
    }
}
