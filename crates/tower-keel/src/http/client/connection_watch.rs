//! The connection that a hyper-util client gives one attempt.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use http::{Request, Response, StatusCode, Version};
use hyper_util::client::legacy::ResponseFuture;
use hyper_util::client::legacy::connect::{CaptureConnection, capture_connection};

use super::cause::is_connect_timeout;
use super::hops::ResendDetector;
use super::silence::{self, LivenessTracker};
use crate::context::Link;
use crate::error::{Error, ErrorKind, Limit};
use crate::telemetry::{Event, Listeners};
use crate::time::{Alarm, Moment};

/// Enforces the connect timeout, and retires an unresponsive connection.
pub struct ConnectionWatch {
    capture: CaptureConnection,
    stage: Stage,
    start: Moment,
    connect_deadline: Moment,
    origin: silence::Origin,
    liveness: Arc<LivenessTracker>,
    silence_timeout: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Connecting,
    /// A timeout expired while it was connecting.
    Interrupted,
    Connected,
    /// It has had no response for `silence_timeout`.
    Unanswered,
    Completed,
}

impl ConnectionWatch {
    /// `None` unless `F`, the future of the service that gets `request`, is a hyper-util client's.
    #[inline]
    pub(super) fn start<F, B>(
        request: &mut Request<B>,
        start: Moment,
        connect_timeout: Duration,
        liveness: &Arc<LivenessTracker>,
        silence_timeout: Duration,
    ) -> Option<Self> {
        if typeid::of::<F>() != typeid::of::<ResponseFuture>() {
            return None;
        }
        Some(Self {
            capture: watch_connection(request)?,
            stage: Stage::Connecting,
            start,
            connect_deadline: start + connect_timeout,
            origin: liveness.origin(request.uri()),
            liveness: liveness.clone(),
            silence_timeout,
        })
    }

    /// The error of the connect timeout or the deadline, if one is due while still connecting. The
    /// proof that the request was not sent needs the client's future dropped, so an outer timeout
    /// could not give it.
    #[inline]
    pub(super) fn check_timeout(&mut self, link: &Link, alarm: &mut Alarm) -> Option<Error> {
        if self.stage == Stage::Connecting && !is_connecting(&mut self.capture) {
            self.stage = Stage::Connected;
        }
        // The attempt continues on a retired connection, and a hedge gets a new one.
        if self.stage == Stage::Connected && alarm.is_due(self.start + self.silence_timeout) {
            self.stage = Stage::Unanswered;
            self.record_no_response();
        }
        if self.stage != Stage::Connecting {
            return None;
        }
        let deadline = link.context.deadline().moment();
        if Moment::now() < deadline && !alarm.is_due(self.connect_deadline.min(deadline)) {
            return None;
        }
        self.stage = Stage::Interrupted;
        Some(if self.connect_deadline <= deadline {
            Error::not_started(ErrorKind::Timeout(Limit::Connect))
        } else {
            Error::too_late_to_start()
        })
    }

    #[cold]
    fn record_no_response(&self) {
        self.liveness.record_no_response(
            self.origin,
            self.start,
            self.silence_timeout,
            &self.capture,
        );
    }

    /// Records that the client's future has completed.
    #[inline]
    pub(super) fn record_result<R>(&mut self, response: Option<&Response<R>>) {
        self.stage = Stage::Completed;
        let Some(response) = response else { return };
        if response.status() == StatusCode::MISDIRECTED_REQUEST {
            self.liveness.retire(self.origin, &self.capture);
        } else if response.version() == Version::HTTP_2 {
            self.liveness.record_response(self.origin);
        }
    }

    /// Completes the error of [`check_timeout`](Self::check_timeout), once the client's future has
    /// been dropped. Any other error is returned unchanged.
    pub(super) fn finish_with_error(
        mut self,
        error: Error,
        link: &Link,
        listeners: &Listeners,
    ) -> Error {
        if self.stage != Stage::Interrupted {
            return error;
        }
        if error.kind() == ErrorKind::Timeout(Limit::Connect) {
            listeners.emit(|| Event::timed_out(Limit::Connect));
        }
        // If the capture is still open, other code holds it, and may have sent the request.
        let is_unsent =
            !is_connecting(&mut self.capture) && self.capture.connection_metadata().is_none();
        link.raise(if is_unsent { error } else { error.after_sending() })
    }
}

impl Drop for ConnectionWatch {
    #[inline]
    fn drop(&mut self) {
        if self.stage != Stage::Completed {
            self.record_no_response();
        }
    }
}

/// Reports a connector's own timeout as [`Limit::Connect`].
#[cold]
pub(super) fn classify_connect_timeout(error: Error, listeners: &Listeners) -> Error {
    if !is_connect_timeout(&error) {
        return error;
    }
    listeners.emit(|| Event::timed_out(Limit::Connect));
    error.into_timeout(Limit::Connect)
}

/// False also if the request has lost its extensions, since the client could then not report.
fn is_connecting(capture: &mut CaptureConnection) -> bool {
    if capture.connection_metadata().is_some() {
        return false;
    }
    let connected = tokio::task::coop::unconstrained(capture.wait_for_connection_metadata());
    pin!(connected).poll(&mut Context::from_waker(Waker::noop())).is_pending()
}

/// Asks a hyper-util client to report when `request` gets a connection. A request can have only one
/// capture, so this returns that of an outer layer, or `None` if the user has one.
pub(super) fn watch_connection<B>(request: &mut Request<B>) -> Option<CaptureConnection> {
    if let Some(detector) = request.extensions().get::<ResendDetector>() {
        return detector.connection.clone();
    }
    let original = request.extensions().clone();
    let capture = capture_connection(request);
    if request.extensions().len() == original.len() {
        *request.extensions_mut() = original;
        return None;
    }
    Some(capture)
}

opaque_debug!(ConnectionWatch);
