//! Converts between a handler's response and its stored outcome.

use std::borrow::Cow;

use crate::http::headers::{
    GRPC_STATUS, IDEMPOTENT_REPLAYED, RETRY_AFTER_MS, SHOULD_RETRY, grpc_status,
};
use crate::http::{Wire, code};
use bytes::Bytes;
use http::header::{CONNECTION, RETRY_AFTER, SET_COOKIE, TE, TRANSFER_ENCODING, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use tower_keel_store::{DecodedOutcome, Outcome};

use super::body::IdempotencyBody;
use super::rejection::Rejection;

const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// Headers about one connection.
static HOP_BY_HOP: [HeaderName; 6] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];
/// Headers about whether to retry one attempt.
static RETRY_HINTS: [HeaderName; 3] = SHOULD_RETRY;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum ResponseClass {
    Success,
    ClientError,
    ServerError,
}

impl ResponseClass {
    pub(super) fn from_response<B>(response: &Response<IdempotencyBody<B>>) -> Self {
        let trailers = response.body().trailers.as_deref();
        let code = grpc_status(response.headers()).or_else(|| grpc_status(trailers?));
        match (response.status().as_u16(), code) {
            (500.., _) => Self::ServerError,
            (400.., _) => Self::ClientError,
            (_, None | Some(code::OK)) => Self::Success,
            (_, Some(code)) if code::is_callers_fault(code) => Self::ClientError,
            _ => Self::ServerError,
        }
    }
}

pub(super) fn encode_response<B>(response: &Response<IdempotencyBody<B>>) -> Outcome {
    let body = response.body();
    if !body.is_buffered() {
        return Outcome::not_stored(response.status());
    }
    let trailers = body.trailers.as_deref().map(filter_storable);
    Outcome::from_response(
        response.status(),
        &filter_storable(response.headers()),
        &body.data,
        trailers.as_deref(),
    )
}

/// Encodes a response from the `recover` hook. It has no trailers, so a gRPC status that accompanies
/// a message moves there from the headers.
pub(super) fn encode_recovered_response(response: Response<Bytes>, max_bytes: usize) -> Outcome {
    let (mut head, body) = response.into_parts();
    if body.len() > max_bytes {
        return Outcome::not_stored(head.status);
    }
    let mut trailers = None;
    if head.headers.contains_key(GRPC_STATUS) && !body.is_empty() {
        for name in [GRPC_STATUS, GRPC_MESSAGE] {
            if let Some(value) = head.headers.remove(&name) {
                trailers.get_or_insert_with(HeaderMap::new).insert(name, value);
            }
        }
    }
    encode_response(&Response::from_parts(head, IdempotencyBody::<()>::buffered(body, trailers)))
}

fn filter_storable(headers: &HeaderMap) -> Cow<'_, HeaderMap> {
    let is_excluded =
        |name| HOP_BY_HOP.contains(name) || RETRY_HINTS.contains(name) || name == SET_COOKIE;
    if !headers.keys().any(is_excluded) {
        return Cow::Borrowed(headers);
    }
    let mut filtered = headers.clone();
    let listed = headers.get_all(CONNECTION).iter().filter_map(|list| list.to_str().ok());
    let listed = listed.flat_map(|list| list.split(',')).map(str::trim);
    for name in listed.chain(HOP_BY_HOP.iter().chain(&RETRY_HINTS).map(HeaderName::as_str)) {
        filtered.remove(name);
    }
    // A cookie is a credential, and replaying it could restore a session that has been rotated.
    filtered.remove(SET_COOKIE);
    Cow::Owned(filtered)
}

/// Returns `None` if `outcome` is corrupt.
pub(super) fn build_replay<B>(
    outcome: Outcome,
    wire: Wire,
) -> Option<Response<IdempotencyBody<B>>> {
    let mut response = match outcome.decode()? {
        DecodedOutcome::Response { status, mut headers, body, mut trailers } => {
            // Records from earlier releases contain cookies.
            headers.remove(SET_COOKIE);
            if let Some(trailers) = &mut trailers {
                trailers.remove(SET_COOKIE);
            }
            let mut response = Response::new(IdempotencyBody::buffered(body, trailers));
            *response.status_mut() = status;
            *response.headers_mut() = headers;
            response
        }
        DecodedOutcome::NotStored(status) => {
            Rejection::ResponseNotStored(status).into_response(wire)
        }
        DecodedOutcome::Failed => Rejection::HandlerFailed.into_response(wire),
    };
    let is_failure = ResponseClass::from_response(&response) != ResponseClass::Success;
    let headers = response.headers_mut();
    headers.try_reserve(2 + SHOULD_RETRY.len()).ok()?;
    headers.insert(IDEMPOTENT_REPLAYED, HeaderValue::from_static("true"));
    if is_failure {
        // Waiting will not change a stored response.
        headers.remove(RETRY_AFTER);
        headers.remove(RETRY_AFTER_MS);
        wire.advise(headers, false);
    }
    Some(response)
}
