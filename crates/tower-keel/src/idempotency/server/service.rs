//! The idempotency layer's service and future.

use std::future::poll_fn;
use std::mem;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::BoxError;
use crate::context::{Link, record_retries_exhausted, watch_retries};
use crate::http::Wire;
use crate::http::body::FromBody;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;
use tracing::Instrument;

use super::body::IdempotencyBody;
use super::config::Config;
use super::decision::process_request;
use super::handler::Handler;
use super::rejection::Rejection;
use super::request::{is_applicable, read_request};

/// The service that [`IdempotencyLayer`](crate::idempotency::IdempotencyLayer) creates.
#[derive(Clone, Debug)]
pub struct Idempotency<S> {
    inner: S,
    config: Arc<Config>,
}

impl<S> Idempotency<S> {
    pub(super) fn new(inner: S, config: Arc<Config>) -> Self {
        Self { inner, config }
    }
}

impl<S, In, Out> Service<Request<In>> for Idempotency<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    In: FromBody + Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static,
    Out: Body<Data = Bytes> + Unpin + Send + 'static,
{
    type Response = Response<IdempotencyBody<Out>>;
    type Error = S::Error;
    type Future = IdempotencyFuture<S::Future, Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let link = Link::join::<Self, S>();
        let (head, body) = request.into_parts();
        if !is_applicable(&self.config, &head) {
            let future = link.call(&mut self.inner, Request::from_parts(head, body));
            return IdempotencyFuture { state: State::PassThrough { future, link } };
        }
        let unready = self.inner.clone();
        let handler = Handler { service: mem::replace(&mut self.inner, unready), link };
        let config = self.config.clone();
        let future = Box::pin(async move {
            let wire = Wire::of(&head.headers);
            // Until the request has been read, a caller that disconnects leaves no record.
            let request = match read_request(&config, head, body).await {
                Ok(request) => request,
                Err(rejection) => return Ok(rejection.emit_response(&config, wire)),
            };
            match run_detached(process_request(config.clone(), wire, request, handler)).await {
                Some(result) => result,
                None => Ok(Rejection::OutcomeUnknown.emit_response(&config, wire)),
            }
        });
        IdempotencyFuture { state: State::Keyed { future } }
    }
}

/// Runs `future` on its own task, so dropping the result does not cancel it. Returns `None` if the
/// runtime shut down first.
async fn run_detached<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> Option<T> {
    let mut future = Box::pin(future);
    let mut retries_spent = false;
    let watched = poll_fn(move |cx| {
        let (polled, spent) = watch_retries(|| future.as_mut().poll(cx));
        retries_spent |= spent;
        polled.map(|output| (output, retries_spent))
    });
    match tokio::spawn(watched.in_current_span()).await {
        Ok((output, retries_spent)) => {
            if retries_spent {
                record_retries_exhausted();
            }
            Some(output)
        }
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        Err(_) => None,
    }
}

pin_project! {
    /// The future of [`Idempotency`]. Once it has read a keyed request, dropping it does not stop
    /// the handler.
    pub struct IdempotencyFuture<F, B, E> {
        #[pin]
        state: State<F, B, E>,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, B, E> {
        PassThrough { #[pin] future: F, link: Link },
        Keyed { future: BoxFuture<'static, Result<Response<IdempotencyBody<B>>, E>> },
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for IdempotencyFuture<F, B, E> {
    type Output = Result<Response<IdempotencyBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().state.project() {
            StateProjection::PassThrough { future, link } => link
                .poll_unchanged(future, cx)
                .map_ok(|response| response.map(IdempotencyBody::streaming)),
            StateProjection::Keyed { future } => future.as_mut().poll(cx),
        }
    }
}

opaque_debug!(IdempotencyFuture<F, B, E>);
