//! Uses the pool's connections with a timeout on every wait.
//!
//! sqlx returns a connection to the pool after a cancelled query, and then waits for it with no
//! timeout. So a connection in an unknown state is closed instead.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use sqlx::pool::PoolConnection;
use sqlx::{Database, Pool, SqlStr};
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, watch};
use tokio::time::{Instant, timeout, timeout_at};

use super::dialect::{Dialect, Param, Row, SqlErrorKind, SqlFuture};
use crate::error::StoreError;

/// Behind a connection pooler, named statements fail well before this many have succeeded.
const MIN_NAMED_SUCCESSES: u32 = 100;

/// The latest evidence of lost connections, which a handler blocked on one cannot detect.
#[derive(Clone, Copy)]
pub(super) struct ConnectionLoss {
    /// Transactions that began before this are presumed lost.
    pub(super) observed_at: Instant,
    /// When those transactions are aborted.
    pub(super) abort_at: Instant,
}

/// A pool, and what is known about its server.
pub(super) struct PoolState<DB: Database> {
    pub(super) pool: Pool<DB>,
    is_embedded: bool,
    pub(super) connection_loss: watch::Sender<ConnectionLoss>,
    /// Whether the default isolation level is above READ COMMITTED.
    has_strict_isolation: OnceCell<bool>,
    /// Whether all further statements need [`Dialect::fetch_rows_isolated`].
    needs_isolation: AtomicBool,
    /// How many named statements have succeeded, up to [`MIN_NAMED_SUCCESSES`].
    named_success_count: AtomicU32,
    /// After a timeout, statements are isolated for their `statement_timeout`. A server that waits
    /// for a lock does not detect a closed connection, and would run out of connections.
    has_timed_out: AtomicBool,
}

impl<DB: Dialect> PoolState<DB> {
    pub(super) fn new(pool: Pool<DB>) -> Arc<Self> {
        let now = Instant::now();
        Arc::new(Self {
            pool,
            is_embedded: DB::IS_EMBEDDED,
            connection_loss: watch::Sender::new(ConnectionLoss { observed_at: now, abort_at: now }),
            has_strict_isolation: OnceCell::new(),
            needs_isolation: AtomicBool::new(false),
            named_success_count: AtomicU32::new(0),
            has_timed_out: AtomicBool::new(false),
        })
    }

    pub(super) fn create_session(self: &Arc<Self>, timeout: Duration) -> Session<DB> {
        Session { pool_state: self.clone(), connection: None, is_dirty: false, timeout }
    }

    /// Whether to name a statement that cannot be retried, such as the last of a transaction.
    pub(super) fn supports_named_statements(&self) -> bool {
        self.is_embedded
            || !self.needs_isolation.load(Relaxed)
                && self.named_success_count.load(Relaxed) >= MIN_NAMED_SUCCESSES
    }

    fn is_exhausted(&self) -> bool {
        self.pool.num_idle() == 0 && self.pool.size() >= self.pool.options().get_max_connections()
    }

    fn record_connection_loss(&self, loss: ConnectionLoss) {
        self.connection_loss.send_if_modified(|latest| {
            let is_later = loss.observed_at > latest.observed_at;
            if is_later {
                *latest = loss;
            }
            is_later
        });
    }

    /// What broke one connection has probably broken all, and each would cost a full timeout.
    fn close_idle_connections(&self) {
        for _ in 0..self.pool.num_idle() {
            let Some(connection) = self.pool.try_acquire() else { break };
            drop(connection.detach());
        }
    }
}

/// A sequence of statements on one connection, which is acquired on first use.
pub(super) struct Session<DB: Database> {
    pub(super) pool_state: Arc<PoolState<DB>>,
    pub(super) connection: Option<PoolConnection<DB>>,
    /// Whether the connection may have an unfinished statement or transaction.
    pub(super) is_dirty: bool,
    pub(super) timeout: Duration,
}

