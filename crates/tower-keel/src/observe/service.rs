//! The service and future of an observing layer.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{Observation, ObserveLayer, ObserveRules};
use crate::context::Link;
use crate::error::{BoxError, Error};

/// The service of an [`ObserveLayer`].
pub struct Observe<S, P> {
    pub(super) inner: S,
    pub(super) layer: Arc<ObserveLayer<P>>,
}

impl<S: Clone, P> Clone for Observe<S, P> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), layer: self.layer.clone() }
    }
}

impl<S, P, Req> Service<Req> for Observe<S, P>
where
    S: Service<Req, Error: Into<BoxError> + 'static>,
    P: ObserveRules<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ObserveFuture<S::Future, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        let ObserveLayer { rules, observer } = &*self.layer;
        let observation =
            observer.begin_call(&mut link.context, |with_url| rules.facts(&request, with_url));
        let inner =
            Observation::in_span(Some(&observation), || link.call(&mut self.inner, request));
        ObserveFuture { inner, observation, layer: self.layer.clone(), link, request: PhantomData }
    }
}

pin_project! {
    /// The future of an [`Observe`].
    pub struct ObserveFuture<F, P, Req> {
        #[pin]
        inner: F,
        observation: Observation,
        layer: Arc<ObserveLayer<P>>,
        link: Link,
        request: PhantomData<fn(Req)>,
    }
}

opaque_debug!(Observe<S, P>, ObserveFuture<F, P, Req>);

impl<F, P, Req, Res, E> Future for ObserveFuture<F, P, Req>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
    P: ObserveRules<Req, Res>,
{
    type Output = Result<Res, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let poll_inner = || this.link.poll(this.inner, cx);
        let mut result = ready!(Observation::in_span(Some(this.observation), poll_inner));
        let ObserveLayer { rules, observer } = &**this.layer;
        let summary = result.as_mut().map(|response| rules.summarize_response(response));
        observer.finish_call(this.observation, summary);
        Poll::Ready(result)
    }
}
