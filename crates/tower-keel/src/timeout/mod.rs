//! A timeout on each attempt, or on the whole call.

mod readiness;
mod service;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tower_layer::Layer;

pub(crate) use self::readiness::Readiness;
pub use self::service::Timeout;
pub(crate) use self::watch::TimeLimit;
pub use self::watch::Watch;
use crate::context::{Deadline, Priority};
use crate::error::{Error, Limit};
use crate::rules::Plain;
use crate::telemetry::Listeners;
use crate::time::{AtomicDuration, Moment};

/// Fails a call that takes too long, and drops the work inside it.
///
/// The wait for the inner service to be ready counts, and the limit becomes the [`Deadline`] of any
/// call made inside. An inherited deadline that is shorter takes precedence. `Duration::MAX` never
/// expires, and zero fails every call unsent.
///
/// On a client the limit also covers the response body. On a server it ends at the response head,
/// and the caller's own deadline can shorten it.
///
/// ```
/// # use std::{convert::Infallible, future::pending, time::Duration};
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::{ErrorKind, Limit, timeout::TimeoutLayer};
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// let hung = service_fn(|()| pending::<Result<(), Infallible>>());
/// let service = TimeoutLayer::call(Duration::from_secs(2)).layer(hung);
///
/// let error = service.oneshot(()).await.unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Timeout(Limit::Attempt));
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct TimeoutLayer<P = Plain> {
    rules: P,
    limit: Limit,
    shared: Arc<Shared>,
}

#[derive(Debug)]
struct Shared {
    time: AtomicDuration,

    idle: AtomicDuration,
    listeners: Listeners,
}

impl TimeoutLayer {
    /// For a plain call.
    pub fn call(time: Duration) -> Self {
        Self::new(Plain, time)
    }
}

impl<P> TimeoutLayer<P> {
    named_constructors!(clients(time: Duration));
    named_constructors!(server(time: Duration));

    /// With the given rules.
    pub fn new(rules: P, time: Duration) -> Self {
        let time = AtomicDuration::new(time);
        let idle = AtomicDuration::new(Duration::MAX);
        let shared = Arc::new(Shared { time, idle, listeners: Listeners::default() });
        Self { rules, limit: Limit::Attempt, shared }
    }

    /// Makes this the deadline of the whole call, for use outside a retry layer. Its error names
    /// [`Limit::Deadline`], which is never retried.
    #[must_use]
    pub fn whole_call(self) -> Self {
        Self { limit: Limit::Deadline, ..self }
    }

    /// Also limits the wait for each frame of a client's response body. No limit by default.
    #[must_use]
    pub fn idle(self, time: Duration) -> Self {
        self.shared.idle.set(time);
        self
    }

    listener_methods!(shared.listeners);

    /// A handle that changes the limits of every service made from this layer.
    pub fn handle(&self) -> TimeoutHandle {
        TimeoutHandle(self.shared.clone())
    }
}

impl<S, P: Clone> Layer<S> for TimeoutLayer<P> {
    type Service = Timeout<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        Timeout::new(inner, Arc::new(self.clone()))
    }
}

/// Changes a [`TimeoutLayer`] while it runs. Calls in flight keep the limits that they began with.
#[derive(Clone, Debug)]
pub struct TimeoutHandle(Arc<Shared>);

impl TimeoutHandle {
    /// Replaces the timeout.
    pub fn set_time(&self, time: Duration) {
        self.0.time.set(time);
    }

    /// Replaces the idle timeout.
    pub fn set_idle(&self, time: Duration) {
        self.0.idle.set(time);
    }
}

/// How a protocol states timeouts, and where its calls end.
#[diagnostic::on_unimplemented(
    message = "a timeout with the rules `{Self}` cannot wrap a service from `{Req}` to `{Res}`",
    note = "`::http`, `::grpc` and `::server` need `http::Request` and `http::Response`; for any other service use `TimeoutLayer::call`"
)]
pub trait TimeoutRules<Req, Res> {
    /// The response, with whatever carries the limit past the response head.
    type Response;

    /// Whether this is the serving side. There the limit is always the whole call's, and calls made
    /// inside get a little less time, so that a response can still be sent.
    const SERVER: bool = false;

    /// Reads the request's timeouts and priority into the terms.
    fn read_terms(&self, _request: &mut Req, _terms: &mut Terms) {}

    /// Tells the backend how much time the request has.
    fn advertise(&self, _request: &mut Req, _terms: &Terms, _left: Duration) {}

    /// Whether a result is only the peer's report that the advertised timeout expired.
    fn reports_expiry(_result: Result<&Res, &Error>) -> bool {
        false
    }

    /// Returns the response. To limit its body too, store `watch` in it.
    fn respond(response: Res, watch: Watch) -> Self::Response;
}

/// The timeouts and priority of one request.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// Which limit the layer enforces.
    pub limit: Limit,
    /// Overrides the layer's timeout.
    pub time: Option<Duration>,
    /// Overrides the layer's idle timeout.
    pub idle: Option<Duration>,
    /// A deadline that the request carries. It can only shorten the limit.
    pub deadline: Deadline,
    /// The call's priority. It starts as the inherited priority.
    pub priority: Priority,
    /// Whether the timeout applies only to waiting for the server. It then counts from the last
    /// progress of an upload, and only `deadline` and the idle timeout apply after the response
    /// head.
    pub streaming: bool,
    /// Whether the request continues an earlier one, as after a redirect, which may have run.
    pub may_have_run_before: bool,
    start: Moment,
}

impl Terms {
    #[inline]
    pub(crate) fn new(limit: Limit, priority: Priority, start: Moment) -> Self {
        Self {
            limit,
            time: None,

            idle: None,
            deadline: Deadline::NEVER,
            priority,
            streaming: false,
            may_have_run_before: false,
            start,
        }
    }

    /// Shortens [`deadline`](Self::deadline) to `time` after the start of the call.
    #[inline]
    pub fn end_within(&mut self, time: Duration) {
        self.deadline = self.deadline.min(Deadline::at(self.start + time));
    }
}

impl<Req, Res> TimeoutRules<Req, Res> for Plain {
    type Response = Res;

    #[inline]
    fn respond(response: Res, _: Watch) -> Res {
        response
    }
}
