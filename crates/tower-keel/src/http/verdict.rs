//! Classifies HTTP and gRPC responses.

use crate::Error;
use crate::verdict::{RetryHint, Verdict};
use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};

use crate::http::client::BufferedBody;
use crate::http::client::cause::Fault;
use crate::http::headers::{self, advice};
use crate::http::{Wire, code};

/// The parts of a response that have arrived, or its error. Rules pass it to your
/// [`judge`](crate::http::client::ClientRules::judge).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Answer<'a> {
    /// The HTTP status, unless there was no response.
    pub status: Option<StatusCode>,
    /// The gRPC status code, once it has arrived.
    pub code: Option<u16>,
    /// The response's headers, unless there was none.
    pub headers: Option<&'a HeaderMap>,
    /// Its trailers, once they have arrived.
    pub trailers: Option<&'a HeaderMap>,
    /// Its whole body, if the call is buffered and the body was within the limit.
    pub body: Option<&'a Bytes>,
    /// The error that came in place of a response, or that ended its body.
    pub error: Option<&'a Error>,
}

/// The inputs to classification, besides the response.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ClassifyContext {
    pub(crate) wire: Wire,
    pub(crate) has_key: bool,
    /// Whether an earlier attempt of this call may have run.
    pub(crate) is_repeat: bool,
}

impl ClassifyContext {
    /// For a first attempt that has no key.
    #[inline]
    pub(crate) fn plain(wire: Wire) -> Self {
        Self { wire, has_key: false, is_repeat: false }
    }
}

impl<'a> Answer<'a> {
    pub(crate) const NONE: Self =
        Self { status: None, code: None, headers: None, trailers: None, body: None, error: None };

    #[inline]
    pub(crate) fn of<R>(response: &'a Response<R>, wire: Wire) -> Self {
        let buffered = response.extensions().get::<BufferedBody>();
        let mut answer = Self {
            status: Some(response.status()),
            headers: Some(response.headers()),
            trailers: buffered.and_then(|buffered| buffered.trailers.as_ref()),
            body: buffered.map(|buffered| &buffered.data),
            ..Self::NONE
        };
        if wire == Wire::Grpc {
            answer.code = headers::grpc_status(response.headers())
                .or_else(|| code_of_http_status(response.status()))
                .or_else(|| buffered.map(|_| get_final_code(answer.trailers)));
        }
        answer
    }

    /// A header's value as text, from the trailers or else the headers.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.fields().find_map(|fields| fields.get(name))?.to_str().ok()
    }

    /// The gRPC code, or else the HTTP status.
    pub(crate) fn number(&self, wire: Wire) -> Option<u16> {
        if wire == Wire::Grpc { self.code } else { self.status.map(u16::from) }
    }

    pub(crate) fn fields(&self) -> impl Iterator<Item = &'a HeaderMap> + Clone + use<'a> {
        self.trailers.into_iter().chain(self.headers)
    }

    pub(crate) fn is_conflict(&self, wire: Wire) -> bool {
        match wire {
            Wire::Http => self.status == Some(StatusCode::CONFLICT),
            Wire::Grpc => self.code == Some(code::ABORTED),
        }
    }

    /// Whether the peer reports a timeout.
    pub(crate) fn reports_timeout(&self) -> bool {
        self.status == Some(StatusCode::GATEWAY_TIMEOUT)
            || self.code == Some(code::DEADLINE_EXCEEDED)
    }

    /// `is_listed` returns whether the user has made a status or code transient.
    #[inline]
    pub(crate) fn verdict(
        &self,
        classify_context: ClassifyContext,
        is_listed: impl FnOnce(u16) -> bool,
    ) -> Verdict {
        match (self.error, self.number(classify_context.wire), classify_context.wire) {
            (Some(error), ..) => Fault::of(error).verdict(),
            (_, None | Some(..400), Wire::Http) | (_, None | Some(code::OK), Wire::Grpc) => {
                Verdict::Success
            }
            (_, Some(number), _) => {
                self.classify_failure(number, classify_context, is_listed(number))
            }
        }
    }

    fn classify_failure(
        &self,
        number: u16,
        classify_context: ClassifyContext,
        is_listed: bool,
    ) -> Verdict {
        let retry_headers = advice::RetryHeaders::parse(self.fields());
        let is_retry_requested = retry_headers.should_retry == Some(true);
        let status_verdict = match classify_context.wire {
            Wire::Http => classify_http_status(number, &retry_headers),
            Wire::Grpc => classify_grpc_code(number, &retry_headers),
        };
        let may_be_running = self.is_conflict(classify_context.wire)
            && classify_context.has_key
            && !retry_headers.is_replayed;
        let verdict = match status_verdict {
            // A replayed response, or another dependency's fault, does not show this backend's
            // health.
            Verdict::Transient(_) if retry_headers.is_replayed || retry_headers.is_lasting => {
                return Verdict::Lasting;
            }
            _ if may_be_running && is_retry_requested => Verdict::RUNNING,
            // Without that header, the server may still be processing the earlier attempt.
            _ if may_be_running && classify_context.is_repeat => Verdict::TRANSIENT,
            Verdict::Throttled(_) => status_verdict,
            _ if retry_headers.is_rate_limited
                || self.status == Some(StatusCode::TOO_MANY_REQUESTS) =>
            {
                Verdict::THROTTLED
            }
            _ if is_listed || is_retry_requested => Verdict::TRANSIENT,
            _ => status_verdict,
        };
        merge_retry_hint(verdict, retry_headers.advice())
    }
}

