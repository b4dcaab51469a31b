//! Constructors for HTTP requests, responses and bodies.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::request::Parts;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tower::BoxError;

use crate::{Backend, ms};

/// An HTTP mock backend.
pub type HttpBackend = Backend<Request<Body>, Response<Body>>;

/// A request with no body.
pub fn request(method: &str, uri: &str) -> Request<Body> {
    Request::builder().method(method).uri(uri).body(Body::empty()).unwrap()
}

/// A GET, for a mock.
pub fn get() -> Request<Body> {
    request("GET", "http://backend.test/")
}

/// Chained changes to a request.
pub trait RequestExt {
    /// Adds an extension.
    fn with(self, extension: impl Clone + Send + Sync + 'static) -> Self;
    /// Adds a header.
    fn with_header(self, name: &'static str, value: &str) -> Self;
}

impl<B> RequestExt for Request<B> {
    fn with(mut self, extension: impl Clone + Send + Sync + 'static) -> Self {
        self.extensions_mut().insert(extension);
        self
    }

    fn with_header(mut self, name: &'static str, value: &str) -> Self {
        self.headers_mut().append(name, value.parse().unwrap());
        self
    }
}

/// Parses a status and headers, as in `"429; retry-after: 2"`. The response body is `spec`.
pub fn response(spec: &'static str) -> Response<Body> {
    let mut parts = spec.split("; ");
    let builder = Response::builder().status(parts.next().unwrap());
    let headers = parts.map(|header| header.split_once(": ").unwrap());
    headers
        .fold(builder, |builder, (name, value)| builder.header(name, value))
        .body(spec.into())
        .unwrap()
}

/// A body of unknown length that yields each frame after `interval` milliseconds.
pub fn frames(
    interval: u64,
    frames: impl IntoIterator<Item = Frame<Bytes>, IntoIter: Send + 'static>,
) -> Body {
    Body::new(StreamBody::new(stream::iter(frames).then(move |frame| async move {
        if interval > 0 {
            tokio::time::sleep(ms(interval)).await;
        }
        Ok::<_, Infallible>(frame)
    })))
}

/// A data frame.
pub fn data(bytes: impl Into<Bytes>) -> Frame<Bytes> {
    Frame::data(bytes.into())
}

/// A frame of one trailer.
pub fn trailer(name: &'static str, value: &str) -> Frame<Bytes> {
    Frame::trailers(HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]))
}

/// An infinite body that yields an event every `interval` milliseconds.
pub fn endless_body(interval: u64) -> Body {
    frames(interval, std::iter::repeat_with(|| data("data: tick\n\n")))
}

/// Collects `body` into a string.
pub async fn text(body: impl http_body::Body<Error: std::fmt::Debug>) -> String {
    String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap()
}

/// A request as a backend received it.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct RecordedRequest {
    pub head: Parts,
    pub body: Bytes,
    pub trailers: Option<HeaderMap>,
}

impl RecordedRequest {
    /// The first value of a header.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

/// The requests that a backend has read.
#[derive(Clone, Debug, Default)]
pub struct RequestLog(Arc<Mutex<Vec<RecordedRequest>>>);

impl RequestLog {
    /// Reads `request` to its end and records it.
    pub async fn read(&self, request: Request<Body>) -> Result<RecordedRequest, BoxError> {
        let (head, body) = request.into_parts();
        let body = body.collect().await?;
        let received =
            RecordedRequest { head, trailers: body.trailers().cloned(), body: body.to_bytes() };
        self.0.lock().unwrap().push(received.clone());
        Ok(received)
    }

    /// The recorded requests, in arrival order.
    pub fn all(&self) -> Vec<RecordedRequest> {
        self.0.lock().unwrap().clone()
    }
}

/// Records each request, and returns `responses` in order, then repeats the last. Each entry
/// is a [`response`] spec, `"hang"` to never respond, or `"close"` to reset the connection.
pub fn scripted_backend<const N: usize>(responses: [&'static str; N]) -> (HttpBackend, RequestLog) {
    let request_log = RequestLog::default();
    let reader = request_log.clone();
    let backend = Backend::new(move |call_index, request| {
        let reader = reader.clone();
        async move {
            reader.read(request).await?;
            match responses[call_index.min(N - 1)] {
                "hang" => std::future::pending().await,
                "close" => Err(std::io::Error::from(std::io::ErrorKind::ConnectionReset).into()),
                spec => Ok(response(spec)),
            }
        }
    });
    (backend, request_log)
}
