//! The store on PostgreSQL.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use sqlx::postgres::{PgArguments, PgTransactionManager};
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, Postgres, Row as _, SqlSafeStr, SqlStr,
};
use sqlx_core::transaction::{TransactionManager, begin_ansi_transaction_sql};

use super::dialect::{Dialect, Driver, Row, SqlErrorKind, SqlFuture, impl_driver, sql};
use super::store::SqlStore;
use crate::error::StoreError;

/// A store in a PostgreSQL table, on your own pool.
///
/// Create the table with [`create_schema`](Self::create_schema), or put [`SCHEMA`](Self::SCHEMA) in
/// a migration of your own. The table's name is not qualified, so `search_path` chooses its schema.
pub type PostgresStore = SqlStore<Postgres>;

impl PostgresStore {
    /// The SQL that creates the table and its index, if they do not exist.
    pub const SCHEMA: &str = include_str!("postgres.sql");

    /// Checks that the store can work on this pool, and runs [`SCHEMA`](Self::SCHEMA) unless the
    /// table is there already. Replicas may call it at the same time.
    ///
    /// # Errors
    ///
    /// If the database cannot be reached, or the store could not work on it. The error says why, and
    /// what to change.
    pub async fn create_schema(&self) -> Result<(), StoreError> {
        let mut connection = self.pool().acquire().await.map_err(StoreError::failed)?;
        let add_remedy = |remedy| move |error| StoreError::failed(format!("{error}; {remedy}"));
        let mut transaction = connection.begin_with("BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE").await.map_err(add_remedy(
            "connect to the primary, either directly or through a pooler in session or transaction mode",
        ))?;
        // Even with `IF NOT EXISTS`, CREATE INDEX waits for a VACUUM, and every write waits behind it.
        // It would also make a second table, if the first is later in the search path.
        let find_table = "SELECT WHERE to_regclass('keel_idempotency') IS NOT NULL";
        if transaction.fetch_all(find_table).await.map_err(StoreError::failed)?.is_empty() {
            // `IF NOT EXISTS` alone fails when two sessions race. The lock's number is "keel" in ASCII.
            let create =
                concat!("SELECT pg_advisory_xact_lock(1801807212);", include_str!("postgres.sql"));
            let remedy = "let this user create tables, or run PostgresStore::SCHEMA as one who may";
            transaction.execute(create).await.map_err(add_remedy(remedy))?;
        }
        let missing_privileges = "SELECT FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE', 'DELETE']) needed \
                       WHERE NOT has_table_privilege('keel_idempotency', needed)";
        if !transaction.fetch_all(missing_privileges).await.map_err(StoreError::failed)?.is_empty()
        {
            return Err(StoreError::failed(
                "this user lacks privileges; GRANT SELECT, INSERT, UPDATE, DELETE ON keel_idempotency",
            ));
        }
        transaction.commit().await.map_err(StoreError::failed)
    }
}

// `now()` is constant during a handler's transaction.
macro_rules! now {
    () => {
        "floor(extract(epoch FROM statement_timestamp()) * 1000)::bigint"
    };
}

/// Keeps the handler from ending the transaction through sqlx's savepoints.
///
/// Each nested `begin` that fails or is cancelled lowers sqlx's depth by one level too many. At
/// depth 1 sqlx would send ROLLBACK or COMMIT, and later writes would autocommit. No number of spare
/// levels prevents that in a loop, so these three end the session first:
///
/// | Leaving depth | Savepoint | Effect |
/// |---|---|---|
/// | 4 | 3, absent | An error aborts the transaction, so savepoint 2 cannot be released. |
/// | 3 | 2 | The rollback unsets `keel.open` and turns `exit_on_error` on. |
/// | 2 | 1, absent | The error is fatal, and the server closes the connection. |
///
/// An error reverts the settings of the innermost savepoint. `keel_handler` has none, so the
/// handler's own errors are not fatal.
const INSTALL_GUARD: &str = "RELEASE _sqlx_savepoint_1; SET LOCAL exit_on_error = on; \
    SAVEPOINT _sqlx_savepoint_2; SET LOCAL exit_on_error = off; SET LOCAL keel.open = 'yes'; \
    SAVEPOINT keel_handler";

