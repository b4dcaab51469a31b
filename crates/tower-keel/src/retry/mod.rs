//! Retries with exponential backoff and full jitter, when that is safe and the budget allows.

pub(crate) mod budget;
mod handle;
mod rules;
mod service;

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;

pub use tower_keel_core::retry::RetrySettings;
pub(crate) use tower_keel_core::retry::{latency, plan};

pub use self::budget::{Budget, BudgetSettings, BudgetSnapshot};
pub use self::handle::RetryHandle;
use self::plan::Schedule;
pub(crate) use self::rules::{Reads, ResolveRepeatable, Unspecified};
pub use self::rules::{RetryRules, Retryable, Specified};
use self::service::KeyHistory;
pub use self::service::{Retry, RetryFuture};
pub use crate::driver::{Assessment, Resend, RetryTerms};
pub use crate::error::attempt::{Attempt, AttemptResult, GiveUp};
use crate::registry::Registry;
use crate::rules::{Always, Never, OnCause, Unpartitioned};
use crate::settings::SettingsError;

/// Repeats a call whose failure is transient and whose request is safe to repeat.
///
/// By default it makes three attempts, waits a random time of up to 100 ms and then up to 200 ms,
/// and keeps retries to 20% of calls with a [`Budget`]. A rejection ends the call at once. Giving up
/// returns the last response or error.
///
/// ```
/// # use std::{io, sync::{Arc, atomic::{AtomicU32, Ordering::SeqCst}}};
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::retry::RetryLayer;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// # let calls = Arc::new(AtomicU32::new(0));
/// # let fails_once = service_fn(move |_: &'static str| {
/// #     let first = calls.fetch_add(1, SeqCst) == 0;
/// #     async move { if first { Err(io::Error::from(io::ErrorKind::ConnectionReset)) } else { Ok(42) } }
/// # });
/// let retry = RetryLayer::when(|error: &io::Error| error.kind() == io::ErrorKind::ConnectionReset)
///     .repeatable(|query: &&str| query.starts_with("SELECT"));
///
/// assert_eq!(retry.layer(fails_once).oneshot("SELECT 42").await.unwrap(), 42);
/// # }
/// ```
#[derive(Clone)]
pub struct RetryLayer<P = Retryable, K = Unpartitioned> {
    rules: P,
    partition: K,
    budget: Budget,
    schedule: Option<Arc<Schedule>>,
    handle: RetryHandle,
    histories: Arc<Registry<KeyHistory>>,
    pub(crate) role: Role,
}

/// A hedge layer is a retry layer that only sends hedges.
#[derive(Clone, Copy)]
pub(crate) struct Role {
    pub(crate) only_hedges: bool,
    /// Whether its calls deposit tokens in the budget.
    pub(crate) deposits_tokens: bool,
}

type WithUnsent<T, R, E, F> = Retryable<T, <R as ResolveRepeatable>::Choice, OnCause<E, F>>;

impl RetryLayer {
    /// For a plain call, where every error is transient. See [`when`](Self::when) for what must follow.
    pub fn call() -> Self {
        Self::new(Retryable { transient: Always, repeatable: Unspecified, unsent: Never })
    }

    /// For a plain call, where an error is transient if it is, or was caused by, an `E` that passes
    /// `is_transient`. An attempt that times out is transient too.
    ///
    /// It wraps no service until you also say what is [`repeatable`](RetryLayer::repeatable), or
    /// choose [`unsent`](RetryLayer::unsent) or [`only_unsent`](RetryLayer::only_unsent).
    pub fn when<E, F>(is_transient: F) -> RetryLayer<Retryable<OnCause<E, F>>>
    where
        E: StdError + 'static,
        F: Fn(&E) -> bool,
    {
        let transient = OnCause::new(is_transient);
        RetryLayer::new(Retryable { transient, repeatable: Unspecified, unsent: Never })
    }
}

impl<T, R, U, K> RetryLayer<Retryable<T, R, U>, K> {
    /// Says which requests are safe to repeat even though they may have run.
    pub fn repeatable<Req, F>(self, repeatable: F) -> RetryLayer<Retryable<T, Specified<F>, U>, K>
    where
        F: Fn(&Req) -> bool,
    {
        self.map(|Retryable { transient, unsent, .. }, partition| {
            (Retryable { transient, repeatable: Specified(repeatable), unsent }, partition)
        })
    }

    /// Retries only the calls that are known never to have been sent.
    pub fn only_unsent(self) -> RetryLayer<Retryable<T, Specified<Never>, U>, K> {
        self.map(|Retryable { transient, unsent, .. }, partition| {
            (Retryable { transient, repeatable: Specified(Never), unsent }, partition)
        })
    }

    /// Says which errors prove that nothing was sent, so that any request may be retried.
    pub fn unsent<E, F>(self, is_unsent: F) -> RetryLayer<WithUnsent<T, R, E, F>, K>
    where
        R: ResolveRepeatable,
        E: StdError + 'static,
        F: Fn(&E) -> bool,
    {
        self.map(|Retryable { transient, repeatable, .. }, partition| {
            (
                Retryable {
                    transient,
                    repeatable: repeatable.into(),
                    unsent: OnCause::new(is_unsent),
                },
                partition,
            )
        })
    }
}

impl<P> RetryLayer<P> {
    named_constructors!(clients());

    /// With the given rules.
    pub fn new(rules: P) -> Self {
        Self {
            rules,
            partition: Unpartitioned,
            budget: Budget::default(),
            schedule: None,
            handle: RetryHandle::new(),
            histories: Registry::new(()),
            role: Role { only_hedges: false, deposits_tokens: true },
        }
    }
}

impl<P, K> RetryLayer<P, K> {
    /// Merges `settings` into those that clones of this layer share.
    ///
    /// # Errors
    /// Names a field that is out of range.
    pub fn with(self, settings: RetrySettings) -> Result<Self, SettingsError> {
        self.handle.update(self.handle.settings().and(settings))?;
        Ok(self)
    }

    /// Pays for retries from `budget`, which other layers may share, and not from one of its own.
    #[must_use]
    pub fn paid_by(self, budget: &Budget) -> Self {
        Self { budget: budget.clone(), ..self }
    }

    /// Waits `schedule(n)` before retry `n`, counted from 1, in place of the backoff and its jitter.
    #[must_use]
    pub fn schedule(self, schedule: impl Fn(u32) -> Duration + Send + Sync + 'static) -> Self {
        Self { schedule: Some(Arc::new(schedule)), ..self }
    }

    /// Keeps a balance in the budget for each key.
    pub fn per_key<K2>(self, partition: K2) -> RetryLayer<P, K2> {
        self.map(|rules, _| (rules, partition))
    }

    listener_methods!(handle.listeners);

    /// The budget that pays for this layer's retries.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// A handle that changes the settings of every service made from this layer.
    pub fn handle(&self) -> RetryHandle {
        self.handle.clone()
    }

    fn map<P2, K2>(self, change: impl FnOnce(P, K) -> (P2, K2)) -> RetryLayer<P2, K2> {
        let Self { rules, partition, budget, schedule, handle, histories, role } = self;
        let (rules, partition) = change(rules, partition);
        RetryLayer { rules, partition, budget, schedule, handle, histories, role }
    }
}

opaque_debug!(RetryLayer<P, K>);
