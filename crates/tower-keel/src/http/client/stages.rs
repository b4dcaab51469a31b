//! The stages of an HTTP or gRPC preset's attempts: admission, endpoint, hooks, send and response.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response};
use http_body::Body;
use tower_service::Service;

use super::buffered::BodyReader;
use super::connection_watch::{ConnectionWatch, classify_connect_timeout};
use super::destination::get_foreign_origin;
use super::exchange::Exchange;
use super::limits::{DeadlineHeaders, reports_expiry};
use super::prepare::Preparation;
use super::redirect::HopScope;
use super::replicas::{describes_first_request, get_binding_key};
use super::rules::ClientRules;
use super::saved::SavedRequest;
use super::service::ClientPipeline;
use super::{CallOptions, Origin, Protocol};
use crate::context::{Deferred, Link, Template};
use crate::driver::{
    Assessment, Attempt, AttemptOutcome, AttemptStages, CallFuture, CallStages, CallState, Ending,
    Resend, RetryResources, RetrySource, RetryTerms,
};
use crate::endpoints::Lease;
use crate::error::{BoxError, Error, Limit};
use crate::gate::{AttemptPermit, Queued, TakeService};
use crate::http::body::ResponseBody;
use crate::http::labels;
use crate::http::replay::Replayable;
use crate::http::verdict::Answer;
use crate::observe::{Observation, ResponseSummary};
use crate::pipeline::{Admission, CallLimits, Permit, Pipeline, PresetCall, Target, Tenants};
use crate::retry::RetrySettings;
use crate::time::Moment;
use crate::timeout::{Terms, TimeLimit, Watch};

/// The one guard of a preset's response body: its permit and its timeouts.
pub type BodyGuard = (Exchange<Permit<Target>>, Watch);
pub(super) type ClientResponse<R> = Response<ResponseBody<R, BodyGuard>>;
/// The preset, and the client for attempts after the first.
pub(super) type ClientTemplate<S, P> = Template<Arc<ClientPipeline<P>>, S>;
/// A request that waits, with the client that will send it.
type UnsentRequest<S, B> = Box<Deferred<S, Request<B>>>;
/// A call to one URL, with its retries and hedges.
pub(super) type Hop<F, S, P, B, Saved, R> =
    CallFuture<ClientStages<S, P, B, Saved>, F, UnsentRequest<S, B>, Guard<R>, ClientResponse<R>>;

impl<S, P> AsRef<Pipeline> for Arc<ClientTemplate<S, P>> {
    #[inline]
    fn as_ref(&self) -> &Pipeline {
        &self.layer.pipeline
    }
}

pub struct ClientStages<S, P, B, Saved> {
    pub(super) call: PresetCall<Arc<ClientTemplate<S, P>>, Target>,
    saved: SavedRequest<Saved>,
    deadline_headers: DeadlineHeaders,
    connect_timeout: Duration,
    silence_timeout: Duration,
    /// The maximum number of bytes of the response body to read inside the attempt.
    buffer_limit: usize,
    /// The request's idempotency key, if `endpoints` bind it to a replica.
    binding_key: Option<HeaderValue>,
    body: PhantomData<fn(B)>,
}

/// All that one attempt holds.
pub struct Guard<R> {
    admission: Admission,
    exchange: Exchange<Permit<Target>>,
    connection: Option<ConnectionWatch>,
    /// Whether the attempt has yet to wait for the client's `poll_ready`, before its admission.
    awaits_readiness: bool,
    is_routed: bool,
    /// Boxed, since a preset on its defaults uses none of them.
    features: Option<Box<Features<R>>>,
}

struct Features<R> {
    lease: Option<Lease<Origin>>,
    span: Option<Observation>,
    preparation: Option<Preparation>,
    body_reader: Option<BodyReader<R>>,
}

impl<R> Guard<R> {
    fn get_features(&mut self) -> &mut Features<R> {
        self.features.get_or_insert_with(|| {
            Box::new(Features { lease: None, span: None, preparation: None, body_reader: None })
        })
    }

