//! A deferred call to an inner service.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::{Link, Report};
use crate::error::{BoxError, Error};
use crate::time::{Moment, Timer};

/// Keeps a service and a request, waits, makes the service ready, and calls it.
pub struct Deferred<S, Req> {
    call: Option<(S, Req)>,
    due: Moment,
    timer: Timer,
}

opaque_debug!(Deferred<S, Req>, WhenReady<F, S, Req>);

impl<S: Service<Req, Error: Into<BoxError> + 'static>, Req> Deferred<S, Req> {
    /// A call to be made no sooner than `due`.
    pub fn new(service: S, request: Req, due: Moment) -> Self {
        Self { call: Some((service, request)), due, timer: Timer::default() }
    }

    pub(crate) fn get_request(&mut self) -> &mut Req {
        &mut self.call.as_mut().expect("polled after completion").1
    }

    /// Polls only the service's readiness, which the service then keeps until it is called.
    pub(crate) fn poll_service(
        &mut self,
        link: &Link,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let (service, _) = self.call.as_mut().expect("polled after completion");
        link.run(|| service.poll_ready(cx)).map_err(|error| Error::other(error).mark_not_sent())
    }

    /// Returns the service and the request once the call can be made through `link`, and resets the
    /// context's start time. While pending, it reports that the call has not started.
    ///
    /// # Errors
    /// If the service has failed, or the deadline has passed.
    pub fn poll(&mut self, link: &mut Link, cx: &mut Context<'_>) -> Poll<Result<(S, Req), Error>> {
        let polled = self.poll_due(link, cx);
        if polled.is_pending() {
            link.leave(Report::not_started());
        }
        polled
    }

    fn poll_due(&mut self, link: &mut Link, cx: &mut Context<'_>) -> Poll<Result<(S, Req), Error>> {
        let now = Moment::now();
        if now < self.due {
            ready!(self.timer.poll_until(self.due, cx));
        }
        // With no wait, a backend that fails at once must still let other tasks run.
        let budget = ready!(tokio::task::coop::poll_proceed(cx));
        if now >= link.context.deadline().moment() {
            budget.made_progress();
            return Poll::Ready(Err(link.raise(Error::too_late_to_start())));
        }
        let (service, _) = self.call.as_mut().expect("polled after completion");
        let ready = ready!(link.run(|| service.poll_ready(cx)));
        budget.made_progress();
        link.context.reset_start();
        Poll::Ready(match ready {
            Ok(()) => Ok(self.call.take().expect("checked above")),
            Err(error) => Err(link.pass_up(Error::other(error).mark_not_sent())),
        })
    }
}

impl Link {
    /// The same as [`forward`](Self::forward), to a service that has yet to be polled ready.
    pub fn forward_when_ready<S, Req>(self, inner: S, request: Req) -> WhenReady<S::Future, S, Req>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
    {
        WhenReady { inner: None, call: Deferred::new(inner, request, Moment::PAST), link: self }
    }
}

pin_project! {
    /// The future of [`Link::forward_when_ready`].
    pub struct WhenReady<F, S, Req> {
        #[pin]
        inner: Option<F>,
        call: Deferred<S, Req>,
        link: Link,
    }
}

impl<F, S, Req, Res, E> Future for WhenReady<F, S, Req>
where
    F: Future<Output = Result<Res, E>>,
    S: Service<Req, Response = Res, Error = E, Future = F>,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Res, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if this.inner.is_none() {
            let (mut service, request) = ready!(this.call.poll(this.link, cx))?;
            this.inner.set(Some(this.link.call(&mut service, request)));
        }
        this.link.poll(this.inner.as_pin_mut().expect("set above"), cx)
    }
}

/// A layer and its inner service behind one pointer, so that a first attempt clones neither.
pub struct Template<L, S> {
    pub(crate) layer: L,
    // The lock only makes it `Sync`.
    inner: Mutex<S>,
}

impl<L, S: Clone> Template<L, S> {
    pub(crate) fn new(layer: L, inner: &S) -> Arc<Self> {
        Arc::new(Self { layer, inner: Mutex::new(inner.clone()) })
    }

    /// A service that has yet to be polled ready.
    pub(crate) fn service(&self) -> S {
        self.inner.lock().clone()
    }
}

opaque_debug!(Template<L, S>);
