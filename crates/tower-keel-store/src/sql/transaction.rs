//! The transaction that a handler shares with its record.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::Extensions;
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, Database, SqlSafeStr};
use sqlx_core::transaction::TransactionManager;
use tokio::runtime::Handle;
use tokio::sync::{OwnedSemaphorePermit, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::dialect::{Dialect, Param, SqlErrorKind, SqlFuture};
use super::fair_semaphore::{FairPermit, acquire_permit};
use super::session::{ConnectionLoss, Session, SqlError};
use super::store::SqlStore;
use crate::error::StoreError;
use crate::outcome::Outcome;
use crate::record::Claim;
use crate::store::StoreFuture;
use crate::transactional::{TransactionGuard, TransactionalStore};

/// The transaction in which this request's response will be stored.
///
/// A handler under `IdempotencyLayer::transactional` writes through it, with `&mut *transaction` as
/// the executor. The handler does not commit it, and must drop it by the end of its response. With
/// the `axum` feature it is an extractor.
pub struct Transaction<DB: Database> {
    /// Always `Some` while a handler owns it.
    open: Option<OpenTransaction<DB>>,
    /// Where `open` returns on drop.
    slot: Slot<DB>,
}

impl<DB: Database> Transaction<DB> {
    /// Takes the transaction from a request's `extensions`, as in a tonic handler.
    ///
    /// Returns `None` if the route is not transactional on this kind of database, or while the
    /// transaction is already taken.
    pub fn take(extensions: &Extensions) -> Option<Self> {
        extensions.get::<Slot<DB>>()?.take()
    }
}

impl<DB: Database> Deref for Transaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &Self::Target {
        self.open
            .as_ref()
            .and_then(|open| open.session.connection.as_deref())
            .expect("the transaction is open until it is dropped")
    }
}

impl<DB: Database> DerefMut for Transaction<DB> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        self.open
            .as_mut()
            .and_then(|open| open.session.connection.as_deref_mut())
            .expect("the transaction is open until it is dropped")
    }
}

impl<DB: Database> Drop for Transaction<DB> {
    fn drop(&mut self) {
        let Some(open) = self.open.take() else { return };
        match &mut *self.slot.0.lock() {
            SlotState::Open(vacancy) => *vacancy = Some(open),
            SlotState::Closed => open.spawn_rollback(),
        }
    }
}

impl<DB: Database> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("database", &DB::NAME).finish_non_exhaustive()
    }
}

impl<DB: Dialect> TransactionalStore for SqlStore<DB> {
    fn begin<'a>(
        &'a self,
        claim: &'a Claim,
        max_duration: Duration,
    ) -> StoreFuture<'a, Box<dyn TransactionGuard>> {
        Box::pin(async move {
            let pool_size = self.pool().options().get_max_connections();
            if !DB::IS_EMBEDDED && pool_size < 2 {
                return Err(StoreError::failed(format!(
                    "the pool's `max_connections` is {pool_size}, and a transaction needs at least 2"
                )));
            }
            let transaction_permit = self.0.transaction_permits.acquire(claim.scope).await;
            let write_permit = acquire_permit(self.0.write_permits.clone()).await;
            let mut open = OpenTransaction {
                session: self.0.pool_state.create_session(claim.timeout),
                started_at: Instant::now(),
                may_commit: Arc::new(AtomicBool::new(true)),
                rollback: DB::rollback,
                _transaction_permit: transaction_permit,
                _write_permit: write_permit,
            };
            let max_duration = max_duration.saturating_add(claim.timeout);
            let has_strict_isolation = match open.begin(max_duration).await {
                // An idle connection may have been closed long ago, or lead to a former primary.
                Err(error) if error.kind == SqlErrorKind::BrokenConnection => {
                    open.begin(max_duration).await?
                }
                result => result?,
            };
            if let Some(sql) = DB::AFTER_BEGIN {
                open.update_held_record(sql, &bind_claim(claim)).await?;
            }
            open.may_commit.store(false, SeqCst);
            let guard = SqlTransactionGuard {
                has_strict_isolation,
                started_at: open.started_at,
                connection_loss: self.0.pool_state.connection_loss.subscribe(),
                slot: Slot(Arc::new(Mutex::new(SlotState::Open(Some(open))))),
            };
            Ok(Box::new(guard) as Box<dyn TransactionGuard>)
        })
    }
}

/// Owns the slot, and closes it on drop.
struct SqlTransactionGuard<DB: Database> {
    slot: Slot<DB>,
    has_strict_isolation: bool,
    started_at: Instant,
    connection_loss: watch::Receiver<ConnectionLoss>,
}

impl<DB: Dialect> TransactionGuard for SqlTransactionGuard<DB> {
    fn attach(&self, extensions: &mut Extensions) {
        extensions.insert(self.slot.clone());
    }

    fn conflicts_with_renewal(&self) -> bool {
        self.has_strict_isolation
    }

    fn wait_for_connection_loss(&self) -> BoxFuture<'static, ()> {
        let started_at = self.started_at;
        let mut losses = self.connection_loss.clone();
        Box::pin(async move {
            let loss = losses.wait_for(|loss| loss.observed_at > started_at);
            let abort_at = loss.await.map_or(started_at, |loss| loss.abort_at);
            sleep_until(abort_at).await;
        })
    }

    fn commit<'a>(self: Box<Self>, claim: &'a Claim, outcome: &'a Outcome) -> StoreFuture<'a, ()> {
        Box::pin(async move {
            // After an error or a cancellation it returns to the slot, and `self` rolls it back.
            let mut transaction = self.slot.take().ok_or_else(|| {
                StoreError::failed("the handler still held its transaction after its response")
            })?;
            let open = transaction.open.as_mut().expect("the slot yields an open transaction");
            open.commit(claim, outcome).await?;
            transaction.open = None;
            Ok(())
        })
    }
}