impl_driver!(Postgres);

impl Dialect for Postgres {
    const IS_EMBEDDED: bool = false;
    // A repeat only reads. A claim has no row if a concurrent insert came after this statement's
    // snapshot. A record that another session has locked is skipped, and blocks no other.
    // The LIMIT and the FOR UPDATE keep the planner from joining by a scan of the table, which would
    // look cheapest while the table is new, and would then stay in the cached plan.
    const WRITE: &str = concat!(
        ", seen AS (SELECT stored.* FROM operation, LATERAL (SELECT ",
        sql!(columns, now!()),
        ", ",
        sql!(matches, now!()),
        " AS matches FROM keel_idempotency record WHERE record.id = operation.id LIMIT 1) stored), written AS (",
        sql!(
            write_if,
            concat!(
                "CASE WHEN id NOT IN (SELECT id FROM seen) THEN is_claim ",
                "ELSE EXISTS (SELECT FROM keel_idempotency record WHERE record.id = operation.id AND is_claim <> (",
                sql!(matches, now!()),
                ") FOR UPDATE SKIP LOCKED) END"
            ),
            now!()
        ),
        ") SELECT id, token, lease_ended, outcome FROM seen WHERE matches UNION ALL SELECT * FROM written"
    );
    const READ: Option<&str> = None;
    const SWEEP: &str = concat!(
        "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; ",
        sql!(sweep, " FOR UPDATE SKIP LOCKED", now!())
    );
    const AFTER_BEGIN: Option<&str> = None;
    // An UPDATE would search the index, which under SERIALIZABLE makes handlers with different keys
    // conflict. If the record is gone this inserts one, which is rolled back for lack of a row.
    const BEFORE_COMMIT: &str = concat!(
        "WITH written AS (INSERT INTO keel_idempotency AS stored (id, token, lease_end, expires, outcome) ",
        "SELECT $1, $2, -1, ",
        now!(),
        " + $4, $3 WHERE current_setting('keel.open', true) = 'yes' ",
        "AND set_config('idle_in_transaction_session_timeout', least($5, 2147483647)::text, true) IS NOT NULL ",
        "ON CONFLICT (id) DO UPDATE SET expires = excluded.expires, outcome = excluded.outcome ",
        "WHERE stored.token = $2 AND stored.outcome IS NULL AND stored.expires > ",
        now!(),
        " RETURNING id, token, lease_end) ",
        "SELECT id, token, NULL::boolean, NULL::bytea FROM written WHERE lease_end <> -1"
    );
    const HANDLER_DEPTH: usize = 4;

    fn format_begin(max_duration: Duration) -> String {
        format!("BEGIN READ WRITE; {}", format_idle_timeout(max_duration))
    }