/// Merges the server's `server_hint` into `verdict`, whose own delay takes precedence.
pub(crate) fn merge_retry_hint(verdict: Verdict, server_hint: RetryHint) -> Verdict {
    let mut advice = verdict.advice();
    advice.wait = advice.wait.or(server_hint.wait);
    advice.stop |= server_hint.stop;
    verdict.advised(advice)
}

fn classify_http_status(status: u16, retry_headers: &advice::RetryHeaders) -> Verdict {
    match status {
        429 => Verdict::THROTTLED,
        // Some servers, GitHub's among them, send 403 for an exhausted quota.
        403 if retry_headers.is_quota_exhausted || retry_headers.has_retry_after => {
            Verdict::THROTTLED
        }
        408 | 421 | 425 => Verdict::TRANSIENT,
        501 | 505 | 506 | 508 | 510 | 511 => Verdict::Lasting,
        // A status that is not known counts as the first of its class (RFC 9110, section 15).
        500.. => Verdict::TRANSIENT,
        _ => Verdict::CallerFault,
    }
}

fn classify_grpc_code(code: u16, retry_headers: &advice::RetryHeaders) -> Verdict {
    match code {
        code::UNAVAILABLE => Verdict::TRANSIENT,
        // It also means that a message is too large, so it is retryable only with a retry delay.
        code::RESOURCE_EXHAUSTED if retry_headers.wait.is_some() => Verdict::THROTTLED,
        code::RESOURCE_EXHAUSTED | code::CANCELLED | code::UNIMPLEMENTED => Verdict::Lasting,
        _ if code::is_server_fault(code) => Verdict::TRANSIENT.no_retry(),
        _ => Verdict::CallerFault,
    }
}

/// The code of a call whose response has ended with these trailers.
pub(crate) fn get_final_code(trailers: Option<&HeaderMap>) -> u16 {
    trailers.and_then(headers::grpc_status).unwrap_or(code::INTERNAL)
}

/// The code that an HTTP error stands for, when something other than a gRPC server has responded.
fn code_of_http_status(status: StatusCode) -> Option<u16> {
    match status.as_u16() {
        200 => None,
        400 => Some(code::INTERNAL),
        401 => Some(code::UNAUTHENTICATED),
        403 => Some(code::PERMISSION_DENIED),
        404 => Some(code::UNIMPLEMENTED),
        429 | 502..=504 => Some(code::UNAVAILABLE),
        _ => Some(code::UNKNOWN),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Classifies a response written as `"429; retry-after: 2"`.
    fn verdict(response_text: &str, classify_context: ClassifyContext) -> Verdict {
        let mut parts = response_text.split("; ");
        let head = Response::builder().status(parts.next().unwrap());
        let lines = parts.map(|line| line.split_once(": ").unwrap());
        let response = lines.fold(head, |head, (name, value)| head.header(name, value)).body(());
        Answer::of(&response.unwrap(), classify_context.wire)
            .verdict(classify_context, |number| number == 418)
    }

    fn assert_verdicts(classify_context: ClassifyContext, cases: &[(&str, &str)]) {
        for (response_text, expected) in cases {
            assert_eq!(
                verdict(response_text, classify_context).as_str(),
                *expected,
                "{response_text}"
            );
        }
    }

    const HTTP: ClassifyContext =
        ClassifyContext { wire: Wire::Http, has_key: false, is_repeat: false };

    #[test]
    fn http_statuses() {
        assert_verdicts(
            HTTP,
            &[
                ("304", "success"),
                ("404", "caller_fault"),
                ("403; x-ratelimit-remaining: 12", "caller_fault"),
                ("409", "caller_fault"),
                ("501", "lasting"),
                ("502; failure-kind: lasting", "lasting"),
                ("500; idempotent-replayed: true", "lasting"),
                ("418", "transient"),
                ("421", "transient"),
                ("425", "transient"),
                ("522", "transient"),
                ("529", "transient"),
                ("429", "throttled"),
                ("403; x-ratelimit-remaining: 0", "throttled"),
                ("403; retry-after: 60", "throttled"),
                ("503; x-envoy-ratelimited: true", "throttled"),
            ],
        );
    }

    #[test]
    fn grpc_codes() {
        assert_verdicts(
            ClassifyContext { wire: Wire::Grpc, ..HTTP },
            &[
                ("200", "success"),
                ("200; grpc-status: 5", "caller_fault"),
                ("200; grpc-status: 8", "lasting"),
                ("200; grpc-status: 8; grpc-retry-pushback-ms: 50", "throttled"),
                ("429", "throttled"),
                ("502", "transient"),
            ],
        );
        let internal =
            verdict("200; grpc-status: 13", ClassifyContext { wire: Wire::Grpc, ..HTTP });
        assert_eq!(internal, Verdict::TRANSIENT.no_retry());
    }

    #[test]
    fn conflict_with_idempotency_key() {
        let keyed = ClassifyContext { has_key: true, ..HTTP };
        assert_verdicts(
            keyed,
            &[("409", "caller_fault"), ("409; stripe-should-retry: true", "running")],
        );
        assert_verdicts(
            ClassifyContext { is_repeat: true, ..keyed },
            &[("409", "transient"), ("409; idempotent-replayed: true", "caller_fault")],
        );
        let aborted = "200; grpc-status: 10; should-retry: true";
        assert_verdicts(ClassifyContext { wire: Wire::Grpc, ..keyed }, &[(aborted, "running")]);
    }
}