    #[inline]
    fn get_span(&self) -> Option<&Observation> {
        self.features.as_ref()?.span.as_ref()
    }

    /// Tells the call driver where the attempt went, so that the next goes elsewhere.
    #[inline]
    fn report_endpoint(&self) {
        if let Some(lease) = self.features.as_ref().and_then(|features| features.lease.as_ref()) {
            self.admission.link.amend(|report| report.endpoint = Some(lease.endpoint_id()));
        }
    }
}

struct RequestTenant<'a, P, B> {
    rules: &'a ClientRules<P>,
    request: &'a Request<B>,
}

impl<P, B> Tenants for RequestTenant<'_, P, B> {
    fn get_quota_owner(&self) -> Option<String> {
        Some(super::caller::hash_quota_owner(self.request))
    }

    fn get_tenant(&self) -> Option<String> {
        self.rules.get_tenant(self.request)
    }
}

/// Starts a call. `ready_client` has been polled ready, and its caller began to wait at `wait_start`.
#[inline]
pub(super) fn start_hop<S, P, B, R>(
    template: &Arc<ClientTemplate<S, P>>,
    ready_client: Option<&mut S>,
    mut request: Request<B>,
    mut link: Link,
    wait_start: Moment,
) -> Hop<S::Future, S, P, B, B::Saved, R>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol,
    B: Replayable,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    let ClientPipeline { pipeline, rules, destination, endpoints, .. } = &*template.layer;
    let now = link.context.began();
    let settings = pipeline.settings.load();
    let route_rule = settings.find_route_rule(|| labels::path(&request)).cloned();
    if let Some(rule) = &route_rule {
        request
            .extensions_mut()
            .get_or_insert_default::<CallOptions>()
            .apply_route_defaults(&rule.settings);
    }
    let mut terms = Terms::new(Limit::Deadline, link.context.priority(), now);
    let min_timeout = rules.read_timeouts(&mut request, &mut terms);
    link.context.set_priority(terms.priority);
    let timeout = settings.get_call_timeout(route_rule.as_deref(), min_timeout);
    let saved = rules.save_request(&mut request);
    let options = CallOptions::of(request.extensions());
    let limits = CallLimits {
        deadline: TimeLimit::new(&terms, timeout, wait_start, &link.context),
        attempt_timeout: options.attempt,
        idle_timeout: terms.idle,
        route_rule,
    };
    let key = destination.get_key(&request).or_else(|| get_foreign_origin(&request));
    let target = pipeline.find_target(key, &rules.shared.route(&request), now);

    let mut stages = ClientStages {
        call: PresetCall::new(template.clone(), target, &settings, limits),
        deadline_headers: DeadlineHeaders::new(&terms),
        connect_timeout: options.connect.unwrap_or(settings.connect_timeout),
        silence_timeout: settings.silence_timeout,
        buffer_limit: if terms.streaming {
            0
        } else {
            options.buffered.unwrap_or(settings.buffer_limit)
        },
        binding_key: endpoints.as_ref().and_then(|_| get_binding_key(&request).cloned()),
        saved,
        body: PhantomData,
    };
    let hedge_schedule =
        stages.call.begin_retries(&settings, &stages.saved.get_terms(), &mut link.context);
    drop(settings);
    let attempt = stages.start_first_attempt(ready_client, request, link, wait_start);
    CallFuture::new(stages, link, hedge_schedule, attempt)
}

