//! What differs between the SQL databases, and the clauses that do not.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::{Database, SqlStr};

/// A bound value.
#[derive(Clone, Copy, Debug)]
pub enum Param<'a> {
    Bytes(Option<&'a [u8]>),
    Bool(bool),
    Integer(i64),
}

/// The `LIMIT` of [`Dialect::SWEEP`].
pub(super) const SWEEP_BATCH_SIZE: u64 = 1000;

/// A record as a statement returns it.
#[derive(Debug)]
pub struct Row {
    pub id: Vec<u8>,
    pub token: Vec<u8>,
    /// `None` for a record that the statement wrote.
    pub lease_ended: Option<bool>,
    /// `None` for a record that the statement wrote, and empty if it exceeds `max_outcome_bytes`.
    pub outcome: Option<Vec<u8>>,
}

pub type SqlFuture<'a, T> = BoxFuture<'a, sqlx::Result<T>>;

/// What an error implies for the connection and for a retry.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum SqlErrorKind {
    /// The database rejected the statement, perhaps because of one of its rows.
    Rejected,
    DiskFull,
    /// The database or the pool is saturated.
    Busy,
    /// The statement needs [`Dialect::fetch_rows_isolated`].
    NeedsIsolation,
    /// The connection is unusable.
    BrokenConnection,
    /// The connection did not respond within the timeout.
    Timeout,
}

/// It is public only to appear in bounds, and cannot be named outside this crate.
pub trait Dialect: Database + Driver {
    /// Whether it runs in this process, with one writer at a time.
    const IS_EMBEDDED: bool;
    /// Follows a `WITH` that defines the table `operation`, applies the operations and returns [`Row`]s.
    const WRITE: &str;
    /// Where `WRITE` does not also return the records that it finds, this does.
    const READ: Option<&str>;
    /// Removes at most 1,000 expired records.
    const SWEEP: &str;
    /// Run first in a handler's transaction, with `$1` id and `$2` token. It returns a row only if
    /// the claim still holds its record.
    const AFTER_BEGIN: Option<&str>;
    /// Run last in it, also with `$3` outcome, `$4` retention and `$5` timeout in milliseconds. It
    /// returns a row only if the claim held its record, and the transaction is the one that began.
    const BEFORE_COMMIT: &str;
    /// sqlx's transaction depth while the handler has no savepoint of its own.
    const HANDLER_DEPTH: usize;

    /// The SQL that begins a handler's transaction, which may last `max_duration`.
    fn format_begin(max_duration: Duration) -> String;

    fn format_placeholder(number: usize) -> String;

    fn classify_error(error: &sqlx::Error) -> SqlErrorKind;

    /// Whether the default isolation level is above READ COMMITTED.
    fn has_strict_isolation(_: &mut Self::Connection) -> SqlFuture<'_, bool> {
        Box::pin(async { Ok(false) })
    }

    /// Runs after the begin. Raises sqlx's transaction depth to `HANDLER_DEPTH`, and ensures that nothing
    /// commits if the handler's savepoints unwind further. `may_commit` is false while it runs.
    fn guard_transaction(
        connection: &mut Self::Connection,
        may_commit: Arc<AtomicBool>,
    ) -> SqlFuture<'_, ()>;

    /// Returns sqlx's transaction depth, including the effect of cancelled operations.
    fn get_depth(connection: &mut Self::Connection) -> SqlFuture<'_, usize>;

    /// Commits a guarded transaction that is at `HANDLER_DEPTH`, and resets the depth to 0.
    fn commit(connection: &mut Self::Connection) -> SqlFuture<'_, ()>;

    /// Rolls back a guarded transaction from any depth, and resets the depth to 0.
    fn rollback(connection: &mut Self::Connection) -> SqlFuture<'_, ()>;

    /// Whether the connection is configured for a pooler that shares the server's sessions.
    fn is_configured_for_pooler(_: &Self::Connection) -> bool {
        false
    }

    /// Runs a statement in its own transaction. It is slower, and depends on no session state.
    fn fetch_rows_isolated(
        connection: &mut Self::Connection,
        sql: SqlStr,
        arguments: Self::Arguments,
        _timeout: Duration,
    ) -> SqlFuture<'_, Vec<Row>> {
        Self::fetch_rows(connection, sql, arguments, true)
    }
}

