//! The presets, beside the nearest stacks that tower-resilience can build.

use std::hint::black_box;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::error_handling::HandleErrorLayer;
use bytes::Bytes;
use futures_util::FutureExt;
use http::header::LOCATION;
use http::{HeaderName, HeaderValue, Method, StatusCode};
use http_body_util::Empty;
use tower::layer::util::Identity;
use tower::util::MapRequest;
use tower::{BoxError, Layer, ServiceExt};
use tower_keel::preset::ClientSettings;
use tower_keel::{Keel, RetrySettings};
use tower_resilience::circuitbreaker::CircuitBreakerLayer;

use super::stub::{Request, Response, Stub, get};
use super::suite::{Setup, Suite};
use super::work::{Clones, calls_with};
use super::{CONCURRENCY_LIMIT, KEEL, NONE, TIMEOUT};
use crate::failure::require_success;
use crate::peers::{Shareable, resilience};

const DEADLINE: Duration = Duration::from_secs(30);

const HEADERS: [(&str, &str); 10] = [
    ("accept", "application/json"),
    ("accept-encoding", "gzip, br"),
    ("accept-language", "en-GB"),
    ("authorization", "Bearer example"),
    ("cache-control", "no-cache"),
    ("host", "backend.test"),
    ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
    ("user-agent", "keel-lab"),
    ("x-request-id", "7b1d3c52"),
    ("x-tenant", "acme"),
];

pub fn add(suite: &mut Suite) {
    add_client(suite, NONE, || Stub::Pending);
    add_client(suite, KEEL, || Keel::http().build().expect("valid defaults").layer(Stub::Pending));
    add_client(suite, resilience::NAME, resilience_client);
    for (case, method, status) in [
        ("preset-http-after-429", Method::GET, StatusCode::TOO_MANY_REQUESTS),
        ("preset-http-after-redirect", Method::POST, StatusCode::SEE_OTHER),
    ] {
        let request = typical_request();
        suite.add(case, KEEL, || {
            calls_with(client_after_response(method, status), move || request.clone())
        });
    }

    // What any retry pays to keep the request.
    let request = typical_request();
    suite.add("preset-http-copy-only", NONE, || {
        let copying = MapRequest::new(Stub::Pending, |request: Request| black_box(request.clone()));
        calls_with(copying, move || request.clone())
    });

    // What axum itself charges for a layer.
    add_server(suite, "preset-server-empty-layer", NONE, |app| app.layer(Identity::new()));
    add_server(suite, "preset-server", NONE, |app| app);
    add_server(suite, "preset-server", KEEL, |app| {
        app.layer(Keel::server().build().expect("valid defaults"))
    });
    add_server(suite, "preset-server", resilience::NAME, |app| {
        let respond = HandleErrorLayer::new(async |_: BoxError| StatusCode::SERVICE_UNAVAILABLE);
        let boxed = tower::util::MapErrLayer::new(BoxError::from);
        app.layer((
            respond,
            boxed,
            resilience::timeout(DEADLINE),
            resilience::bulkhead(CONCURRENCY_LIMIT),
        ))
    });
}

/// A GET whose path has an identifier, with ten headers.
pub fn typical_request() -> Request {
    let mut request = get(format!("http://backend.test/shops/{}/prices", black_box(81_723))
        .parse()
        .expect("a valid URI"));
    for (name, value) in HEADERS {
        // Unlike a static value, one that is made at run time has a reference count.
        let value = HeaderValue::from_str(value).expect("a valid value");
        request.headers_mut().insert(HeaderName::from_static(name), value);
    }
    request
}

/// A preset whose first call, with `method` on the measured path, got `status`.
fn client_after_response(method: Method, status: StatusCode) -> impl Shareable<Request> {
    let keel =
        Keel::http().retry(RetrySettings::default().attempts(1)).build().expect("valid settings");
    let respond = tower::service_fn(move |_: Request| {
        let response = http::Response::builder()
            .status(status)
            .header(LOCATION, "/elsewhere")
            .body(Empty::<Bytes>::new());
        std::future::ready(response)
    });
    let mut request = typical_request();
    *request.method_mut() = method;
    keel.layer(respond).oneshot(request).now_or_never().expect("it is ready").expect("a response");
    keel.handle().update(ClientSettings::default()).expect("valid defaults");
    keel.layer(Stub::Pending)
}

/// It has no state for each origin, sends no deadline and does not watch the response body.
fn resilience_client() -> impl Shareable<Request> {
    let is_failure = |response: &Response| response.status().is_server_error();
    let retry = resilience::budgeted_retry().retry_on_response(is_failure).build();
    let breaker = CircuitBreakerLayer::builder()
        .failure_classifier(move |result: &Result<Response, _>| {
            result.as_ref().map_or(true, is_failure)
        })
        .build()
        .expect("valid defaults");
    let attempt = (resilience::timeout(TIMEOUT), resilience::bulkhead(CONCURRENCY_LIMIT));
    (resilience::timeout(DEADLINE), retry, breaker, attempt).layer(Stub::Pending)
}

fn add_client<S: Shareable<Request>>(suite: &mut Suite, subject: &'static str, client: fn() -> S) {
    let request = typical_request();
    suite.add("preset-http", subject, || calls_with(client(), move || request.clone()));
    suite.add_setup("preset-http-contended", subject, || {
        let client = client();
        let build_thread = |_| {
            let request = typical_request();
            calls_with(client.clone(), move || request.clone())
        };
        Setup { threads: (0..2).map(build_thread).collect(), bytes: None }
    });
    suite.add("clone-http", subject, || Clones(client()));
}

fn add_server(suite: &mut Suite, case: &str, subject: &'static str, protect: fn(Router) -> Router) {
    let request = typical_request();
    suite.add(case, subject, || {
        let app = Router::new()
            .route("/shops/{id}/prices", axum::routing::get(|| Stub::Pending.respond(())));
        // `with_state` builds the routes once, as `axum::serve` does.
        let app = protect(app)
            .with_state(())
            .into_service::<Body>()
            .map_result(|result| require_success(&result?).map_err(BoxError::from));
        calls_with(app, move || request.clone().map(|_| Body::empty()))
    });
}
