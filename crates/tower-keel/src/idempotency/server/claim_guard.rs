//! The store operations of one request.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tower_keel_store::{Claim, MAX_DURATION, Outcome, Record, StoreError, StoreFuture, Token};

use super::cancel::{run_until, run_with_timeout};
use super::config::Config;
use super::tracker::RequestPermit;

const RENEWALS_PER_LEASE: u32 = 3;
const MIN_RETRY_DELAY: Duration = Duration::from_millis(20);
const MAX_RETRY_DELAY: Duration = Duration::from_millis(250);

/// The final operation on a claimed record.
pub(super) enum Resolution {
    Complete(Outcome),
    /// The request had no effect, so a repeat may run.
    Release,
    /// The outcome is unknown. The lease ends now, as if this process had crashed.
    Abandon,
}

/// A claim, from before it is sent until it is resolved.
pub(super) struct ClaimGuard {
    pub(super) config: Arc<Config>,
    pub(super) claim: Claim,
    pub(super) permit: RequestPermit,
}

impl ClaimGuard {
    pub(super) async fn claim_record(&self) -> Result<Record, StoreError> {
        self.call_store("claim", self.config.store.claim(&self.claim)).await
    }

    /// Resolves the claim that has `token`, in one attempt. Returns whether it held the record.
    pub(super) async fn try_resolve(
        &self,
        token: Token,
        resolution: &Resolution,
    ) -> Result<bool, StoreError> {
        let store = &self.config.store;
        let mut claim = self.claim;
        claim.token = token;
        match resolution {
            Resolution::Complete(outcome) => {
                self.call_store("complete", store.complete(&claim, outcome)).await
            }
            Resolution::Release => self.call_store("release", store.release(&claim)).await,
            Resolution::Abandon => {
                claim.lease = Duration::ZERO;
                self.call_store("abandon", store.renew(&claim)).await
            }
        }
    }

    /// Extends the lease by `duration`, for a handler during which it cannot be renewed.
    pub(super) async fn extend_lease(&self, duration: Duration) -> Result<bool, StoreError> {
        let mut claim = self.claim;
        claim.lease = claim.lease.saturating_add(duration).min(MAX_DURATION);
        self.call_store("renew", self.config.store.renew(&claim)).await
    }

    /// Renews the lease while `future` runs.
    pub(super) async fn run_with_renewal<T>(&self, future: impl Future<Output = T> + Unpin) -> T {
        run_until(|| self.renew_forever(), future).await.expect("renewal never ends")
    }

    async fn renew_forever(&self) {
        let interval = self.claim.lease / RENEWALS_PER_LEASE;
        let mut delay = interval;
        loop {
            sleep(delay).await;
            delay = match self.call_store("renew", self.config.store.renew(&self.claim)).await {
                Ok(true) => interval,
                Ok(false) => return pending().await,
                Err(_) => interval.min(MAX_RETRY_DELAY),
            };
        }
    }

    /// Returns after one attempt. If that fails, retries continue in the background.
    pub(super) async fn resolve(self: Box<Self>, resolution: Resolution) {
        if matches!(resolution, Resolution::Release) {
            self.permit.mark_releasing();
        }
        match self.try_resolve(self.claim.token, &resolution).await {
            Ok(false) if matches!(resolution, Resolution::Complete(_)) => {
                tracing::warn!("a handler finished after losing its idempotency record");
            }
            Ok(_) => {}
            Err(_) => {
                tokio::spawn(async move { self.resolve_with_retry(&resolution).await });
            }
        }
    }

    /// Releases a claim that the store may have recorded without acknowledging it.
    pub(super) fn spawn_release(mut self: Box<Self>) {
        self.permit.mark_releasing();
        tokio::spawn(async move {
            if self.resolve_with_retry(&Resolution::Release).await == Some(false) {
                // The claim may still be in flight on another connection.
                let settings = self.config.settings();
                self.permit.exempt_from_limit(settings.max_pending);
                sleep(settings.store_timeout.min(settings.lease / 2)).await;
                self.resolve_with_retry(&Resolution::Release).await;
            }
        });
    }

    /// Retries until the store responds. Returns `None` after `store_retry_time`.
    async fn resolve_with_retry(&self, resolution: &Resolution) -> Option<bool> {
        let attempts = async {
            // An outage leaves one release for each rejected request, so their concurrency is limited.
            let _permit = match resolution {
                Resolution::Release => self.config.tracker.release_permits.acquire().await.ok(),
                _ => None,
            };
            let mut delay = MIN_RETRY_DELAY;
            loop {
                if let Ok(is_held) = self.try_resolve(self.claim.token, resolution).await {
                    return is_held;
                }
                sleep(delay).await;
                delay = MAX_RETRY_DELAY.min(delay * 2);
            }
        };
        timeout(self.config.settings().store_retry_time, attempts).await.ok()
    }

    /// Applies `store_timeout` to `future`, and logs its failure.
    pub(super) async fn call_store<T>(
        &self,
        operation: &'static str,
        future: StoreFuture<'_, T>,
    ) -> Result<T, StoreError> {
        let timeout = self.config.settings().store_timeout;
        call_store_with_timeout(operation, "store_timeout", timeout, future).await
    }
}

/// Applies `timeout`, which is the value of `setting`, to `future`, and logs its failure.
pub(super) async fn call_store_with_timeout<T>(
    operation: &'static str,
    setting: &'static str,
    timeout: Duration,
    future: StoreFuture<'_, T>,
) -> Result<T, StoreError> {
    let result = run_with_timeout(timeout, future).await.unwrap_or_else(|| {
        Err(StoreError::failed(format!(
            "store operation `{operation}` exceeded `{setting}` ({timeout:?})"
        )))
    });
    if let Err(error) = &result {
        tracing::warn!(step = operation, %error, "an idempotency store operation failed");
    }
    result
}
