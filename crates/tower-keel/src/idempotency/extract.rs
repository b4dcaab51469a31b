//! [`RequestKey`] as an axum extractor.

use std::convert::Infallible;

use axum::extract::{FromRequestParts, OptionalFromRequestParts};
use http::StatusCode;
use http::request::Parts;

use crate::idempotency::key::RequestKey;

impl<S: Sync> FromRequestParts<S> for RequestKey {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        request.extensions.get().cloned().ok_or((
            StatusCode::INTERNAL_SERVER_ERROR,
            "This handler needs an IdempotencyLayer with `require_key` set.",
        ))
    }
}

impl<S: Sync> OptionalFromRequestParts<S> for RequestKey {
    type Rejection = Infallible;

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Option<Self>, Infallible> {
        Ok(request.extensions.get().cloned())
    }
}