impl<S, P, B, R> ClientStages<S, P, B, B::Saved>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol,
    B: Replayable,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    #[inline]
    fn get_preset(&self) -> &ClientPipeline<P> {
        &self.call.pipeline.layer
    }

    #[inline]
    fn new_guard(&self, link: Link, wait_start: Moment) -> Guard<R> {
        let permit = Permit::new(self.call.target.clone());
        let is_streaming = self.deadline_headers.is_streaming;
        Guard {
            admission: Admission::new(&self.call, link, wait_start),
            exchange: Exchange::new(
                permit,
                &self.get_preset().rules,
                self.saved.has_key(),
                is_streaming,
            ),
            connection: None,
            awaits_readiness: true,
            is_routed: false,
            features: None,
        }
    }

    /// Sends the request at once, unless it has to wait for something.
    #[inline]
    fn start_first_attempt(
        &mut self,
        ready_client: Option<&mut S>,
        mut request: Request<B>,
        link: Link,
        wait_start: Moment,
    ) -> Attempt<S::Future, UnsentRequest<S, B>, Guard<R>> {
        let mut guard = self.new_guard(link, wait_start);
        let tenants = RequestTenant { rules: &self.get_preset().rules, request: &request };
        guard.awaits_readiness = ready_client.is_none() && !self.call.is_breaker_open();
        let is_admitted = !guard.awaits_readiness
            && match guard.admission.advance(&self.call, &mut guard.exchange.permit, &tenants) {
                Ok(is_admitted) => is_admitted,
                Err(rejection) => return Attempt::rejected(rejection, guard),
            };
        let client = match ready_client {
            Some(client) if is_admitted && !self.get_preset().prepare.has_steps() => {
                return match self.route_request(&mut request, &mut guard) {
                    Ok(()) => Attempt::sent(self.send(client, request, &mut guard), guard),
                    Err(rejection) => Attempt::rejected(rejection, guard),
                };
            }
            Some(client) => Queued::take(client),
            None => self.call.pipeline.service(),
        };
        Attempt::queued(Box::new(Deferred::new(client, request, Moment::PAST)), guard)
    }

    /// Gives an admitted request its deadline header, its endpoint and its span.
    #[inline]
    fn route_request(&self, request: &mut Request<B>, guard: &mut Guard<R>) -> Result<(), Error> {
        let ClientPipeline { pipeline, rules, endpoints, .. } = self.get_preset();
        guard.is_routed = true;
        guard.exchange.upload = request.extensions().get().cloned();
        let link = &mut guard.admission.link;
        let time_left = guard.admission.watch.limit.expiry.at - link.context.began();
        rules.write_deadline_headers(request, &self.deadline_headers, time_left);

        if let Some(endpoints) = endpoints
            && !HopScope::of(request.extensions()).is_some_and(|scope| scope.bypasses_endpoints)
        {
            let key = self.binding_key.as_ref().map(HeaderValue::as_bytes);
            let (origin, lease) = endpoints.lease(link, &rules.shared.route(request), key)?;
            origin.address(request);
            guard.get_features().lease = Some(lease);
        }
        let context = &mut guard.admission.link.context;
        if let Some(span) =
            pipeline.observer.begin_attempt(context, |with_url| rules.describe(request, with_url))
        {
            guard.get_features().span = Some(span);
        }
        Ok(())
    }

    #[inline]
    fn send(&self, client: &mut S, mut request: Request<B>, guard: &mut Guard<R>) -> S::Future {
        let start = guard.admission.link.context.began();
        guard.connection = ConnectionWatch::start::<S::Future, B>(
            &mut request,
            start,
            self.connect_timeout,
            &self.get_preset().liveness,
            self.silence_timeout,
        );
        Observation::in_span(guard.get_span(), || guard.admission.link.call(client, request))
    }

    /// Polls the client's future, and then the body if it is to be buffered.
    #[inline]
    fn poll_client(
        &self,
        future: Pin<&mut S::Future>,
        guard: &mut Guard<R>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ClientResponse<R>, Error>> {
        let link = guard.admission.link;
        if let Some(reader) =
            guard.features.as_mut().and_then(|features| features.body_reader.as_mut())
        {
            return reader.poll(self.buffer_limit, &link, cx);
        }
        let Poll::Ready(result) = Observation::in_span(guard.get_span(), || link.poll(future, cx))
        else {
            guard.exchange.report_upload_progress(&link);
            return Poll::Pending;
        };
        if let Some(connection) = &mut guard.connection {
            connection.record_result(result.as_ref().ok());
        }
        // The peer's timer starts later but is shorter, so it may fire first.
        if reports_expiry(P::WIRE, result.as_ref()) && guard.admission.watch.is_near_expiry() {
            return Poll::Ready(Err(link.raise(guard.admission.watch.expire_now())));
        }
        let response = result.map_err(|error| {
            classify_connect_timeout(error, self.get_preset().pipeline.get_listeners())
        })?;
        if self.buffer_limit == 0 || !BodyReader::can_buffer(&response) {
            return Poll::Ready(Ok(response.map(ResponseBody::new)));
        }
        guard.get_features().body_reader.insert(BodyReader::new(response)).poll(
            self.buffer_limit,
            &link,
            cx,
        )
    }

    /// Classifies a response, and gives its body the attempt's permit and timeouts.
    #[inline]
    fn finish_with_response(
        &self,
        mut response: ClientResponse<R>,
        guard: Guard<R>,
    ) -> (ClientResponse<R>, AttemptOutcome) {
        let Guard { admission, mut exchange, mut features, .. } = guard;
        let rules = &self.get_preset().rules;
        if let Some(preparation) =
            features.as_ref().and_then(|features| features.preparation.as_ref())
        {
            preparation.check_token(&mut response);
        }
        let answer = Answer::of(&response, P::WIRE);
        let (assessment, verdict) = rules.assess_response(&self.saved, &response, &answer);
        let ending = exchange.record_head(&answer, verdict, &admission.link);

        if let Some(Features { lease, span, .. }) = features.as_deref_mut() {
            if let Some(span) = span {
                span.report_result(Ok(ResponseSummary::new(verdict, assessment.status)));
            }
            if let Some(lease) = lease.take() {
                let has_key = self.saved.has_key() || self.binding_key.is_some();
                let is_excused = has_key && describes_first_request(&answer, verdict, P::WIRE);
                lease.complete(if is_excused { Ending::Excused } else { ending }, false);
            }
        }
        let mut watch = admission.finish(&self.call, ending);
        watch.begin_body();
        response.body_mut().set_guard((exchange, watch));
        (response, AttemptOutcome { assessment, ending })
    }

    #[cold]
    fn finish_with_error(&self, mut error: Error, guard: Guard<R>) -> (Error, AttemptOutcome) {
        let Guard { admission, mut exchange, connection, features, .. } = guard;
        let ClientPipeline { pipeline, rules, .. } = self.get_preset();
        if let Some(connection) = connection {
            error = connection.finish_with_error(error, &admission.link, pipeline.get_listeners());
        }
        let mut error = admission.watch.attribute_error(error, &admission.link);
        error.examine(|error| self.saved.is_unsent(error));
        let is_unsent = !error.may_have_run();
        let mut verdict = None;
        let assessment = Assessment::from_error(&mut error, |error| {
            let assessment = rules.assess_inner_error(&self.saved, error);
            verdict = Some(assessment.verdict);
            assessment
        });
        let ending = exchange.record_error(
            &error,
            || verdict.unwrap_or(assessment.verdict),
            &admission.link,
        );

        if let Some(Features { lease, span, .. }) = features.map(|features| *features) {
            if let Some(mut span) = span {
                span.report_result(Err(&error));
            }
            if let Some(lease) = lease {
                lease.complete(ending, is_unsent);
            }
        }
        admission.finish(&self.call, ending);
        (error, AttemptOutcome { assessment, ending })
    }
}

