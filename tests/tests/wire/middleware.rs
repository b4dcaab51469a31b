//! reqwest-middleware, and layers between the preset and reqwest.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::BoxFuture;
use http::Extensions;
use keel_tests::loopback::{bind_refusing_socket, serve};
use keel_tests::messages::{HttpBackend, response, scripted_backend};
use keel_tests::{Backend, ms};
use reqwest::multipart::{Form, Part};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Next};
use tower::util::MapRequestLayer;
use tower_keel::{BearerToken, CallOptions, Error, Keel, vouch};

fn plain_client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

fn generated_client() -> ClientWithMiddleware {
    fn sign<'a>(
        mut request: reqwest::Request,
        extensions: &'a mut Extensions,
        next: Next<'a>,
    ) -> BoxFuture<'a, reqwest_middleware::Result<reqwest::Response>> {
        request.headers_mut().append("signature", rand::random::<u64>().into());
        next.run(request, extensions)
    }
    ClientBuilder::new(plain_client_builder().build().unwrap())
        .with(Keel::http().build().unwrap())
        .with(sign)
        .build()
}

fn redirect_backend(target: String) -> HttpBackend {
    Backend::new(move |_, _| {
        let mut reply = response("307");
        reply.headers_mut().insert("location", target.parse().unwrap());
        async { Ok(reply) }
    })
}

#[tokio::test]
async fn inner_middleware_per_attempt_and_write_opt_in() {
    let (backend, request_log) = scripted_backend(["503", "503", "200"]);
    let (client, url) = (generated_client(), serve(&backend).await);
    assert_eq!(client.post(&url).body("120").send().await.unwrap().status(), 503);
    let marked = client.post(&url).body("120").with_extension(CallOptions::new().repeatable(true));
    let reply = marked.send().await.unwrap();
    assert_eq!((reply.status().as_u16(), reply.url().as_str()), (200, &*format!("{url}/")));
    let sent = request_log.all();
    assert!(sent[2].body == "120" && sent[1].header("signature") != sent[2].header("signature"));
}

#[tokio::test]
async fn refused_redirect_not_reported_unsent() {
    let (dead, _socket) = bind_refusing_socket();
    let backend = redirect_backend(dead);
    let sent = generated_client().post(serve(&backend).await).body("120").send().await;
    let Err(reqwest_middleware::Error::Middleware(error)) = sent else { panic!("{sent:?}") };
    assert_eq!(
        (error.downcast_ref::<Error>().unwrap().may_have_run(), backend.call_count()),
        (true, 1)
    );
}

#[tokio::test]
async fn unauthorized_after_redirect_not_retried() {
    let fetches = Arc::new(AtomicU32::new(0));
    let token = BearerToken::new(move || {
        std::future::ready(Ok((fetches.fetch_add(1, SeqCst).to_string(), Duration::MAX)))
    });
    let keel =
        Keel::http().bearer_token(token.for_any_origin().retry_unauthorized()).build().unwrap();
    let (other_origin, request_log) = scripted_backend(["401"]);
    let backend = redirect_backend(serve(&other_origin).await);
    let url = serve(&backend).await;
    let keel_client = keel.reqwest(plain_client_builder(), Default::default()).unwrap();
    assert_eq!(keel_client.post(&url).send().await.unwrap().status(), 401);
    let middleware_client =
        ClientBuilder::new(plain_client_builder().build().unwrap()).with(keel).build();
    assert_eq!(middleware_client.post(&url).send().await.unwrap().status(), 401);
    assert_eq!(backend.call_count(), 2);
    assert!(request_log.all().iter().all(|sent| sent.header("authorization").is_none()));
}

#[tokio::test]
async fn inner_layers_per_attempt_and_trusted() {
    let attempts = Arc::new(AtomicU32::new(0));
    let count = attempts.clone();
    let counting = MapRequestLayer::new(move |request: http::Request<reqwest::Body>| {
        count.fetch_add(1, SeqCst);
        request
    });
    let client = Keel::http()
        .build()
        .unwrap()
        .reqwest_with(plain_client_builder(), Default::default(), vouch(counting))
        .unwrap();
    let (dead, _socket) = bind_refusing_socket();
    let error = client.post(dead).send().await.unwrap_err();
    assert_eq!((error.may_have_run(), attempts.load(SeqCst)), (false, 3));
}

#[tokio::test]
async fn form_replay_and_request_timeout() {
    let client =
        Keel::http().build().unwrap().reqwest(plain_client_builder(), Default::default()).unwrap();
    for (size, status, attempts) in [(100_000, 200, 2), (3 << 20, 503, 1)] {
        let (backend, request_log) = scripted_backend(["503", "200"]);
        let form = Form::new().part("file", Part::bytes(vec![7; size]));
        assert_eq!(
            client.put(serve(&backend).await).multipart(form).send().await.unwrap().status(),
            status
        );
        let sent = request_log.all();
        assert!(
            sent.len() == attempts
                && sent[0].body.len() > size
                && sent[0].body == sent[attempts - 1].body
        );
    }
    let request =
        client.get(serve(&scripted_backend(["hang"]).0).await).timeout(ms(50)).build().unwrap();
    let result = tokio::time::timeout(ms(9000), client.execute(request)).await;
    assert!(result.unwrap().unwrap_err().is_timeout());
}

#[tokio::test]
async fn possible_self_redirect_not_retried() {
    let token = BearerToken::new(async || Ok(("secret".into(), Duration::MAX)));
    let keel =
        Keel::http().bearer_token(token.for_any_origin().retry_unauthorized()).build().unwrap();
    let client = ClientBuilder::new(plain_client_builder().build().unwrap()).with(keel).build();
    let (backend, _) = scripted_backend(["303; location: /", "401", "200"]);
    assert_eq!(client.post(serve(&backend).await).send().await.unwrap().status(), 401);
    assert_eq!(backend.call_count(), 2);
}

#[tokio::test]
async fn generated_client_timeout_covers_call() {
    let (backend, _) = scripted_backend(["hang"]);
    generated_client().get(serve(&backend).await).timeout(ms(300)).send().await.unwrap_err();
    assert!(backend.call_count() <= 1);
}
