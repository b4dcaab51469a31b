//! The service of every gate: the attempt driver with admission and no timeouts.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tower_service::Service;

use super::layer::TakeService;
use super::permit::Stage;
use super::{Decision, Gate, GateLayer, GateRules, Labels, Permit};
use crate::context::{Deferred, Link};
use crate::driver::{Attempt, AttemptFuture, AttemptStages, CallState, QueueWait};
use crate::error::{BoxError, Error, ErrorKind};
use crate::registry::Entry;
use crate::route::Route;
use crate::rules::{Partition, Plain, Unpartitioned};
use crate::telemetry::Event;
use crate::time::{Moment, Timer};

/// The polling interval of a gate that reports "not ready". It stores no wakers.
const READINESS_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The service of a [`GateLayer`].
pub struct Gated<S, G: Gate, P = Plain, K = Unpartitioned, Q = <G as Gate>::Queue> {
    inner: S,
    layer: Arc<GateLayer<G, P, K, Q>>,
    /// Set when the inner service was not polled ready, so the next call must be rejected.
    forced_rejection: Option<ErrorKind>,
    readiness_timer: Timer,
}

impl<S, G: Gate, P, K, Q> Gated<S, G, P, K, Q> {
    pub(super) fn new(inner: S, layer: Arc<GateLayer<G, P, K, Q>>) -> Self {
        Self { inner, layer, forced_rejection: None, readiness_timer: Timer::default() }
    }
}

impl<S: Clone, G: Gate, P, K, Q> Clone for Gated<S, G, P, K, Q> {
    fn clone(&self) -> Self {
        Self::new(self.inner.clone(), self.layer.clone())
    }
}

impl<S, G, P, K, Q, Req> Service<Req> for Gated<S, G, P, K, Q>
where
    S: Service<Req>,
    S::Error: Into<BoxError> + 'static,
    G: Gate,
    P: GateRules<G, Req, S::Response> + Clone,
    K: Partition<Req>,
    Q: TakeService<S>,
{
    type Response = P::Response;
    type Error = Error;
    type Future = AttemptFuture<
        GateStages<S, G, P, Req>,
        S::Future,
        Box<Deferred<S, Req>>,
        GateGuard<G, P, P::Call>,
    >;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let GateLayer { partition, states, unready_when_refusing, .. } = &*self.layer;
        loop {
            self.forced_rejection =
                if partition.has_keys() { None } else { states.unkeyed.state.refuses_all() };
            match self.forced_rejection {
                None => return self.inner.poll_ready(cx).map_err(Error::other),
                Some(_) if !unready_when_refusing => return Poll::Ready(Ok(())),
                Some(_) => ready!(
                    self.readiness_timer.poll_until(Moment::now() + READINESS_POLL_INTERVAL, cx)
                ),
            }
        }
    }

    #[inline(always)]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        let GateLayer { rules, partition, states, .. } = &*self.layer;
        let entry = states.get(partition.key(&request));
        let labels =
            RequestLabels::<P, Req, G, S::Response> { rules, request: &request, of: PhantomData };
        let pass =
            match (entry.state.admit(&mut link.context, &labels), self.forced_rejection.take()) {
                (Decision::Admit(pass), None) => pass,
                (decision, forced_rejection) => {
                    let attempt =
                        self.queue_or_reject(request, entry, decision, forced_rejection, link);
                    return AttemptFuture::new(GateStages(PhantomData), link, attempt);
                }
            };
        // Created before the call, so that a panic in it releases the pass.
        let permit = Permit { entry, pass, stage: Stage::Running };
        let guard = GateGuard { call: Some(rules.begin(&mut request, permit)), waiting: None };
        let future = link.call(&mut self.inner, request);
        AttemptFuture::new(GateStages(PhantomData), link, Attempt::sent(future, guard))
    }
}

type GateAttempt<F, S, G, P, Req, Call> = Attempt<F, Box<Deferred<S, Req>>, GateGuard<G, P, Call>>;