impl<S, P, B, Saved> RetrySource for ClientStages<S, P, B, Saved> {
    #[inline]
    fn get_resources(&self) -> RetryResources<'_> {
        self.call.get_resources()
    }

    fn load_settings(&self) -> RetrySettings {
        self.call.load_settings()
    }
}

impl<S, P, B, Saved, R> AttemptStages for ClientStages<S, P, B, Saved>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol,
    B: Replayable<Saved = Saved>,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    type Request = UnsentRequest<S, B>;
    type Guard = Guard<R>;
    type Future = S::Future;
    type Response = ClientResponse<R>;
    type Output = (Result<ClientResponse<R>, Error>, AttemptOutcome);

    fn poll_send(
        &mut self,
        queued: &mut Self::Request,
        guard: &mut Guard<R>,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        if guard.awaits_readiness {
            let poll_service = |link: &Link| queued.poll_service(link, cx);
            ready!(guard.admission.poll_readiness(&self.call, &mut call.alarm, poll_service))?;
            guard.awaits_readiness = false;
        }
        let request = queued.get_request();
        if !guard.is_routed {
            ready!(guard.admission.poll(
                &self.call,
                &mut guard.exchange.permit,
                &RequestTenant { rules: &self.get_preset().rules, request },
                &mut call.alarm,
                cx
            ))?;
            self.route_request(request, guard)?;
            let prepare = &self.get_preset().prepare;
            if let Some(preparation) =
                Observation::in_span(guard.get_span(), || prepare.begin::<S, B>(request))
            {
                guard.get_features().preparation = Some(preparation);
            }
        }
        if let Some(Features { preparation: Some(preparation), span, .. }) =
            guard.features.as_deref_mut()
        {
            let poll_hooks = || guard.admission.link.run(|| preparation.poll(request, cx));
            ready!(Observation::in_span(span.as_ref(), poll_hooks))?;
        }
        let (mut client, request) = ready!(queued.poll(&mut guard.admission.link, cx))?;
        Poll::Ready(Ok(self.send(&mut client, request, guard)))
    }

    #[inline]
    fn poll_response(
        &mut self,
        future: Pin<&mut S::Future>,
        guard: &mut Guard<R>,
        _: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ClientResponse<R>, Error>> {
        let polled = self.poll_client(future, guard, cx);
        if polled.is_pending() {
            guard.exchange.permit.record_pending(&guard.admission.link);
        }
        polled
    }

    #[inline]
    fn check_timeouts(&mut self, guard: &mut Guard<R>, call: &mut CallState) -> Option<Error> {
        guard.report_endpoint();
        let Admission { link, watch, .. } = &mut guard.admission;
        let connection = guard.connection.as_mut();
        connection
            .and_then(|connection| connection.check_timeout(link, &mut call.alarm))
            .or_else(|| watch.check_pending(link, &mut call.alarm))
    }

    #[inline]
    fn finish(
        &mut self,
        result: Result<ClientResponse<R>, Error>,
        mut guard: Guard<R>,
        _: &mut CallState,
    ) -> Self::Output {
        guard.report_endpoint();
        guard.exchange.short_deadline = guard.admission.watch.get_short_deadline();
        match result {
            Ok(response) => {
                let (response, outcome) = self.finish_with_response(response, guard);
                (Ok(response), outcome)
            }
            Err(error) => {
                let (error, outcome) = self.finish_with_error(error, guard);
                (Err(error), outcome)
            }
        }
    }
}

