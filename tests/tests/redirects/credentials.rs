//! The audience of a bearer token, and the headers that `prepare` hooks add.

use axum::body::Body;
use keel_tests::call;
use keel_tests::loopback::{Version, hyper_client};
use keel_tests::messages::{request, scripted_backend};
use reqwest::redirect::Policy;
use tower::Layer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_keel::{Error, Keel};

use crate::*;

#[tokio::test]
async fn named_token_with_endpoints() {
    let replica = "http://replica.test";
    let (backend, request_log) = scripted_backend(["200"]);
    for (audience, url, expected) in [
        ("http://a.test", "http://b.test/", ""),
        ("http://a.test", "/", ""),
        ("http://a.test", "http://a.test/", "Bearer secret"),
        (replica, "http://b.test/", "Bearer secret"),
    ] {
        let token = create_token().for_origin(audience);
        let preset = create_builder().endpoints([replica]).bearer_token(token).build().unwrap();
        call(&preset.layer(backend.clone()), request("GET", url)).await.unwrap();
        let actual = get_header_values(&request_log, "authorization").pop().unwrap();
        assert_eq!(actual, expected, "{audience} {url}");
    }
}

#[tokio::test]
async fn https_token_rejects_plaintext_endpoint() {
    let replica = "http://replica.test";
    let (backend, request_log) = scripted_backend(["200"]);
    let token = create_token().for_origin("https://a.test");
    let preset = create_builder().endpoints([replica]).bearer_token(token).build().unwrap();
    let client = preset.layer(backend);
    let error = call(&client, request("GET", "https://a.test/")).await.unwrap_err();
    assert!(format!("{error:#}").contains("scheme"), "{error:#}");
    assert!(request_log.all().is_empty());
}

#[tokio::test]
async fn named_token_with_grpc() {
    let (backend, request_log) = scripted_backend(["200; grpc-status: 0"]);
    let token = create_token().for_origin("http://a.test");
    let client = Keel::grpc().bearer_token(token).build().unwrap().layer(backend);
    for url in ["http://a.test/pay.Payments/Get", "http://b.test/pay.Payments/Get"] {
        call(&client, request("POST", url)).await.unwrap();
    }
    // A tonic `Channel` adds the origin beneath the preset.
    let _ = call(&client, request("POST", "/pay.Payments/Get")).await;
    assert_eq!(get_header_values(&request_log, "authorization"), ["Bearer secret", ""]);
}

#[test]
fn invalid_audience_with_endpoints() {
    let token = create_token().for_origin("not an origin");
    let result = create_builder().endpoints(["http://127.0.0.1"]).bearer_token(token).build();
    assert_eq!(result.unwrap_err().field(), "bearer_token");
}

#[tokio::test]
async fn outer_follower_omits_credentials_cross_origin() {
    for (method, status) in [("GET", 302), ("POST", 307), ("POST", 303)] {
        let (other, other_inbox) = serve_responses(["200"]).await;
        let (origin, request_log) = serve_redirect(status, &format!("{other}/chosen")).await;
        let builder = add_signing(create_builder()).bearer_token(create_token().for_any_origin());
        let layers = (FollowRedirectLayer::new(), builder.build().unwrap());
        let client = layers.layer(hyper_client::<Body>(Version::Http1));
        assert_eq!(call(&client, request(method, &origin)).await.unwrap().status(), 200);
        assert_eq!(get_header_values(&request_log, "x-signature"), ["/"]);
        assert_eq!(get_header_values(&other_inbox, "x-signature"), [""]);
        assert_eq!(get_header_values(&other_inbox, "authorization"), [""]);
    }
}

#[tokio::test]
async fn reqwest_policy_stops_before_leaking_hook_header() {
    for policy in [Policy::default(), Policy::limited(3), Policy::custom(|hop| hop.follow())] {
        let (other, other_inbox) = serve_responses(["200"]).await;
        let (origin, _) = serve_redirect(307, &other).await;
        let preset = add_signing(create_builder()).build().unwrap();
        let client = preset.reqwest(create_reqwest_builder(), policy).unwrap();
        assert_eq!(client.post(origin).body("order").send().await.unwrap().status(), 307);
        assert!(other_inbox.all().is_empty());
    }
}

#[tokio::test]
async fn unobserved_follower_rejects_hook_header() {
    let (other, _) = serve_responses(["200"]).await;
    let (origin, request_log) = serve_redirect(307, &other).await;
    let preset = add_signing(create_builder()).build().unwrap();

    let client = (&preset, FollowRedirectLayer::new()).layer(hyper_client::<Body>(Version::Http1));
    let layer_error = call(&client, request("POST", &origin)).await.unwrap_err();
    let result = build_middleware(preset, create_reqwest_builder()).post(&origin).send().await;
    let Err(reqwest_middleware::Error::Middleware(error)) = result else { panic!("{result:?}") };

    for error in [layer_error, error.downcast::<Error>().unwrap()] {
        let message = format!("{error:#}");
        assert!(message.contains("x-signature") && message.contains("follow_redirects"));
        assert!(!error.may_have_run());
    }
    assert!(request_log.all().is_empty());
}

#[tokio::test]
async fn unobserved_follower_allows_authorization_and_trace_context() {
    let (other, other_inbox) = serve_responses(["200"]).await;
    let (origin, request_log) = serve_redirect(307, &other).await;
    let builder = create_builder().prepare(async |mut attempt| {
        attempt.head.headers.insert("authorization", "signed".parse()?);
        attempt.head.headers.insert("traceparent", "00-1-2-01".parse()?);
        Ok(attempt)
    });
    let client = build_middleware(builder.build().unwrap(), create_reqwest_builder());
    assert_eq!(client.get(origin).header("x-own", "1").send().await.unwrap().status(), 200);
    assert_eq!(get_header_values(&request_log, "authorization"), ["signed"]);
    assert_eq!(get_header_values(&other_inbox, "authorization"), [""]);
}

#[tokio::test]
async fn reqwest_empty_post_is_signed() {
    let (origin, request_log) = serve_responses(["200"]).await;
    let client = build_reqwest(create_builder().prepare(async |mut attempt| {
        let length = attempt.body.as_ref().ok_or("a stream cannot be signed")?.len();
        attempt.head.headers.insert("x-signature", length.into());
        Ok(attempt)
    }));
    client.post(&origin).send().await.unwrap();
    client.patch(&origin).body("").send().await.unwrap();
    assert_eq!(get_header_values(&request_log, "x-signature"), ["0", "0"]);
}
