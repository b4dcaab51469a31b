//! Spans follow OpenTelemetry's semantic conventions.

use axum::body::Body;
use http::{Request, Response};
use keel_tests::messages::{RequestExt, request, scripted_backend};
use keel_tests::{call, ms};
use opentelemetry::trace::{Status, TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tower_keel::{Error, ErrorKind, Keel, RateLimitSettings};
use tracing_subscriber::layer::SubscriberExt;

/// The last span that ends during `future`.
async fn capture_span<T>(future: impl Future<Output = T>) -> SpanData {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _guard = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    future.await;
    exporter.get_finished_spans().unwrap().pop().unwrap()
}

async fn capture_server_span(request: Request<Body>, response: &'static str) -> SpanData {
    let server = Keel::server().span_urls().build().unwrap().layer(scripted_backend([response]).0);
    capture_span(call(&server, request)).await
}

async fn capture_client_span(request: Request<Body>, response: &'static str) -> SpanData {
    let client = Keel::http().span_urls().build().unwrap().layer(scripted_backend([response]).0);
    capture_span(call(&client, request)).await
}

fn get_attribute(span: &SpanData, name: &str) -> Option<String> {
    span.attributes.iter().find(|pair| pair.key.as_str() == name).map(|pair| pair.value.to_string())
}

fn is_error(span: &SpanData) -> bool {
    let has_error_status = matches!(span.status, Status::Error { .. });
    assert_eq!(get_attribute(span, "error.type").is_some(), has_error_status);
    has_error_status
}

#[tokio::test(start_paused = true)]
async fn sensitive_query_values() {
    for name in [
        "X-Amz-Signature",
        "X-Amz-Credential",
        "X-Amz-Security-Token",
        "X-Goog-Signature",
        "AWSAccessKeyId",
        "Signature",
        "sig",
        "access_token",
        "apiKey",
        "client_secret",
        "password",
        "code",
    ] {
        let path = format!("/a?keyword=x&{name}=a%2Fb==&flag&{name}=c?d;e&page=3");
        let expected = format!("/a?keyword=x&{name}=REDACTED&flag&{name}=REDACTED&page=3");
        let uri = format!("https://ann:pw@s3.test{path}");
        let span = capture_client_span(request("GET", &uri), "200").await;
        assert_eq!(get_attribute(&span, "url.full"), Some(format!("https://s3.test{expected}")));
        let span = capture_server_span(request("GET", &path), "200").await;
        assert_eq!(get_attribute(&span, "url.full"), Some(expected));
    }
}

#[tokio::test(start_paused = true)]
async fn http_error_status() {
    for response in ["400", "408", "409; should-retry: true", "421", "425", "429"] {
        assert!(
            !is_error(&capture_server_span(request("POST", "/"), response).await),
            "{response}"
        );
    }
    for response in ["500", "501", "503; x-envoy-ratelimited: true"] {
        assert!(is_error(&capture_server_span(request("POST", "/"), response).await), "{response}");
    }
    assert!(is_error(&capture_client_span(request("GET", "http://a.test/"), "404").await));
}

#[tokio::test(start_paused = true)]
async fn grpc_server_status() {
    for (response, expected_code, expected_error) in [
        ("200; content-type: application/grpc; grpc-status: 1", "CANCELLED", false),
        ("200; content-type: application/grpc; grpc-status: 8", "RESOURCE_EXHAUSTED", false),
        ("200; content-type: application/grpc; grpc-status: 12", "UNIMPLEMENTED", true),
        ("200; content-type: application/grpc; grpc-status: 14", "UNAVAILABLE", true),
    ] {
        let request =
            request("POST", "/pay.Pay/Get").with_header("content-type", "application/grpc");
        let span = capture_server_span(request, response).await;
        assert_eq!(get_attribute(&span, "rpc.status_code").as_deref(), Some(expected_code));
        assert_eq!(is_error(&span), expected_error, "{expected_code}");
    }
}

#[tokio::test(start_paused = true)]
async fn server_rate_limit_status() {
    let rate_limit = RateLimitSettings::default().calls(1).per(ms(3_600_000));
    let keel = Keel::server().spans().rate_limit(rate_limit).build().unwrap();
    // A handler's own outgoing call was rate limited, which the server reports as 502.
    let server = keel.layer(tower::service_fn(async |_: Request<Body>| {
        Err::<Response<Body>, _>(Error::not_started(ErrorKind::RateLimited))
    }));
    assert!(is_error(&capture_span(call(&server, request("GET", "/"))).await));

    let span = capture_span(call(&server, request("GET", "/"))).await;
    assert!(!is_error(&span));
    assert_eq!(get_attribute(&span, "http.response.status_code").as_deref(), Some("429"));
}

#[tokio::test(start_paused = true)]
async fn url_scheme() {
    let with_header = |name, value| request("GET", "/").with_header(name, value);
    for (request, expected) in [
        (request("GET", "/"), "http"),
        (request("GET", "https://a.test/"), "https"),
        (with_header("x-forwarded-proto", "HTTPS, http"), "https"),
        (with_header("x-forwarded-proto", "other"), "http"),
        (with_header("forwarded", r#"for=a; Proto="https", for=b;proto=http"#), "https"),
    ] {
        let span = capture_server_span(request, "200").await;
        assert_eq!(get_attribute(&span, "url.scheme").as_deref(), Some(expected));
    }
    let span = capture_client_span(request("GET", "https://a.test/"), "200").await;
    assert_eq!(get_attribute(&span, "url.scheme").as_deref(), Some("https"));
}

#[tokio::test(start_paused = true)]
async fn query_method() {
    let span = capture_client_span(request("QUERY", "http://a.test/"), "200").await;
    assert_eq!(span.name, "QUERY");
    assert_eq!(get_attribute(&span, "http.request.method").as_deref(), Some("QUERY"));
}
