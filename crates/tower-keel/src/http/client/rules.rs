//! The rules of HTTP and gRPC clients, as a user sets them.

use std::marker::PhantomData;
use std::sync::Arc;

use crate::Error;
use crate::endpoints::Endpoints;
use crate::fault::FaultRules;
use crate::gate::Ending;
use crate::observe::{Facts, ObserveRules, ResponseSummary};
use crate::pipeline::Pipeline;
use crate::route::Route;
use crate::rules::Key;
use crate::verdict::Verdict;
use http::header::CONTENT_TYPE;
use http::{HeaderName, Request, Response};
use http_body::Body;

use super::Origin;
use super::cause::Fault;
use super::destination::origin;
use super::recent_redirects::RecentRedirects;
use super::redirect::{HopScope, Redirect};
use crate::http::body::ResponseBody;
use crate::http::headers::advice::RetryHeaders;
use crate::http::labels::{self, Head, Rule};
use crate::http::replay::ReplayBudget;
use crate::http::verdict::{Answer, ClassifyContext, merge_retry_hint};
use crate::http::{Wire, facts, headers};

/// The rules of an HTTP client. Each layer's `::http()` uses the default; pass others to `::new`.
///
/// | Class | Default |
/// |---|---|
/// | Transient | connection faults, attempt timeouts, 408, 421, 425, and 5xx other than the permanent ones |
/// | Permanent (`Lasting`) | 501, 505, 506, 508, 510, 511, and a TLS handshake that is rejected |
/// | Throttled | 429, and a 403 for an exhausted quota |
/// | Safe to repeat | idempotent methods, keyed or marked requests, and any that was never sent |
/// | Deadline header | `x-envoy-expected-rq-timeout-ms` |
pub type Http = ClientRules<HttpProtocol>;

/// The rules of a gRPC client. Each layer's `::grpc()` uses the default; pass others to `::new`.
///
/// | Class | Default |
/// |---|---|
/// | Transient | connection faults, attempt timeouts and `UNAVAILABLE` |
/// | Counted by the breaker, and not retried | `UNKNOWN`, `DEADLINE_EXCEEDED`, `INTERNAL`, `DATA_LOSS` |
/// | Throttled | `RESOURCE_EXHAUSTED` with a time to wait |
/// | Safe to repeat | calls marked as idempotent or keyed, and any that was never sent |
pub type Grpc = ClientRules<GrpcProtocol>;

/// The protocol of [`ClientRules`].
pub trait Protocol {
    /// The wire protocol.
    const WIRE: Wire;
}

/// Marks [`Http`].
#[derive(Clone, Debug)]
pub enum HttpProtocol {}

/// Marks [`Grpc`].
#[derive(Clone, Debug)]
pub enum GrpcProtocol {}

impl Protocol for HttpProtocol {
    const WIRE: Wire = Wire::Http;
}

impl Protocol for GrpcProtocol {
    const WIRE: Wire = Wire::Grpc;
}

/// What [`Http`] and [`Grpc`] have in common. Clones share the memory budget for recorded request
/// bodies.
#[must_use]
pub struct ClientRules<P> {
    pub(super) shared: Arc<Shared>,
    protocol: PhantomData<fn(P)>,
}

opaque_debug!(ClientRules<P>);