/// Runs statements, so that generic code needs none of sqlx's bounds for each type.
pub trait Driver: Database {
    fn bind_arguments(params: &[Param<'_>]) -> Self::Arguments;

    /// Runs the statement to its end, so the rows come only after its commit.
    fn fetch_rows(
        connection: &mut Self::Connection,
        sql: SqlStr,
        arguments: Self::Arguments,
        is_named: bool,
    ) -> SqlFuture<'_, Vec<Row>>;

    /// Returns the count of affected rows.
    fn execute_script(connection: &mut Self::Connection, sql: SqlStr) -> SqlFuture<'_, u64>;
}

macro_rules! impl_driver {
    ($database:ty) => {
        const _: () = {
            use sqlx::{Arguments, SqlStr};
            use $crate::sql::dialect::{Driver, Param, Row, SqlFuture};

            impl Driver for $database {
                fn bind_arguments(params: &[Param<'_>]) -> Self::Arguments {
                    let mut arguments = Self::Arguments::default();
                    for param in params {
                        match *param {
                            Param::Bytes(bytes) => arguments.add(bytes),
                            Param::Bool(value) => arguments.add(value),
                            Param::Integer(integer) => arguments.add(integer),
                        }
                        .expect("an outcome is far below the largest value");
                    }
                    arguments
                }

                fn fetch_rows(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                    arguments: Self::Arguments,
                    is_named: bool,
                ) -> SqlFuture<'_, Vec<Row>> {
                    let query = sqlx::query_as_with(sql, arguments).persistent(is_named);
                    Box::pin(async {
                        let tuples = query.fetch_all(connection).await?;
                        let to_row = |(id, token, lease_ended, outcome)| Row {
                            id,
                            token,
                            lease_ended,
                            outcome,
                        };
                        Ok(tuples.into_iter().map(to_row).collect())
                    })
                }

                fn execute_script(
                    connection: &mut Self::Connection,
                    sql: SqlStr,
                ) -> SqlFuture<'_, u64> {
                    let execution = sqlx::Executor::execute(connection, sqlx::raw_sql(sql));
                    Box::pin(async { Ok(execution.await?.rows_affected()) })
                }
            }
        };
    };
}

/// The text of a clause. `$now` is the database's clock, in Unix milliseconds.
#[rustfmt::skip]
macro_rules! sql {
    (columns, $now:expr) => {
        concat!("record.id, record.token, record.lease_end <= ", $now, " AS lease_ended, ",
            "CASE WHEN length(record.outcome) > operation.max_outcome_bytes THEN substr(record.outcome, 1, 0) ELSE record.outcome END AS outcome")
    };
    // The live record of a claim, or the record that another operation's token holds.
    (matches, $now:expr) => {
        concat!(
            "record.id = operation.id AND record.expires > ", $now,
            " AND (operation.is_claim OR record.token = operation.token AND record.outcome IS NULL)"
        )
    };
    (write_if, $condition:expr, $now:expr) => {
        concat!(
            " INSERT INTO keel_idempotency AS stored (id, token, lease_end, expires, outcome) ",
            "SELECT id, token, ", $now, " + lease, ", $now, " + ttl, outcome FROM operation WHERE ", $condition,
            " ON CONFLICT (id) DO UPDATE SET token = excluded.token, lease_end = excluded.lease_end, ",
            "expires = excluded.expires, outcome = excluded.outcome WHERE stored.expires <= ", $now,
            " OR stored.token = excluded.token AND stored.outcome IS NULL", $crate::sql::dialect::sql!(written)
        )
    };
    (written) => {
        " RETURNING id, token, CAST(NULL AS BOOLEAN), CAST(NULL AS BYTEA)"
    };
    (sweep, $lock:expr, $now:expr) => {
        concat!(
            "DELETE FROM keel_idempotency WHERE id IN (SELECT id FROM keel_idempotency WHERE expires <= ",
            $now, " ORDER BY expires LIMIT 1000", $lock, ")"
        )
    };
}

pub(super) use {impl_driver, sql};