impl<DB: Dialect> Session<DB> {
    /// Runs `operation` on the session's connection, within `self.timeout`.
    pub(super) async fn run<T>(
        &mut self,
        operation: impl FnOnce(&mut DB::Connection) -> SqlFuture<'_, T>,
    ) -> Result<T, SqlError> {
        let started_at = Instant::now();
        let mut is_waiting_for_pool = self.pool_state.is_exhausted();
        let future = async {
            let connection = match &mut self.connection {
                Some(connection) => connection,
                empty => empty.insert(self.pool_state.pool.acquire().await?),
            };
            is_waiting_for_pool = false;
            self.is_dirty = true;
            operation(connection).await
        };
        let source = match timeout_at(started_at + self.timeout, future).await {
            Ok(Ok(output)) => {
                self.is_dirty = false;
                return Ok(output);
            }
            Ok(Err(error)) => error,
            Err(_) if is_waiting_for_pool => sqlx::Error::PoolTimedOut,
            Err(_) => sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()),
        };
        let kind = DB::classify_error(&source);
        self.record_error(kind, started_at);
        Err(SqlError { kind, source: Arc::new(source) })
    }

    fn record_error(&mut self, kind: SqlErrorKind, started_at: Instant) {
        let is_timeout = kind == SqlErrorKind::Timeout;
        let is_broken = kind == SqlErrorKind::BrokenConnection;
        if is_timeout || is_broken && self.connection.is_some() {
            // One stale connection is weaker evidence than a timeout, so handlers get time to finish.
            let abort_at = started_at + self.timeout - self.timeout / 5;
            let loss = ConnectionLoss { observed_at: started_at, abort_at };
            self.pool_state.record_connection_loss(loss);
        }
        self.is_dirty = is_timeout || is_broken;
        if self.is_dirty {
            self.release_connection();
            self.pool_state.close_idle_connections();
        }
        if kind == SqlErrorKind::NeedsIsolation {
            self.pool_state.needs_isolation.store(true, Relaxed);
        }
        if is_timeout {
            self.pool_state.has_timed_out.store(true, Relaxed);
        }
    }

    pub(super) async fn has_strict_isolation(&mut self) -> Result<bool, SqlError> {
        if let Some(&is_strict) = self.pool_state.has_strict_isolation.get() {
            return Ok(is_strict);
        }
        let is_strict = self.run(DB::has_strict_isolation).await?;
        let _ = self.pool_state.has_strict_isolation.set(is_strict);
        Ok(is_strict)
    }

    /// Runs `sql`, which must be idempotent, with one retry.
    pub(super) async fn query(
        &mut self,
        sql: SqlStr,
        params: &[Param<'_>],
    ) -> Result<Vec<Row>, SqlError> {
        match self.query_once(sql.clone(), params).await {
            // An idle connection may have been closed long ago, or lead to a former primary.
            Err(SqlError {
                kind: SqlErrorKind::BrokenConnection | SqlErrorKind::NeedsIsolation,
                ..
            }) => self.query_once(sql, params).await,
            result => result,
        }
    }

    async fn query_once(
        &mut self,
        sql: SqlStr,
        params: &[Param<'_>],
    ) -> Result<Vec<Row>, SqlError> {
        let is_strict = self.has_strict_isolation().await?;
        let state = self.pool_state.clone();
        let arguments = DB::bind_arguments(params);
        if is_strict || state.needs_isolation.load(Relaxed) || state.has_timed_out.load(Relaxed) {
            let timeout = self.timeout;
            let rows = self
                .run(|connection| DB::fetch_rows_isolated(connection, sql, arguments, timeout))
                .await?;
            state.has_timed_out.store(false, Relaxed);
            return Ok(rows);
        }
        let rows = self.run(|connection| DB::fetch_rows(connection, sql, arguments, true)).await?;
        if self.connection.as_deref().is_some_and(DB::is_configured_for_pooler) {
            state.needs_isolation.store(true, Relaxed);
        }
        let increment = |count| MIN_NAMED_SUCCESSES.min(count + 1);
        state.named_success_count.update(Relaxed, Relaxed, increment);
        Ok(rows)
    }

    /// Keeps a busy worker from starving other users of the pool.
    pub(super) fn release_connection_if_contended(&mut self) {
        if self.pool_state.pool.is_closed() || self.pool_state.is_exhausted() {
            self.release_connection();
        }
    }
}

impl<DB: Database> Session<DB> {
    pub(super) fn release_connection(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
        let Ok(runtime) = Handle::try_current() else { return };
        if self.pool_state.is_embedded {
            // It cannot hang, and closing the last connection would lose an in-memory database.
            drop(connection);
        } else if self.is_dirty {
            drop(connection.detach());
        } else {
            // Dropping it would do the same, with no timeout on the pool's ping.
            runtime.spawn(timeout(self.timeout, connection.return_to_pool()));
        }
    }
}

impl<DB: Database> Drop for Session<DB> {
    fn drop(&mut self) {
        self.release_connection();
    }
}

/// A classified error, which every operation of a batch can share.
#[derive(Clone, Debug)]
pub(super) struct SqlError {
    pub(super) kind: SqlErrorKind,
    source: Arc<sqlx::Error>,
}

impl SqlError {
    /// Whether the database responded, and wrote nothing.
    pub(super) fn is_rejection(&self) -> bool {
        matches!(self.kind, SqlErrorKind::Rejected | SqlErrorKind::DiskFull)
    }
}

impl From<SqlError> for StoreError {
    fn from(error: SqlError) -> Self {
        match error.kind {
            SqlErrorKind::DiskFull => Self::Full,
            _ => Self::failed(error.source),
        }
    }
}
