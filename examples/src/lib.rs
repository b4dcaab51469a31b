//! Loopback backends for the examples to call.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::Router;
use axum::routing::any;
use http::StatusCode;
use tokio::net::TcpListener;

#[cfg(feature = "grpc")]
mod till;

#[cfg(feature = "grpc")]
pub use till::Till;

/// The generated client and server of `proto/pay.proto`.
#[cfg(feature = "grpc")]
#[allow(missing_docs)]
pub mod pay {
    tonic::include_proto!("pay");
}

/// Serves `app` on a free loopback port, and returns its origin.
pub async fn serve(app: Router) -> io::Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let origin = format!("http://{}", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(origin)
}

/// Serves a price, with 503 for the first request and every second one after it. Returns its URL.
pub async fn flaky_price() -> io::Result<String> {
    let requests = Arc::new(AtomicU32::new(0));
    let price = async move || match requests.fetch_add(1, Ordering::Relaxed) % 2 {
        0 => Err(StatusCode::SERVICE_UNAVAILABLE),
        _ => Ok("120"),
    };
    Ok(serve(Router::new().route("/price", any(price))).await? + "/price")
}
