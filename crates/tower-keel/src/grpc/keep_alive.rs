//! HTTP/2 keep-alive pings, whose interval doubles when a server rejects them (gRFC A8).
//!
//! A server rejects pings with a GOAWAY of `too_many_pings`, and closes the connection. h2 reports
//! that frame only to the streams above its last stream ID. The others get a broken pipe, and tonic
//! discards the connection's own error. So a rejection is inferred from a connection that closes
//! after it was idle for long enough to have sent a ping.

use std::error::Error as StdError;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{io, iter};

use crate::time::Moment;
use bytes::Bytes;
use http::Response;
use http_body::{Frame, SizeHint};
use parking_lot::Mutex;
use tonic::Status;
use tonic::body::Body;
use tonic::transport::Endpoint;

/// A default grpcio server closes a connection at its fourth consecutive ping, so this allows 80 s.
const INITIAL_PING_INTERVAL: Duration = Duration::from_secs(20);
/// The first doubled interval above five minutes, which default gRPC servers always permit.
const MAX_PING_INTERVAL: Duration = Duration::from_secs(320);
/// A ping queues behind an upload, so this is not short.
const PING_TIMEOUT: Duration = Duration::from_secs(15);

/// The ping interval for new channels. Clones share it.
#[derive(Clone)]
pub(super) struct PingInterval(Arc<Mutex<Duration>>);

/// The keep-alive state of one channel.
pub(super) struct KeepAlive {
    interval: Duration,
    next_interval: PingInterval,
    last_received_at: Mutex<Moment>,
}

/// Observes one call for a rejection of its channel's pings.
pub(super) struct PingMonitor {
    keep_alive: Arc<KeepAlive>,
    started_at: Moment,
}

struct MonitoredBody {
    inner: Body,
    monitor: PingMonitor,
}

impl Default for PingInterval {
    fn default() -> Self {
        Self(Arc::new(Mutex::new(INITIAL_PING_INTERVAL)))
    }
}

impl KeepAlive {
    pub(super) fn new(next_interval: PingInterval) -> Self {
        let interval = *next_interval.0.lock();
        Self { interval, next_interval, last_received_at: Mutex::new(Moment::PAST) }
    }

    pub(super) fn configure_pings(&self, endpoint: Endpoint) -> Endpoint {
        endpoint.http2_keep_alive_interval(self.interval).keep_alive_timeout(PING_TIMEOUT)
    }

    /// Whether the channel has the interval that a new channel would get.
    pub(super) fn is_current(&self) -> bool {
        self.interval == *self.next_interval.0.lock()
    }

    /// Doubles the interval once, however many of this channel's calls fail.
    fn double_interval(&self) {
        let mut next_interval = self.next_interval.0.lock();
        *next_interval = (self.interval * 2).clamp(*next_interval, MAX_PING_INTERVAL);
    }
}

impl PingMonitor {
    pub(super) fn new(keep_alive: Arc<KeepAlive>, started_at: Moment) -> Self {
        Self { keep_alive, started_at }
    }

    pub(super) fn monitor_response(self, response: Response<Body>) -> Response<Body> {
        self.record_frame();
        response.map(|inner| Body::new(MonitoredBody { inner, monitor: self }))
    }

    /// `causes` is the source chain of the error that ended the call.
    pub(super) fn record_error<'a>(
        &self,
        mut causes: impl Iterator<Item = &'a (dyn StdError + 'static)>,
    ) {
        let idle_since = self.started_at.max(*self.keep_alive.last_received_at.lock());
        let has_pinged = Moment::now() - idle_since >= self.keep_alive.interval;
        if has_pinged && causes.any(is_connection_closed) {
            self.keep_alive.double_interval();
        }
    }

    fn record_frame(&self) {
        *self.keep_alive.last_received_at.lock() = Moment::now();
    }
}

impl http_body::Body for MonitoredBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx));
        match &frame {
            Some(Ok(_)) => self.monitor.record_frame(),
            Some(Err(status)) => {
                self.monitor.record_error(iter::successors(status.source(), |&it| it.source()));
            }
            None => {}
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

fn is_connection_closed(cause: &(dyn StdError + 'static)) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};

    let is_closed =
        |error: &io::Error| matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof);
    let Some(error) = cause.downcast_ref::<h2::Error>() else {
        return cause.downcast_ref().is_some_and(is_closed);
    };
    error.is_go_away() && error.reason() == Some(h2::Reason::ENHANCE_YOUR_CALM)
        || error.get_io().is_some_and(is_closed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interval_doubles_once_per_channel_up_to_limit() {
        let next_interval = PingInterval::default();
        for expected_seconds in [20, 40, 80, 160, 320, 320] {
            let keep_alive = KeepAlive::new(next_interval.clone());
            assert_eq!(keep_alive.interval.as_secs(), expected_seconds);
            keep_alive.double_interval();
            keep_alive.double_interval();
        }
    }
}
