//! Mocks of the gateway's dependencies, each with one difficult behaviour.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode, header};
use axum::{Router, extract::State, routing::get, routing::post};
use futures_util::{StreamExt, stream};
use keel_examples::{Till, pay::payments_server::PaymentsServer, serve};
use sqlx::{SqlitePool, sqlite::SqlitePoolOptions};
use tokio::net::TcpSocket;
use tonic::service::Routes;
use tower_keel::BoxError;

/// A REST API that revokes its first token after one use, long before it expires.
pub async fn accounts() -> Result<String, BoxError> {
    async fn log_in(State(valid): State<Arc<AtomicU32>>) -> String {
        format!("token-{}", valid.load(Relaxed))
    }

    async fn profile(
        State(valid): State<Arc<AtomicU32>>,
        headers: HeaderMap,
    ) -> Result<String, StatusCode> {
        let token = format!("token-{}", valid.load(Relaxed));
        if headers
            .get(header::AUTHORIZATION)
            .is_none_or(|given| *given != format!("Bearer {token}"))
        {
            return Err(StatusCode::UNAUTHORIZED);
        }
        valid.store(2, Relaxed);
        Ok(format!("the profile, read with {token}"))
    }

    let routes = Router::new().route("/token", post(log_in)).route("/profile", get(profile));
    Ok(serve(routes.with_state(Arc::new(AtomicU32::new(1)))).await?)
}

/// A completion API that sends its headers immediately, and streams its body for two seconds.
pub async fn completions() -> Result<String, BoxError> {
    async fn complete(prompt: String) -> Body {
        let words = stream::iter([" keeps", " a", " ship", " upright", "."]).then(async |word| {
            tokio::time::sleep(Duration::from_millis(400)).await;
            word.to_owned()
        });
        Body::from_stream(stream::iter([prompt]).chain(words).map(Ok::<_, Infallible>))
    }

    Ok(serve(Router::new().route("/completions", post(complete))).await?)
}

/// Three gRPC replicas, of which the first is dead.
pub async fn payments() -> Result<[String; 3], BoxError> {
    // A socket that is bound but not listening refuses connections. Leaking it keeps others off its port.
    let dead = Box::leak(Box::new(TcpSocket::new_v4()?));
    dead.bind("127.0.0.1:0".parse()?)?;
    let live = || serve(Routes::new(PaymentsServer::new(Till)).into_axum_router());
    Ok([format!("http://{}", dead.local_addr()?), live().await?, live().await?])
}

/// A database with one product in stock.
pub async fn stock() -> Result<SqlitePool, BoxError> {
    let pool = SqlitePoolOptions::new().max_connections(1).connect("sqlite::memory:").await?;
    sqlx::query("CREATE TABLE stock AS SELECT 'rope' AS item, 7 AS count").execute(&pool).await?;
    Ok(pool)
}
