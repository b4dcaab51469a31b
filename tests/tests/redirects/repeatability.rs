//! Requests that are safe to retry, and must not be mistaken for redirected writes.

use http::Request;
use keel_tests::loopback::bind_refusing_socket;
use keel_tests::messages::request;
use tower_keel::http::Http;
use tower_keel::retry::RetryRules;

use crate::*;

#[tokio::test]
async fn reqwest_keyed_post_with_endpoints_is_retried() {
    let (addressed, _socket) = bind_refusing_socket();
    for failure in ["503", "409; should-retry: true"] {
        let (replica, _) = serve_responses([failure, "201"]).await;
        let client = build_reqwest(create_builder().idempotency_keys().endpoints([replica]));
        let response = client.post(&addressed).body("order").send().await;
        assert_eq!(response.unwrap().status(), 201, "{failure}");
    }
}

#[tokio::test]
async fn reqwest_normalized_url_is_not_redirect() {
    let (origin, _) = serve_responses(["401", "503", "201"]).await;
    let url = format!("{}/a/../orders", origin.replace("127.0.0.1", "127.1"));
    let token = create_token().for_any_origin().retry_unauthorized();
    let builder = create_builder().idempotency_keys().bearer_token(token);
    let client = build_reqwest(builder.prepare(move |mut attempt| {
        attempt.head.uri = url.parse().unwrap();
        async { Ok(attempt) }
    }));
    assert_eq!(client.post(origin).body("order").send().await.unwrap().status(), 201);
}

#[test]
fn query_is_repeatable_read() {
    fn classify<P: RetryRules<Request<Body>, Response<Body>>>(rules: P, method: &str) -> [bool; 2] {
        let saved = rules.save(&mut request(method, "http://a.test/"));
        [rules.is_repeatable(&saved), rules.terms(&saved).is_read]
    }
    assert_eq!(classify(Http::default(), "QUERY"), [true; 2]);
    assert_eq!(classify(Http::default(), "POST"), [false; 2]);
}
