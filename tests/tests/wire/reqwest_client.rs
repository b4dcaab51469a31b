use axum::Router;
use axum::response::Redirect;
use axum::routing::{any, get};
use h2::Reason;
use keel_tests::loopback::{bind_refusing_socket, serve, serve_stream_resets};
use keel_tests::messages::{data, endless_body, frames, scripted_backend};
use keel_tests::ms;
use reqwest::redirect::Policy;
use tower::util::MapFutureLayer;
use tower_keel::http::Attempts;
use tower_keel::reqwest::Client;
use tower_keel::{BoxError, CallOptions, Error, ErrorKind, Limit};

use crate::{http_keel, serve_app};

fn client(builder: reqwest::ClientBuilder) -> Client {
    http_keel().build().unwrap().reqwest(builder.no_proxy(), Policy::default()).unwrap()
}

fn builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
}

#[tokio::test]
async fn in_memory_and_streaming_body_retries() {
    for client in [client(builder()), client(builder().http2_prior_knowledge())] {
        let streamed = tower_keel::http::ReplayBody::new(frames(1, [data("or"), data("der")]));
        for body in [reqwest::Body::from("order"), reqwest::Body::wrap(streamed)] {
            let (backend, request_log) = scripted_backend(["503", "close", "200", "503"]);
            let url = serve(&backend).await + "/orders?id=1";

            let response = tokio::spawn(client.put(&url).body(body).send()).await.unwrap().unwrap();
            assert_eq!(
                (response.url().as_str(), Attempts::of(response.extensions()).len()),
                (&*url, 3)
            );
            assert_eq!(
                (response.content_length(), response.text().await.unwrap()),
                (Some(3), "200".into())
            );
            assert!(request_log.all().iter().all(|got| got.body == "order"));

            assert_eq!(client.post(&url).send().await.unwrap().status(), 503);
            assert_eq!(backend.call_count(), 4);
        }
    }
}

#[tokio::test]
async fn builtin_retries_do_not_multiply() {
    let (origin, request_counter) = serve_stream_resets(usize::MAX, Reason::REFUSED_STREAM).await;
    let error = client(builder().http2_prior_knowledge()).post(origin).send().await.unwrap_err();
    assert_eq!((request_counter.count(), error.may_have_run()), (3, false));
}

#[tokio::test]
async fn connection_refused_unsent_unless_redirected() {
    let (dead, _reserved) = bind_refusing_socket();
    let direct = client(builder()).post(&dead).send().await.unwrap_err();
    assert_eq!((direct.attempts(), direct.may_have_run()), (3, false));
    assert!(direct.find::<reqwest::Error>().unwrap().is_connect());

    let origin = serve_app(Router::new().fallback(async move || Redirect::to(&dead))).await;
    let redirected = client(builder()).post(origin).send().await.unwrap_err();
    assert_eq!((redirected.attempts(), redirected.may_have_run()), (1, true));
}

#[tokio::test]
async fn custom_redirect_policy() {
    let app =
        Router::new().route("/", any(async || Redirect::to("/done"))).route("/done", get("done"));
    let origin = serve_app(app).await;
    assert_eq!(client(builder()).post(&origin).send().await.unwrap().url().path(), "/done");
    let remaining_replicas =
        http_keel().build().unwrap().reqwest(builder().no_proxy(), Policy::none()).unwrap();
    assert_eq!(remaining_replicas.post(&origin).send().await.unwrap().status(), 303);
}

#[tokio::test(start_paused = true)]
async fn connect_timeout_named() {
    async fn stall<T>(
        connecting: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BoxError> {
        std::future::pending::<()>().await;
        connecting.await
    }
    let client = client(builder().connector_layer(MapFutureLayer::new(stall)));
    let request =
        client.post("http://127.0.0.1/").options(CallOptions::new().connect_timeout(ms(300)));
    let error = request.send().await.unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Timeout(Limit::Connect), false));
    assert_eq!(
        error.history().iter().map(|attempt| attempt.took).collect::<Vec<_>>(),
        [ms(300); 3]
    );
}

#[tokio::test]
async fn body_timeout_is_error_source() {
    let origin = serve_app(Router::new().fallback(async || endless_body(5))).await;
    let request = client(builder()).get(origin).options(CallOptions::new().deadline(ms(500)));
    let error = Error::other(request.send().await.unwrap().bytes().await.unwrap_err());
    assert_eq!(error.find::<Error>().unwrap().kind(), ErrorKind::Timeout(Limit::Deadline));
}

#[tokio::test]
async fn reqwest_timeout_is_per_attempt() {
    let origin = serve(&scripted_backend(["hang"]).0).await;
    let error = client(builder().timeout(ms(50))).get(origin).send().await.unwrap_err();
    assert_eq!(error.attempts(), 3);
}
