//! A server's implementations of the timeout, gate and observer rules.

use crate::context::Link;
use crate::gate::{Gate, GateRules, Permit};
use crate::observe::{Facts, ObserveRules, ResponseSummary};
use crate::route::Route;
use crate::timeout::{Terms, TimeoutRules, Watch};
use crate::{Error, Priority};
use http::{HeaderName, Request, Response};
use http_body::Body;

use super::serving::{Serving, classify_response};
use crate::http::body::ResponseBody;
use crate::http::labels::{self, Head, Rule};
use crate::http::{Wire, facts, headers};

/// The rules of a server. Each layer's `::server()` uses the default; pass others to `::new`.
///
/// The caller's deadline is the shortest of `grpc-timeout`, `x-envoy-expected-rq-timeout-ms` and a
/// header of your choice. It can only shorten the server's own limit.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Server {
    deadline_header: Option<HeaderName>,
    ignores_deadlines: bool,

    route: Option<Rule<Option<String>>>,
    priority: Option<Rule<Priority>>,
    trusts_priority: bool,
    tenant: Option<Rule<String>>,
}

impl Server {
    /// Names one more header that gives the milliseconds that the caller will wait.
    pub fn deadline_header(self, deadline_header: Option<HeaderName>) -> Self {
        Self { deadline_header, ..self }
    }

    /// Removes callers' deadline headers unread, for a server whose callers are not its own.
    pub fn ignore_deadline_headers(self) -> Self {
        Self { ignores_deadlines: true, ..self }
    }

    /// Names the routes, each of which has its own adaptive limit. `None` leaves a request with
    /// axum's matched path, or else its method and its path without identifiers.
    pub fn route_by(
        self,
        name: impl Fn(Head<'_>) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self { route: Some(Rule::new(name)), ..self }
    }

    /// Sets each request's priority. The timeout layer calls `rank`, for the layers inside it.
    pub fn priority(self, rank: impl Fn(Head<'_>) -> Priority + Send + Sync + 'static) -> Self {
        Self { priority: Some(Rule::new(rank)), ..self }
    }

    /// Takes a request's priority from its `Call-Priority` header if it has one, which is otherwise
    /// removed unread. Use it only where every caller is trusted.
    pub fn trust_priority_header(self) -> Self {
        Self { trusts_priority: true, ..self }
    }

    /// Names each request's tenant. Under an adaptive limit, tenants get equal shares of the time
    /// that permits are held.
    pub fn fair_by(self, tenant: impl Fn(Head<'_>) -> String + Send + Sync + 'static) -> Self {
        Self { tenant: Some(Rule::new(tenant)), ..self }
    }
}

impl Server {
    /// Reads the caller's deadline and priority, and removes the headers that are not trusted.
    #[inline]
    pub(super) fn fill_terms<B>(&self, request: &mut Request<B>, terms: &mut Terms) {
        if !self.trusts_priority
            && headers::find_uncommon_header(request.headers(), &labels::PRIORITY).is_some()
        {
            // A handler may forward the request to a server that does trust it.
            request.headers_mut().remove(labels::PRIORITY);
        }
        let sent = self.trusts_priority.then(|| request.headers().get(labels::PRIORITY)).flatten();
        let ranked = || self.priority.as_ref().map(|rank| rank.apply(request));
        terms.priority =
            sent.and_then(labels::read_priority).or_else(ranked).unwrap_or(terms.priority);
        if self.ignores_deadlines {
            // A handler may forward the request, and a client would then read them.
            let names = [headers::GRPC_TIMEOUT, headers::EXPECTED_TIMEOUT];
            for name in names.iter().chain(&self.deadline_header) {
                request.headers_mut().remove(name);
            }
        } else if request.extensions().get::<OutlivesCaller>().is_none() {
            let sent = request.headers();
            let times = [
                headers::grpc_timeout(sent),
                headers::timeout_ms(sent, &headers::EXPECTED_TIMEOUT),
                self.deadline_header.as_ref().and_then(|name| headers::timeout_ms(sent, name)),
            ];
            for timeout in times.into_iter().flatten() {
                terms.end_within(timeout);
            }
        }
    }

    #[inline]
    pub(super) fn get_route<'r, B>(&self, request: &'r Request<B>) -> Route<'r> {
        labels::route(request, self.route.as_ref(), labels::matched_pattern(request))
    }

    pub(super) fn get_tenant<B>(&self, request: &Request<B>) -> Option<String> {
        self.tenant.as_ref().map(|tenant| tenant.apply(request))
    }

    pub(super) fn describe<'r, B>(&self, request: &'r Request<B>, with_url: bool) -> Facts<'r> {
        let wire = Wire::of(request.headers());
        let pattern = labels::matched_pattern(request);
        let mut facts = facts::of(request, wire, self.route.as_ref(), pattern, with_url);
        facts.is_server = true;
        facts.scheme = Some(facts::get_server_scheme(request));
        facts
    }
}

/// A request extension that tells a server's timeout inside to ignore the caller's deadline,
/// because the handler must continue if its caller disconnects.
#[derive(Clone, Copy, Debug)]
pub struct OutlivesCaller;

impl<B, R> TimeoutRules<Request<B>, Response<R>> for Server {
    type Response = Response<R>;

    const SERVER: bool = true;

    #[inline]
    fn read_terms(&self, request: &mut Request<B>, terms: &mut Terms) {
        self.fill_terms(request, terms);
    }

    #[inline]
    fn respond(response: Response<R>, _: Watch) -> Response<R> {
        response
    }
}

impl<G, B, R> GateRules<G, Request<B>, Response<R>> for Server
where
    G: Gate<Pass: Send + Sync> + Send + Sync + 'static,
    R: Body,
{
    type Call = Serving<Permit<G>>;
    type Response = Response<ResponseBody<R, Self::Call>>;

    #[inline]
    fn route<'r>(&self, request: &'r Request<B>) -> Route<'r> {
        self.get_route(request)
    }

    fn tenant(&self, request: &Request<B>) -> Option<String> {
        self.get_tenant(request)
    }

    #[inline]
    fn suspended(call: &mut Self::Call, link: &Link) {
        call.get_permit().suspended(link);
    }

    #[inline]
    fn begin(&self, request: &mut Request<B>, permit: Permit<G>) -> Self::Call {
        Serving::new(request, permit)
    }

    #[inline]
    fn respond(call: Self::Call, response: Response<R>, link: &Link) -> Self::Response {
        call.finish_with_response(response, link).0
    }

    fn fail(call: Self::Call, error: &Error, link: &Link) {
        call.finish_with_error(error, link);
    }
}

impl<B, R> ObserveRules<Request<B>, Response<R>> for Server {
    fn facts<'r>(&self, request: &'r Request<B>, with_url: bool) -> Facts<'r> {
        self.describe(request, with_url)
    }

    #[inline]
    fn summarize_response(&self, response: &Response<R>) -> ResponseSummary {
        classify_response(response).0
    }
}