impl<DB: Database> Drop for SqlTransactionGuard<DB> {
    fn drop(&mut self) {
        let state = std::mem::replace(&mut *self.slot.0.lock(), SlotState::Closed);
        if let SlotState::Open(Some(open)) = state {
            open.spawn_rollback();
        }
    }
}

/// Holds the transaction between uses. It is a request extension, so clones may outlive the request.
struct Slot<DB: Database>(Arc<Mutex<SlotState<DB>>>);

enum SlotState<DB: Database> {
    /// `None` while the transaction is taken.
    Open(Option<OpenTransaction<DB>>),
    Closed,
}

impl<DB: Database> Slot<DB> {
    fn take(&self) -> Option<Transaction<DB>> {
        let open = match &mut *self.0.lock() {
            SlotState::Open(open) => open.take()?,
            SlotState::Closed => return None,
        };
        Some(Transaction { open: Some(open), slot: self.clone() })
    }
}

impl<DB: Database> Clone for Slot<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Replaces sqlx's `Transaction`, which cannot give up an unresponsive connection to be closed.
struct OpenTransaction<DB: Database> {
    session: Session<DB>,
    started_at: Instant,
    /// False from the start of the handler until the commit, or until a rollback is confirmed.
    may_commit: Arc<AtomicBool>,
    /// [`Dialect::rollback`], for code that has no `Dialect` bound.
    rollback: fn(&mut DB::Connection) -> SqlFuture<'_, ()>,
    _transaction_permit: FairPermit,
    _write_permit: OwnedSemaphorePermit,
}

impl<DB: Dialect> OpenTransaction<DB> {
    /// Returns whether the isolation level is above READ COMMITTED.
    async fn begin(&mut self, max_duration: Duration) -> Result<bool, SqlError> {
        let has_strict_isolation = self.session.has_strict_isolation().await?;
        let sql = Some(AssertSqlSafe(DB::format_begin(max_duration)).into_sql_str());
        self.session
            .run(|connection| DB::TransactionManager::begin(connection, sql).boxed())
            .await?;
        self.started_at = Instant::now();
        let may_commit = self.may_commit.clone();
        self.session.run(|connection| DB::guard_transaction(connection, may_commit)).await?;
        Ok(has_strict_isolation)
    }

    async fn commit(&mut self, claim: &Claim, outcome: &Outcome) -> Result<(), StoreError> {
        let depth = self.session.run(DB::get_depth).await?;
        if depth != DB::HANDLER_DEPTH {
            return Err(StoreError::failed(format!(
                "the transaction depth is {depth}, expected {}: the handler leaked a savepoint, \
                 or a nested `begin` failed or was cancelled",
                DB::HANDLER_DEPTH
            )));
        }
        let [id, token] = bind_claim(claim);
        let outcome = outcome.to_bytes();
        let params = [
            id,
            token,
            Param::Bytes(Some(&outcome)),
            Param::Integer(claim.retention_millis()),
            Param::Integer(claim.timeout.as_millis() as i64),
        ];
        self.update_held_record(DB::BEFORE_COMMIT, &params).await?;
        self.may_commit.store(true, SeqCst);
        Ok(self.session.run(DB::commit).await?)
    }

    /// Runs `sql`, which returns a row only if the transaction still holds its record.
    async fn update_held_record(
        &mut self,
        sql: &'static str,
        params: &[Param<'_>],
    ) -> Result<(), StoreError> {
        let sql = sql.into_sql_str();
        let arguments = DB::bind_arguments(params);
        let is_named = self.session.pool_state.supports_named_statements();
        let rows =
            self.session.run(|connection| DB::fetch_rows(connection, sql, arguments, is_named));
        match rows.await?.len() {
            1 => Ok(()),
            _ => Err(StoreError::failed("the transaction no longer holds its record")),
        }
    }
}

impl<DB: Database> OpenTransaction<DB> {
    /// Holds the permits until the rollback ends, since a cancelled query still uses the connection.
    fn spawn_rollback(self) {
        let Ok(runtime) = Handle::try_current() else { return };
        let loss = *self.session.pool_state.connection_loss.borrow();
        // A connection that is presumed lost is closed on drop, which also rolls back.
        if loss.observed_at <= self.started_at {
            runtime.spawn(self.run_rollback());
        }
    }

    async fn run_rollback(mut self) {
        let Some(connection) = &mut self.session.connection else { return };
        if let Ok(Ok(())) = timeout(self.session.timeout, (self.rollback)(connection)).await {
            self.session.is_dirty = false;
            self.may_commit.store(true, SeqCst);
        }
    }
}

impl<DB: Database> Drop for OpenTransaction<DB> {
    fn drop(&mut self) {
        if !self.may_commit.load(SeqCst) {
            // The handler's statements may still be queued. Closing the connection rolls them back.
            if let Some(connection) = self.session.connection.take() {
                drop(connection.detach());
            }
        } else if let Some(connection) = &mut self.session.connection
            && DB::TransactionManager::get_transaction_depth(connection) > 0
        {
            DB::TransactionManager::start_rollback(connection);
            self.session.is_dirty = true;
        }
    }
}

fn bind_claim(claim: &Claim) -> [Param<'_>; 2] {
    [Param::Bytes(Some(claim.id.as_bytes())), Param::Bytes(Some(claim.token.as_bytes()))]
}
