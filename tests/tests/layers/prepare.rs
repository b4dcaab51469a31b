//! Hooks and tokens for each attempt.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use http::Request;
use keel_tests::messages::{HttpBackend, get, request, response, scripted_backend};
use keel_tests::{Backend, call, ms};
use tokio::time::sleep;
use tower::Layer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_keel::{BearerToken, Keel};

/// A token source whose tokens are numbered from 1.
fn numbered_token(life: Duration) -> (BearerToken, Arc<AtomicU32>) {
    let fetches = Arc::new(AtomicU32::new(0));
    let count = fetches.clone();
    let token = BearerToken::new(move || {
        let number = count.fetch_add(1, SeqCst) + 1;
        async move {
            sleep(ms(20)).await;
            Ok((number.to_string(), life))
        }
    });
    (token.for_origin("http://backend.test"), fetches)
}

fn token_checking_backend(token: &'static str) -> HttpBackend {
    Backend::new(move |_, request: Request<_>| async move {
        Ok(response(if request.headers()["authorization"] == token { "200" } else { "401" }))
    })
}

fn post() -> Request<axum::body::Body> {
    request("POST", "http://backend.test/")
}

#[tokio::test(start_paused = true)]
async fn hook_runs_per_attempt_and_error_sends_nothing() {
    let (count, (backend, request_log)) = (AtomicU32::new(0), scripted_backend(["503", "200"]));
    let keel = Keel::http().prepare(move |mut attempt| {
        let number = count.fetch_add(1, SeqCst);
        attempt.head.headers.append("signature", number.into());
        async move { if number < 2 { Ok(attempt) } else { Err("the key is gone".into()) } }
    });
    let client = keel.build().unwrap().layer(backend);
    call(&client, get()).await.unwrap();
    let error = call(&client, post()).await.unwrap_err();
    assert!(!error.may_have_run() && format!("{error:#}").contains("the key is gone"), "{error:#}");
    let signatures: Vec<_> =
        request_log.all().iter().map(|sent| sent.header("signature").unwrap().to_owned()).collect();
    assert_eq!(signatures, ["0", "1"]);
}

#[tokio::test(start_paused = true)]
async fn concurrent_callers_share_token_refresh() {
    let ((token, fetches), backend) =
        (numbered_token(Duration::MAX), token_checking_backend("Bearer 2"));
    let client = Keel::http()
        .bearer_token(token.retry_unauthorized())
        .build()
        .unwrap()
        .layer(backend.clone());
    for result in join_all((0..100).map(|_| call(&client, post()))).await {
        assert_eq!(result.unwrap().status(), 200);
    }
    assert_eq!(fetches.load(SeqCst), 2);
    assert!(backend.call_count() <= 200);
}

#[tokio::test(start_paused = true)]
async fn unauthorized_retry_is_opt_in_and_single() {
    for (is_enabled, attempts) in [(false, 1), (true, 2)] {
        let ((token, fetches), backend) =
            (numbered_token(Duration::MAX), token_checking_backend("none"));
        let token = if is_enabled { token.retry_unauthorized() } else { token };
        let client = Keel::http().bearer_token(token).build().unwrap().layer(backend.clone());
        assert_eq!(call(&client, post()).await.unwrap().status(), 401);
        assert_eq!(backend.call_count(), attempts);
        for _ in 0..20 {
            call(&client, post()).await.unwrap();
        }
        assert_eq!(fetches.load(SeqCst), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn background_refresh_and_origin_scope() {
    let (backend, request_log) = scripted_backend(["200"]);
    let client =
        Keel::http().bearer_token(numbered_token(ms(10_000)).0).build().unwrap().layer(backend);
    call(&client, request("GET", "http://other.test/")).await.unwrap();
    for wait in [0, 9500, 100] {
        sleep(ms(wait)).await;
        call(&client, get()).await.unwrap();
    }
    let sent = request_log.all();
    let tokens: Vec<_> = sent.iter().map(|sent| sent.header("authorization")).collect();
    assert_eq!(tokens, [None, Some("Bearer 1"), Some("Bearer 1"), Some("Bearer 2")]);

    let unnamed = BearerToken::new(async || Ok((String::new(), Duration::MAX)));
    assert_eq!(Keel::http().bearer_token(unnamed).build().unwrap_err().field(), "bearer_token");
}

#[tokio::test(start_paused = true)]
async fn cached_token_survives_issuer_outage() {
    let fetches = Arc::new(AtomicU32::new(0));
    let count = fetches.clone();
    let token = BearerToken::new(move || {
        let is_first = count.fetch_add(1, SeqCst) == 0;
        async move {
            if is_first { Ok(("1".into(), ms(100_000))) } else { Err("the issuer is down".into()) }
        }
    });
    let client = Keel::http()
        .bearer_token(token.for_any_origin())
        .build()
        .unwrap()
        .layer(token_checking_backend("Bearer 1"));
    for wait in [0, 91_000].into_iter().chain([10; 100]) {
        sleep(ms(wait)).await;
        assert_eq!(call(&client, get()).await.unwrap().status(), 200);
    }
    assert!(fetches.load(SeqCst) <= 4);
}

#[tokio::test(start_paused = true)]
async fn unawaited_token_expires() {
    let client = Keel::http()
        .bearer_token(numbered_token(ms(10_000)).0)
        .build()
        .unwrap()
        .layer(token_checking_backend("Bearer 2"));
    tokio::time::timeout(ms(1), call(&client, get())).await.unwrap_err();
    sleep(ms(60_000)).await;
    assert_eq!(call(&client, get()).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn one_token_refresh_per_call() {
    let backend = Backend::new(async |_, sent: Request<_>| {
        sleep(ms(if sent.method() == "POST" { 50 } else { 1 })).await;
        Ok(response(if sent.method() == "POST" { "401" } else { "200" }))
    });
    let token = numbered_token(Duration::MAX).0.retry_unauthorized();
    let client = Keel::http().bearer_token(token).build().unwrap().layer(backend.clone());
    let reads = async {
        for _ in 0..500 {
            call(&client, get()).await.unwrap();
        }
    };
    let (write, ()) = tokio::join!(call(&client, post()), reads);
    assert_eq!((write.unwrap().status().as_u16(), backend.call_count()), (401, 502));
}

#[tokio::test(start_paused = true)]
async fn unauthorized_after_redirect_not_retried() {
    let token = || numbered_token(Duration::MAX).0.retry_unauthorized();
    let keel = || Keel::http().bearer_token(token()).build().unwrap();
    let redirecting = || scripted_backend(["303; location: /done", "401"]).0;

    let (outside, inside) = (redirecting(), redirecting());
    call(&(FollowRedirectLayer::new(), keel()).layer(outside.clone()), post()).await.unwrap();
    call(&(keel(), FollowRedirectLayer::new()).layer(inside.clone()), get()).await.unwrap();
    assert_eq!((outside.call_count(), inside.call_count()), (2, 2));
}