impl<S, P, B, Saved, R> CallStages for ClientStages<S, P, B, Saved>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol,
    B: Replayable<Saved = Saved>,
    R: Body<Data = Bytes, Error: Into<BoxError> + 'static>,
{
    type CallResponse = ClientResponse<R>;

    fn get_terms(&self) -> RetryTerms {
        self.saved.get_terms()
    }

    fn is_repeatable(&self) -> bool {
        self.saved.is_repeatable()
    }

    /// Another call with the same key may have run too.
    #[inline]
    fn may_have_run_before(&self) -> bool {
        let binding = self.get_preset().endpoints.as_ref().zip(self.binding_key.as_ref());
        self.saved.follows_write()
            || binding.is_some_and(|(endpoints, key)| endpoints.is_key_bound(key.as_bytes()))
    }

    fn replay_request(&mut self, resend: Resend) -> Option<Self::Request> {
        let template = &self.call.pipeline;
        let request = template.layer.rules.replay_request(&mut self.saved, resend)?;
        Some(Box::new(Deferred::new(template.service(), request, Moment::PAST)))
    }

    fn begin_attempt(&mut self, call: &mut CallState) -> Guard<R> {
        self.new_guard(call.link, Moment::NEVER)
    }

    fn attach_history(
        &self,
        response: &mut ClientResponse<R>,
        get_history: impl FnOnce() -> Vec<crate::error::attempt::Attempt>,
    ) {
        response.extensions_mut().insert(super::Attempts(get_history()));
    }
}