type Judge = dyn Fn(&Answer<'_>, Verdict) -> Verdict + Send + Sync;

#[derive(Clone)]
pub(super) struct Shared {
    judges: Vec<Arc<Judge>>,
    /// The preset whose settings list further transient statuses.
    pipeline: Option<Arc<Pipeline>>,
    route: Option<Rule<Option<String>>>,
    tenant: Option<Rule<String>>,

    pub(super) budget: ReplayBudget,
    pub(super) deadline_header: Option<HeaderName>,
    pub(super) redirects: Arc<RecentRedirects>,
    endpoints: Option<Endpoints<Origin>>,
    keeps_addressed_uri: bool,
}

impl<P> ClientRules<P> {
    /// Adds a classifier for each response or error. `judge` receives the verdict so far, and
    /// returns the one to use. The server's retry delay is added, unless the verdict has its own.
    ///
    /// A preset calls `judge` once for each attempt's response or error, and may call it again if a
    /// successful response's body ends with an error, trailers or a gRPC status. Each single layer
    /// calls it separately, so it should be quick and have no side effects.
    ///
    /// ```
    /// # use tower_keel::verdict::Verdict;
    /// # use tower_keel::http::Http;
    /// let rules = Http::default().judge(|answer, ours| match answer.header("x-error-code") {
    ///     Some("lock_timeout") => Verdict::TRANSIENT.not_run(),
    ///     _ => ours,
    /// });
    /// ```
    pub fn judge(
        self,
        judge: impl Fn(&Answer<'_>, Verdict) -> Verdict + Send + Sync + 'static,
    ) -> Self {
        self.change(|shared| shared.judges.push(Arc::new(judge)))
    }

    /// Names the routes, each of which has its own breaker, adaptive limit and rate limit. `None`
    /// leaves a request with its method and its path without identifiers.
    pub fn route_by(
        self,
        name: impl Fn(Head<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        self.change(|shared| shared.route = Some(Rule::new(name)))
    }

    /// Names each request's tenant. Under an adaptive limit, tenants get equal shares of the time
    /// that permits are held.
    pub fn fair_by(self, tenant: impl Fn(Head<'_>) -> String + Send + Sync + 'static) -> Self {
        self.change(|shared| shared.tenant = Some(Rule::new(tenant)))
    }

    pub(super) fn get_tenant<B>(&self, request: &Request<B>) -> Option<String> {
        self.shared.tenant.as_ref().map(|tenant| tenant.apply(request))
    }

    pub(crate) fn with_pipeline(self, pipeline: &Arc<Pipeline>) -> Self {
        self.change(|shared| shared.pipeline = Some(pipeline.clone()))
    }

    /// Sets the maximum number of bytes of one streaming request body that are kept for a retry.
    /// Default 2 MiB.
    pub fn replay_limit(self, bytes: usize) -> Self {
        self.change(|shared| shared.budget = ReplayBudget::new(bytes, shared.budget.total()))
    }

    /// Sets the maximum number of bytes that are kept for all requests together. Past it, a body is
    /// sent once, unless it is under 16 KiB. Default 64 MiB, or the limit for one if that is
    /// larger.
    pub fn replay_total(self, bytes: usize) -> Self {
        self.change(|shared| shared.budget = ReplayBudget::new(shared.budget.body_limit(), bytes))
    }

    /// Names the replicas, so that a redirect to one of them does not count as leaving the origin.
    pub(crate) fn with_endpoints(self, endpoints: &Endpoints<Origin>) -> Self {
        self.change(|shared| shared.endpoints = Some(endpoints.clone()))
    }

    /// Has retry keep the URI that the caller addressed with each attempt. A token for that origin is
    /// then also sent to the replica that an [`EndpointsLayer`](super::EndpointsLayer) selects.
    pub(crate) fn keep_addressed_uri(self) -> Self {
        self.change(|shared| shared.keeps_addressed_uri = true)
    }

    fn change(mut self, change: impl FnOnce(&mut Shared)) -> Self {
        change(Arc::make_mut(&mut self.shared));
        self
    }
}

impl<P: Protocol, R: Body> FaultRules<Response<R>> for ClientRules<P> {
    type Response = Response<ResponseBody<R>>;

    fn wrap_response(response: Response<R>) -> Self::Response {
        ResponseBody::wrap(response, None)
    }

    fn create_response(status: u16) -> Option<Self::Response> {
        let response = match P::WIRE {
            Wire::Http => Response::builder().status(status),
            Wire::Grpc => Response::builder()
                .header(headers::GRPC_STATUS, status)
                .header(CONTENT_TYPE, "application/grpc"),
        };
        response.body(ResponseBody::default()).ok()
    }
}

impl<P: Protocol, B, R> ObserveRules<Request<B>, Response<R>> for ClientRules<P> {
    fn facts<'r>(&self, request: &'r Request<B>, with_url: bool) -> Facts<'r> {
        self.describe(request, with_url)
    }

    #[inline]
    fn summarize_response(&self, response: &Response<R>) -> ResponseSummary {
        let answer = Answer::of(response, P::WIRE);
        ResponseSummary::new(
            self.shared.verdict(&answer, ClassifyContext::plain(P::WIRE)),
            answer.number(P::WIRE),
        )
    }
}

impl<P: Protocol> ClientRules<P> {
    pub(super) fn describe<'r, B>(&self, request: &'r Request<B>, with_url: bool) -> Facts<'r> {
        facts::of(request, P::WIRE, self.shared.route.as_ref(), None, with_url)
    }
}

