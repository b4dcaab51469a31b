//! A payments service that charges once for each idempotency key, across crashes and replicas.
//!
//! ```sh
//! cargo run --example payments --all-features -- --listen 127.0.0.1:8080 --store sqlite://payments.db
//! curl -i 127.0.0.1:8080/charges -H 'Authorization: Bearer shop' -H 'Idempotency-Key: order-1' \
//!     --json '{"amount": 120}'
//! curl 127.0.0.1:8080/charges -H 'Authorization: Bearer shop'
//! ```

mod api;
mod books;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
use clap::Parser;
use tokio::net::TcpSocket;
use tower_keel::idempotency::IdempotencySettings;

/// A payments service that charges once for each idempotency key
#[derive(Parser)]
#[command(name = "payments")]
struct Arguments {
    /// The address to serve on
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// memory, sqlite://FILE, postgres://… or redis://…
    #[arg(long, default_value = "memory")]
    store: String,
    /// How long after a crash a running request is taken for dead
    #[arg(long, default_value = "15s", value_parser = humantime::parse_duration)]
    lease: Duration,
}

#[tokio::main]
async fn main() -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    match serve(Arguments::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("payments: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(Arguments { listen, store, lease }: Arguments) -> anyhow::Result<()> {
    let (books, once) = books::open(&store).await?;
    let once = once.with(IdempotencySettings::default().require_key(true).lease(lease))?;
    let handlers = once.handle();

    let socket = if listen.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(listen).map_err(|error| anyhow::anyhow!("cannot listen on {listen}: {error}"))?;
    let listener = socket.listen(4096)?;
    let stop = stop_signal().context("cannot watch for signals")?;
    println!("listening on {}", listener.local_addr()?);

    axum::serve(listener, api::router(books, once)).with_graceful_shutdown(stop).await?;
    // Handlers whose callers have disconnected are still running.
    handlers.drained().await;
    Ok(())
}

#[cfg(unix)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(windows)]
fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move { interrupt.recv().await.unwrap_or_default() })
}
