//! The error responses that the layer generates.

use std::time::Duration;

use crate::http::headers::IDEMPOTENT_REPLAYED;
use crate::http::{Problem, Wire, code};
use crate::telemetry::IdempotencyResult;
use http::{HeaderValue, Response, StatusCode};

use super::body::IdempotencyBody;
use super::config::Config;
use crate::idempotency::key::KeyError;

const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) enum Rejection {
    UnknownCaller,
    MissingKey,
    InvalidKey(KeyError),
    RequestTooLarge { limit: usize },
    RequestBodyFailed,
    RequestTimedOut,
    Mismatch,
    InProgress,
    Busy,
    StoreFull,
    StoreUnavailable,
    RolledBack,
    CommitUnconfirmed,
    HandlerFailed,
    HandlerTimedOut,
    OutcomeUnknown,
    ResponseNotStored(StatusCode),
}

impl Rejection {
    /// Emits the request's event, and builds its response.
    pub(super) fn emit_response<B>(
        self,
        config: &Config,
        wire: Wire,
    ) -> Response<IdempotencyBody<B>> {
        config.emit_result(self.into_result());
        let mut response = self.into_response(wire);
        // It comes from the record, so a client's breaker should not count it as a new failure.
        if matches!(self, Self::OutcomeUnknown) {
            response.headers_mut().insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"));
        }
        response
    }

    pub(super) fn into_response<B>(self, wire: Wire) -> Response<IdempotencyBody<B>> {
        self.into_problem().into_response(wire).map(|body| IdempotencyBody::buffered(body, None))
    }

    fn into_result(self) -> IdempotencyResult {
        match self {
            Self::UnknownCaller
            | Self::MissingKey
            | Self::InvalidKey(_)
            | Self::RequestTooLarge { .. }
            | Self::RequestBodyFailed
            | Self::RequestTimedOut => IdempotencyResult::Invalid,
            Self::Mismatch => IdempotencyResult::Mismatch,
            Self::InProgress => IdempotencyResult::InProgress,
            Self::Busy | Self::StoreFull | Self::StoreUnavailable | Self::CommitUnconfirmed => {
                IdempotencyResult::Unavailable
            }
            Self::RolledBack | Self::HandlerFailed => IdempotencyResult::Executed,
            Self::HandlerTimedOut | Self::OutcomeUnknown => IdempotencyResult::OutcomeUnknown,
            Self::ResponseNotStored(_) => IdempotencyResult::Replayed,
        }
    }

    fn into_problem(self) -> Problem {
        let bad_request = |name, detail| Problem::new(StatusCode::BAD_REQUEST, name, detail);
        let unavailable = |name, detail| {
            Problem::new(StatusCode::SERVICE_UNAVAILABLE, name, detail).retry_after(RETRY_AFTER)
        };
        let permanent_error = |name, detail| {
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, name, detail).should_retry(false)
        };
        match self {
            Self::UnknownCaller => Problem::new(
                StatusCode::FORBIDDEN,
                "unknown_caller",
                "A request with an Idempotency-Key needs an authenticated caller.",
            )
            .grpc_code(code::PERMISSION_DENIED),
            Self::MissingKey => bad_request("key_missing", "This request needs an Idempotency-Key header."),
            Self::InvalidKey(error) => bad_request("key_malformed", error.message()),
            Self::RequestTooLarge { limit } => Problem::new(
                StatusCode::PAYLOAD_TOO_LARGE,
                "request_too_large",
                format!("The body of a request with an Idempotency-Key is limited to {limit} bytes."),
            ),
            Self::RequestBodyFailed => bad_request("request_broken", "The request body could not be read."),
            Self::RequestTimedOut => Problem::new(
                StatusCode::REQUEST_TIMEOUT,
                "request_too_slow",
                "The request body did not arrive in time.",
            ),
            Self::Mismatch => Problem::new(
                StatusCode::UNPROCESSABLE_ENTITY,
                "key_reused",
                "This Idempotency-Key was used for another request: its method, path, query or body differed.",
            ),
            Self::InProgress => Problem::new(
                StatusCode::CONFLICT,
                "in_progress",
                "The first request with this Idempotency-Key is still running. Send this one again.",
            )
            .retry_after(RETRY_AFTER)
            .should_retry(true),
            Self::Busy => unavailable("busy", "Too many requests are running, so this one was not started."),
            Self::StoreFull => unavailable(
                "store_full",
                "The idempotency store, or this caller's share of it, is full, so this request was not started.",
            ),
            Self::StoreUnavailable => unavailable(
                "store_unavailable",
                "The idempotency store is unavailable, so this request was not started.",
            ),
            Self::RolledBack => unavailable(
                "rolled_back",
                "The handler did not finish, and was rolled back. Send the request again with the same key.",
            ),
            Self::CommitUnconfirmed => unavailable(
                "commit_unconfirmed",
                "The commit was not confirmed. Send the request again with the same key.",
            ),
            Self::HandlerFailed => permanent_error(
                "handler_failed",
                "The handler failed, and may have had an effect. It will not run again for this key.",
            ),
            Self::HandlerTimedOut | Self::OutcomeUnknown => permanent_error(
                "outcome_unknown",
                "The request with this Idempotency-Key started and did not finish: outcome unknown.",
            )
            .grpc_code(code::UNKNOWN),
            Self::ResponseNotStored(status) => Problem::new(
                StatusCode::GONE,
                "response_not_kept",
                format!(
                    "The request with this Idempotency-Key completed with status {}, but its response was too large or too slow to keep.",
                    status.as_u16()
                ),
            )
            .grpc_code(code::ALREADY_EXISTS),
        }
    }
}