impl Http {
    /// Names the header that tells the server how many milliseconds are left, or sends none.
    pub fn deadline_header(self, name: Option<HeaderName>) -> Self {
        self.change(|shared| shared.deadline_header = name)
    }
}

impl<P> Default for ClientRules<P> {
    fn default() -> Self {
        let shared = Shared {
            judges: Vec::new(),
            pipeline: None,
            route: None,
            tenant: None,

            budget: ReplayBudget::default(),
            deadline_header: Some(headers::EXPECTED_TIMEOUT),
            redirects: Arc::default(),
            endpoints: None,
            keeps_addressed_uri: false,
        };
        Self { shared: Arc::new(shared), protocol: PhantomData }
    }
}

impl<P> Clone for ClientRules<P> {
    fn clone(&self) -> Self {
        Self { shared: self.shared.clone(), protocol: PhantomData }
    }
}

impl Shared {
    #[inline]
    pub(super) fn verdict(
        &self,
        answer: &Answer<'_>,
        classify_context: ClassifyContext,
    ) -> Verdict {
        let is_listed = |number| {
            self.pipeline.as_ref().is_some_and(|pipeline| {
                pipeline.settings.load().transient_statuses.contains(&number)
            })
        };
        let default_verdict = answer.verdict(classify_context, is_listed);
        self.judges.iter().fold(default_verdict, |previous, judge| match judge(answer, previous) {
            changed if changed != previous && changed.may_change() => {
                let mut server_hint = RetryHeaders::parse(answer.fields()).advice();
                // A classifier that received the server's `stop` and cleared it overrides it.
                server_hint.stop &= !previous.advice().stop;
                merge_retry_hint(changed, server_hint)
            }
            verdict => verdict,
        })
    }

    #[inline]
    pub(super) fn route<'r, B>(&self, request: &'r Request<B>) -> Route<'r> {
        labels::route(request, self.route.as_ref(), None)
    }

    #[inline]
    pub(super) fn resolve_redirect<R>(
        &self,
        head: &Request<()>,
        response: &Response<R>,
    ) -> Option<Redirect> {
        Redirect::resolve(head, response.status(), response.headers(), |uri| {
            let mut replicas = self.endpoints.iter().flat_map(Endpoints::snapshot);
            replicas.any(|replica| origin(uri) == Some(Key::new(replica.name)))
        })
    }

    /// The scope that `request` carries, or that of a recent redirect to its URI.
    #[inline]
    pub(super) fn find_hop_scope<B>(&self, request: &Request<B>) -> Option<HopScope> {
        let scope = HopScope::of(request.extensions()).cloned();
        scope.or_else(|| self.redirects.find_scope(request.method(), request.uri()))
    }

    /// Puts the scope in the extensions of `request`, for the layers inside.
    #[inline]
    pub(super) fn attach_hop_scope<B>(&self, request: &mut Request<B>) {
        if let Some(scope) = self.find_hop_scope(request) {
            request.extensions_mut().insert(scope);
        } else if self.keeps_addressed_uri {
            let scope = HopScope::new(request.uri().clone());
            request.extensions_mut().insert(scope);
        }
    }

    #[inline]
    pub(super) fn has_judges(&self) -> bool {
        !self.judges.is_empty()
    }
}

/// How `error` ends an attempt. `get_verdict` is called for an error of the inner service.
pub(super) fn classify_error_ending(
    error: &Error,
    get_verdict: impl FnOnce() -> Verdict,
) -> Ending {
    match (Ending::of(error, |_| get_verdict()), Fault::of(error)) {
        // One routine GOAWAY fails many calls at once.
        (Ending::Answered(_), fault) if fault.is_closing() => Ending::Excused,
        (Ending::Answered(Verdict::Transient(_)), Fault::Connect) => Ending::Unreachable,
        (ending, _) => ending,
    }
}
