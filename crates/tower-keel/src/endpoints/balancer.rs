//! A load-balancing service over a set of services.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;
use tower_service::Service;

use super::{Endpoints, Lease};
use crate::context::{Link, SendStatus, WhenReady};
use crate::error::{BoxError, Error};
use crate::gate::Ending;
use crate::route::Route;
use crate::rules::Plain;
use crate::verdict::Verdict;

/// What a [`Balancer`] needs to know of a protocol.
pub trait BalancerRules<Req, Res> {
    /// Classifies the result of one attempt.
    type Classifier: ClassifyAttempt<Res>;

    /// The request's route. Endpoints are compared within a route.
    fn route<'r>(&self, _request: &'r Req) -> Route<'r> {
        Route::ALL
    }

    /// The request's idempotency key.
    fn key<'r>(&self, _request: &'r Req) -> Option<&'r [u8]> {
        None
    }

    /// Creates the classifier for an attempt that sends `request`.
    fn create_classifier(&self, request: &Req) -> Self::Classifier;
}

/// Classifies the result of one attempt, for outlier detection and for its idempotency key.
pub trait ClassifyAttempt<Res> {
    /// What `result` shows of the endpoint.
    fn classify_result(&self, result: Result<&Res, &Error>) -> Ending;

    /// Whether an error of the inner service proves that the request was not sent.
    fn is_unsent(&self, _error: &Error) -> bool {
        false
    }
}

impl<Req, Res> BalancerRules<Req, Res> for Plain {
    type Classifier = Self;

    fn create_classifier(&self, _: &Req) -> Self {
        Self
    }
}

impl<Res> ClassifyAttempt<Res> for Plain {
    fn classify_result(&self, result: Result<&Res, &Error>) -> Ending {
        match result {
            Ok(_) => Ending::Answered(Verdict::Success),
            Err(error) => Ending::of(error, |_| Verdict::TRANSIENT),
        }
    }
}

/// Sends each call to one of a set of services. See [`Endpoints`].
///
/// It is always ready. A call then waits until the selected service is ready.
#[derive(Clone)]
pub struct Balancer<S, P = Plain> {
    pub(super) endpoints: Endpoints<S>,
    pub(super) rules: P,
}

impl<S, P, Req> Service<Req> for Balancer<S, P>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: BalancerRules<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = BalancerFuture<WhenReady<S::Future, S, Req>, S, P::Classifier>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        let rules = &self.rules;
        match self.endpoints.lease(&mut link, &rules.route(&request), rules.key(&request)) {
            Ok((service, lease)) => {
                let classifier = rules.create_classifier(&request);
                let forwarded = link.forward_when_ready(service, request);
                BalancerFuture::new(forwarded, Some((lease, classifier)), link)
            }
            Err(rejection) => BalancerFuture::refused(rejection, link),
        }
    }
}

pin_project! {
    /// The future of a [`Balancer`], or of a layer of your own that acquires a [`Lease`].
    pub struct BalancerFuture<F, T, C> {
        #[pin]
        inner: Option<F>,
        // Boxed, so that it takes one word in a call that has no lease.
        lease: Option<Box<(Lease<T>, C)>>,
        rejection: Option<Error>,
        link: Link,
    }
}

opaque_debug!(Balancer<S, P>, BalancerFuture<F, T, C>);

impl<F, T, C> BalancerFuture<F, T, C> {
    /// Completes any lease with its classifier's result. `forwarded` must come from `link`.
    #[inline]
    pub fn new(forwarded: F, lease: Option<(Lease<T>, C)>, link: Link) -> Self {
        Self { inner: Some(forwarded), lease: lease.map(Box::new), rejection: None, link }
    }

    /// Fails with the error of [`Endpoints::lease`].
    pub fn refused(rejection: Error, link: Link) -> Self {
        Self { inner: None, lease: None, rejection: Some(rejection), link }
    }
}

impl<F, T, C, Res> Future for BalancerFuture<F, T, C>
where
    F: Future<Output = Result<Res, Error>>,
    C: ClassifyAttempt<Res>,
{
    type Output = Result<Res, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(inner) = this.inner.as_pin_mut() else {
            let take_rejection = || this.rejection.take().expect("polled after completion");
            let polled = this.link.poll_raise(cx, take_rejection);
            // `poll_raise` reports a call as unsent while it yields.
            this.link.amend(|report| report.send_status = SendStatus::MayHaveRun);
            return polled.map(Err);
        };
        let mut polled = inner.poll(cx);
        let Some((lease, _)) = this.lease.as_deref() else { return polled };

        // Proof that this attempt is unsent does not cover another attempt with the same key.
        let has_other_attempt = !matches!(polled, Poll::Ready(Ok(_))) && lease.has_other_attempt();
        this.link.amend(|report| {
            report.endpoint = Some(lease.endpoint_id());
            if has_other_attempt {
                report.send_status = SendStatus::MayHaveRun;
            }
        });
        if let Poll::Ready(result) = &mut polled
            && let Some(leased) = this.lease.take()
        {
            let (lease, classifier) = *leased;
            let is_unsent = result
                .as_ref()
                .is_err_and(|error| !error.may_have_run() || classifier.is_unsent(error));
            lease.complete(classifier.classify_result(result.as_ref()), is_unsent);
            if let Err(error) = result
                && has_other_attempt
            {
                error.mark_may_have_run();
            }
        }
        polled
    }
}
