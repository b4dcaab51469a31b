//! The connection between one layer and one call.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use pin_project_lite::pin_project;
use tower_service::Service;
use typeid::ConstTypeId;

use super::{
    CURRENT, CallContext, Entered, IS_INBOUND, IS_WITHDRAWN, Inherited, Report, SendStatus,
    record_retries_exhausted,
};
use crate::error::{BoxError, Cause, Error};
use crate::time::Moment;

/// The type of a service, and of the service that it wraps.
#[derive(Debug)]
pub(super) struct ServiceTypes {
    own: ConstTypeId,
    /// `None` to trust any reporter.
    pub(super) inner: Option<ConstTypeId>,
}

/// Connects one layer to one call. Create it in `Service::call`, and store it in the future.
///
/// A layer that only changes the request needs one line:
///
/// ```
/// # use std::task::{Context, Poll};
/// # use tower::{BoxError, Service};
/// # use tower_keel::{Error, context::{Forwarded, Link}};
/// struct Shout<S>(S);
///
/// impl<S: Service<String, Error: Into<BoxError> + 'static>> Service<String> for Shout<S> {
///     type Response = S::Response;
///     type Error = Error;
///     type Future = Forwarded<S::Future>;
///
///     fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
///         self.0.poll_ready(cx).map_err(Error::other)
///     }
///
///     fn call(&mut self, request: String) -> Self::Future {
///         Link::join::<Self, S>().forward(&mut self.0, request.to_uppercase())
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Link {
    types: &'static ServiceTypes,
    /// The context that the layer received, and will pass to the inner service.
    pub context: CallContext,
}

impl Link {
    /// Joins the call that is being made, as the service `Own`, which wraps `Inner`.
    #[inline]
    pub fn join<Own, Inner>() -> Self {
        Self::new::<Own>(
            const {
                &ServiceTypes {
                    own: ConstTypeId::of::<Own>(),
                    inner: Some(ConstTypeId::of::<Inner>()),
                }
            },
        )
    }

    pub(super) fn join_trusting_any<Own>() -> Self {
        Self::new::<Own>(const { &ServiceTypes { own: ConstTypeId::of::<Own>(), inner: None } })
    }

    #[inline]
    fn new<Own>(types: &'static ServiceTypes) -> Self {
        let Inherited(deadline, flags) = Inherited::current();
        let mut context =
            CallContext { deadline, flags: flags.with(IS_WITHDRAWN, 0), began: Moment::NEVER };
        // Foreign code in between may have taken any time, or set the deadline.
        match CURRENT.with(|current| current.callee_type.take()) {
            Some(callee)
                if std::ptr::eq(callee, const { &ConstTypeId::of::<Own>() })
                    || *callee == typeid::of::<Own>() =>
            {
                context.began = CURRENT.with(|current| current.began.get());
            }
            _ => context.set_deadline_cause(Cause::Inherited),
        }
        Self { types, context }
    }

    /// Calls the inner service, and passes it the context.
    // Inlined, so that the inner future is built in place within the outer one.
    #[inline(always)]
    pub fn call<S: Service<Req>, Req>(&self, inner: &mut S, request: Req) -> S::Future {
        CURRENT.with(|current| {
            current.callee_type.set(Some(const { &ConstTypeId::of::<S>() }));
            current.began.set(self.context.began);
        });
        let _entered = Inherited(self.context.deadline, self.context.flags).enter();
        inner.call(request)
    }

    /// Calls the inner service, for a layer that has nothing to do afterwards.
    #[inline]
    pub fn forward<S: Service<Req>, Req>(
        self,
        inner: &mut S,
        request: Req,
    ) -> Forwarded<S::Future> {
        Forwarded { link: self, inner: self.call(inner, request) }
    }

