//! The connect timeout as a single layer.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{Request, Response};
use tower_layer::Layer;
use tower_service::Service;

use super::CallOptions;
use super::connection_watch::{ConnectionWatch, classify_connect_timeout};
use super::silence::LivenessTracker;
use crate::context::Link;
use crate::driver::{Attempt, AttemptFuture, AttemptStages, CallState};
use crate::error::{BoxError, Error};
use crate::http::replay::Upload;
use crate::telemetry::{Event, Listeners, Source};
use crate::time::AtomicDuration;

/// Limits the time that a hyper-util client takes to get a connection, DNS and TLS included. The
/// request has then not been sent, so a retry layer outside repeats any method.
///
/// Only the client itself can report when it is connected, so this must wrap it directly. Around
/// any other service it sets no limit, and only reports a connector's own timeout as
/// [`Limit::Connect`](crate::Limit::Connect).
///
/// It also reports the progress of an upload to the outer timeouts.
///
/// ```
/// # use std::time::Duration;
/// # use hyper_util::client::legacy::{Client, connect::HttpConnector};
/// # use tower_keel::http::ConnectTimeoutLayer;
/// # use tower_layer::Layer;
/// # let client: Client<HttpConnector, String> = Client::builder(hyper_util::rt::TokioExecutor::new()).build_http();
/// let client = ConnectTimeoutLayer::new(Duration::from_secs(2)).layer(client);
/// ```
#[derive(Clone, Debug)]
pub struct ConnectTimeoutLayer {
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    time: AtomicDuration,
    liveness: Arc<LivenessTracker>,
    listeners: Listeners,
}

impl ConnectTimeoutLayer {
    /// Creates the layer. `time` is the timeout for requests that set none.
    pub fn new(time: Duration) -> Self {
        let shared = Shared {
            time: AtomicDuration::new(time),
            liveness: Arc::new(LivenessTracker::new()),
            listeners: Listeners::default(),
        };
        Self { shared: Arc::new(shared) }
    }

    /// Sets the name that this layer's events carry.
    #[must_use]
    pub fn name(self, name: impl Into<String>) -> Self {
        self.shared.listeners.set_name(name);
        self
    }

    /// Adds a listener for this layer's events.
    #[must_use]
    pub fn listen(self, listener: impl Fn(&Source<'_>, &Event) + Send + Sync + 'static) -> Self {
        self.shared.listeners.add(listener);
        self
    }

    /// Replaces the timeout, for every service made from this layer or a clone of it.
    pub fn set_time(&self, time: Duration) {
        self.shared.time.set(time);
    }
}

impl<S> Layer<S> for ConnectTimeoutLayer {
    type Service = ConnectTimeout<S>;

    fn layer(&self, inner: S) -> ConnectTimeout<S> {
        ConnectTimeout { inner, layer: self.clone() }
    }
}

/// The service of a [`ConnectTimeoutLayer`].
#[derive(Clone, Debug)]
pub struct ConnectTimeout<S> {
    inner: S,
    layer: ConnectTimeoutLayer,
}

impl<S, B, R> Service<Request<B>> for ConnectTimeout<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError> + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future =
        AttemptFuture<ConnectStages<S::Future>, S::Future, Infallible, Option<ConnectionWatch>>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        let shared = &self.layer.shared;
        let timeout =
            CallOptions::of(request.extensions()).connect.unwrap_or_else(|| shared.time.get());
        let connection = ConnectionWatch::start::<S::Future, B>(
            &mut request,
            link.context.began(),
            timeout,
            &shared.liveness,
            Duration::MAX,
        );
        let stages = ConnectStages {
            upload: request.extensions().get().cloned(),
            listeners: shared.listeners.clone(),
            future: PhantomData,
        };
        AttemptFuture::new(
            stages,
            link,
            Attempt::sent(link.call(&mut self.inner, request), connection),
        )
    }
}

pub struct ConnectStages<F> {
    upload: Option<Upload>,
    listeners: Listeners,
    future: PhantomData<fn(F)>,
}

impl<F, R, E> AttemptStages for ConnectStages<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
{
    type Request = Infallible;
    type Guard = Option<ConnectionWatch>;
    type Future = F;
    type Response = Response<R>;
    type Output = Result<Response<R>, Error>;

    fn poll_send(
        &mut self,
        request: &mut Infallible,
        _: &mut Self::Guard,
        _: &mut CallState,
        _: &mut Context<'_>,
    ) -> Poll<Result<F, Error>> {
        match *request {}
    }

    fn poll_response(
        &mut self,
        future: Pin<&mut F>,
        connection: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Self::Output> {
        let Poll::Ready(result) = call.link.poll(future, cx) else {
            if let Some(upload) = &self.upload {
                upload.report_progress(&call.link);
            }
            return Poll::Pending;
        };
        if let Some(connection) = connection {
            connection.record_result(result.as_ref().ok());
        }
        Poll::Ready(result.map_err(|error| classify_connect_timeout(error, &self.listeners)))
    }

    fn check_timeouts(
        &mut self,
        connection: &mut Self::Guard,
        call: &mut CallState,
    ) -> Option<Error> {
        connection.as_mut()?.check_timeout(&call.link, &mut call.alarm)
    }

    fn finish(
        &mut self,
        result: Self::Output,
        connection: Self::Guard,
        call: &mut CallState,
    ) -> Self::Output {
        match (result, connection) {
            (Err(error), Some(connection)) => {
                Err(connection.finish_with_error(error, &call.link, &self.listeners))
            }
            (result, _) => result,
        }
    }
}

opaque_debug!(ConnectStages<F>);
