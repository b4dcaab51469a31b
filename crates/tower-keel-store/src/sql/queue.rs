//! Operations that wait for a connection, and the workers that send them in batches.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use parking_lot::Mutex;
use sqlx::Database;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::batch::{BatchStatements, MAX_BATCH_SIZE, Operation, Reply};
use super::dialect::{Dialect, Row};
use super::fair_semaphore::acquire_permit;
use super::session::{PoolState, Session, SqlError};
use crate::error::StoreError;

/// Bounds how many operations one batch skips, and so how long it holds the lock.
const MAX_DEFERRED: usize = 1024;
/// A batch takes no more outcomes once those that it sends or fetches reach this size.
const MAX_BATCH_BYTES: usize = 1 << 20;
/// How long an idle worker keeps its connection, since each use of the pool costs a ping.
const WORKER_IDLE_TIMEOUT: Duration = Duration::from_millis(10);

pub(super) struct BatchQueue<DB: Database> {
    pool_state: Arc<PoolState<DB>>,
    statements: BatchStatements,
    max_workers: usize,
    write_permits: Option<Arc<Semaphore>>,
    state: Mutex<QueueState>,
}

impl<DB: Dialect> BatchQueue<DB> {
    pub(super) fn new(
        pool_state: &Arc<PoolState<DB>>,
        statement: &str,
        max_workers: usize,
        write_permits: Option<Arc<Semaphore>>,
    ) -> Arc<Self> {
        Arc::new(Self {
            pool_state: pool_state.clone(),
            statements: BatchStatements::new::<DB>(statement),
            max_workers,
            write_permits,
            state: Mutex::default(),
        })
    }

    /// If this is cancelled before its batch is formed, `operation` is never sent.
    pub(super) async fn submit(
        self: &Arc<Self>,
        operation: Operation,
    ) -> Result<Reply, StoreError> {
        let (reply_sender, reply) = oneshot::channel();
        let entry = QueueEntry { operation, reply_sender };
        let needs_worker = self.state.lock().enqueue(entry, self.max_workers);
        if needs_worker {
            let session = self.pool_state.create_session(Duration::ZERO);
            tokio::spawn(Worker { queue: self.clone(), session, is_counted: true }.run());
        }
        reply.await.map_err(StoreError::failed)?
    }
}

#[derive(Default)]
struct QueueState {
    pending: VecDeque<QueueEntry>,
    worker_count: usize,
    idle_workers: Vec<oneshot::Sender<()>>,
}

impl QueueState {
    /// Returns whether the caller must spawn a worker, which is already counted.
    fn enqueue(&mut self, entry: QueueEntry, max_workers: usize) -> bool {
        while self.pending.front().is_some_and(QueueEntry::is_cancelled) {
            self.pending.pop_front();
        }
        self.pending.push_back(entry);
        while let Some(worker) = self.idle_workers.pop() {
            if worker.send(()).is_ok() {
                return false;
            }
        }
        if self.worker_count >= max_workers {
            return false;
        }
        self.worker_count += 1;
        true
    }

    /// One statement can write a record only once, so only claims may share an id in a batch.
    fn take_batch(&mut self) -> Vec<QueueEntry> {
        let mut batch = Vec::new();
        let mut deferred = Vec::new();
        let mut batch_bytes = 0;
        let mut is_claim_by_id = HashMap::new();
        while batch.len() < MAX_BATCH_SIZE
            && deferred.len() < MAX_DEFERRED
            && let Some(entry) = self.pending.pop_front()
        {
            if entry.is_cancelled() {
                continue;
            }
            let operation = &entry.operation;
            let has_conflict = is_claim_by_id
                .get(&operation.id)
                .is_some_and(|&is_claim: &bool| !(is_claim && operation.is_claim));
            if has_conflict || batch_bytes >= MAX_BATCH_BYTES && operation.estimate_bytes() > 0 {
                deferred.push(entry);
                continue;
            }
            is_claim_by_id.insert(operation.id, operation.is_claim);
            batch_bytes += operation.estimate_bytes();
            batch.push(entry);
        }
        for entry in deferred.into_iter().rev() {
            self.pending.push_front(entry);
        }
        batch
    }
}

