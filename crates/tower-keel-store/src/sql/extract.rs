//! [`Transaction`] as an axum extractor.

use axum_core::extract::FromRequestParts;
use http::StatusCode;
use http::request::Parts;
use sqlx::Database;

use super::transaction::Transaction;

impl<S: Sync, DB: Database> FromRequestParts<S> for Transaction<DB> {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(request: &mut Parts, _: &S) -> Result<Self, Self::Rejection> {
        Self::take(&request.extensions).ok_or((
            StatusCode::INTERNAL_SERVER_ERROR,
            "This handler needs `IdempotencyLayer::transactional` on its own kind of database.",
        ))
    }
}
