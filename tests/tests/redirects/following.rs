//! Redirects that the preset follows itself.

use http::{HeaderMap, HeaderValue, Request};
use keel_tests::loopback::{Version, bind_refusing_socket, hyper_client};
use keel_tests::messages::{RequestExt, data, frames, get, request, response};
use keel_tests::{call, measure_duration};
use reqwest::redirect::Policy;
use tower::Layer;
use tower_http::follow_redirect::{FollowRedirectLayer, RequestUri};
use tower_keel::http::{Http, ReplayBody};
use tower_keel::{ErrorKind, Limit};

use crate::*;

fn create_follower() -> Builder {
    create_builder().follow_redirects(5)
}

fn list_requests(request_log: &RequestLog) -> Vec<String> {
    let describe = |request: &keel_tests::messages::RecordedRequest| {
        let body = str::from_utf8(&request.body).unwrap();
        format!("{} {} {body}", request.head.method, request.head.uri).trim().to_owned()
    };
    request_log.all().iter().map(describe).collect()
}

fn create_streaming_post() -> Request<Body> {
    let request = request("POST", "http://a.test/").with_header("content-type", "text/plain");
    request.map(|_| frames(1, [data("or"), data("der")]))
}

#[tokio::test(start_paused = true)]
async fn max_hops() {
    for (builder, expected_calls) in
        [(create_builder(), 1), (create_builder().follow_redirects(0), 1), (create_follower(), 6)]
    {
        let (backend, _) = scripted_backend(["302; location: /again"]);
        let client = builder.build().unwrap().layer(backend.clone());
        assert_eq!(call(&client, get()).await.unwrap().status(), 302);
        assert_eq!(backend.call_count(), expected_calls);
    }
}

#[tokio::test(start_paused = true)]
async fn each_hop_is_retried_alone() {
    let (backend, request_log) =
        scripted_backend(["307; location: /v2", "503", "303; location: done", "503", "200"]);
    let client = add_signing(create_follower()).idempotency_keys().build().unwrap().layer(backend);
    let response = call(&client, create_streaming_post()).await.unwrap();
    assert_eq!(response.extensions().get::<RequestUri>().unwrap().0, "http://a.test/done");
    let expected = [
        "POST http://a.test/ order",
        "POST http://a.test/v2 order",
        "POST http://a.test/v2 order",
        "GET http://a.test/done",
        "GET http://a.test/done",
    ];
    assert_eq!(list_requests(&request_log), expected);
    assert_eq!(
        get_header_values(&request_log, "x-signature"),
        ["/", "/v2", "/v2", "/done", "/done"]
    );
    assert_eq!(get_header_values(&request_log, "content-type")[2..4], ["text/plain", ""]);
    let key = response.headers()["idempotency-key"].to_str().unwrap();
    assert_eq!(get_header_values(&request_log, "idempotency-key"), [key, key, key, "", ""]);
}

#[tokio::test(start_paused = true)]
async fn hops_share_deadline() {
    let backend = Backend::new(async |_, _: Request<Body>| {
        tokio::time::sleep(ms(400)).await;
        Ok(response("302; location: /again"))
    });
    let client = create_follower().deadline(ms(1000)).build().unwrap().layer(backend.clone());
    let (result, elapsed) = measure_duration(call(&client, get())).await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Timeout(Limit::Deadline));
    assert_eq!((elapsed, backend.call_count()), (ms(1000), 3));
}

#[tokio::test(start_paused = true)]
async fn hop_uses_own_origin_breaker() {
    let (backend, _) = scripted_backend(["303; location: http://b.test/"]);
    let preset = create_follower().build().unwrap();
    preset.handle().breaker().for_key("http://b.test").force_open();
    let client = preset.layer(backend.clone());
    let error = call(&client, create_streaming_post()).await.unwrap_err();
    assert!(error.is_refusal() && error.may_have_run());
    assert_eq!(backend.call_count(), 1);
    // A direct call to the same URL is not mistaken for that hop.
    assert!(!call(&client, request("GET", "http://b.test/")).await.unwrap_err().may_have_run());
}

#[tokio::test(start_paused = true)]
async fn unavailable_body_returns_redirect() {
    let (backend, _) = scripted_backend(["307; location: /v2"]);
    let preset = create_follower().rules(Http::default().replay_limit(2)).build().unwrap();
    let response = call(&preset.layer(backend.clone()), create_streaming_post()).await.unwrap();
    assert_eq!((response.status().as_u16(), backend.call_count()), (307, 1));

    let (backend, request_log) = scripted_backend(["307; location: /v2", "303; location: /done"]);
    let inner = tower::ServiceExt::map_request(backend, |request: Request<ReplayBody<Body>>| {
        request.map(Body::new)
    });
    let client = create_follower().build().unwrap().layer(inner);
    let response = call(&client, create_streaming_post().map(ReplayBody::new)).await.unwrap();
    assert_eq!(response.status(), 303);
    assert_eq!(
        list_requests(&request_log),
        ["POST http://a.test/ order", "POST http://a.test/v2 order"]
    );
}

#[tokio::test(start_paused = true)]
async fn credentials_stay_removed_after_return() {
    let (backend, request_log) = scripted_backend([
        "302; location: /same",
        "302; location: http://b.test/",
        "302; location: http://a.test/chosen",
        "200",
    ]);
    let client = add_signing(create_follower()).build().unwrap().layer(backend);
    let mut request = request("GET", "http://a.test/");
    for name in ["authorization", "cookie", "host", "accept", "x-api-key"] {
        let mut value = HeaderValue::from_static("1");
        value.set_sensitive(name == "x-api-key");
        request.headers_mut().insert(name, value);
    }
    call(&client, request).await.unwrap();
    for name in ["authorization", "cookie", "host", "x-api-key"] {
        assert_eq!(get_header_values(&request_log, name), ["1", "1", "", ""], "{name}");
    }
    assert_eq!(get_header_values(&request_log, "accept"), ["1"; 4]);
    assert_eq!(get_header_values(&request_log, "x-signature"), ["/", "/same", "", ""]);
}