impl<S, G: Gate, P: Clone, K, Q: TakeService<S>> Gated<S, G, P, K, Q> {
    #[cold]
    fn queue_or_reject<Req, Call>(
        &mut self,
        request: Req,
        entry: Arc<Entry<G>>,
        decision: Decision<G::Pass>,
        forced_rejection: Option<ErrorKind>,
        mut link: Link,
    ) -> GateAttempt<S::Future, S, G, P, Req, Call>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
    {
        let reject = |error, entry| {
            Attempt::rejected(
                report_rejection(error, entry),
                GateGuard { call: None, waiting: None },
            )
        };
        let (pass, due) = match decision.into_result() {
            Ok(admitted) => admitted,
            Err(error) => return reject(error, &entry),
        };
        let permit = Permit { entry: entry.clone(), pass, stage: Stage::Waiting };
        if let Some(kind) = forced_rejection {
            return reject(Error::not_started(kind), &entry);
        }
        let wait = due.map(|due| QueueWait::new(link.context.began(), due, &entry.reporter));
        let waiting = Box::new(Waiting { permit, rules: self.layer.rules.clone(), wait });
        let request = Box::new(Deferred::new(Q::take(&mut self.inner), request, Moment::PAST));
        Attempt::queued(request, GateGuard { call: None, waiting: Some(waiting) })
    }
}

struct RequestLabels<'a, P, Req, G, Res> {
    rules: &'a P,
    request: &'a Req,
    of: PhantomData<(G, Res)>,
}

impl<P: GateRules<G, Req, Res>, Req, G: Gate, Res> Labels for RequestLabels<'_, P, Req, G, Res> {
    fn route(&self) -> Route<'_> {
        self.rules.route(self.request)
    }

    fn tenant(&self) -> Option<String> {
        self.rules.tenant(self.request)
    }
}

fn report_rejection<G>(error: Error, entry: &Entry<G>) -> Error {
    entry.reporter.emit(|| Event::Refused { kind: error.kind() });
    error
}

opaque_debug!(Gated<S, G: Gate, P, K, Q>, GateStages<S, G, P, Req>, GateGuard<G: Gate, P, Call>);

pub struct GateStages<S, G, P, Req>(PhantomData<fn(S, G, P, Req)>);

/// Holds the permit: in `waiting` before the request is sent, and in `call` afterwards.
pub struct GateGuard<G: Gate, P, Call> {
    call: Option<Call>,
    waiting: Option<Box<Waiting<G, P>>>,
}

struct Waiting<G: Gate, P> {
    permit: Permit<G>,
    rules: P,
    /// `None` once the gate has admitted the call, which then waits for the inner service.
    wait: Option<QueueWait>,
}

impl<S, G, P, Req> AttemptStages for GateStages<S, G, P, Req>
where
    S: Service<Req, Error: Into<BoxError> + 'static>,
    G: Gate,
    P: GateRules<G, Req, S::Response>,
{
    type Request = Box<Deferred<S, Req>>;
    type Guard = GateGuard<G, P, P::Call>;
    type Future = S::Future;
    type Response = S::Response;
    type Output = Result<P::Response, Error>;

    fn poll_send(
        &mut self,
        request: &mut Self::Request,
        guard: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        const QUEUED: &str = "a queued call has its permit in `waiting`";
        let waiting = guard.waiting.as_mut().expect(QUEUED);
        if let Some(wait) = &mut waiting.wait {
            let Permit { entry, pass, .. } = &mut waiting.permit;
            let Poll::Ready(result) = entry.state.poll_turn(pass, &mut wait.due, cx) else {
                wait.set_alarm(&mut call.alarm, cx.waker());
                return Poll::Pending;
            };
            result.map_err(|error| report_rejection(error, entry))?;
            wait.report_admission();
            waiting.wait = None;
        }
        let (mut service, mut request) = ready!(request.poll(&mut call.link, cx))?;
        let Waiting { mut permit, rules, .. } = *guard.waiting.take().expect(QUEUED);
        permit.stage = Stage::Running;
        guard.call = Some(rules.begin(&mut request, permit));
        Poll::Ready(Ok(call.link.call(&mut service, request)))
    }

    #[inline]
    fn poll_response(
        &mut self,
        future: Pin<&mut S::Future>,
        guard: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        let polled = call.link.poll(future, cx);
        if polled.is_pending()
            && let Some(sent) = &mut guard.call
        {
            P::suspended(sent, &call.link);
        }
        polled
    }

    #[inline]
    fn finish(
        &mut self,
        result: Result<S::Response, Error>,
        guard: Self::Guard,
        call: &mut CallState,
    ) -> Self::Output {
        match result {
            Ok(response) => {
                Ok(P::respond(guard.call.expect("the request was sent"), response, &call.link))
            }
            Err(error) => {
                if let Some(sent) = guard.call {
                    P::fail(sent, &error, &call.link);
                }
                Err(error)
            }
        }
    }
}