    /// Polls the inner future under this call's context, and turns its error into an [`Error`].
    ///
    /// The inner service's report, if it is trusted, becomes this layer's own. A layer that has
    /// done more with the request than this one call must [`leave`](Self::leave) another.
    #[inline]
    pub fn poll<F, Res, E>(
        &self,
        inner: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, Error>>
    where
        F: Future<Output = Result<Res, E>>,
        E: Into<BoxError> + 'static,
    {
        self.poll_with(inner, cx, |error| self.adopt::<F, E>(error))
    }

    /// The same as [`poll`](Self::poll), for a layer that keeps the inner service's error type.
    #[inline]
    pub fn poll_unchanged<F, Res, E>(
        &self,
        inner: Pin<&mut F>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Res, E>>
    where
        F: Future<Output = Result<Res, E>>,
    {
        self.poll_with(inner, cx, |error| error)
    }

    #[inline(always)]
    fn poll_with<Res, E, Out>(
        &self,
        inner: Pin<&mut impl Future<Output = Result<Res, E>>>,
        cx: &mut Context<'_>,
        convert: impl FnOnce(E) -> Out,
    ) -> Poll<Result<Res, Out>> {
        let entered = self.enter();
        let polled = inner.poll(cx);
        drop(entered);
        if let Some(reporter) = CURRENT.with(|current| current.reporter.take()) {
            self.receive_report(reporter, matches!(polled, Poll::Ready(Ok(_))));
        }
        polled.map_err(convert)
    }

    /// This layer's current report: the one that the last poll received, or the one that it has set
    /// since.
    #[inline]
    pub fn report(&self) -> Option<Report> {
        let reporter = CURRENT.with(|current| current.reporter.get())?;
        if reporter.own == self.types.own { Self::clone_report() } else { None }
    }

    fn clone_report() -> Option<Report> {
        CURRENT.with(|current| {
            let report = current.report.take();
            current.report.set(report.clone());
            report
        })
    }

    /// Sets the report for the outer layer. Call it last, just before returning from a poll.
    pub fn leave(&self, report: Report) {
        CURRENT.with(|current| {
            current.report.set(Some(report));
            current.reporter.set(Some(self.types));
        });
    }

    /// Ends the call with an error that this layer created.
    pub fn raise(&self, mut error: Error) -> Error {
        error.0.is_inbound = self.context.is_inbound();
        self.pass_up(error)
    }

    /// The same as [`raise`](Self::raise), for an error that involved no waiting. It spends the
    /// task's cooperative budget, so that a caller who tries again in a loop still yields.
    pub fn poll_raise(&self, cx: &mut Context<'_>, error: impl FnOnce() -> Error) -> Poll<Error> {
        self.leave(Report::not_started());
        ready!(tokio::task::coop::poll_proceed(cx)).made_progress();
        Poll::Ready(self.raise(error()))
    }

    /// Ends the call with an inner error that this layer has modified or delayed.
    pub fn pass_up(&self, error: Error) -> Error {
        if error.retries_spent() {
            record_retries_exhausted();
        }
        let endpoint = self.report().and_then(|report| report.endpoint);
        self.leave(Report { endpoint, ..Report::of(error.0.send_status) });
        error
    }

    /// Modifies this layer's report. If there is none, it starts from the default, "may have run".
    pub fn amend(&self, change: impl FnOnce(&mut Report)) {
        let mut report = self.report().unwrap_or_default();
        change(&mut report);
        self.leave(report);
    }

    /// Runs foreign code under this call's deadline, and clears any previous report.
    #[inline]
    pub(crate) fn run<T>(&self, work: impl FnOnce() -> T) -> T {
        let _entered = self.enter();
        work()
    }

    #[inline]
    fn enter(&self) -> Entered {
        CURRENT.with(|current| current.reporter.set(None));
        Inherited(self.context.deadline, self.context.flags.with(IS_INBOUND, 0)).enter()
    }

    /// Accepts a report from the wrapped service, and restricts one from any other `reporter`.
    fn receive_report(&self, reporter: &ServiceTypes, is_response: bool) {
        if self.types.inner.is_none_or(|inner| inner == reporter.own) {
            return CURRENT.with(|current| current.reporter.set(Some(self.types)));
        }
        let report = CURRENT.with(|current| current.report.take());
        if let Some(report) = report.and_then(|report| report.restrict_untrusted(is_response)) {
            self.leave(report);
        }
    }

    #[cold]
    fn adopt<F, E: Into<BoxError> + 'static>(&self, error: E) -> Error {
        let mut error = Error::wrap(error);
        self.amend_unreported::<F>();
        self.amend(|report| {
            error.adopt(report.send_status);
            report.send_status = error.0.send_status;
        });
        error
    }

    /// With no report, the error came directly from the inner future.
    pub(super) fn amend_unreported<F>(&self) {
        if self.report().is_none() {
            let raised_by = self.types.inner.map(|_| ConstTypeId::of::<F>());
            self.leave(Report::of(SendStatus::Unexamined { raised_by, is_relayed: false }));
        }
    }
}

pin_project! {
    /// The future of [`Link::forward`].
    #[derive(Debug)]
    pub struct Forwarded<F> {
        #[pin]
        inner: F,
        link: Link,
    }
}

impl<F, Res, E> Future for Forwarded<F>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Res, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.link.poll(this.inner, cx)
    }
}
