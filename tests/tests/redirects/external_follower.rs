//! Redirects that `FollowRedirectLayer` or a reqwest client follows.

use axum::Router;
use axum::body::Body;
use axum::response::Redirect;
use axum::routing::get;
use http::{Request, StatusCode};
use keel_tests::call;
use keel_tests::loopback::{Version, bind_refusing_socket, hyper_client};
use keel_tests::messages::request;
use tokio::net::TcpListener;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_keel::http::Hops;

use crate::*;

/// A POST gets 307 to a second origin, which gives 303 back to the same URL, where a GET gets 503.
async fn serve_round_trip() -> (String, RequestLog) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    let (other, other_inbox) = serve_redirect(303, &url).await;
    let handlers = get(StatusCode::SERVICE_UNAVAILABLE).post(Redirect::temporary(&other));
    tokio::spawn(axum::serve(listener, Router::new().route("/", handlers)).into_future());
    (url, other_inbox)
}

#[tokio::test]
async fn middleware_round_trip_writes_once() {
    let (url, other_inbox) = serve_round_trip().await;
    let preset = create_builder().idempotency_keys().build().unwrap();
    let client = build_middleware(preset, create_reqwest_builder());
    assert_eq!(client.post(url).body("order").send().await.unwrap().status(), 503);
    assert_eq!(other_inbox.all().len(), 1);
}

#[tokio::test]
async fn custom_reqwest_round_trip_writes_once() {
    let (url, other_inbox) = serve_round_trip().await;
    let reqwest = create_reqwest_builder().build().unwrap();
    let inner = service_fn(async |request: Request<String>| {
        Ok::<Response<reqwest::Body>, BoxError>(reqwest.execute(request.try_into()?).await?.into())
    });
    let client = create_builder().idempotency_keys().build().unwrap().layer(inner);
    let response = client.oneshot(Request::post(url).body("order".into()).unwrap()).await;
    assert_eq!(response.unwrap().status(), 503);
    assert_eq!(other_inbox.all().len(), 1);
}

#[tokio::test]
async fn inner_follower_without_extensions_writes_once() {
    let (url, other_inbox) = serve_round_trip().await;
    let preset = create_builder().idempotency_keys().build().unwrap();
    let layers = (preset, FollowRedirectLayer::new().preserve_extensions(false));
    let client = layers.layer(hyper_client::<Body>(Version::Http1));
    assert_eq!(call(&client, request("POST", &url)).await.unwrap().status(), 503);
    assert_eq!(other_inbox.all().len(), 1);
}

#[tokio::test]
async fn outer_follower_bypasses_endpoints_cross_origin() {
    let (other, other_inbox) = serve_responses(["403"]).await;
    let (replica, request_log) = serve_redirect(302, &format!("{other}/admin/export")).await;
    let preset = create_builder().endpoints([replica]).bearer_token(create_token());
    let layers = (FollowRedirectLayer::new(), preset.build().unwrap());
    let client = layers.layer(hyper_client::<Body>(Version::Http1));
    let (addressed, _socket) = bind_refusing_socket();
    let response = call(&client, request("GET", &addressed)).await.unwrap();
    assert_eq!(response.status(), 403);
    assert_eq!(get_header_values(&request_log, "authorization"), ["Bearer secret"]);
    assert_eq!(get_header_values(&other_inbox, "authorization"), [""]);
}

#[tokio::test]
async fn cloning_hops_keeps_keyed_retry() {
    let (origin, _) = serve_responses(["503", "201"]).await;
    let hyper = hyper_client::<Body>(Version::Http1);
    let inner = service_fn(async |request: Request<Body>| {
        let hops = request.extensions().get::<Hops>().unwrap().clone();
        let response = hyper.request(request).await;
        drop(hops.clone());
        response
    });
    let client = create_builder().idempotency_keys().build().unwrap().layer(inner);
    assert_eq!(client.oneshot(request("POST", &origin)).await.unwrap().status(), 201);
}
