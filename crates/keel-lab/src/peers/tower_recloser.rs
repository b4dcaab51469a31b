//! tower's own layers, with recloser as the breaker that tower lacks.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::TryFutureExt;
use futures_util::future::MapErr;
use recloser::{AnyError, AsyncRecloser, Recloser, RecloserFuture};
use tower::layer::layer_fn;
use tower::limit::ConcurrencyLimitLayer;
use tower::load_shed::LoadShedLayer;
use tower::load_shed::error::Overloaded;
use tower::retry::backoff::{Backoff, ExponentialBackoff, ExponentialBackoffMaker, MakeBackoff};
use tower::retry::budget::{Budget, TpsBudget};
use tower::retry::{Policy, RetryLayer};
use tower::timeout::error::Elapsed;
use tower::{BoxError, Layer, Service};

use crate::failure::Failure;

pub const NAME: &str = "tower-recloser";

/// Three attempts with tower's default backoff, limited by its default budget.
pub fn budgeted_retry() -> RetryLayer<ThreeAttempts> {
    RetryLayer::new(ThreeAttempts { budget: Some(Arc::default()), ..ThreeAttempts::default() })
}

pub fn unbudgeted_retry() -> RetryLayer<ThreeAttempts> {
    RetryLayer::new(ThreeAttempts::default())
}

pub fn default_breaker<S>() -> impl Layer<S, Service = Breaker<S>> {
    breaker(Recloser::default())
}

/// Opens when 70% of calls fail, and stays open for a second.
pub fn tuned_breaker<S>() -> impl Layer<S, Service = Breaker<S>> {
    breaker(Recloser::custom().error_rate(0.7).open_wait(Duration::from_secs(1)).build())
}

fn breaker<S>(recloser: Recloser) -> impl Layer<S, Service = Breaker<S>> {
    let recloser = AsyncRecloser::from(recloser);
    layer_fn(move |inner| Breaker { inner, recloser: recloser.clone() })
}

pub fn bulkhead(limit: u32) -> (LoadShedLayer, ConcurrencyLimitLayer) {
    (LoadShedLayer::new(), ConcurrencyLimitLayer::new(limit as usize))
}

/// Classifies tower's boxed errors.
pub fn failure(error: impl Into<BoxError>) -> Failure {
    match error.into() {
        error if error.is::<Elapsed>() => Failure::Timeout,
        error if error.is::<Overloaded>() => Failure::Refused,
        _ => Failure::Backend,
    }
}

/// A retry policy after the example in `tower::retry::budget`. It does not retry a rejection.
#[derive(Clone, Default)]
pub struct ThreeAttempts {
    retries: u8,
    budget: Option<Arc<TpsBudget>>,
    /// Created at the first retry, so that a healthy call does not pay for it.
    backoff: Option<Box<ExponentialBackoff>>,
}

impl<Req: Clone, Res> Policy<Req, Res, Failure> for ThreeAttempts {
    type Future = <ExponentialBackoff as Backoff>::Future;

    fn retry(&mut self, _: &mut Req, result: &mut Result<Res, Failure>) -> Option<Self::Future> {
        let budget = self.budget.as_deref();
        match result {
            Ok(_) => {
                if let Some(budget) = budget {
                    budget.deposit();
                }
                None
            }
            Err(Failure::Refused) => None,
            Err(_) => {
                if self.retries >= 2 {
                    return None;
                }
                if let Some(budget) = budget
                    && !budget.withdraw()
                {
                    return None;
                }
                self.retries += 1;
                let create_backoff = || Box::new(ExponentialBackoffMaker::default().make_backoff());
                Some(self.backoff.get_or_insert_with(create_backoff).next_backoff())
            }
        }
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

/// recloser as a tower service. The inner future must do nothing until it is polled.
#[derive(Clone)]
pub struct Breaker<S> {
    inner: S,
    recloser: AsyncRecloser,
}

impl<S: Service<Req, Error: Into<BoxError>>, Req> Service<Req> for Breaker<S> {
    type Response = S::Response;
    type Error = Failure;
    type Future =
        MapErr<RecloserFuture<S::Future, AnyError>, fn(recloser::Error<S::Error>) -> Failure>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx).map_err(failure)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        self.recloser.call(self.inner.call(request)).map_err(|error| match error {
            recloser::Error::Inner(error) => failure(error),
            recloser::Error::Rejected => Failure::Refused,
        })
    }
}