    fn guard_transaction(connection: &mut PgConnection, _: Arc<AtomicBool>) -> SqlFuture<'_, ()> {
        Box::pin(async {
            for _ in 1..Self::HANDLER_DEPTH {
                PgTransactionManager::begin(connection, None).await?;
            }
            connection.execute(INSTALL_GUARD).await?;
            Ok(())
        })
    }

    fn get_depth(connection: &mut PgConnection) -> SqlFuture<'_, usize> {
        Box::pin(async { Ok(PgTransactionManager::get_transaction_depth(connection)) })
    }

    fn commit(connection: &mut PgConnection) -> SqlFuture<'_, ()> {
        Box::pin(end_transaction(connection, "COMMIT"))
    }

    fn rollback(connection: &mut PgConnection) -> SqlFuture<'_, ()> {
        Box::pin(end_transaction(connection, "ROLLBACK"))
    }

    fn format_placeholder(number: usize) -> String {
        format!("${number}")
    }

    fn classify_error(error: &sqlx::Error) -> SqlErrorKind {
        let code = match error {
            sqlx::Error::Database(error) => error.code().unwrap_or_default(),
            sqlx::Error::Io(error) if error.kind() == io::ErrorKind::TimedOut => {
                return SqlErrorKind::Timeout;
            }
            sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed => return SqlErrorKind::Busy,
            _ => return SqlErrorKind::BrokenConnection,
        };
        match &*code {
            // A pooler has sent the statement to a session that knows its name as another's, or
            // not at all. Or the default isolation has been raised.
            "08P01" | "26000" | "42P05" | "40001" => SqlErrorKind::NeedsIsolation,
            "53100" => SqlErrorKind::DiskFull,
            // A statement timeout, or too many connections.
            "57014" | "53300" => SqlErrorKind::Busy,
            // A standby, which cannot write.
            "25006" | "0A000" => SqlErrorKind::BrokenConnection,
            _ if ["08", "25P03", "28", "57"].iter().any(|class| code.starts_with(class)) => {
                SqlErrorKind::BrokenConnection
            }
            _ => SqlErrorKind::Rejected,
        }
    }

    fn has_strict_isolation(connection: &mut PgConnection) -> SqlFuture<'_, bool> {
        Box::pin(async {
            let rows = connection.fetch_all("SHOW default_transaction_isolation").await?;
            let level: &str = rows.first().ok_or(sqlx::Error::RowNotFound)?.try_get(0)?;
            Ok(!level.starts_with("read "))
        })
    }

    fn is_configured_for_pooler(connection: &PgConnection) -> bool {
        connection.cached_statements_size() == 0
    }

    // A pooler keeps a transaction on one session, and a statement with no name leaves nothing there.
    fn fetch_rows_isolated(
        connection: &mut PgConnection,
        sql: SqlStr,
        arguments: PgArguments,
        timeout: Duration,
    ) -> SqlFuture<'_, Vec<Row>> {
        Box::pin(async move {
            // The server must time out first, or its lock wait would look like a lost connection.
            let statement_timeout = to_timeout_millis(timeout / 2);
            let set_idle_timeout = format_idle_timeout(timeout / 2);
            let begin = format!(
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = {statement_timeout}; {set_idle_timeout}"
            );
            let mut transaction = connection.begin_with(AssertSqlSafe(begin)).await?;
            // sqlx would find the same text among its named statements.
            let unnamed = AssertSqlSafe(format!("{} ", sql.as_str())).into_sql_str();
            let rows = Self::fetch_rows(&mut transaction, unnamed, arguments, false).await?;
            transaction.commit().await?;
            Ok(rows)
        })
    }
}

/// Runs `command`, which is COMMIT or ROLLBACK, and resets sqlx's depth to 0 in one round trip.
///
/// sqlx lowers its depth only by sending a statement for each level. Those are queued against an
/// empty transaction, and go out with the pool's ping.
async fn end_transaction(connection: &mut PgConnection, command: &str) -> sqlx::Result<()> {
    let depth = PgTransactionManager::get_transaction_depth(connection);
    let mut script = command.to_owned();
    for level in 0..depth {
        script.push_str("; ");
        script.push_str(begin_ansi_transaction_sql(level).as_str());
    }
    connection.execute(AssertSqlSafe(script)).await?;
    for _ in 0..depth {
        PgTransactionManager::start_rollback(connection);
    }
    Ok(())
}

/// The server does not detect an unresponsive client, and would keep its locks.
fn format_idle_timeout(timeout: Duration) -> String {
    format!("SET LOCAL idle_in_transaction_session_timeout = {}", to_timeout_millis(timeout))
}

fn to_timeout_millis(timeout: Duration) -> u128 {
    timeout.as_millis().clamp(1, i32::MAX as u128)
}
