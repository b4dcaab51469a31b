//! Spans that follow OpenTelemetry's semantic conventions for HTTP and RPC, version 1.45.

use tracing::field::Empty;
use tracing::{Span, info_span};

use super::observer::Scope;
use super::{Facts, Outcome, Protocol};
use crate::code;
use crate::error::Error;
use crate::verdict::Verdict;

/// The span of a call or an attempt in flight.
#[derive(Debug)]
pub(super) struct CallSpan {
    pub(super) span: Span,
    protocol: Protocol,
    is_server: bool,
}

impl CallSpan {
    pub(super) fn new(
        facts: &Facts<'_>,
        route: Option<&str>,
        scope: Scope,
        name: &str,
        resend_count: u8,
    ) -> Self {
        let Facts { protocol, is_server, method, .. } = *facts;
        let is_http = protocol == Protocol::Http;
        let is_grpc = protocol == Protocol::Grpc;
        let span_name = match (route, protocol) {
            (Some(route), Protocol::Http) => &format!("{method} {route}"),
            (Some(route), _) => route,
            (None, Protocol::Http) if method == "_OTHER" => "HTTP",
            (None, Protocol::Http) => method,
            (None, Protocol::Grpc) => "grpc",
            (None, Protocol::Plain) => name,
        };
        macro_rules! create_span {
            ($name:literal, $kind:expr) => {
                info_span!(
                    target: "tower_keel", $name,
                    otel.name = span_name,
                    otel.kind = $kind,
                    otel.status_code = Empty,
                    keel.name = name,
                    http.request.method = is_http.then_some(method),
                    http.route = route.filter(|_| is_http && is_server),
                    url.template = route.filter(|_| is_http && !is_server),
                    url.scheme = facts.scheme.filter(|_| is_http),
                    url.full = facts.url.as_deref(),
                    http.request.resend_count =
                        (resend_count > 0).then_some(i64::from(resend_count)),
                    http.response.status_code = Empty,
                    rpc.system.name = is_grpc.then_some("grpc"),
                    rpc.method = route.filter(|_| is_grpc),
                    rpc.status_code = Empty,
                    server.address = facts.host,
                    server.port = facts.port.map(i64::from),
                    "error.type" = Empty,
                )
            };
        }
        let span = match scope {
            Scope::Attempt => create_span!("attempt", "client"),
            Scope::Call => create_span!("call", if is_server { "server" } else { "internal" }),
        };
        Self { span, protocol, is_server }
    }

    /// `error` is the one that the call returned, if any.
    pub(super) fn close(self, outcome: Outcome, error: Option<&Error>) {
        match outcome {
            Outcome::Answered { status: Some(status), verdict } => {
                self.record_status(status, verdict);
            }
            // The conventions do not treat a cancellation as an error.
            Outcome::Answered { verdict: Verdict::Success, .. } | Outcome::Cancelled => {}
            Outcome::Answered { verdict, .. } => self.record_error(verdict.as_str()),
            Outcome::Failed(kind) if kind.is_throttle() && error.is_some_and(Error::is_inbound) => {
                // The layer that turns this error into a response is outside the span.
                let is_grpc = self.protocol == Protocol::Grpc;
                let status = if is_grpc { code::RESOURCE_EXHAUSTED } else { 429 };
                self.record_status(status, Verdict::THROTTLED);
            }
            Outcome::Failed(kind) => self.record_error(kind.as_str()),
        }
    }

    fn record_status(&self, status: u16, verdict: Verdict) {
        if self.protocol == Protocol::Grpc {
            self.span.record("rpc.status_code", code::name(status));
            if self.is_error_status(status, verdict) {
                self.record_error(code::name(status));
            }
        } else {
            self.span.record("http.response.status_code", i64::from(status));
            if self.is_error_status(status, verdict) {
                self.record_error(&status.to_string());
            }
        }
    }

    /// A status that blames the caller is an error of the client's span, and not of the server's.
    fn is_error_status(&self, status: u16, verdict: Verdict) -> bool {
        match self.protocol {
            _ if !self.is_server => verdict != Verdict::Success,
            Protocol::Grpc => code::is_server_fault(status) || status == code::UNIMPLEMENTED,
            Protocol::Http | Protocol::Plain => status >= 500,
        }
    }

    fn record_error(&self, error_type: &str) {
        self.span.record("otel.status_code", "error").record("error.type", error_type);
    }
}
