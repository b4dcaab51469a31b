//! Failures as responses: `application/problem+json`, or a gRPC status.
//!
//! A handler can use `?`, since [`Error`] converts into axum's and tonic's types.

use std::borrow::Cow;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

pub(crate) use crate::code;
use crate::error::{Error, ErrorKind};

/// `true` or `false`: whether the server permits a retry. It is sent in our own spelling, and in
/// those that OpenAI's and Stripe's clients read.
pub const SHOULD_RETRY: [HeaderName; 3] = [
    HeaderName::from_static("should-retry"),
    HeaderName::from_static("x-should-retry"),
    HeaderName::from_static("stripe-should-retry"),
];
/// `Retry-After` in milliseconds.
pub const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
/// The status of a gRPC call.
pub const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
/// Milliseconds to wait before retrying a gRPC call; negative for "do not".
pub const GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// Marks a failure as permanent ([`LASTING`]), so that our clients neither retry it nor count it.
pub const FAILURE_KIND: HeaderName = HeaderName::from_static("failure-kind");
/// The one value of [`FAILURE_KIND`].
pub const LASTING: &str = "lasting";

/// The protocol that a caller expects its response in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wire {
    /// Plain HTTP.
    Http,
    /// gRPC.
    Grpc,
}

impl Wire {
    /// By the request's content type.
    #[inline]
    pub fn of(headers: &HeaderMap) -> Self {
        let grpc = |value: &HeaderValue| value.as_bytes().starts_with(b"application/grpc");
        if headers.get(CONTENT_TYPE).is_some_and(grpc) { Self::Grpc } else { Self::Http }
    }

    /// Tells the caller whether to retry.
    pub fn advise(self, headers: &mut HeaderMap, retry: bool) {
        for name in SHOULD_RETRY {
            headers.insert(name, HeaderValue::from_static(if retry { "true" } else { "false" }));
        }
        if self == Self::Grpc && !retry {
            headers.insert(GRPC_PUSHBACK, HeaderValue::from(-1));
        }
    }
}

/// An error response that a layer sends instead of calling the handler.
#[derive(Clone, Debug)]
pub struct Problem {
    status: StatusCode,
    grpc_code: u16,
    name: &'static str,
    detail: Cow<'static, str>,
    retry_after: Option<Duration>,
    should_retry: Option<bool>,
    is_lasting: bool,
}

impl Problem {
    /// `name` is a stable identifier, sent as the member `code`; `detail` is human-readable. The
    /// gRPC code follows from `status`.
    pub fn new(
        status: StatusCode,
        name: &'static str,
        detail: impl Into<Cow<'static, str>>,
    ) -> Self {
        let grpc_code = match status.as_u16() {
            400 | 422 => code::INVALID_ARGUMENT,
            401 => code::UNAUTHENTICATED,
            409 => code::ABORTED,
            413 | 429 => code::RESOURCE_EXHAUSTED,
            503 => code::UNAVAILABLE,
            408 | 504 => code::DEADLINE_EXCEEDED,
            _ => code::INTERNAL,
        };
        Self {
            status,
            grpc_code,
            name,
            detail: detail.into(),
            retry_after: None,
            should_retry: None,
            is_lasting: false,
        }
    }

