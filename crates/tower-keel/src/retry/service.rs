//! The retry layer's service: the call driver over any inner service.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::budget::Balance;
use super::latency::ReadLatencies;
use super::{Assessment, Resend, RetryLayer, RetryRules, RetrySettings, RetryTerms};
use crate::context::{Deferred, Link, Template};
use crate::driver::{
    Attempt, AttemptOutcome, AttemptStages, CallFuture, CallStages, CallState, HedgeSchedule,
    OutageWaiters, RetryResources, RetrySource,
};
use crate::error::{BoxError, Error};
use crate::registry::{DEFAULT_MAX_KEYS, Entry, State};
use crate::route::RouteTable;
use crate::rules::{Partition, Unpartitioned};
use crate::telemetry::Reporter;
use crate::time::Moment;

impl<S: Clone, P: Clone, K: Clone> Layer<S> for RetryLayer<P, K> {
    type Service = Retry<S, P, K>;

    fn layer(&self, inner: S) -> Self::Service {
        Retry { template: Template::new(self.clone(), &inner), inner }
    }
}

/// The service of a [`RetryLayer`].
pub struct Retry<S, P, K = Unpartitioned> {
    inner: S,
    template: Arc<Template<RetryLayer<P, K>, S>>,
}

opaque_debug!(Retry<S, P, K>, RetryFuture<F, S, P, K, Req, Saved, Res>);

impl<S: Clone, P, K> Clone for Retry<S, P, K> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), template: self.template.clone() }
    }
}

impl<S, P, K, Req> Service<Req> for Retry<S, P, K>
where
    S: Service<Req> + Clone,
    S::Error: Into<BoxError> + 'static,
    P: RetryRules<Req, S::Response>,
    K: Partition<Req>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = RetryFuture<S::Future, S, P, K, Req, P::Saved, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    #[inline]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let layer = &self.template.layer;
        let mut link = Link::join::<Self, S>();
        let start = link.context.began();
        if !layer.role.only_hedges {
            // Another call's attempt may be making this call.
            link.context.set_resends(0);
        }
        let key = layer.partition.key(&request).map(|key| KeyState {
            balance: layer.budget.get_balance(&key),
            history: layer.histories.get(Some(key)),
        });
        let saved = layer.rules.save(&mut request);
        let terms = layer.rules.terms(&saved);
        let mut stages = RetryStages {
            template: self.template.clone(),
            saved,
            key,
            route: None,
            always_record: false,
            request: PhantomData,
        };
        if layer.role.deposits_tokens {
            stages.get_resources().balance.deposit_tokens();
        }

        let mut hedge_schedule = HedgeSchedule::NONE;
        let shared = &layer.handle.shared;
        if terms.is_read || shared.affects_first_attempt.load(Relaxed) {
            let settings = shared.settings.load();
            let routes = &stages.get_history().state.routes;
            let route =
                routes.get(&layer.rules.route(&request), start, |_| RouteHistory::default());
            if terms.is_read {
                let deadline = link.context.deadline().moment();
                hedge_schedule =
                    HedgeSchedule::new(&settings, &terms, || &route.latencies, start, deadline);
            }
            stages.route = Some(route);
            stages.always_record = settings.always_record;
        }
        let attempt = Attempt::sent(link.call(&mut self.inner, request), ());
        RetryFuture { call: CallFuture::new(stages, link, hedge_schedule, attempt) }
    }
}

pin_project! {
    /// The future of a [`Retry`].
    pub struct RetryFuture<F, S, P, K, Req, Saved, Res> {
        #[pin]
        call: CallFuture<RetryStages<S, P, K, Req, Saved>, F, Box<Deferred<S, Req>>, (), Res>,
    }
}

impl<F, S, P, K, Req, Saved, Res, E> Future for RetryFuture<F, S, P, K, Req, Saved, Res>
where
    F: Future<Output = Result<Res, E>>,
    S: Service<Req, Response = Res, Error = E, Future = F> + Clone,
    E: Into<BoxError> + 'static,
    P: RetryRules<Req, Res, Saved = Saved>,
{
    type Output = Result<Res, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.project().call.poll(cx).map(|(result, _)| result)
    }
}

/// What a retry layer has learnt about one key.
#[derive(Debug)]
pub(super) struct KeyHistory {
    outage_waiters: OutageWaiters,
    routes: RouteTable<RouteHistory>,
}

#[derive(Debug, Default)]
struct RouteHistory {
    latencies: Mutex<ReadLatencies>,
}

impl State for KeyHistory {
    type Settings = ();

