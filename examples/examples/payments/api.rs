//! The routes.

use std::fmt;
use std::time::Duration;

use axum::extract::{Path, Request, State};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use http::StatusCode;
use http::header::{AUTHORIZATION, LOCATION, WWW_AUTHENTICATE};
use serde::{Deserialize, Deserializer};
use sqlx::{Postgres, Sqlite};
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::Transaction;

use crate::books::{Books, Charge, INSERT_CHARGE};

/// Who is calling. A real service would verify the token, and look up its account.
#[derive(Clone)]
pub struct Caller(String);

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Deserialize)]
struct Order {
    #[serde(deserialize_with = "not_negative")]
    amount: i64,
    /// How long to wait after writing the charge, to simulate a slow handler.
    #[serde(default)]
    delay_ms: u64,
}

fn not_negative<'de, D: Deserializer<'de>>(input: D) -> Result<i64, D::Error> {
    u64::deserialize(input)?.try_into().map_err(serde::de::Error::custom)
}

pub fn router(books: Books, once: IdempotencyLayer) -> Router {
    let charge: MethodRouter<Books> = match books {
        Books::Postgres(_) => post(charge_on_postgres),
        Books::Sqlite(_) => post(charge_on_sqlite),
        Books::Memory(_) | Books::Redis(_) => post(charge_directly),
    };
    Router::new()
        .route("/charges", charge.route_layer(once).get(list))
        .route("/charges/{id}", get(show))
        .layer(from_fn(authenticate))
        .with_state(books)
}

async fn authenticate(mut request: Request, next: Next) -> Response {
    let name = request.headers().get(AUTHORIZATION).and_then(|value| {
        let (scheme, name) = value.to_str().ok()?.split_once(' ')?;
        Some(name.trim().to_owned())
            .filter(|name| scheme.eq_ignore_ascii_case("bearer") && !name.is_empty())
    });
    let Some(name) = name else {
        let advice = "Send `Authorization: Bearer NAME`.";
        return (StatusCode::UNAUTHORIZED, [(WWW_AUTHENTICATE, "Bearer")], advice).into_response();
    };
    request.extensions_mut().insert(Caller(name));
    next.run(request).await
}

/// The charge commits together with the stored response, so a crash loses both or neither.
async fn charge_on_postgres(
    Extension(Caller(caller)): Extension<Caller>,
    mut transaction: Transaction<Postgres>,
    Json(order): Json<Order>,
) -> Result<Response, Fault> {
    let insert = sqlx::query_scalar(INSERT_CHARGE).bind(caller).bind(order.amount);
    Ok(order.confirm(insert.fetch_one(&mut *transaction).await?).await)
}

async fn charge_on_sqlite(
    Extension(Caller(caller)): Extension<Caller>,
    mut transaction: Transaction<Sqlite>,
    Json(order): Json<Order>,
) -> Result<Response, Fault> {
    let insert = sqlx::query_scalar(INSERT_CHARGE).bind(caller).bind(order.amount);
    Ok(order.confirm(insert.fetch_one(&mut *transaction).await?).await)
}

/// With no shared transaction, a repeat after a crash in here gets "outcome unknown".
async fn charge_directly(
    Extension(Caller(caller)): Extension<Caller>,
    State(books): State<Books>,
    Json(order): Json<Order>,
) -> Result<Response, Fault> {
    Ok(order.confirm(books.append(&caller, order.amount).await?).await)
}

impl Order {
    async fn confirm(&self, id: i64) -> Response {
        if self.delay_ms > 0 {
            tokio::time::sleep(Duration::from_millis(self.delay_ms)).await;
        }
        let charge = Charge { id, amount: self.amount };
        (StatusCode::CREATED, [(LOCATION, format!("/charges/{id}"))], Json(charge)).into_response()
    }
}

async fn list(
    Extension(Caller(caller)): Extension<Caller>,
    State(books): State<Books>,
) -> Result<Json<Vec<Charge>>, Fault> {
    Ok(Json(books.charges(&caller).await?))
}

async fn show(
    Extension(Caller(caller)): Extension<Caller>,
    State(books): State<Books>,
    Path(id): Path<i64>,
) -> Result<Response, Fault> {
    let charge = books.charges(&caller).await?.into_iter().find(|charge| charge.id == id);
    Ok(charge.map(Json).ok_or(StatusCode::NOT_FOUND).into_response())
}

/// The books could not be reached.
struct Fault(anyhow::Error);

impl<E: Into<anyhow::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        tracing::warn!(error = %self.0, "the books failed");
        (StatusCode::SERVICE_UNAVAILABLE, "The books could not be reached.").into_response()
    }
}
