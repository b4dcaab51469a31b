//! The service of an HTTP or gRPC preset: one call for the request, and one for each redirect.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body::Body;
use pin_project_lite::pin_project;
use tower_service::Service;

use super::follow::{RedirectChain, RedirectPolicy};
use super::idempotency_key::{IdempotencyKeyLayer, attach_key};
use super::silence::LivenessTracker;
use super::stages::{ClientResponse, ClientTemplate, Hop, start_hop};
use super::{ClientRules, Destination, Origin, PrepareLayer, Protocol};
use crate::context::{Link, Report, Template};
use crate::endpoints::Endpoints;
use crate::error::{BoxError, Error};
use crate::http::replay::Replayable;
use crate::observe::{Observation, ResponseSummary};
use crate::pipeline::Pipeline;
use crate::time::Moment;
use crate::timeout::Readiness;

/// What all services of one HTTP or gRPC preset share. `P` is the protocol.
pub struct ClientPipeline<P> {
    pub(crate) pipeline: Arc<Pipeline>,
    pub(crate) rules: ClientRules<P>,
    pub(crate) destination: Destination,
    pub(crate) endpoints: Option<Endpoints<Origin>>,
    pub(crate) prepare: PrepareLayer,
    pub(crate) idempotency_keys: Option<IdempotencyKeyLayer>,
    pub(crate) liveness: Arc<LivenessTracker>,
}

/// The client `S` under a preset for the protocol `P`.
pub struct Client<S, P> {
    inner: S,
    template: Arc<ClientTemplate<S, P>>,
    redirects: RedirectPolicy,
    readiness: Readiness,
    /// False if `poll_ready` did not ask `inner`, because the breaker was open.
    is_inner_polled: bool,
}

opaque_debug!(ClientPipeline<P>, Client<S, P>, ClientFuture<F, S, P, B, Saved, R>);

impl<S: Clone, P> Client<S, P> {
    pub(crate) fn new(inner: S, preset: Arc<ClientPipeline<P>>, redirects: RedirectPolicy) -> Self {
        let template = Template::new(preset, &inner);
        Self { inner, template, redirects, readiness: Readiness::default(), is_inner_polled: false }
    }
}

impl<S: Clone, P> Clone for Client<S, P> {
    fn clone(&self) -> Self {
        Self {
            inner: self.inner.clone(),
            template: self.template.clone(),
            redirects: self.redirects,
            readiness: Readiness::default(),
            is_inner_polled: false,
        }
    }
}

impl<S, P> Client<S, P> {
    /// Makes a call through `link`, which the public service that wraps this one has joined.
    #[inline]
    pub(crate) fn send<B, R>(
        &mut self,
        mut request: Request<B>,
        mut link: Link,
    ) -> ClientFuture<S::Future, S, P, B, B::Saved, R>
    where
        S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
        P: Protocol,
        B: Replayable,
        R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
    {
        let ClientPipeline { pipeline, rules, idempotency_keys, .. } = &*self.template.layer;
        let idempotency_key =
            idempotency_keys.as_ref().and_then(|keys| keys.stamp_request(&mut request));
        let chain = RedirectChain::start(&mut request, self.redirects, &rules.shared, link);
        let observation = pipeline
            .observer
            .begin_call(&mut link.context, |with_url| rules.describe(&request, with_url));
        let (wait_start, is_ready) = self.readiness.take_wait(link.context.began());
        let ready_client = (is_ready && self.is_inner_polled).then_some(&mut self.inner);
        let hop = Observation::in_span(Some(&observation), || {
            start_hop(&self.template, ready_client, request, link, wait_start)
        });
        ClientFuture { hop, observation, chain, idempotency_key }
    }
}

impl<S, P, B, R> Service<Request<B>> for Client<S, P>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol,
    B: Replayable,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    type Response = ClientResponse<R>;
    type Error = Error;
    type Future = ClientFuture<S::Future, S, P, B, B::Saved, R>;

    /// An open breaker rejects a call without waiting for the client. With a breaker for each key,
    /// readiness comes before the key is known.
    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let ClientPipeline { pipeline, destination, .. } = &*self.template.layer;
        self.is_inner_polled =
            destination.is_keyed() || !pipeline.origins.unkeyed.state.breaker.rejects_all();
        if !self.is_inner_polled {
            return Poll::Ready(Ok(()));
        }
        let get_timeout = || {
            let settings = pipeline.settings.load();
            settings.deadline.min(settings.attempt_timeout)
        };
        self.readiness.poll(&mut self.inner, get_timeout, cx)
    }

    #[inline]
    fn call(&mut self, request: Request<B>) -> Self::Future {
        self.send(request, Link::join::<Self, S>())
    }
}

pin_project! {
    /// The future of an HTTP or gRPC preset's service.
    pub struct ClientFuture<F, S, P, B, Saved, R> {
        #[pin]
        hop: Hop<F, S, P, B, Saved, R>,
        observation: Observation,
        chain: Option<Box<RedirectChain<Saved>>>,
        idempotency_key: Option<HeaderValue>,
    }
}

impl<F, S, P, B, Saved, R, E> Future for ClientFuture<F, S, P, B, Saved, R>
where
    F: Future<Output = Result<Response<R>, E>>,
    S: Service<Request<B>, Response = Response<R>, Error = E, Future = F> + Clone,
    E: Into<BoxError> + 'static,
    P: Protocol,
    B: Replayable<Saved = Saved>,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    type Output = Result<ClientResponse<R>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        loop {
            let polled =
                Observation::in_span(Some(this.observation), || this.hop.as_mut().poll(cx));
            if let Some(chain) = this.chain.as_ref().filter(|chain| chain.has_redirected()) {
                // The first request was sent, whatever becomes of a later one.
                chain.link.leave(Report::default());
            }
            let (mut result, outcome) = ready!(polled);
            let call = &this.hop.as_mut().get_stages().call;
            let ClientPipeline { pipeline, rules, .. } = &*call.pipeline.layer;
            let summary = ResponseSummary::new(outcome.get_verdict(), outcome.assessment.status);
            pipeline.observer.finish_call(this.observation, result.as_mut().map(|_| summary));

            if let Some(chain) = this.chain {
                let response = result.as_ref().ok();
                if let Some(request) =
                    response.and_then(|it| chain.advance(it, &rules.shared, call.get_deadline()))
                {
                    drop(result);
                    let template = call.pipeline.clone();
                    let (observation, hop) = start_redirected_hop(&template, request, chain.link);
                    *this.observation = observation;
                    this.hop.set(hop);
                    continue;
                }
                chain.annotate_result(&mut result);
            }
            if let Some(key) = this.idempotency_key.take() {
                result = attach_key(result, key);
            }
            return Poll::Ready(result);
        }
    }
}

type ObservedHop<F, S, P, B, Saved, R> = (Observation, Hop<F, S, P, B, Saved, R>);

#[cold]
fn start_redirected_hop<F, S, P, B, R>(
    template: &Arc<ClientTemplate<S, P>>,
    request: Request<B>,
    mut link: Link,
) -> ObservedHop<F, S, P, B, B::Saved, R>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static, Future = F>
        + Clone,
    P: Protocol,
    B: Replayable,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    let ClientPipeline { pipeline, rules, .. } = &*template.layer;
    link.context.reset_start();
    let observation = pipeline
        .observer
        .begin_call(&mut link.context, |with_url| rules.describe(&request, with_url));
    let start: Moment = link.context.began();
    (observation, start_hop(template, None, request, link, start))
}