    fn max_keys((): &()) -> u32 {
        DEFAULT_MAX_KEYS
    }

    fn new(_: &Arc<()>, _: &Reporter, _: Option<&Self>) -> Self {
        Self { outage_waiters: OutageWaiters::default(), routes: RouteTable::new() }
    }

    fn update(&self, _: &Arc<()>) {}

    fn is_holding_back(&self) -> bool {
        false
    }
}

struct KeyState {
    balance: Arc<Balance>,
    history: Arc<Entry<KeyHistory>>,
}

struct RetryStages<S, P, K, Req, Saved> {
    template: Arc<Template<RetryLayer<P, K>, S>>,
    saved: Saved,
    /// `None` for a request with no key, which then takes no reference counts.
    key: Option<KeyState>,
    route: Option<Arc<RouteHistory>>,
    always_record: bool,
    request: PhantomData<fn(Req)>,
}

impl<S, P, K, Req, Saved> RetryStages<S, P, K, Req, Saved> {
    #[inline]
    fn get_history(&self) -> &Entry<KeyHistory> {
        self.key.as_ref().map_or(&self.template.layer.histories.unkeyed, |key| &key.history)
    }
}

impl<S, P, K, Req, Saved> RetrySource for RetryStages<S, P, K, Req, Saved> {
    #[inline]
    fn get_resources(&self) -> RetryResources<'_> {
        let layer = &self.template.layer;
        RetryResources {
            balance: self.key.as_ref().map_or(layer.budget.get_unkeyed(), |key| &key.balance),
            outage_waiters: &self.get_history().state.outage_waiters,
            policies: None,
            read_latencies: self.route.as_ref().map(|route| &route.latencies),
            schedule: layer.schedule.as_deref(),

            stats: &layer.handle.shared.stats,
            listeners: &layer.handle.listeners,
            key: self.get_history().reporter.key(),
            always_record: self.always_record,
            only_hedges: layer.role.only_hedges,
        }
    }

    fn load_settings(&self) -> RetrySettings {
        self.template.layer.handle.settings()
    }
}

impl<S, P, K, Req, Saved> AttemptStages for RetryStages<S, P, K, Req, Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static>,
    P: RetryRules<Req, S::Response, Saved = Saved>,
{
    type Request = Box<Deferred<S, Req>>;
    type Guard = ();
    type Future = S::Future;
    type Response = S::Response;
    type Output = (Result<S::Response, Error>, AttemptOutcome);

    fn poll_send(
        &mut self,
        request: &mut Self::Request,
        (): &mut (),
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        let (mut service, request) = ready!(request.poll(&mut call.link, cx))?;
        Poll::Ready(Ok(call.link.call(&mut service, request)))
    }

    #[inline]
    fn poll_response(
        &mut self,
        future: Pin<&mut S::Future>,
        (): &mut (),
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        call.link.poll(future, cx)
    }

    #[inline]
    fn finish(
        &mut self,
        mut result: Result<S::Response, Error>,
        (): (),
        _: &mut CallState,
    ) -> Self::Output {
        let rules = &self.template.layer.rules;
        let assessment = match &mut result {
            Ok(response) => rules.assess(&self.saved, response),
            Err(error) => {
                error.examine(|error| rules.is_unsent(&self.saved, error));
                Assessment::from_error(error, |error| rules.assess_error(&self.saved, error))
            }
        };
        (result, AttemptOutcome::from_assessment(assessment))
    }
}

impl<S, P, K, Req, Saved> CallStages for RetryStages<S, P, K, Req, Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: RetryRules<Req, S::Response, Saved = Saved>,
{
    type CallResponse = S::Response;

    fn get_terms(&self) -> RetryTerms {
        self.template.layer.rules.terms(&self.saved)
    }

    fn is_repeatable(&self) -> bool {
        self.template.layer.rules.is_repeatable(&self.saved)
    }

    #[inline]
    fn may_have_run_before(&self) -> bool {
        self.template.layer.rules.may_have_run_before(&self.saved)
    }

    fn replay_request(&mut self, resend: Resend) -> Option<Self::Request> {
        let request = self.template.layer.rules.replay(&mut self.saved, resend)?;
        Some(Box::new(Deferred::new(self.template.service(), request, Moment::PAST)))
    }

    fn begin_attempt(&mut self, _: &mut CallState) {}

    fn attach_history(
        &self,
        response: &mut S::Response,
        get_history: impl FnOnce() -> Vec<super::Attempt>,
    ) {
        self.template.layer.rules.record(response, get_history);
    }
}
