//! The store on SQLite.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous,
    SqliteTransactionManager,
};
use sqlx::{Connection, Sqlite, SqliteConnection};
use sqlx_core::transaction::TransactionManager;

use super::dialect::{Dialect, SqlErrorKind, SqlFuture, impl_driver, sql};
use super::store::SqlStore;
use crate::error::StoreError;

const SQLITE_BUSY: u32 = 5;
const SQLITE_FULL: u32 = 13;
const MAX_OPEN_ATTEMPTS: u32 = 20;
const OPEN_RETRY_DELAY: Duration = Duration::from_millis(50);

/// A store in a SQLite file, which processes on one machine can share.
///
/// SQLite has one writer, so transactional handlers run one at a time, and new keys wait for the
/// one that is running. Replays do not wait.
pub type SqliteStore = SqlStore<Sqlite>;

impl SqliteStore {
    /// The SQL that creates the table and its index, if they do not exist.
    pub const SCHEMA: &str = include_str!("sqlite.sql");

    /// Opens or creates the file and the table, with a write-ahead log that is synced at each commit.
    ///
    /// # Errors
    ///
    /// If the file cannot be opened or is not a database. The error names the file.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, StoreError> {
        let options = SqliteConnectOptions::new()
            .filename(&path)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full);
        let pool = SqlitePoolOptions::new().test_before_acquire(false).connect_lazy_with(options);
        let mut attempt = 1;
        loop {
            match sqlx::raw_sql(Self::SCHEMA).execute(&pool).await {
                Ok(_) => return Ok(Self::new(pool)),
                // SQLite does not wait for its lock when two processes set up a new file at once.
                Err(error)
                    if error.as_database_error().is_some()
                        && Sqlite::classify_error(&error) == SqlErrorKind::Busy
                        && attempt < MAX_OPEN_ATTEMPTS =>
                {
                    attempt += 1
                }
                Err(error) => {
                    let path = path.as_ref().display();
                    return Err(StoreError::failed(format!("cannot open {path}: {error}")));
                }
            }
            tokio::time::sleep(OPEN_RETRY_DELAY).await;
        }
    }

    /// Runs [`SCHEMA`](Self::SCHEMA), for a store made with [`new`](Self::new).
    ///
    /// # Errors
    ///
    /// If the database rejects the statements.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        sqlx::raw_sql(Self::SCHEMA).execute(self.pool()).await.map_err(StoreError::failed)?;
        Ok(())
    }
}

macro_rules! now {
    () => {
        "CAST(unixepoch('subsec') * 1000 AS INTEGER)"
    };
}

impl_driver!(Sqlite);

impl Dialect for Sqlite {
    const IS_EMBEDDED: bool = true;
    const WRITE: &str = sql!(
        write_if,
        concat!(
            "is_claim <> EXISTS (SELECT 1 FROM keel_idempotency record WHERE ",
            sql!(matches, now!()),
            ")"
        ),
        now!()
    );
    // CROSS JOIN fixes the order, so that each operation is one lookup in the index.
    const READ: Option<&str> = Some(concat!(
        " SELECT ",
        sql!(columns, now!()),
        " FROM operation CROSS JOIN keel_idempotency record ON ",
        sql!(matches, now!())
    ));
    const SWEEP: &str = sql!(sweep, "", now!());
    // No lease can be renewed while another transaction is open, so a claim may have been taken over
    // while it waited. The marker is visible only inside this transaction: if SQLite rolls back by
    // itself under the handler, the marker is gone, and a success is not recorded without its writes.
    const AFTER_BEGIN: Option<&str> = Some(concat!(
        "UPDATE keel_idempotency SET lease_end = -1 WHERE id = $1 AND token = $2 AND outcome IS NULL AND expires > ",
        now!(),
        sql!(written)
    ));
    const BEFORE_COMMIT: &str = concat!(
        "UPDATE keel_idempotency SET outcome = $3, expires = ",
        now!(),
        " + $4 WHERE id = $1 AND token = $2 AND outcome IS NULL AND lease_end = -1",
        sql!(written)
    );
    const HANDLER_DEPTH: usize = 1;

    fn format_begin(_: Duration) -> String {
        "BEGIN IMMEDIATE".to_owned()
    }

    // After SQLite or sqlx has rolled back, each further statement of the handler would autocommit.
    fn guard_transaction(
        connection: &mut SqliteConnection,
        may_commit: Arc<AtomicBool>,
    ) -> SqlFuture<'_, ()> {
        Box::pin(async move {
            connection.lock_handle().await?.set_commit_hook(move || may_commit.load(SeqCst));
            Ok(())
        })
    }

    fn get_depth(connection: &mut SqliteConnection) -> SqlFuture<'_, usize> {
        Box::pin(async {
            // The connection's worker thread updates the depth as it runs queued commands.
            connection.ping().await?;
            Ok(SqliteTransactionManager::get_transaction_depth(connection))
        })
    }

    fn commit(connection: &mut SqliteConnection) -> SqlFuture<'_, ()> {
        Box::pin(SqliteTransactionManager::commit(connection))
    }

    fn rollback(connection: &mut SqliteConnection) -> SqlFuture<'_, ()> {
        Box::pin(async {
            // After a cancelled commit the worker ignores one queued rollback, so queue one now.
            SqliteTransactionManager::start_rollback(connection);
            for _ in 0..Self::get_depth(connection).await? {
                SqliteTransactionManager::rollback(connection).await?;
            }
            Ok(())
        })
    }

    fn format_placeholder(_: usize) -> String {
        "?".to_owned()
    }

    fn classify_error(error: &sqlx::Error) -> SqlErrorKind {
        let code = error.as_database_error().and_then(|error| error.code()?.parse::<u32>().ok());
        // The higher bits of a code give details.
        match code.map(|code| code & 0xff) {
            None | Some(SQLITE_BUSY) => SqlErrorKind::Busy,
            Some(SQLITE_FULL) => SqlErrorKind::DiskFull,
            Some(_) => SqlErrorKind::Rejected,
        }
    }
}
