//! A fallback response in place of a failure.

use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use crate::context::{Link, Report, SendStatus};
use crate::error::{BoxError, Error, ErrorOwner};
use crate::telemetry::Event;
use crate::telemetry::Listeners;

/// Responds in place of the failures that you choose. Put it outside the other layers.
///
/// The handler is an async function of data extracted from the request, and of the error. It may
/// return the error, which then reports "may have run" if the handler was ever pending.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{ServiceBuilder, ServiceExt};
/// # use tower_keel::{Error, bulkhead::BulkheadLayer, fallback::FallbackLayer};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let greeting = ServiceBuilder::new()
///     .layer(FallbackLayer::when(Error::is_refusal, String::clone, |name, _error| async move {
///         Ok(format!("Hello, {name}"))
///     }))
///     .layer(BulkheadLayer::call(0))
///     .service_fn(|name: String| async move { Ok::<_, Infallible>(format!("Welcome back, {name}")) });
///
/// assert_eq!(greeting.oneshot("world".into()).await.unwrap(), "Hello, world");
/// # }
/// ```
#[derive(Clone)]
pub struct FallbackLayer<W, K, A> {
    predicate: W,
    extract: K,
    handler: A,
    listeners: Listeners,
}

impl<W, K, A> FallbackLayer<W, K, A> {
    /// For each error that passes `predicate`, calls `handler` with what `extract` took from the
    /// request.
    pub fn when<Req, Data, Fut, Res>(predicate: W, extract: K, handler: A) -> Self
    where
        W: Fn(&Error) -> bool,
        K: Fn(&Req) -> Data,
        A: Fn(Data, Error) -> Fut,
        Fut: Future<Output = Result<Res, Error>>,
    {
        Self { predicate, extract, handler, listeners: Listeners::default() }
    }

    listener_methods!(listeners);
}

impl<S, W: Clone, K: Clone, A: Clone> Layer<S> for FallbackLayer<W, K, A> {
    type Service = Fallback<S, W, K, A>;

    fn layer(&self, inner: S) -> Self::Service {
        Fallback { inner, layer: Arc::new(self.clone()), readiness_error: None }
    }
}

/// The service of a [`FallbackLayer`].
pub struct Fallback<S, W, K, A> {
    inner: S,
    layer: Arc<FallbackLayer<W, K, A>>,
    /// An error of the inner service's `poll_ready`, which the next call handles.
    readiness_error: Option<Error>,
}

impl<S: Clone, W, K, A> Clone for Fallback<S, W, K, A> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone(), readiness_error: None }
    }
}

impl<S, W, K, A, Req, Data, Fut> Service<Req> for Fallback<S, W, K, A>
where
    S: Service<Req>,
    S::Error: Into<BoxError> + 'static,
    W: Fn(&Error) -> bool,
    K: Fn(&Req) -> Data,
    A: Fn(Data, Error) -> Fut,
    Fut: Future<Output = Result<S::Response, Error>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = FallbackFuture<S::Future, Fut, Data, W, K, A>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.readiness_error.is_none() {
            match ready!(self.inner.poll_ready(cx)).map_err(Error::other) {
                Err(error) if (self.layer.predicate)(&error) => {
                    self.readiness_error = Some(error.mark_not_sent())
                }
                ready => return Poll::Ready(ready),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let link = Link::join::<Self, S>();
        let data = (self.layer.extract)(&request);
        let state = match self.readiness_error.take() {
            Some(error) => State::start_handler(&self.layer.handler, data, error, &link),
            None => State::Calling { inner: link.call(&mut self.inner, request), data: Some(data) },
        };
        FallbackFuture { state, layer: self.layer.clone(), link }
    }
}

pin_project! {
    /// The future of a [`Fallback`].
    pub struct FallbackFuture<F, Fut, Data, W, K, A> {
        #[pin]
        state: State<F, Fut, Data>,
        layer: Arc<FallbackLayer<W, K, A>>,
        link: Link,
    }
}

pin_project! {
    #[project = StateProjection]
    enum State<F, Fut, Data> {
        Calling {
            #[pin]
            inner: F,
            data: Option<Data>,
        },
        Handling {
            #[pin]
            handler: Fut,
            was_pending: bool,
        },
    }
}

impl<F, Fut, Data> State<F, Fut, Data> {
    fn start_handler(
        handler: impl Fn(Data, Error) -> Fut,
        data: Data,
        mut error: Error,
        link: &Link,
    ) -> Self {
        error.0.owner = ErrorOwner::Fallback;
        Self::Handling { handler: link.run(|| handler(data, error)), was_pending: false }
    }
}

opaque_debug!(FallbackLayer<W, K, A>, Fallback<S, W, K, A>, FallbackFuture<F, Fut, Data, W, K, A>);

impl<F, Fut, Data, W, K, A, Res, E> Future for FallbackFuture<F, Fut, Data, W, K, A>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
    W: Fn(&Error) -> bool,
    A: Fn(Data, Error) -> Fut,
    Fut: Future<Output = Result<Res, Error>>,
{
    type Output = Result<Res, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let link = &*this.link;
        loop {
            let next_state = match this.state.as_mut().project() {
                StateProjection::Calling { inner, data } => match ready!(link.poll(inner, cx)) {
                    Err(error) if (this.layer.predicate)(&error) => {
                        let data = data.take().expect("polled after completion");
                        State::start_handler(&this.layer.handler, data, error, link)
                    }
                    result => return Poll::Ready(result),
                },
                StateProjection::Handling { handler, was_pending } => {
                    // The handler is user code, so reports from inside it are discarded.
                    let polled = link.run(|| handler.poll(cx));
                    link.leave(Report::default());
                    *was_pending |= polled.is_pending();
                    return Poll::Ready(match ready!(polled) {
                        Ok(response) => {
                            this.layer.listeners.emit(|| Event::FellBack);
                            Ok(response)
                        }
                        Err(mut error) => {
                            let owner = mem::replace(&mut error.0.owner, ErrorOwner::Layer);
                            if owner != ErrorOwner::Fallback || *was_pending {
                                error.mark_may_have_run();
                            } else if link.context.is_inbound() {
                                // It is still the server's rejection, but must not release an
                                // idempotency key.
                                error.0.send_status = SendStatus::MayHaveRun;
                            }
                            Err(link.pass_up(error))
                        }
                    });
                }
            };
            this.state.set(next_state);
        }
    }
}