struct QueueEntry {
    operation: Operation,
    reply_sender: oneshot::Sender<Result<Reply, StoreError>>,
}

impl QueueEntry {
    fn is_cancelled(&self) -> bool {
        self.reply_sender.is_closed()
    }

    fn send_reply(self, result: &Result<Vec<Row>, SqlError>) {
        let reply = match result {
            Ok(rows) => self.operation.find_reply(rows),
            Err(error) => Err(error.clone().into()),
        };
        // A caller that has cancelled releases its claim by itself.
        let _ = self.reply_sender.send(reply);
    }
}

struct Worker<DB: Database> {
    queue: Arc<BatchQueue<DB>>,
    session: Session<DB>,
    /// Whether `worker_count` includes it.
    is_counted: bool,
}

impl<DB: Dialect> Worker<DB> {
    async fn run(mut self) {
        while self.wait_for_operations().await {
            let _write_permit = match self.queue.write_permits.clone() {
                Some(permits) => {
                    if permits.available_permits() == 0 {
                        self.session.release_connection();
                    }
                    Some(acquire_permit(permits).await)
                }
                None => None,
            };
            let batch = self.queue.state.lock().take_batch();
            if !batch.is_empty() {
                self.process_batch(batch).await;
            }
            self.session.release_connection_if_contended();
        }
    }

    /// Returns false after `WORKER_IDLE_TIMEOUT`, and the worker is then no longer counted.
    async fn wait_for_operations(&mut self) -> bool {
        let mut has_timed_out = false;
        loop {
            let wakeup = {
                let mut state = self.queue.state.lock();
                if !state.pending.is_empty() {
                    return true;
                }
                if has_timed_out {
                    state.idle_workers.retain(|worker| !worker.is_closed());
                    state.worker_count -= 1;
                    self.is_counted = false;
                    return false;
                }
                let (sender, receiver) = oneshot::channel();
                state.idle_workers.push(sender);
                receiver
            };
            has_timed_out = timeout(WORKER_IDLE_TIMEOUT, wakeup).await.is_err();
        }
    }

    async fn process_batch(&mut self, batch: Vec<QueueEntry>) {
        let batch_result = self.execute_batch(&batch).await;
        // One record may have caused the rejection, so each operation is then retried alone.
        let retries_alone =
            batch.len() > 1 && batch_result.as_ref().is_err_and(SqlError::is_rejection);
        for entry in batch {
            if !retries_alone {
                entry.send_reply(&batch_result);
            } else if !entry.is_cancelled() {
                let result = self.execute_batch(std::slice::from_ref(&entry)).await;
                entry.send_reply(&result);
            }
        }
    }

    async fn execute_batch(&mut self, batch: &[QueueEntry]) -> Result<Vec<Row>, SqlError> {
        // Replicas that lock rows in the same order cannot deadlock.
        let mut operations: Vec<_> = batch.iter().map(|entry| &entry.operation).collect();
        operations.sort_by_key(|operation| (operation.id, !operation.accepts_large_outcome));
        operations.dedup_by_key(|operation| operation.id);
        self.session.timeout =
            operations.iter().map(|operation| operation.timeout).max().unwrap_or_default();
        let (statement, params) = self.queue.statements.bind(&operations);
        let mut rows = self.session.query(statement, &params).await?;
        rows.sort_unstable_by(|left, right| left.id.cmp(&right.id));
        Ok(rows)
    }
}

/// A store may outlive the runtime of its workers.
impl<DB: Database> Drop for Worker<DB> {
    fn drop(&mut self) {
        if self.is_counted {
            self.queue.state.lock().worker_count -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::Claim;

    #[test]
    fn large_outcomes_split_across_batches() {
        let mut state = QueueState::default();
        let mut replies = Vec::new();
        for index in 0..10 {
            let mut operation = Operation::claim(&Claim::random(Duration::MAX, Duration::MAX));
            operation.accepts_large_outcome = index < 9;
            let (reply_sender, reply) = oneshot::channel();
            state.pending.push_back(QueueEntry { operation, reply_sender });
            replies.push(reply);
        }
        // The small operation joins the first batch.
        for expected_size in [5, 4, 1] {
            assert_eq!(state.take_batch().len(), expected_size);
        }
    }
}