    /// For a handler whose call to a dependency failed. It names the kind and reveals nothing else.
    ///
    /// The handler may have acted first, so this is never 503 or `UNAVAILABLE`, which proxies repeat
    /// for any method.
    pub fn of(error: &Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Timeout(_) => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        };
        let mut problem = Self::new(status, error.kind().as_str(), error.kind().to_string());
        problem.is_lasting = is_lasting(error);
        if error.retries_spent() || problem.is_lasting {
            problem.should_retry = Some(false);
        } else if error.kind() != ErrorKind::Inner {
            problem.retry_after = Some(error.retry_after().unwrap_or_default());
        }
        problem
    }

    /// For a request that one of the server's own layers stopped before it reached the handler.
    pub fn of_own_layer(error: &Error) -> Self {
        let problem = Self::of(error);
        match error.kind() {
            kind if kind.is_throttle() => {
                problem.status(StatusCode::TOO_MANY_REQUESTS).grpc_code(code::RESOURCE_EXHAUSTED)
            }
            kind if kind.is_refusal() => {
                problem.status(StatusCode::SERVICE_UNAVAILABLE).grpc_code(code::UNAVAILABLE)
            }
            _ => problem,
        }
    }

    /// Replaces the HTTP status, and keeps the gRPC code.
    #[must_use]
    pub fn status(self, status: StatusCode) -> Self {
        Self { status, ..self }
    }

    /// Replaces the gRPC code.
    #[must_use]
    pub fn grpc_code(self, grpc_code: u16) -> Self {
        Self { grpc_code, ..self }
    }

    /// Asks the caller to wait. `Retry-After` counts in whole seconds, so there it is at least one.
    #[must_use]
    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// Tells the caller whether to retry.
    #[must_use]
    pub fn should_retry(self, retry: bool) -> Self {
        Self { should_retry: Some(retry), ..self }
    }

    /// The response. For gRPC its body is empty, and must be sent as already ended.
    pub fn into_response(self, wire: Wire) -> Response<Bytes> {
        let mut response = Response::new(Bytes::new());
        *response.headers_mut() = self.retry_headers(wire);
        let content_type = match wire {
            Wire::Http => {
                let problem = serde_json::json!({
                    "type": "about:blank",
                    "title": self.status.canonical_reason(),
                    "status": self.status.as_u16(),
                    "detail": self.detail,
                    "code": self.name,
                });
                *response.status_mut() = self.status;
                *response.body_mut() = problem.to_string().into();
                "application/problem+json"
            }
            Wire::Grpc => {
                let message =
                    percent_encoding::utf8_percent_encode(&self.detail, ESCAPED_IN_MESSAGE);
                let message = HeaderValue::try_from(message.to_string()).expect("printable ASCII");
                response.headers_mut().insert(GRPC_STATUS, self.grpc_code.into());
                response.headers_mut().insert("grpc-message", message);
                "application/grpc"
            }
        };
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }

    /// The gRPC status, with `error` as its source.
    #[cfg(feature = "tonic")]
    pub fn into_status(self, error: Error) -> tonic::Status {
        let metadata = tonic::metadata::MetadataMap::from_headers(self.retry_headers(Wire::Grpc));
        let code = i32::from(self.grpc_code).into();
        let mut status = tonic::Status::with_metadata(code, self.detail, metadata);
        status.set_source(std::sync::Arc::new(error));
        status
    }

    fn retry_headers(&self, wire: Wire) -> HeaderMap {
        let mut headers = HeaderMap::new();
        let millis = self.retry_after.map(|wait| wait.as_millis().min(i32::MAX as u128) as u64);
        match (millis, wire) {
            (Some(millis), Wire::Http) => {
                let millis = if millis == 0 { UNKNOWN_WAIT_MS } else { millis };
                headers.insert(RETRY_AFTER_MS, millis.into());
                headers.insert(RETRY_AFTER, millis.div_ceil(1000).into())
            }
            // Pushback of zero would make other clients retry with no backoff.
            (Some(millis @ 1..), Wire::Grpc) => headers.insert(GRPC_PUSHBACK, millis.into()),
            _ => None,
        };
        if self.is_lasting {
            headers.insert(FAILURE_KIND, HeaderValue::from_static(LASTING));
        }
        if let Some(retry) = self.should_retry {
            wire.advise(&mut headers, retry);
        }
        headers
    }
}

/// Whether the dependency's failure is permanent. That is neither an outage of this server nor the
/// caller's fault.
fn is_lasting(error: &Error) -> bool {
    #[cfg(feature = "reqwest")]
    if let Some(status) = error.find::<reqwest::Error>().and_then(reqwest::Error::status) {
        return matches!(status.as_u16(), 400..=407 | 409..=420 | 422..=424 | 426..=428 | 430..=499 | 501 | 505 | 506 | 508 | 510 | 511);
    }
    #[cfg(feature = "tonic")]
    if let Some(status) = error.find::<tonic::Status>().filter(|_| error.kind() == ErrorKind::Inner)
    {
        return code::is_callers_fault(status.code() as u16);
    }
    error.0.is_lasting
}

/// The retry delay to send when none is known.
const UNKNOWN_WAIT_MS: u64 = 1000;

const ESCAPED_IN_MESSAGE: &percent_encoding::AsciiSet = &percent_encoding::CONTROLS.add(b'%');

/// 504 for a timeout and 502 for any other error, as `application/problem+json`.
/// The response keeps an `Arc<Error>` in its extensions, for a layer outside to log.
#[cfg(feature = "axum")]
impl axum_core::response::IntoResponse for Error {
    fn into_response(self) -> axum_core::response::Response {
        let mut response = Problem::of(&self).into_response(Wire::Http).map(Into::into);
        response.extensions_mut().insert(std::sync::Arc::new(self));
        response
    }
}

/// For a handler's `?`: `DEADLINE_EXCEEDED` for a timeout and `INTERNAL` for any other error, with
/// the error as its source.
#[cfg(feature = "tonic")]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        Problem::of(&error).into_status(error)
    }
}
