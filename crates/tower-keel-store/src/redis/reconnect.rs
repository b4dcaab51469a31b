//! Replaces a connection that has failed.
//!
//! The client library reconnects only after a connection is closed. It keeps one that is
//! unresponsive or leads to a former primary, and stops for good after one authentication failure.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use redis::{Cmd, ConnectionInfo, FromRedisValue};
use tokio::sync::watch;
use tokio::time::{self, sleep};

use super::connection::Connection;
use crate::error::StoreError;

/// Bounds start-up against an unresponsive server. It exceeds the default operation timeout.
const INITIAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The minimum time between connection attempts, and how long a command waits for the first one.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

pub(super) struct ReconnectingClient {
    connection: watch::Sender<Arc<Connection>>,
    is_reconnecting: AtomicBool,
    /// Whether the most recently finished command succeeded.
    is_healthy: AtomicBool,
    allow_eviction: bool,
}

impl ReconnectingClient {
    pub(super) async fn connect(
        address: ConnectionInfo,
        allow_eviction: bool,
    ) -> Result<Arc<Self>, StoreError> {
        let connection = Connection::open(address, allow_eviction, INITIAL_CONNECT_TIMEOUT).await?;
        connection.log_durability_warnings();
        Ok(Arc::new(Self {
            connection: watch::Sender::new(Arc::new(connection)),
            is_reconnecting: AtomicBool::new(false),
            is_healthy: AtomicBool::new(true),
            allow_eviction,
        }))
    }

    /// Runs `command`, which must be idempotent.
    pub(super) async fn run_command<T: FromRedisValue>(
        self: &Arc<Self>,
        command: &Cmd,
        timeout: Duration,
    ) -> Result<T, StoreError> {
        let mut connections = self.connection.subscribe();
        let connection = connections.borrow_and_update().clone();
        // The caller drops this future at `timeout`, so a hang must be detected slightly earlier.
        let result = match time::timeout(timeout - timeout / 20, connection.query(command)).await {
            Ok(Err(error)) if connection.needs_reconnect(&error) => {
                self.start_reconnect(&connection, timeout);
                match time::timeout(RECONNECT_INTERVAL, connections.changed()).await {
                    Ok(_) => {
                        let connection = connections.borrow().clone();
                        connection.query(command).await
                    }
                    Err(_) => Err(error),
                }
            }
            Ok(result) => result,
            Err(_) => {
                self.start_reconnect(&connection, timeout);
                return Err(StoreError::failed(format!(
                    "a Redis command exceeded `store_timeout` ({timeout:?})"
                )));
            }
        };
        self.is_healthy.store(result.is_ok(), SeqCst);
        result.map_err(|error| match error.code() {
            Some("OOM") => StoreError::Full,
            _ => StoreError::failed(error),
        })
    }

    /// Commands keep using `failed` until it is replaced, since most nodes of a cluster still work.
    fn start_reconnect(self: &Arc<Self>, failed: &Arc<Connection>, timeout: Duration) {
        self.is_healthy.store(false, SeqCst);
        if !Arc::ptr_eq(failed, &self.connection.borrow()) {
            return;
        }
        let was_reconnecting = self.is_reconnecting.swap(true, SeqCst);
        if !was_reconnecting {
            tokio::spawn(ReconnectTask(Arc::downgrade(self)).run(timeout));
        }
    }
}

/// Clears `is_reconnecting` on drop.
struct ReconnectTask(Weak<ReconnectingClient>);

impl ReconnectTask {
    async fn run(self, timeout: Duration) {
        while let Some(client) = self.0.upgrade() {
            let failed = client.connection.borrow().clone();
            let result = failed.reopen(client.allow_eviction, timeout).await;
            let is_connected = result.is_ok();
            match result {
                Ok(connection) => drop(client.connection.send_replace(Arc::new(connection))),
                Err(error) => tracing::warn!(%error, "failed to reconnect to Redis"),
            }
            sleep(RECONNECT_INTERVAL).await;
            if is_connected || client.is_healthy.load(SeqCst) {
                return;
            }
        }
    }
}

impl Drop for ReconnectTask {
    fn drop(&mut self) {
        if let Some(client) = self.0.upgrade() {
            client.is_reconnecting.store(false, SeqCst);
        }
    }
}
