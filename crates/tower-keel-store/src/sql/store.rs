//! [`Store`] for any SQL [`Dialect`].

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use sqlx::{Database, Pool, SqlSafeStr};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep};

use super::batch::{Operation, Reply};
use super::dialect::{Dialect, SWEEP_BATCH_SIZE};
use super::fair_semaphore::FairSemaphore;
use super::queue::BatchQueue;
use super::session::PoolState;
use crate::error::StoreError;
use crate::outcome::Outcome;
use crate::record::{Claim, Record};
use crate::store::Store;

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
const SWEEP_TIMEOUT: Duration = Duration::from_secs(30);
/// More workers would only make the batches smaller.
const MAX_WORKERS: usize = 4;
/// The delay before retrying an operation on a record that another session is modifying.
const CONTENTION_RETRY_DELAY: Duration = Duration::from_millis(20);

/// A store in the table `keel_idempotency`: see `PostgresStore` and `SqliteStore`.
///
/// While it is in use it removes expired rows about once a minute, in batches. Create one store for
/// a pool and clone it, since clones share their commits and the limit on open transactions.
pub struct SqlStore<DB: Database>(pub(super) Arc<Shared<DB>>);

pub(super) struct Shared<DB: Database> {
    pub(super) pool_state: Arc<PoolState<DB>>,
    write_queue: Arc<BatchQueue<DB>>,
    /// On a single-writer database, repeats are read through this queue and bypass the write lock.
    read_queue: Option<Arc<BatchQueue<DB>>>,
    /// Limits handlers' transactions to part of the pool, so claims and renewals are never starved.
    pub(super) transaction_permits: FairSemaphore,
    /// On a single-writer database, writes queue here without holding connections that reads need.
    pub(super) write_permits: Arc<Semaphore>,
    /// Locked while a sweep runs. A sweep that is dropped unlocks it, and is still due.
    next_sweep: Arc<Mutex<Instant>>,
}

impl<DB: Dialect> SqlStore<DB> {
    /// Creates a store on `pool`. The table must exist before the first request.
    ///
    /// Handlers' transactions leave a quarter of the pool's connections, and at least one, unused.
    pub fn new(pool: Pool<DB>) -> Self {
        let pool_size = pool.options().get_max_connections() as usize;
        let reserved_count = pool_size.div_ceil(4);
        let max_transactions = if DB::IS_EMBEDDED { 1 } else { pool_size - reserved_count };
        let max_writers = if DB::IS_EMBEDDED { 1 } else { Semaphore::MAX_PERMITS };
        let max_workers = if DB::IS_EMBEDDED { 1 } else { reserved_count.min(MAX_WORKERS) };
        let pool_state = PoolState::new(pool);
        let write_permits = Arc::new(Semaphore::new(max_writers));
        let write_queue =
            BatchQueue::new(&pool_state, DB::WRITE, max_workers, Some(write_permits.clone()));
        let read_queue = DB::READ.map(|statement| BatchQueue::new(&pool_state, statement, 1, None));
        Self(Arc::new(Shared {
            pool_state,
            write_queue,
            read_queue,
            transaction_permits: FairSemaphore::new(max_transactions),
            write_permits,
            next_sweep: Arc::new(Mutex::new(Instant::now())),
        }))
    }

    /// The pool, for your own queries.
    pub fn pool(&self) -> &Pool<DB> {
        &self.0.pool_state.pool
    }

    /// Removes the expired rows now, 1,000 at a time, and returns their count.
    ///
    /// # Errors
    ///
    /// If the database fails. The batches before the failure stay removed.
    pub async fn remove_expired(&self) -> Result<u64, StoreError> {
        let mut total_row_count = 0;
        loop {
            let _write_permit = self.0.write_permits.acquire().await;
            let mut session = self.0.pool_state.create_session(SWEEP_TIMEOUT);
            let sweep = DB::SWEEP.into_sql_str();
            let row_count = session.run(|connection| DB::execute_script(connection, sweep)).await?;
            total_row_count += row_count;
            if row_count < SWEEP_BATCH_SIZE {
                return Ok(total_row_count);
            }
        }
    }

    fn spawn_sweep_if_due(&self) {
        let Ok(mut next_sweep) = self.0.next_sweep.clone().try_lock_owned() else { return };
        if Instant::now() < *next_sweep {
            return;
        }
        let store = self.clone();
        tokio::spawn(async move {
            if let Err(error) = store.remove_expired().await {
                tracing::warn!(%error, "failed to remove expired idempotency records");
            }
            *next_sweep = Instant::now() + SWEEP_INTERVAL;
        });
    }

    /// Applies `operation` if its claim holds the record, and returns whether it did.
    async fn update_record(&self, operation: Operation) -> Result<bool, StoreError> {
        loop {
            match self.0.write_queue.submit(operation.clone()).await? {
                Reply::Written => return Ok(true),
                Reply::NoRow | Reply::OutcomeTooLarge => return Ok(false),
                // The claim holds the record, and another session has locked it.
                Reply::Found(_) => sleep(CONTENTION_RETRY_DELAY).await,
            }
        }
    }
}

impl<DB: Database> Clone for SqlStore<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Database> fmt::Debug for SqlStore<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqlStore").field("database", &DB::NAME).finish_non_exhaustive()
    }
}

impl<DB: Dialect> Store for SqlStore<DB> {
    async fn claim(&self, claim: &Claim) -> Result<Record, StoreError> {
        self.spawn_sweep_if_due();
        let mut operation = Operation::claim(claim);
        let mut retry_delay = Duration::ZERO;
        'attempts: loop {
            for queue in self.0.read_queue.iter().chain([&self.0.write_queue]) {
                match queue.submit(operation.clone()).await? {
                    Reply::Written => return Ok(Record::new(claim.token, false, None)),
                    Reply::Found(record) => return Ok(record),
                    Reply::OutcomeTooLarge => {
                        operation.accepts_large_outcome = true;
                        continue 'attempts;
                    }
                    Reply::NoRow => {}
                }
            }
            // A concurrent claim won, and the retry finds its record. Or an expired record is locked.
            sleep(retry_delay).await;
            retry_delay = CONTENTION_RETRY_DELAY;
        }
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.update_record(Operation::renew(claim)).await
    }

    async fn complete(&self, claim: &Claim, outcome: &Outcome) -> Result<bool, StoreError> {
        self.update_record(Operation::complete(claim, outcome)).await
    }

    async fn release(&self, claim: &Claim) -> Result<bool, StoreError> {
        self.update_record(Operation::release(claim)).await
    }
}
