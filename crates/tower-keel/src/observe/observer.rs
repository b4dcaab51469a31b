//! Records each call for `health()`, the listeners and spans.

use std::sync::Arc;

use hashbrown::HashSet;
use parking_lot::RwLock;

use super::health::{Health, HealthSample, HealthTracker, classify_error};
use super::{Facts, Outcome, Protocol};
use crate::code;
use crate::context::CallContext;
use crate::error::{Error, ErrorKind, Limit};
use crate::telemetry::{Event, Listeners};
use crate::time::Moment;
use crate::verdict::Verdict;

/// The maximum number of routes that telemetry names, which bounds the cardinality of metrics.
const MAX_ROUTE_COUNT: usize = 256;
/// The longest route name, in bytes.
const MAX_ROUTE_LENGTH: usize = 256;
/// The name of every route beyond those bounds.
const OTHER_ROUTES: &str = "_OTHER";

/// The telemetry of one preset or observing layer. Clones share its state.
#[derive(Clone, Debug, Default)]
pub(crate) struct Observer {
    /// One word, so that an error can carry it cheaply.
    name: Option<Arc<String>>,
    pub(crate) has_spans: bool,
    pub(crate) has_span_urls: bool,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    health: HealthTracker,
    route_names: RouteNames,
    listeners: Listeners,
}

/// The classification of a response, as telemetry reads it.
#[derive(Clone, Copy, Debug)]
pub struct ResponseSummary {
    /// The response's verdict.
    pub verdict: Verdict,
    /// Its HTTP status or gRPC code.
    pub status: Option<u16>,
    /// Whether a server's own layer rejected the request, which [`Health`] does not count.
    pub is_rejection: bool,
}

impl ResponseSummary {
    /// The summary of a response that is not a server's own rejection.
    #[inline]
    pub fn new(verdict: Verdict, status: Option<u16>) -> Self {
        Self { verdict, status, is_rejection: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scope {
    Call,
    Attempt,
}

/// One call or attempt in progress. Dropping it reports a cancellation.
#[derive(Debug)]
pub(crate) struct Observation {
    start: Moment,
    /// Present if the health tracker sampled the call.
    sampled: Option<Arc<Shared>>,
    /// Present only for a listener or a span.
    detail: Option<Box<Detail>>,
}

#[derive(Debug)]
struct Detail {
    shared: Arc<Shared>,
    scope: Scope,
    route: Option<Arc<str>>,
    /// Whether the caller chose `route`, so that it is registered only if the server implements it.
    is_route_unverified: bool,
    protocol: Protocol,
    deadline: Moment,
    #[cfg(feature = "tracing")]
    span: Option<super::span::CallSpan>,
}

impl Observer {
    pub(crate) fn set_name(&mut self, name: String) {
        self.shared.listeners.set_name(&name);
        self.name = Some(Arc::new(name));
    }

    pub(crate) fn get_name(&self) -> &str {
        self.name.as_deref().map_or("default", String::as_str)
    }

    pub(crate) fn get_listeners(&self) -> &Listeners {
        &self.shared.listeners
    }

    pub(crate) fn get_health(&self) -> Health {
        self.shared.health.get_health(Moment::now())
    }

    /// `get_facts` is called only for a listener or a span, with whether the URL is needed.
    #[inline]
    pub(crate) fn begin_call<'r>(
        &self,
        context: &mut CallContext,
        get_facts: impl FnOnce(bool) -> Facts<'r>,
    ) -> Observation {
        let start = context.began();
        let is_detailed = self.has_spans || self.shared.listeners.any();
        Observation {
            start,
            sampled: self.shared.health.record_start(start).then(|| self.shared.clone()),
            detail: is_detailed
                .then(|| self.describe(get_facts(self.has_span_urls), Scope::Call, context)),
        }
    }

    /// Opens an attempt's span, if spans are enabled.
    #[inline]
    pub(crate) fn begin_attempt<'r>(
        &self,
        context: &mut CallContext,
        get_facts: impl FnOnce(bool) -> Facts<'r>,
    ) -> Option<Observation> {
        self.has_spans.then(|| Observation {
            start: context.began(),
            sampled: None,
            detail: Some(self.describe(get_facts(self.has_span_urls), Scope::Attempt, context)),
        })
    }

    /// Records the result of a call, and puts the preset's name on its error.
    #[inline]
    pub(crate) fn finish_call(
        &self,
        observation: &mut Observation,
        mut result: Result<ResponseSummary, &mut Error>,
    ) {
        let sample = match &mut result {
            Ok(ResponseSummary { verdict: Verdict::Transient(_), is_rejection, .. }) => {
                if *is_rejection {
                    HealthSample::Inconclusive
                } else {
                    HealthSample::Failure
                }
            }
            Ok(_) => HealthSample::Success,
            Err(error) => {
                error.0.dependency = error.0.dependency.take().or_else(|| self.name.clone());
                classify_error(error)
            }
        };
        let is_sampled = observation.sampled.is_some();
        self.shared.health.record_sample(sample, is_sampled, observation.start, Moment::now);
        observation.report_result(result.map_err(|error| &*error));
    }

    fn describe(&self, facts: Facts<'_>, scope: Scope, context: &CallContext) -> Box<Detail> {
        let is_route_unverified = facts.is_server && facts.protocol == Protocol::Grpc;
        let route = facts.route.as_deref().map(|route| {
            if is_route_unverified && route.len() <= MAX_ROUTE_LENGTH {
                route.into()
            } else {
                self.shared.route_names.register(route)
            }
        });
        Box::new(Detail {
            #[cfg(feature = "tracing")]
            span: self.has_spans.then(|| {
                let resends = if scope == Scope::Attempt { context.resends() } else { 0 };
                super::span::CallSpan::new(
                    &facts,
                    route.as_deref(),
                    scope,
                    self.get_name(),
                    resends,
                )
            }),
            shared: self.shared.clone(),
            scope,
            route,
            is_route_unverified,
            protocol: facts.protocol,
            deadline: context.deadline().moment(),
        })
    }
}

impl Observation {
    /// Runs `work` inside the span, if there is one.
    #[inline]
    pub(crate) fn in_span<T>(observation: Option<&Self>, work: impl FnOnce() -> T) -> T {
        let _detail = observation.and_then(|observation| observation.detail.as_deref());
        #[cfg(feature = "tracing")]
        let _entered = _detail.and_then(|detail| Some(detail.span.as_ref()?.span.enter()));
        work()
    }

