//! Lets reports pass through middleware that the user trusts.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;

use super::{Link, SendStatus};

/// Vouches for middleware that sits between two of our layers, or between them and the client.
///
/// You promise that it passes each call on at most once, and does nothing else that must not happen
/// twice. Tracing, signing and adding headers qualify; following redirects does not. "Never sent"
/// is then trusted through it, so a write that was never sent is still retried.
///
/// ```
/// # use std::{convert::Infallible, time::Duration};
/// # use tower::{Layer, ServiceExt, service_fn, util::MapRequestLayer};
/// # use tower_keel::{bulkhead::BulkheadLayer, context::vouch, timeout::TimeoutLayer};
/// # #[tokio::main(flavor = "current_thread")] async fn main() {
/// let sign = MapRequestLayer::new(|order: String| order + ", signed");
/// let stack = (TimeoutLayer::call(Duration::from_secs(1)), vouch(sign), BulkheadLayer::call(0));
/// let service = stack.layer(service_fn(async |_: String| Ok::<_, Infallible>(())));
///
/// assert!(!service.oneshot("order".into()).await.unwrap_err().may_have_run());
/// # }
/// ```
pub fn vouch<L>(middleware: L) -> VouchLayer<L> {
    VouchLayer(middleware)
}

/// The layer that [`vouch`] makes.
#[derive(Clone, Copy, Debug)]
pub struct VouchLayer<L>(L);

impl<S, L: Layer<Vouched<S, S>>> Layer<S> for VouchLayer<L> {
    // The inner `Vouched` receives the service's report, and the outer one trusts it.
    type Service = Vouched<L::Service, Vouched<S, S>>;

    fn layer(&self, inner: S) -> Self::Service {
        let join_inner = Link::join::<Vouched<S, S>, S>;
        let middleware = self.0.layer(Vouched { inner, join: join_inner, trusted: PhantomData });
        let join = Link::join::<Self::Service, Vouched<S, S>>;
        Vouched { inner: middleware, join, trusted: PhantomData }
    }
}

/// The service `S`, through which the reports of the service type `Trusted` pass. It changes
/// nothing else.
pub struct Vouched<S, Trusted = Anything> {
    inner: S,
    join: fn() -> Link,
    trusted: PhantomData<fn(Trusted)>,
}

/// Marks a service that is vouched for as a whole, by [`Vouched::new`].
#[derive(Debug)]
pub enum Anything {}

impl<S> Vouched<S> {
    /// Vouches for a whole service, such as a boxed client or a balancer. You promise that it sends
    /// at most one request for each call, and that its errors are those of that request.
    pub fn new(service: S) -> Self {
        Self { inner: service, join: Link::join_trusting_any::<Self>, trusted: PhantomData }
    }
}

impl<S: Clone, Trusted> Clone for Vouched<S, Trusted> {
    fn clone(&self) -> Self {
        Self { inner: self.inner.clone(), ..*self }
    }
}

impl<S: Service<Req>, Trusted, Req> Service<Req> for Vouched<S, Trusted> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = VouchedFuture<S::Future>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let link = (self.join)();
        VouchedFuture { inner: link.call(&mut self.inner, request), link }
    }
}

pin_project! {
    /// The future of a [`Vouched`].
    pub struct VouchedFuture<F> {
        #[pin]
        inner: F,
        link: Link,
    }
}

opaque_debug!(Vouched<S, Trusted>, VouchedFuture<F>);

impl<F: Future<Output = Result<Res, E>>, Res, E> Future for VouchedFuture<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let polled = this.link.poll_unchanged(this.inner, cx);
        if matches!(polled, Poll::Ready(Err(_))) {
            this.link.amend_unreported::<F>();
            this.link.amend(|report| {
                if let SendStatus::Unexamined { is_relayed, .. } = &mut report.send_status {
                    *is_relayed = true;
                }
            });
        }
        polled
    }
}
