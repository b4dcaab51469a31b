//! Round trips to the store's server, counted on the wire by a proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::bail;
use bytes::Bytes;
use http::HeaderValue;
use redis::{ConnectionAddr, IntoConnectionInfo};
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower_keel::IdempotencyLayer;
use tower_keel::idempotency::RedisStore;

use super::throughput::{build_app, build_postgres_layers};
use super::{Options, build_request, measure_mean_latency, scope_by_cookie};
use crate::report;

const REQUESTS: u64 = 200;

/// A lone Sync message, which sqlx sends in the background as a connection returns to its pool.
const POSTGRES_PING: &[u8] = b"S\0\0\0\x04";
/// After a handler's transaction, that ping starts with the rollbacks that reset sqlx's depth.
const POSTGRES_DEPTH_RESET: &[u8] = b"ROLLBACK TO SAVEPOINT";

#[derive(Default)]
struct Counts {
    trips: AtomicU64,
    pings: AtomicU64,
}

pub async fn run(options: &Options) -> anyhow::Result<()> {
    let counts = Arc::new(Counts::default());
    let mut layers = Vec::new();
    if let Some(url) = &options.postgres {
        let server: PgConnectOptions = url.parse()?;
        let port =
            spawn_proxy(server.get_host().to_owned(), server.get_port(), counts.clone()).await?;
        layers.extend(
            build_postgres_layers(server.host("127.0.0.1").port(port).ssl_mode(PgSslMode::Disable))
                .await?,
        );
    }
    if let Some(url) = &options.redis {
        let server = url.as_str().into_connection_info()?;
        let ConnectionAddr::Tcp(host, port) = server.addr().clone() else {
            bail!("--redis must be plain TCP")
        };
        let port = spawn_proxy(host, port, counts.clone()).await?;
        let store =
            RedisStore::connect(server.set_addr(ConnectionAddr::Tcp("127.0.0.1".into(), port)))
                .await?;
        layers.push(("Redis", IdempotencyLayer::new(store, scope_by_cookie())));
    }
    if layers.is_empty() {
        return Ok(());
    }

    let mut rows = Vec::new();
    for (name, layer) in layers {
        let mut app = build_app(layer)?;
        let mut cells = Vec::new();
        let [warm_up, caller] = [(); 2].map(|()| HeaderValue::from(rand::random::<u64>()));
        // The first pass opens the connections and prepares their statements. It is not reported.
        for (caller, is_replay) in [(&warm_up, false), (&caller, false), (&caller, true)] {
            let requests =
                (0..REQUESTS).map(|key| build_request("/", caller, key, &Bytes::new())).collect();
            measure_mean_latency(&mut app, requests, is_replay).await?;
            tokio::time::sleep(Duration::from_millis(50)).await;
            let [trips, pings] = [&counts.trips, &counts.pings]
                .map(|count| count.swap(0, Relaxed) as f64 / REQUESTS as f64);
            cells.push(format!("{trips:.1} ({pings:.1})"));
        }
        cells[0] = name.to_owned();
        rows.push(cells);
    }
    let title =
        "Round trips for a request, and in brackets the pool's pings, which it does not wait for.";
    report::table(title, 1, ["Store", "First", "Replay"], rows);
    Ok(())
}

/// Returns the port that it listens on.
async fn spawn_proxy(host: String, port: u16, counts: Arc<Counts>) -> anyhow::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let own_port = listener.local_addr()?.port();
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await
            && let Ok(server) = TcpStream::connect((host.as_str(), port)).await
        {
            tokio::spawn(forward_connection(client, server, counts.clone()));
        }
    });
    Ok(own_port)
}

fn is_ping(message: &[u8]) -> bool {
    // A query's text follows its type and its length.
    message == POSTGRES_PING
        || message.get(5..).is_some_and(|sql| sql.starts_with(POSTGRES_DEPTH_RESET))
}

/// A round trip starts when the client sends after the server has.
async fn forward_connection(
    mut client: TcpStream,
    mut server: TcpStream,
    counts: Arc<Counts>,
) -> std::io::Result<()> {
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let mut request_buffer = vec![0; 8192];
    let mut response = vec![0; 8192];
    let mut has_responded = true;
    loop {
        tokio::select! {
            length = client.read(&mut request_buffer) => {
                let sent = &request_buffer[..length?];
                if sent.is_empty() {
                    return Ok(());
                }
                if has_responded {
                    let counter = if is_ping(sent) { &counts.pings } else { &counts.trips };
                    counter.fetch_add(1, Relaxed);
                }
                has_responded = false;
                server.write_all(sent).await?;
            }
            length = server.read(&mut response) => {
                let sent = &response[..length?];
                if sent.is_empty() {
                    return Ok(());
                }
                has_responded = true;
                client.write_all(sent).await?;
            }
        }
    }
}
