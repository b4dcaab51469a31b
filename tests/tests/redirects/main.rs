//! Redirects, and the origins that credentials may reach.

mod credentials;
mod external_follower;
mod following;
mod random_chains;
mod repeatability;

use std::time::Duration;

use axum::body::Body;
use http::Response;
use keel_tests::loopback::serve;
use keel_tests::messages::{RequestLog, scripted_backend};
use keel_tests::{Backend, ms};
use reqwest_middleware::ClientWithMiddleware;
use tower_keel::preset::{ClientBuilder, HttpOptions, HttpPreset};
use tower_keel::{BearerToken, Keel, RetrySettings};

type Builder = ClientBuilder<HttpOptions>;

fn create_builder() -> Builder {
    Keel::http().retry(RetrySettings::default().backoff(ms(1)))
}

/// Adds the manual's signing hook. The signature is the request's path.
fn add_signing(builder: Builder) -> Builder {
    builder.prepare(async |mut attempt| {
        let signature = attempt.head.uri.path().parse()?;
        attempt.head.headers.insert("x-signature", signature);
        Ok(attempt)
    })
}

fn create_token() -> BearerToken {
    BearerToken::new(async || Ok(("secret".into(), Duration::MAX)))
}

fn create_reqwest_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder().no_proxy()
}

fn build_reqwest(builder: Builder) -> tower_keel::reqwest::Client {
    builder.build().unwrap().reqwest(create_reqwest_builder(), Default::default()).unwrap()
}

fn build_middleware(preset: HttpPreset, client: reqwest::ClientBuilder) -> ClientWithMiddleware {
    reqwest_middleware::ClientBuilder::new(client.build().unwrap()).with(preset).build()
}

/// Starts a server that gives `responses` in order, and returns its origin.
async fn serve_responses<const N: usize>(responses: [&'static str; N]) -> (String, RequestLog) {
    let (backend, request_log) = scripted_backend(responses);
    (serve(&backend).await, request_log)
}

/// Starts a server that redirects every request to `location`, and returns its origin.
async fn serve_redirect(status: u16, location: &str) -> (String, RequestLog) {
    let request_log = RequestLog::default();
    let reader = request_log.clone();
    let location = location.to_owned();
    let backend = Backend::new(move |_, request| {
        let reader = reader.clone();
        let response = Response::builder().status(status).header("location", &location);
        async move {
            reader.read(request).await?;
            Ok(response.body(Body::empty())?)
        }
    });
    (serve(&backend).await, request_log)
}

/// The value of header `name` in each request received, or "" where it is absent.
fn get_header_values(request_log: &RequestLog, name: &str) -> Vec<String> {
    request_log
        .all()
        .iter()
        .map(|request| request.header(name).unwrap_or_default().into())
        .collect()
}
