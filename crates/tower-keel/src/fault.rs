//! Fault injection, for testing the layers around it.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use pin_project_lite::pin_project;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tower_layer::Layer;
use tower_service::Service;

use crate::context::{Deferred, Link, Report};
use crate::error::{BoxError, Error};
use crate::gate::{Queued, TakeService};
use crate::rules::Plain;
use crate::settings::SettingsError;

/// What happens to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// It is forwarded after this delay.
    Delay(Duration),
    /// It never completes.
    Hang,
    /// It fails with an [`std::io::Error`] of this kind, and looks as if it may have run.
    Error(std::io::ErrorKind),
    /// It gets a response with this HTTP status or gRPC code. A plain call fails instead.
    Status(u16),
}

/// How a protocol creates an injected response.
pub trait FaultRules<Res> {
    /// A response that is either the inner service's or injected.
    type Response;

    /// Wraps the inner service's response.
    fn wrap_response(response: Res) -> Self::Response;

    /// Creates a response with this status or code, if the protocol has one.
    fn create_response(status: u16) -> Option<Self::Response>;
}

impl<Res> FaultRules<Res> for Plain {
    type Response = Res;

    fn wrap_response(response: Res) -> Res {
        response
    }

    fn create_response(_: u16) -> Option<Res> {
        None
    }
}

/// Injects faults, once its handle has said which. The same seed picks the same calls.
///
/// Put it beneath the layers that you want to test. Only a delayed call reaches the inner service.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::fault::{Fault, FaultLayer};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let faults = FaultLayer::call(7);
/// let service = faults.layer(service_fn(async |()| Ok::<_, Infallible>(42)));
/// assert_eq!(service.clone().oneshot(()).await?, 42);
///
/// faults.handle().inject([(1.0, Fault::Error(std::io::ErrorKind::ConnectionReset))])?;
/// assert!(service.oneshot(()).await.is_err());
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct FaultLayer<P = Plain> {
    rules: P,
    handle: FaultHandle,
}

/// Switches the faults of every service made from one [`FaultLayer`].
#[derive(Clone, Debug)]
pub struct FaultHandle(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    is_enabled: AtomicBool,
    sampler: Mutex<FaultSampler>,
}

#[derive(Debug)]
struct FaultSampler {
    rng: StdRng,
    /// Each fault with its probability.
    faults: Vec<(f64, Fault)>,
}

impl FaultLayer {
    /// For a plain call.
    pub fn call(seed: u64) -> Self {
        Self::new(Plain, seed)
    }
}

impl<P> FaultLayer<P> {
    named_constructors!(clients(seed: u64));

    /// With the given rules.
    pub fn new(rules: P, seed: u64) -> Self {
        let sampler =
            Mutex::new(FaultSampler { rng: StdRng::seed_from_u64(seed), faults: Vec::new() });
        Self { rules, handle: FaultHandle(Arc::new(Shared { is_enabled: false.into(), sampler })) }
    }

    /// The handle that switches it on and off.
    pub fn handle(&self) -> FaultHandle {
        self.handle.clone()
    }
}

impl FaultHandle {
    /// Injects each fault with its probability, in place of any earlier faults. No call gets two.
    ///
    /// # Errors
    /// If a probability is negative, or they add up to more than 1. Nothing is then changed.
    pub fn inject(
        &self,
        faults: impl IntoIterator<Item = (f64, Fault)>,
    ) -> Result<(), SettingsError> {
        let faults: Vec<_> = faults.into_iter().collect();
        let probabilities = || faults.iter().map(|&(probability, _)| probability);
        let is_valid = probabilities().all(|probability| probability >= 0.0)
            && probabilities().sum::<f64>() as f32 <= 1.0;
        SettingsError::require(
            is_valid,
            "faults",
            "must have shares that add up to at most 1 (write 5% as 0.05)",
        )?;
        let mut sampler = self.0.sampler.lock();
        self.0.is_enabled.store(!faults.is_empty(), Relaxed);
        sampler.faults = faults;
        Ok(())
    }

    /// Forwards every new call. Calls that already hang are unaffected.
    pub fn stop(&self) {
        self.0.is_enabled.store(false, Relaxed);
    }

    fn sample_fault(&self) -> Option<Fault> {
        if !self.0.is_enabled.load(Relaxed) {
            return None;
        }
        let mut sampler = self.0.sampler.lock();
        let mut remainder: f64 = sampler.rng.random();
        for &(probability, fault) in &sampler.faults {
            remainder -= probability;
            if remainder < 0.0 {
                return Some(fault);
            }
        }
        None
    }
}

impl<S, P: Clone> Layer<S> for FaultLayer<P> {
    type Service = Faulty<S, P>;

    fn layer(&self, inner: S) -> Faulty<S, P> {
        Faulty { inner, layer: self.clone() }
    }
}

/// The service of a [`FaultLayer`].
#[derive(Clone, Debug)]
pub struct Faulty<S, P = Plain> {
    inner: S,
    layer: FaultLayer<P>,
}

impl<S, P, Req> Service<Req> for Faulty<S, P>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: FaultRules<S::Response> + Clone,
{
    type Response = P::Response;
    type Error = Error;
    type Future = FaultyFuture<S::Future, S, P, Req>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        let fault = self.layer.handle.sample_fault();
        let (inner, delayed) = match fault {
            None => (Some(link.call(&mut self.inner, request)), None),
            Some(Fault::Delay(time)) => {
                let due = link.context.began() + time;
                (None, Some(Box::new(Deferred::new(Queued::take(&mut self.inner), request, due))))
            }
            Some(_) => (None, None),
        };
        FaultyFuture { inner, delayed, fault, link, rules: self.layer.rules.clone() }
    }
}

pin_project! {
    /// The future of a [`Faulty`].
    pub struct FaultyFuture<F, S, P, Req> {
        #[pin]
        inner: Option<F>,
        delayed: Option<Box<Deferred<S, Req>>>,
        fault: Option<Fault>,
        link: Link,
        rules: P,
    }
}

opaque_debug!(FaultyFuture<F, S, P, Req>);

impl<F, S, P, Req, Res, E> Future for FaultyFuture<F, S, P, Req>
where
    F: Future<Output = Result<Res, E>>,
    S: Service<Req, Response = Res, Error = E, Future = F>,
    E: Into<BoxError> + 'static,
    P: FaultRules<Res>,
{
    type Output = Result<P::Response, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        if let Some(delayed) = this.delayed {
            // The delay simulates a slow backend, so the call may have run.
            let polled = delayed.poll(this.link, cx);
            this.link.leave(Report::default());
            let (mut service, request) = ready!(polled)?;
            *this.delayed = None;
            this.inner.set(Some(this.link.call(&mut service, request)));
        }
        if let Some(inner) = this.inner.as_pin_mut() {
            return this.link.poll(inner, cx).map_ok(P::wrap_response);
        }
        this.link.leave(Report::default());
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        let failure = |kind| Error::other(std::io::Error::new(kind, "an injected fault"));
        match *this.fault {
            Some(Fault::Error(kind)) => Poll::Ready(Err(failure(kind))),
            Some(Fault::Status(status)) => Poll::Ready(
                P::create_response(status).ok_or_else(|| failure(std::io::ErrorKind::Other)),
            ),
            _ => Poll::Pending,
        }
    }
}
