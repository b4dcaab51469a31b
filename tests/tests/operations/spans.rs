//! Spans, as the OpenTelemetry SDK exports them.

use std::collections::HashMap;

use axum::Router;
use keel_tests::call;
use keel_tests::messages::{request, scripted_backend};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tower_keel::Keel;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::layer::SubscriberExt;

/// Returns the spans of `work`, ordered by end time.
async fn collect_spans<T>(work: impl Future<Output = T>) -> Vec<SpanData> {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _installed = tracing::subscriber::set_default(tracing_subscriber::registry().with(layer));
    work.await;
    exporter.get_finished_spans().unwrap()
}

fn get_attribute(span: &SpanData, name: &str) -> Option<String> {
    span.attributes.iter().find(|pair| pair.key.as_str() == name).map(|pair| pair.value.to_string())
}

#[tokio::test(start_paused = true)]
async fn attempt_spans_and_traceparent() {
    let (backend, request_log) = scripted_backend(["503", "200"]);
    let keel = Keel::http().name("bank").spans().prepare(async |mut attempt| {
        let mut fields = HashMap::new();
        TraceContextPropagator::new()
            .inject_context(&tracing::Span::current().context(), &mut fields);
        attempt.head.headers.insert("traceparent", fields["traceparent"].parse()?);
        Ok(attempt)
    });
    let client = keel.build().unwrap().layer(backend);
    let spans =
        collect_spans(call(&client, request("GET", "https://ann:secret@bank.test/secret?secret")))
            .await;

    let [first, second, whole] = &spans[..] else { panic!("{spans:#?}") };
    for (span, sent) in [first, second].into_iter().zip(request_log.all()) {
        assert_eq!((&*span.name, &span.span_kind), ("GET", &SpanKind::Client));
        assert_eq!(span.parent_span_id, whole.span_context.span_id());
        assert!(
            sent.header("traceparent").unwrap().contains(&span.span_context.span_id().to_string())
        );
    }
    let attributes =
        ["http.response.status_code", "error.type", "http.request.resend_count", "server.port"];
    let shown = |span| attributes.map(|name| get_attribute(span, name).unwrap_or_default());
    assert_eq!(
        (shown(first), shown(second)),
        (["503", "503", "", "443"].map(String::from), ["200", "", "1", "443"].map(String::from))
    );
    assert!(matches!((&first.status, &whole.status), (Status::Error { .. }, Status::Unset)));
    assert!(!format!("{spans:?}").contains("secret"));
}

#[tokio::test(start_paused = true)]
async fn url_opt_in_and_password_redacted() {
    let client = Keel::http().span_urls().build().unwrap().layer(scripted_backend(["hang"]).0);
    let spans =
        collect_spans(call(&client, request("POST", "http://ann:secret@bank.test/debits"))).await;
    assert_eq!(spans.len(), 2);
    for span in &spans {
        assert_eq!(get_attribute(span, "url.full").unwrap(), "http://bank.test/debits");
        assert!(matches!(span.status, Status::Error { .. }), "{span:#?}");
    }
}

#[tokio::test(start_paused = true)]
async fn server_route_and_grpc_method_names() {
    let app = Router::new()
        .route("/users/{id}", axum::routing::get("ann"))
        .layer(Keel::server().spans().build().unwrap());
    let channel =
        Keel::grpc().spans().build().unwrap().layer(scripted_backend(["200; grpc-status: 5"]).0);
    let spans = collect_spans(async {
        for path in ["/users/secret", "/secret"] {
            call(&app, request("GET", path)).await.unwrap();
        }
        call(&channel, request("POST", "/pay.Payments/Get")).await.unwrap();
    })
    .await;
    let names: Vec<_> = spans.iter().map(|span| &*span.name).collect();
    assert_eq!(names, ["GET /users/{id}", "GET", "pay.Payments/Get", "pay.Payments/Get"]);
    assert_eq!((&spans[1].span_kind, &spans[1].status), (&SpanKind::Server, &Status::Unset));
    assert_eq!(get_attribute(&spans[2], "rpc.status_code").unwrap(), "NOT_FOUND");
    assert!(!format!("{spans:?}").contains("secret"));
}
