//! Turns a server's errors into responses.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::context::{Link, Report, watch_retries};
use crate::{BoxError, Error, ErrorKind};
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use hyper_util::service::TowerToHyperService;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::http::body::ResponseBody;
use crate::http::{Problem, Wire, code, headers};

/// The outermost layer of a server. It never fails, so it attaches to axum, tonic or hyper as it is.
///
/// | Error | HTTP | gRPC |
/// |---|---|---|
/// | timeout | 504 | `DEADLINE_EXCEEDED` |
/// | bulkhead full, breaker open | 503 | `UNAVAILABLE` |
/// | rate limit | 429 | `RESOURCE_EXHAUSTED` |
/// | any other | 500 | `INTERNAL` |
///
/// A rejection that the handler propagates from a call of its own is 502 or `INTERNAL`, since the
/// handler may have acted first.
///
/// The text of an inner error is not sent. The response keeps it as an `Arc<Error>` in its
/// extensions, for a layer outside to log.
///
/// When a handler fails after a call of its own has exhausted its retries, the response has
/// `Should-Retry: false`, so that a chain of services retries at one hop only.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{ServiceBuilder, ServiceExt};
/// # use tower_keel::bulkhead::BulkheadLayer;
/// # use tower_keel::http::RespondLayer;
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let server = ServiceBuilder::new()
///     .layer(RespondLayer::new())
///     .layer(BulkheadLayer::server(0))
///     .service_fn(|_| async { Ok::<_, Infallible>(http::Response::new(String::new())) });
///
/// let Ok(response) = server.oneshot(http::Request::new(())).await;
/// assert_eq!(response.status(), 503);
/// # }
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RespondLayer {
    timeout_status: StatusCode,
}

impl RespondLayer {
    /// With the statuses above.
    pub fn new() -> Self {
        Self { timeout_status: StatusCode::GATEWAY_TIMEOUT }
    }

    /// Replaces the HTTP status of a timeout.
    pub fn timeout_status(self, timeout_status: StatusCode) -> Self {
        Self { timeout_status }
    }

    fn create_problem(self, error: &Error) -> Problem {
        // Otherwise it is the error of a call that the handler made, perhaps after it had acted.
        let is_own = error.is_inbound() || !error.may_have_run();
        match error.kind() {
            ErrorKind::Inner => Problem::of(error)
                .status(StatusCode::INTERNAL_SERVER_ERROR)
                .grpc_code(code::INTERNAL),
            ErrorKind::Timeout(_) if is_own => Problem::of(error).status(self.timeout_status),
            _ if is_own => Problem::of_own_layer(error),
            _ => Problem::of(error),
        }
    }
}

impl Default for RespondLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl<S> Layer<S> for RespondLayer {
    type Service = Respond<S>;

    fn layer(&self, inner: S) -> Respond<S> {
        Respond { inner, layer: *self, readiness_failure: None }
    }
}

/// The service of a [`RespondLayer`]. It is a hyper service as well as a tower one.
#[derive(Debug)]
pub struct Respond<S> {
    inner: S,
    layer: RespondLayer,
    /// The response to every call, once the inner service's `poll_ready` has failed.
    readiness_failure: Option<Box<Problem>>,
}

impl<S: Clone> Clone for Respond<S> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<S, B, R> Service<Request<B>> for Respond<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError> + 'static,
    R: http_body::Body<Data = Bytes>,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Infallible;
    type Future = RespondFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        if self.readiness_failure.is_none()
            && let Err(error) = ready!(self.inner.poll_ready(cx))
        {
            self.readiness_failure =
                Some(Box::new(self.layer.create_problem(&Error::other(error))));
        }
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        link.context.set_inbound();
        RespondFuture {
            wire: Wire::of(request.headers()),
            inner: self.readiness_failure.is_none().then(|| link.call(&mut self.inner, request)),
            readiness_failure: self.readiness_failure.clone(),
            layer: self.layer,
            retries_spent: false,
            link,
        }
    }
}

impl<S, B> hyper::service::Service<Request<B>> for Respond<S>
where
    Self: Service<Request<B>> + Clone,
{
    type Response = <Self as Service<Request<B>>>::Response;
    type Error = <Self as Service<Request<B>>>::Error;
    type Future = <TowerToHyperService<Self> as hyper::service::Service<Request<B>>>::Future;

    fn call(&self, request: Request<B>) -> Self::Future {
        hyper::service::Service::call(&TowerToHyperService::new(self.clone()), request)
    }
}

pin_project! {
    /// The future of a [`Respond`].
    pub struct RespondFuture<F> {
        #[pin]
        inner: Option<F>,
        readiness_failure: Option<Box<Problem>>,
        layer: RespondLayer,
        wire: Wire,
        retries_spent: bool,
        link: Link,
    }
}

opaque_debug!(RespondFuture<F>);

impl<F, R, E> Future for RespondFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
    R: http_body::Body<Data = Bytes>,
{
    type Output = Result<Response<ResponseBody<R>>, Infallible>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let create_response =
            |problem: Problem| problem.into_response(*this.wire).map(ResponseBody::from);
        let Some(inner) = this.inner.as_pin_mut() else {
            this.link.leave(Report::not_started());
            return Poll::Ready(Ok(create_response(
                *this.readiness_failure.take().expect("polled after completion"),
            )));
        };
        let (polled, retries_spent) = watch_retries(|| this.link.poll(inner, cx));
        *this.retries_spent |= retries_spent;
        let mut response = match ready!(polled) {
            Ok(mut response) => {
                replace_propagated_unavailable(&mut response);
                ResponseBody::wrap(response, None)
            }
            Err(error) => {
                let mut response = create_response(this.layer.create_problem(&error));
                if error.kind() == ErrorKind::Inner {
                    response.extensions_mut().insert(Arc::new(error));
                }
                response
            }
        };
        if *this.retries_spent && is_retryable_by_default(&response) {
            this.wire.advise(response.headers_mut(), false);
        }
        Poll::Ready(Ok(response))
    }
}

/// A tonic handler that propagates the status of our own client with `?` may have acted first, and
/// proxies repeat `UNAVAILABLE` for any method.
#[inline]
fn replace_propagated_unavailable<B>(_response: &mut Response<B>) {
    #[cfg(feature = "tonic")]
    if let Some(status) = _response.extensions().get::<tonic::Status>()
        && status.code() == tonic::Code::Unavailable
        && std::error::Error::source(status).is_some_and(|source| source.is::<Error>())
    {
        _response.headers_mut().insert(headers::GRPC_STATUS, code::INTERNAL.into());
    }
}

/// Whether `response` is a server error without a `Should-Retry` header.
fn is_retryable_by_default<B>(response: &Response<B>) -> bool {
    let failed = response.status().is_server_error()
        || headers::grpc_status(response.headers()).is_some_and(code::is_server_fault);
    failed && !headers::SHOULD_RETRY.iter().any(|name| response.headers().contains_key(name))
}

/// A hyper service as a tower one, so that layers can wrap it.
#[derive(Clone, Copy, Debug)]
pub struct FromHyper<S>(pub S);

impl<S: hyper::service::Service<Req>, Req> Service<Req> for FromHyper<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> S::Future {
        self.0.call(request)
    }
}
