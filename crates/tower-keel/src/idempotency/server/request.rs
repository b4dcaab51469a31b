//! Validates and buffers a keyed request, before any store operation.

use std::pin::pin;

use crate::BoxError;
use crate::http::body::FromBody;
use crate::http::headers::IDEMPOTENCY_KEY;
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http_body::Body;

use super::body::IdempotencyBody;
use super::cancel::run_with_timeout;
use super::config::Config;
use super::rejection::Rejection;
use super::uploads::UploadReservation;
use crate::idempotency::key::{RequestKey, parse_key};

/// A body that can be read, and then rebuilt for the handler.
pub(super) trait RequestBody:
    FromBody + Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static
{
}

impl<B: FromBody + Body<Data = Bytes, Error: Into<BoxError>> + Unpin + Send + 'static> RequestBody
    for B
{
}

/// A request whose body is in memory. It is boxed, so that nested futures do not copy it.
pub(super) struct KeyedRequest<B> {
    pub(super) key: RequestKey,
    pub(super) head: Parts,
    pub(super) body: IdempotencyBody<B>,
    pub(super) upload: UploadReservation,
}

pub(super) fn is_applicable(config: &Config, head: &Parts) -> bool {
    let is_key_required = config.settings().require_key || config.is_transactional();
    !head.method.is_safe()
        && (is_key_required || head.headers.contains_key(IDEMPOTENCY_KEY))
        // Under a second layer, this one would find that layer's claim and reject a duplicate.
        && head.extensions.get::<RequestKey>().is_none()
        && !config.skip.as_ref().is_some_and(|skip| skip(head))
}

pub(super) async fn read_request<B: Body<Data = Bytes> + Unpin>(
    config: &Config,
    mut head: Parts,
    body: B,
) -> Result<Box<KeyedRequest<B>>, Rejection> {
    let scope = config.scope.identify(&head).map_err(|_| Rejection::UnknownCaller)?;
    let key =
        parse_key(&head.headers).map_err(Rejection::InvalidKey)?.ok_or(Rejection::MissingKey)?;

    let settings = config.settings();
    let limit = settings.max_request_bytes;
    if parse_content_length(&head).is_some_and(|length| length > limit as u64) {
        return Err(Rejection::RequestTooLarge { limit });
    }
    let mut body = IdempotencyBody::streaming(body);
    let mut upload = UploadReservation::new(scope);
    let mut has_capacity = true;
    let try_reserve = |length| {
        let capacity = settings.max_upload_bytes.max(limit);
        has_capacity = upload.try_grow(length, &config.tracker.uploads, capacity);
        has_capacity
    };
    let read = body.read_up_to(limit, try_reserve);
    let is_read_ok =
        run_with_timeout(settings.handler_timeout, pin!(read)).await.map(|result| result.is_ok());
    match is_read_ok {
        Some(true) if body.is_buffered() => {}
        Some(true) if !has_capacity => return Err(Rejection::Busy),
        Some(true) => return Err(Rejection::RequestTooLarge { limit }),
        Some(false) => return Err(Rejection::RequestBodyFailed),
        None => return Err(Rejection::RequestTimedOut),
    }

    let key = RequestKey::new(scope, key);
    head.extensions.insert(key.clone());
    Ok(Box::new(KeyedRequest { key, head, body, upload }))
}

fn parse_content_length(head: &Parts) -> Option<u64> {
    head.headers.get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok()
}