    /// Reports `result` to the listeners, and closes the span.
    #[inline]
    pub(crate) fn report_result(&mut self, result: Result<ResponseSummary, &Error>) {
        let Some(detail) = self.detail.take() else { return };
        let outcome = match result {
            Ok(ResponseSummary { status, verdict, .. }) => Outcome::Answered { status, verdict },
            // A plain call has no status, so an error such as "no such row" is its response.
            Err(error)
                if detail.protocol == Protocol::Plain
                    && classify_error(error) == HealthSample::Success =>
            {
                Outcome::Answered { status: None, verdict: Verdict::CallerFault }
            }
            Err(error) => Outcome::Failed(error.kind()),
        };
        detail.report(outcome, self.start, result.err());
    }
}

impl Drop for Observation {
    /// An outer timeout layer ends a call by dropping it.
    #[inline]
    fn drop(&mut self) {
        if let Some(shared) = &self.sampled {
            shared.health.record_end(Moment::now());
        }
        if let Some(detail) = self.detail.take() {
            let limit = if detail.scope == Scope::Call { Limit::Deadline } else { Limit::Attempt };
            let outcome = if Moment::now() >= detail.deadline {
                Outcome::Failed(ErrorKind::Timeout(limit))
            } else {
                Outcome::Cancelled
            };
            detail.report(outcome, self.start, None);
        }
    }
}

impl Detail {
    fn report(self, outcome: Outcome, start: Moment, _error: Option<&Error>) {
        if self.scope == Scope::Call {
            let names = &self.shared.route_names;
            let route = match (self.route, outcome) {
                (route, _) if !self.is_route_unverified => route,
                (Some(route), Outcome::Answered { status: Some(status), .. })
                    if ![code::UNIMPLEMENTED, 404].contains(&status) =>
                {
                    Some(names.register(&route))
                }
                (route, _) => route.and_then(|route| names.find(&route)),
            };
            let protocol = self.protocol;
            let called = || Event::Called { outcome, protocol, took: Moment::now() - start };
            self.shared.listeners.emit_for_route(route.as_deref(), called);
        }
        #[cfg(feature = "tracing")]
        if let Some(span) = self.span {
            span.close(outcome, _error);
        }
    }
}

#[derive(Debug, Default)]
struct RouteNames(RwLock<HashSet<Arc<str>>>);

impl RouteNames {
    fn find(&self, route: &str) -> Option<Arc<str>> {
        self.0.read().get(route).cloned()
    }

    fn register(&self, route: &str) -> Arc<str> {
        self.find(route).unwrap_or_else(|| {
            let mut names = self.0.write();
            let is_within_bounds = names.len() < MAX_ROUTE_COUNT && route.len() <= MAX_ROUTE_LENGTH;
            let name = if is_within_bounds { route } else { OTHER_ROUTES };
            names.get_or_insert_with(name, |name| name.into()).clone()
        })
    }
}
