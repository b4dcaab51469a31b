//! A server preset's stages: one attempt for each request.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::{Request, Response};
use http_body::Body;
use tower_service::Service;

use super::rules::Server;
use super::serving::Serving;
use crate::context::{Deferred, Link};
use crate::driver::{Attempt, AttemptFuture, AttemptStages, CallState};
use crate::error::{BoxError, Error, Limit};
use crate::gate::{AttemptPermit, Queued, TakeService};
use crate::http::body::ResponseBody;
use crate::http::labels;
use crate::observe::Observation;
use crate::pipeline::{Admission, CallLimits, Permit, Pipeline, PresetCall, Target, Tenants};
use crate::time::Moment;
use crate::timeout::{Readiness, Terms, TimeLimit};

/// What all services of one server preset share.
#[derive(Debug)]
pub struct ServerPipeline {
    pub(crate) pipeline: Pipeline,
    pub(crate) rules: Server,
}

impl AsRef<Pipeline> for Arc<ServerPipeline> {
    #[inline]
    fn as_ref(&self) -> &Pipeline {
        &self.pipeline
    }
}

/// The handler `S` under a server preset's timeout and limits.
#[derive(Debug)]
pub struct Admitted<S> {
    inner: S,
    shared: Arc<ServerPipeline>,
    readiness: Readiness,
}

impl<S> Admitted<S> {
    pub(crate) fn new(inner: S, shared: Arc<ServerPipeline>) -> Self {
        Self { inner, shared, readiness: Readiness::default() }
    }
}

impl<S: Clone> Clone for Admitted<S> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.shared.clone())
    }
}

type ServerPermit = Serving<Permit<Target>>;

impl<S, B, R> Service<Request<B>> for Admitted<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    R: Body,
{
    type Response = Response<ResponseBody<R, ServerPermit>>;
    type Error = Error;
    type Future = AttemptFuture<ServerStages<S, B>, S::Future, Box<Deferred<S, Request<B>>>, Guard>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.readiness.poll(&mut self.inner, || self.shared.pipeline.settings.load().deadline, cx)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let ServerPipeline { pipeline, rules } = &*self.shared;
        let mut link = Link::join::<Self, S>();
        let now = link.context.began();
        let observation = pipeline
            .observer
            .begin_call(&mut link.context, |with_url| rules.describe(&request, with_url));

        let settings = pipeline.settings.load();
        let mut terms = Terms::new(Limit::Deadline, link.context.priority(), now);
        rules.fill_terms(&mut request, &mut terms);
        link.context.set_priority(terms.priority);
        let route_rule = settings.find_route_rule(|| labels::path(&request)).cloned();
        let timeout = settings.get_call_timeout(route_rule.as_deref(), None);
        let (start, is_ready) = self.readiness.take_wait(now);
        let deadline = TimeLimit::new(&terms, timeout, start, &link.context);
        deadline.apply_to_server(&mut link.context, now);
        let limits = CallLimits { deadline, attempt_timeout: None, idle_timeout: None, route_rule };
        let target = pipeline.find_target(None, &rules.get_route(&request), now);
        let call = PresetCall::new(self.shared.clone(), target, &settings, limits);

        let mut guard = Guard {
            admission: Admission::new(&call, link, Moment::NEVER),
            permit: Serving::new(&mut request, Permit::new(call.target.clone())),
        };
        let tenants = RequestTenant { rules, request: &request };
        let attempt = match guard.admission.advance(&call, guard.permit.get_permit(), &tenants) {
            Ok(true) if is_ready => {
                let send = || link.call(&mut self.inner, request);
                Attempt::sent(Observation::in_span(Some(&observation), send), guard)
            }
            Ok(_) => {
                let request = Deferred::new(Queued::take(&mut self.inner), request, Moment::PAST);
                Attempt::queued(Box::new(request), guard)
            }
            Err(rejection) => Attempt::rejected(rejection, guard),
        };
        AttemptFuture::new(ServerStages { call, observation, service: PhantomData }, link, attempt)
    }
}

pub struct ServerStages<S, B> {
    call: PresetCall<Arc<ServerPipeline>, Target>,
    observation: Observation,
    service: PhantomData<fn(S, B)>,
}

pub struct Guard {
    admission: Admission,
    permit: ServerPermit,
}

struct RequestTenant<'a, B> {
    rules: &'a Server,
    request: &'a Request<B>,
}

impl<B> Tenants for RequestTenant<'_, B> {
    fn get_tenant(&self) -> Option<String> {
        self.rules.get_tenant(self.request)
    }
}

impl<S, B, R> AttemptStages for ServerStages<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static>,
    R: Body,
{
    type Request = Box<Deferred<S, Request<B>>>;
    type Guard = Guard;
    type Future = S::Future;
    type Response = Response<R>;
    type Output = Result<Response<ResponseBody<R, ServerPermit>>, Error>;

    fn poll_send(
        &mut self,
        request: &mut Self::Request,
        guard: &mut Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        Observation::in_span(Some(&self.observation), || {
            let tenants =
                RequestTenant { rules: &self.call.pipeline.rules, request: request.get_request() };
            let permit = guard.permit.get_permit();
            ready!(guard.admission.poll(&self.call, permit, &tenants, &mut call.alarm, cx))?;
            let (mut service, request) = ready!(request.poll(&mut call.link, cx))?;
            Poll::Ready(Ok(call.link.call(&mut service, request)))
        })
    }

    #[inline]
    fn poll_response(
        &mut self,
        future: Pin<&mut S::Future>,
        guard: &mut Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<R>, Error>> {
        let polled = Observation::in_span(Some(&self.observation), || call.link.poll(future, cx));
        if polled.is_pending() {
            guard.permit.get_permit().record_pending(&call.link);
        }
        polled
    }

    #[inline]
    fn check_timeouts(&mut self, guard: &mut Guard, call: &mut CallState) -> Option<Error> {
        guard.admission.watch.check_pending(&call.link, &mut call.alarm)
    }

    #[inline]
    fn finish(
        &mut self,
        result: Result<Response<R>, Error>,
        guard: Guard,
        call: &mut CallState,
    ) -> Self::Output {
        let observer = &self.call.pipeline.pipeline.observer;
        match result {
            Ok(response) => {
                let (response, summary) = guard.permit.finish_with_response(response, &call.link);
                observer.finish_call(&mut self.observation, Ok(summary));
                Ok(response)
            }
            Err(error) => {
                let mut error = guard.admission.watch.attribute_error(error, &call.link);
                guard.permit.finish_with_error(&error, &call.link);
                observer.finish_call(&mut self.observation, Err(&mut error));
                Err(error)
            }
        }
    }
}

opaque_debug!(ServerStages<S, B>, Guard);
