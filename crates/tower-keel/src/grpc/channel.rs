//! Adapts a stack of layers to the channel type of tonic's generated clients.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::{BoxError, Error, ErrorKind, Limit};
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use pin_project_lite::pin_project;
use tonic::Status;
use tonic::body::Body;
use tower_layer::Layer;
use tower_service::Service;

use super::Methods;
use crate::http::client::CallOptions;
use crate::http::client::cause::Fault;
use crate::http::{Problem, code};

/// The outermost layer of a tonic client. It marks calls by their method, and turns each [`Error`]
/// into the matching [`Status`], with the error as its source. tonic would report `UNKNOWN`.
///
/// ```
/// # use tower_keel::retry::RetryLayer;
/// # use tower_keel::grpc::{GrpcChannelLayer, Methods};
/// let stack = tower::ServiceBuilder::new()
///     .layer(GrpcChannelLayer::new().idempotent(Methods::new(["/pay.Payments/Get"])?))
///     .layer(RetryLayer::grpc());
/// # Ok::<(), tower_keel::SettingsError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct GrpcChannelLayer {
    reads: Methods,
    idempotent: Methods,
    streaming: Methods,
}

impl GrpcChannelLayer {
    /// With no method marked.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the read-only methods. See [`CallOptions::read`].
    pub fn reads(self, reads: Methods) -> Self {
        Self { reads, ..self }
    }

    /// Sets the idempotent methods.
    pub fn idempotent(self, idempotent: Methods) -> Self {
        Self { idempotent, ..self }
    }

    /// Sets the methods that respond with a long stream. See [`CallOptions::streaming`].
    pub fn streaming(self, streaming: Methods) -> Self {
        Self { streaming, ..self }
    }
}

impl<S> Layer<S> for GrpcChannelLayer {
    type Service = GrpcChannel<S>;

    fn layer(&self, inner: S) -> GrpcChannel<S> {
        GrpcChannel { inner, methods: self.clone() }
    }
}

/// The service of a [`GrpcChannelLayer`].
#[derive(Clone, Debug)]
pub struct GrpcChannel<S> {
    inner: S,
    methods: GrpcChannelLayer,
}

impl<S, B, R> Service<Request<B>> for GrpcChannel<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError> + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError> + 'static> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Status;
    type Future = GrpcChannelFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner.poll_ready(cx).map_err(into_status)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let path = request.uri().path();
        let is_read = self.methods.reads.contains(path);
        let idempotent = is_read || self.methods.idempotent.contains(path);
        let streaming = self.methods.streaming.contains(path);
        if idempotent || streaming {
            let options = request.extensions_mut().get_or_insert_default::<CallOptions>();
            options.repeatable = options.repeatable.or(idempotent.then_some(true));
            options.is_read |= is_read;
            options.streaming |= streaming;
        }
        GrpcChannelFuture { inner: self.inner.call(request) }
    }
}

pin_project! {
    /// The future of a [`GrpcChannel`].
    #[derive(Debug)]
    pub struct GrpcChannelFuture<F> {
        #[pin]
        inner: F,
    }
}

impl<F, R, E> Future for GrpcChannelFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
    R: http_body::Body<Data = Bytes, Error: Into<BoxError> + 'static> + Send + 'static,
{
    type Output = Result<Response<Body>, Status>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let with_statuses = |body: R| Body::new(body.map_err(into_status));
        self.project()
            .inner
            .poll(cx)
            .map_ok(|response| response.map(with_statuses))
            .map_err(into_status)
    }
}

fn into_status(error: impl Into<BoxError> + 'static) -> Status {
    let error = Error::other(error);
    let code = match error.kind() {
        ErrorKind::Inner => return transport_status(error),
        // gRPC uses this code for a request that was never sent.
        ErrorKind::Timeout(Limit::Connect) => code::UNAVAILABLE,
        ErrorKind::Timeout(_) => code::DEADLINE_EXCEEDED,
        kind if kind.is_throttle() => code::RESOURCE_EXHAUSTED,
        _ => code::UNAVAILABLE,
    };
    Problem::of(&error).grpc_code(code).into_status(error)
}

fn transport_status(error: Error) -> Status {
    // tonic maps the other HTTP/2 resets to codes, but not a broken connection.
    let fault = Fault::of(&error);
    let is_reset = error.find::<h2::Error>().is_some_and(h2::Error::is_reset);
    if matches!(fault, Fault::Caller | Fault::Unknown) || is_reset && fault != Fault::StreamRefused
    {
        return Status::from_error(Box::new(error));
    }
    let mut status =
        Status::unavailable(error.causes().last().map(ToString::to_string).unwrap_or_default());
    status.set_source(Arc::new(error));
    status
}
