//! How HTTP and gRPC requests state their timeouts.

use std::time::Duration;

use http::{HeaderName, HeaderValue, Request, Response};
use http_body::Body;

use super::{CallOptions, ClientRules, Protocol};
use crate::context::{Deadline, Priority};
use crate::error::Error;
use crate::http::body::ResponseBody;
use crate::http::headers::advice::RetryHeaders;
use crate::http::{Wire, code, headers, labels};
use crate::timeout::{Terms, TimeoutRules, Watch};

impl<P: Protocol, B, R: Body> TimeoutRules<Request<B>, Response<R>> for ClientRules<P> {
    type Response = Response<ResponseBody<R, Watch>>;

    #[inline]
    fn read_terms(&self, request: &mut Request<B>, terms: &mut Terms) {
        self.read_timeouts(request, terms);
        let scope = self.shared.find_hop_scope(request);
        terms.may_have_run_before = scope.is_some_and(|scope| scope.follows_write);
    }

    #[inline]
    fn advertise(&self, request: &mut Request<B>, terms: &Terms, left: Duration) {
        self.write_deadline_headers(request, &DeadlineHeaders::new(terms), left);
    }

    #[inline]
    fn reports_expiry(result: Result<&Response<R>, &Error>) -> bool {
        reports_expiry(P::WIRE, result)
    }

    #[inline]
    fn respond(response: Response<R>, watch: Watch) -> Self::Response {
        ResponseBody::wrap(response, Some(watch))
    }
}

/// What each attempt tells the server, besides its remaining time.
#[derive(Clone, Copy, Debug)]
pub(super) struct DeadlineHeaders {
    pub(super) is_streaming: bool,
    /// The request's own deadline, which alone covers a stream.
    stream_deadline: Deadline,
    priority: Priority,
}

impl DeadlineHeaders {
    #[inline]
    pub(super) fn new(terms: &Terms) -> Self {
        Self {
            is_streaming: terms.streaming,
            stream_deadline: terms.deadline,
            priority: terms.priority,
        }
    }
}

impl<P: Protocol> ClientRules<P> {
    /// Fills `terms` from the request's options and headers. Returns the longest timeout that they
    /// state, which raises a default deadline.
    #[inline]
    pub(super) fn read_timeouts<B>(
        &self,
        request: &mut Request<B>,
        terms: &mut Terms,
    ) -> Option<Duration> {
        let options = CallOptions::of(request.extensions());
        options.fill(terms);
        let attempt_timeout = options.attempt.filter(|&timeout| timeout != Duration::MAX);
        if P::WIRE == Wire::Grpc {
            return attempt_timeout.max(read_grpc_timeout(request, terms));
        }
        if let Some(name) = self.get_deadline_header(terms.streaming)
            && let Some(timeout) = headers::timeout_ms(request.headers(), name)
        {
            terms.end_within(timeout);
        }
        attempt_timeout
    }

    #[inline]
    pub(super) fn write_deadline_headers<B>(
        &self,
        request: &mut Request<B>,
        call: &DeadlineHeaders,
        time_left: Duration,
    ) {
        let header = match P::WIRE {
            Wire::Http => self
                .get_deadline_header(call.is_streaming)
                .zip(headers::timeout_ms_value(time_left)),
            Wire::Grpc => {
                // The header covers the whole stream, which the attempt timeout does not.
                let time_left = if call.is_streaming {
                    call.stream_deadline.remaining()
                } else {
                    Some(time_left)
                };
                static NAME: HeaderName = headers::GRPC_TIMEOUT;
                Some(&NAME).zip(time_left.and_then(headers::grpc_timeout_value))
            }
        };
        if let Some((name, value)) = header {
            request.headers_mut().insert(name, value);
        }
        if call.priority != Priority::Normal {
            let value = HeaderValue::from_static(call.priority.as_str());
            request.headers_mut().insert(labels::PRIORITY, value);
        }
    }

    /// The header covers the whole response, so a stream has none.
    #[inline]
    fn get_deadline_header(&self, is_streaming: bool) -> Option<&HeaderName> {
        self.shared.deadline_header.as_ref().filter(|_| !is_streaming)
    }
}

fn read_grpc_timeout<B>(request: &mut Request<B>, terms: &mut Terms) -> Option<Duration> {
    let timeout = headers::grpc_timeout(request.headers())?;
    terms.end_within(timeout);
    if terms.streaming {
        // It is fixed at the start of the call, for all of its attempts.
        let options = request.extensions_mut().get_or_insert_default::<CallOptions>();
        terms.deadline = *options.stream_deadline.get_or_insert(terms.deadline);
    }
    Some(timeout)
}

/// Whether `result` may only be the peer's report that the advertised timeout expired.
#[inline]
pub(super) fn reports_expiry<R>(wire: Wire, result: Result<&Response<R>, &Error>) -> bool {
    wire == Wire::Grpc && result.map_or_else(is_cancellation, has_expiry_status)
}

/// tonic's own timers, in its channel and its server, report `CANCELLED`.
fn has_expiry_status<R>(response: &Response<R>) -> bool {
    let status = headers::grpc_status(response.headers());
    matches!(status, Some(code::CANCELLED | code::DEADLINE_EXCEEDED))
        && !RetryHeaders::parse([response.headers()].into_iter()).advice().stop
}

/// gRPC tells a server to reset the stream with CANCEL at its deadline.
fn is_cancellation(error: &Error) -> bool {
    #[cfg(feature = "tonic")]
    if error.find::<tonic::TimeoutExpired>().is_some() {
        return true;
    }
    error.find::<h2::Error>().and_then(h2::Error::reason) == Some(h2::Reason::CANCEL)
}
