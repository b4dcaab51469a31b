//! The timeout layer's service: the attempt driver with timeouts and no admission.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tower_service::Service;

use super::{Readiness, Terms, TimeLimit, TimeoutLayer, TimeoutRules, Watch};
use crate::context::Link;
use crate::driver::{Attempt, AttemptFuture, AttemptStages, CallState};
use crate::error::{BoxError, Error, Limit};

/// The service of a [`TimeoutLayer`].
#[derive(Debug)]
pub struct Timeout<S, P> {
    inner: S,
    layer: Arc<TimeoutLayer<P>>,
    readiness: Readiness,
}

impl<S, P> Timeout<S, P> {
    pub(super) fn new(inner: S, layer: Arc<TimeoutLayer<P>>) -> Self {
        Self { inner, layer, readiness: Readiness::default() }
    }
}

impl<S: Clone, P> Clone for Timeout<S, P> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.layer.clone())
    }
}

impl<S, P, Req> Service<Req> for Timeout<S, P>
where
    S: Service<Req>,
    S::Error: Into<BoxError> + 'static,
    P: TimeoutRules<Req, S::Response>,
{
    type Response = P::Response;
    type Error = Error;
    type Future = AttemptFuture<TimeoutStages<S::Future, P, Req>, S::Future, Infallible, Watch>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.readiness.poll(&mut self.inner, || self.layer.shared.time.get(), cx)
    }

    #[inline(always)]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let TimeoutLayer { rules, limit, shared } = &*self.layer;
        let mut link = Link::join::<Self, S>();
        let now = link.context.began();
        let limit = if P::SERVER { Limit::Deadline } else { *limit };
        let mut terms = Terms::new(limit, link.context.priority(), now);
        rules.read_terms(&mut request, &mut terms);
        link.context.set_priority(terms.priority);

        let (start, is_ready) = self.readiness.take_wait(now);
        let time_limit = TimeLimit::new(&terms, shared.time.get(), start, &link.context);
        if P::SERVER {
            time_limit.apply_to_server(&mut link.context, now);
        } else {
            time_limit.apply_to_client(&mut link.context);
        }
        let expiry = time_limit.expiry.at;
        let idle_timeout = terms.idle.unwrap_or_else(|| shared.idle.get());
        let watch = Watch::new(now, time_limit, idle_timeout, &shared.listeners);
        let stages = TimeoutStages(PhantomData);
        if !is_ready || expiry <= now {
            let error = watch.expire_now();
            let error = if terms.may_have_run_before { error } else { error.mark_not_sent() };
            return AttemptFuture::new(stages, link, Attempt::rejected(error, watch));
        }

        if limit == Limit::Attempt {
            rules.advertise(&mut request, &terms, expiry - now);
        }
        let mut inner_link = link;
        if !P::SERVER {
            inner_link.context.set_outbound();
        }
        let future = inner_link.call(&mut self.inner, request);
        AttemptFuture::new(stages, link, Attempt::sent(future, watch))
    }
}

pub struct TimeoutStages<F, P, Req>(PhantomData<fn(F, P, Req)>);

impl<F, P, Req, Res, E> AttemptStages for TimeoutStages<F, P, Req>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
    P: TimeoutRules<Req, Res>,
{
    type Request = Infallible;
    type Guard = Watch;
    type Future = F;
    type Response = Res;
    type Output = Result<P::Response, Error>;

    fn poll_send(
        &mut self,
        request: &mut Infallible,
        _: &mut Watch,
        _: &mut CallState,
        _: &mut Context<'_>,
    ) -> Poll<Result<F, Error>> {
        match *request {}
    }

    #[inline]
    fn poll_response(
        &mut self,
        future: Pin<&mut F>,
        watch: &mut Watch,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Error>> {
        let result = ready!(call.link.poll(future, cx));
        // The peer's timer starts later but is shorter, so it may fire first.
        if P::reports_expiry(result.as_ref()) && watch.is_near_expiry() {
            return Poll::Ready(Err(call.link.raise(watch.expire_now())));
        }
        Poll::Ready(result)
    }

    #[inline]
    fn check_timeouts(&mut self, watch: &mut Watch, call: &mut CallState) -> Option<Error> {
        watch.check_pending(&call.link, &mut call.alarm)
    }

    #[inline]
    fn finish(
        &mut self,
        result: Result<Res, Error>,
        mut watch: Watch,
        call: &mut CallState,
    ) -> Self::Output {
        if let Some(deadline) = watch.get_short_deadline() {
            call.link.amend(|report| report.short_of_time = Some(deadline));
        }
        match result {
            Ok(response) => {
                watch.begin_body();
                Ok(P::respond(response, watch))
            }
            Err(error) => Err(watch.attribute_error(error, &call.link)),
        }
    }
}

opaque_debug!(TimeoutStages<F, P, Req>);