#[tokio::test(start_paused = true)]
async fn outer_follower_continues_chain() {
    let (backend, request_log) = scripted_backend([
        "302; location: http://b.test/1",
        "302; location: http://b.test/2",
        "302; location: http://b.test/3",
        "200",
    ]);
    let preset = add_signing(create_builder()).follow_redirects(1).build().unwrap();
    call(&(FollowRedirectLayer::new(), preset).layer(backend), get()).await.unwrap();
    assert_eq!(get_header_values(&request_log, "x-signature"), ["/", "", "", ""]);
}

#[tokio::test]
async fn endpoints_route_only_addressed_origin() {
    let (addressed, _socket) = bind_refusing_socket();
    for url in [&addressed, "/"] {
        let (other, other_inbox) = serve_responses(["200"]).await;
        let (leader, leader_inbox) = serve_redirect(302, &format!("{other}/admin/export")).await;
        let (replica, request_log) = serve_redirect(307, &format!("{leader}/leader")).await;
        let (redirecting, _) = scripted_backend(["307; location: /v2"]);
        let hyper = hyper_client::<Body>(Version::Http1);
        // Whichever replica is selected, the first hop is relative and the second reaches `replica`.
        let replica_url = format!("{replica}/v2");
        let inner = tower::service_fn(async |mut request: Request<Body>| {
            match request.uri().path() {
                "/" => return call(&redirecting, request).await,
                "/v2" => {
                    assert!(!request.uri().to_string().starts_with(&format!("{addressed}/")));
                    *request.uri_mut() = replica_url.parse()?;
                }
                _ => {}
            }
            Ok(hyper.request(request).await?.map(Body::new))
        });
        let builder = add_signing(create_follower()).endpoints([&replica, &leader]);
        let client = builder.bearer_token(create_token()).build().unwrap().layer(inner);
        assert_eq!(call(&client, request("POST", url)).await.unwrap().status(), 200);

        assert_eq!(get_header_values(&request_log, "authorization"), ["Bearer secret"]);
        assert_eq!(get_header_values(&leader_inbox, "authorization"), ["Bearer secret"]);
        assert_eq!(get_header_values(&leader_inbox, "x-signature"), ["/leader"]);
        assert_eq!(list_requests(&other_inbox), ["GET /admin/export"]);
        assert_eq!(get_header_values(&other_inbox, "authorization"), [""]);
        assert_eq!(get_header_values(&other_inbox, "x-signature"), [""]);
    }
}

#[tokio::test]
async fn reqwest_follows_cross_origin_without_hook_header() {
    let (other, other_inbox) = serve_responses(["200"]).await;
    let (origin, _) = serve_redirect(307, &format!("{other}/v2")).await;
    let client = build_reqwest(add_signing(create_follower()));
    let response = client.post(origin).bearer_auth("own").body("order").send().await.unwrap();
    assert_eq!(response.url().as_str(), format!("{other}/v2"));
    assert_eq!(list_requests(&other_inbox), ["POST /v2 order"]);
    assert_eq!(get_header_values(&other_inbox, "x-signature"), [""]);
    assert_eq!(get_header_values(&other_inbox, "authorization"), [""]);
}

#[tokio::test]
async fn reqwest_default_credentials_stop_cross_origin() {
    for (name, is_sensitive, expected_status) in [
        ("authorization", false, 302),
        ("cookie", false, 302),
        ("x-api-key", true, 302),
        ("x-version", false, 200),
    ] {
        let (other, _) = serve_responses(["200"]).await;
        let (origin, _) = serve_redirect(302, &other).await;
        let mut value = HeaderValue::from_static("1");
        value.set_sensitive(is_sensitive);
        let headers = HeaderMap::from_iter([(name.parse().unwrap(), value)]);
        let builder = create_reqwest_builder().default_headers(headers);
        let client = create_follower().build().unwrap().reqwest(builder, Policy::none()).unwrap();
        assert_eq!(client.get(origin).send().await.unwrap().status(), expected_status, "{name}");
    }
}

#[tokio::test]
async fn middleware_signs_and_retries_within_origin() {
    let (other, other_inbox) = serve_responses(["200"]).await;
    let cross_origin = format!("307; location: {other}").leak();
    let (origin, request_log) =
        serve_responses(["307; location: /v2", "503", "close", cross_origin]).await;
    let preset = add_signing(create_follower()).idempotency_keys().build().unwrap();
    let client = build_middleware(preset, create_reqwest_builder().redirect(Policy::none()));
    assert_eq!(client.post(origin).body("order").send().await.unwrap().status(), 307);
    assert_eq!(get_header_values(&request_log, "x-signature"), ["/", "/v2", "/v2", "/v2"]);
    assert!(other_inbox.all().is_empty());
}

#[tokio::test]
async fn unsent_hop_is_retried_and_call_may_have_run() {
    let (closed, _socket) = bind_refusing_socket();
    let (origin, request_log) = serve_redirect(307, &closed).await;
    let error = build_reqwest(create_follower()).post(origin).send().await.unwrap_err();
    assert_eq!((error.attempts(), error.may_have_run()), (3, true));
    assert_eq!(request_log.all().len(), 1);
}
