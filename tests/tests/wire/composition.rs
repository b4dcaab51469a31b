use axum::Router;
use axum::body::Body;
use axum::response::Redirect;
use http::{Request, Response};
use keel_tests::loopback::{Version, bind_refusing_socket, hyper_client, serve};
use keel_tests::messages::{HttpBackend, request, scripted_backend, text};
use keel_tests::{Backend, call, ms};
use tower::balance::p2c::Balance;
use tower::buffer::BufferLayer;
use tower::discover::ServiceList;
use tower::load::Constant;
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_http::compression::Compression;
use tower_http::decompression::DecompressionLayer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http::trace::TraceLayer;
use tower_keel::{BreakerSettings, CircuitBreakerLayer, RetryLayer};

use crate::{http_keel, quick_retries, serve_app};

#[tokio::test]
async fn tower_http_layers_on_either_side() {
    let page = "a page that is long enough to be worth compressing";
    let flaky = Backend::new(move |call_index, request: Request<Body>| async move {
        let status = if call_index % 2 == 0 { 503 } else { 200 };
        let pages =
            tower::service_fn(async |_| Response::builder().status(status).body(Body::from(page)));
        let response = Compression::new(pages).oneshot(request).await?;
        assert_eq!(response.headers()["content-encoding"], "gzip");
        Ok(response.map(Body::new))
    });
    let target = serve(&flaky).await;
    let origin =
        serve_app(Router::new().fallback(async move || Redirect::temporary(&target))).await;
    let (keel, hyper) = (http_keel().build().unwrap(), hyper_client::<Body>(Version::Http1));

    let around =
        (FollowRedirectLayer::new(), TraceLayer::new_for_http(), DecompressionLayer::new(), &keel);
    let response = tokio::spawn(around.layer(hyper.clone()).oneshot(request("GET", &origin))).await;
    assert_eq!(text(response.unwrap().unwrap()).await, page);

    let inside =
        (FollowRedirectLayer::new(), &keel, TraceLayer::new_for_http(), DecompressionLayer::new());
    assert_eq!(
        text(inside.layer(hyper).oneshot(request("GET", &origin)).await.unwrap()).await,
        page
    );
    assert_eq!(flaky.call_count(), 4);
}

#[tokio::test]
async fn redirected_post_to_dead_host_not_retried() {
    let (dead, _reserved) = bind_refusing_socket();
    let (origin, redirecting) = redirect_backend(dead).await;
    let (keel, hyper) = (http_keel().build().unwrap(), hyper_client::<Body>(Version::Http1));

    (FollowRedirectLayer::new(), &keel)
        .layer(hyper.clone())
        .oneshot(request("POST", &origin))
        .await
        .unwrap_err();
    let inside =
        (&keel, FollowRedirectLayer::new()).layer(hyper).oneshot(request("POST", &origin)).await;
    assert!(inside.unwrap_err().may_have_run());
    assert_eq!(redirecting.call_count(), 2);
}

#[tokio::test]
async fn buffer_on_either_side() {
    let (backend, _) = scripted_backend(["503", "200", "503", "200"]);
    let (origin, keel, hyper) =
        (serve(&backend).await, http_keel().build().unwrap(), hyper_client(Version::Http1));
    let outside = (BufferLayer::new(1), &keel).layer(hyper.clone());
    let mut inside = (&keel, BufferLayer::new(1)).layer(hyper);

    assert_eq!(outside.oneshot(request("GET", &origin)).await.unwrap().status(), 200);
    let task =
        tokio::spawn(async move { inside.ready().await?.oneshot(request("GET", &origin)).await });
    assert_eq!(task.await.unwrap().unwrap().status(), 200);
}

#[tokio::test]
async fn balancer_avoids_open_breaker() {
    let backends = [scripted_backend(["503"]).0, scripted_backend(["200"]).0];
    let mut endpoints = Vec::new();
    for backend in &backends {
        let uri: http::Uri = serve(backend).await.parse().unwrap();
        let settings = BreakerSettings::default().minimum_calls(2).fixed_open_wait(ms(60_000));
        let endpoint = ServiceBuilder::new()
            .layer(CircuitBreakerLayer::http().with(settings).unwrap().unready_when_open())
            .map_request(move |mut request: Request<Body>| {
                *request.uri_mut() = uri.clone();
                request
            })
            .service(hyper_client(Version::Http1));
        endpoints.push(Constant::new(endpoint, 1));
    }
    let balanced = ServiceBuilder::new()
        .layer(RetryLayer::http().with(quick_retries()).unwrap())
        .buffer(8)
        .service(Balance::new(ServiceList::new(endpoints)));

    for _ in 0..100 {
        assert_eq!(call(&balanced, request("GET", "/")).await.unwrap().status(), 200);
    }
    assert_eq!(backends.map(|backend| backend.call_count()), [2, 100]);
}

#[tokio::test]
async fn redirected_post_with_refused_stream_not_retried() {
    let (refusing, _) =
        keel_tests::loopback::serve_stream_resets(9, h2::Reason::REFUSED_STREAM).await;
    let (origin, redirecting) = redirect_backend(refusing).await;
    let stack = (http_keel().build().unwrap(), FollowRedirectLayer::new());
    let result =
        stack.layer(hyper_client::<Body>(Version::Http2)).oneshot(request("POST", &origin)).await;
    assert_eq!((result.unwrap_err().may_have_run(), redirecting.call_count()), (true, 1));
}

async fn redirect_backend(location: String) -> (String, HttpBackend) {
    let backend = Backend::new(move |_, _| {
        let response =
            Response::builder().status(303).header("location", &location).body(Body::empty());
        async { Ok(response?) }
    });
    (serve(&backend).await, backend)
}
