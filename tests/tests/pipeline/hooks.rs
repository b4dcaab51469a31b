//! What a `prepare` hook sees of its attempt.

use std::convert::Infallible;

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use keel_tests::messages::{data, frames, get, scripted_backend};
use keel_tests::{call, ms};
use tower::service_fn;
use tower_keel::http::{ReplayBody, Replayable};
use tower_keel::{BoxError, Deadline, Keel};

/// The body that a hook gets for a POST with `body`.
async fn get_signed_body<B: Replayable>(body: B) -> Option<Bytes> {
    let builder = Keel::http().prepare(async |mut attempt| {
        attempt.head.extensions.insert(attempt.body.clone());
        Ok(attempt)
    });
    let echo = service_fn(async |sent: Request<B>| {
        let mut response = Response::new(Body::empty());
        *response.extensions_mut() = sent.extensions().clone();
        Ok::<_, Infallible>(response)
    });
    let post = Request::post("http://a.test/").body(body).unwrap();
    let mut response = call(&builder.build().unwrap().layer(echo), post).await.unwrap();
    response.extensions_mut().remove::<Option<Bytes>>().unwrap()
}

#[tokio::test(start_paused = true)]
async fn empty_body_is_signed() {
    let signed_bodies = [
        get_signed_body(Body::empty()).await,
        get_signed_body(tonic::body::Body::empty()).await,
        get_signed_body(BoxBody::<Bytes, BoxError>::default()).await,
        get_signed_body(UnsyncBoxBody::<Bytes, BoxError>::default()).await,
        get_signed_body(ReplayBody::new(Body::empty())).await,
        get_signed_body(()).await,
    ];
    assert_eq!(signed_bodies, [const { Some(Bytes::new()) }; 6]);
}

#[tokio::test(start_paused = true)]
async fn stream_is_not_signed_as_empty() {
    assert_eq!(get_signed_body(frames(0, [data("order")])).await, None);
    assert_eq!(get_signed_body(ReplayBody::new(frames(0, [data("order")]))).await, None);
}

#[tokio::test(start_paused = true)]
async fn hook_inherits_attempt_deadline() {
    let builder = Keel::http().attempt_timeout(ms(700)).prepare(async |mut attempt| {
        attempt.head.extensions.insert(Deadline::current().remaining());
        Ok(attempt)
    });
    let (backend, request_log) = scripted_backend(["503", "200"]);
    call(&builder.build().unwrap().layer(backend), get()).await.unwrap();
    let received = request_log.all();
    let timeouts: Vec<_> = received.iter().map(|it| it.head.extensions.get()).collect();
    assert_eq!(timeouts, [Some(&Some(ms(700))); 2]);
}
