//! A server request's permit, from its admission to the end of its response.

use std::any::Any;
use std::sync::{Arc, OnceLock};

use http::header::CONTENT_TYPE;
use http::{Request, Response, StatusCode};
use http_body::Body;

use crate::context::Link;
use crate::error::{Error, ErrorKind};
use crate::gate::{AttemptPermit, Ending};
use crate::http::body::{Guard, ResponseBody};
use crate::http::verdict::{Answer, ClassifyContext};
use crate::http::{Problem, Wire, code, headers};
use crate::observe::ResponseSummary;
use crate::verdict::Verdict;

/// Content types of responses that may stay open indefinitely.
const UNBOUNDED_CONTENT_TYPES: [&str; 3] =
    ["text/event-stream", "application/x-ndjson", "multipart/x-mixed-replace"];

/// An extension of a request with an idempotency key. It takes over the request's permits when the
/// call ends, so code that runs the handler beyond that should hold it.
#[derive(Clone, Debug, Default)]
pub(crate) struct HeldPermits(Vec<PermitCell>);

type PermitCell = Arc<OnceLock<Box<dyn Any + Send + Sync>>>;

/// A permit that can outlive its request's call.
pub trait ServerPermit: AttemptPermit + Send + Sync + 'static {}

impl<P: AttemptPermit + Send + Sync + 'static> ServerPermit for P {}

/// The permit `P` of a request that is being served.
pub struct Serving<P: ServerPermit> {
    /// `None` only during `drop`.
    permit: Option<P>,
    cell: Option<PermitCell>,
    is_safe_method: bool,
}

opaque_debug!(Serving<P: ServerPermit>);

impl<P: ServerPermit> Serving<P> {
    #[inline]
    pub(super) fn new<B>(request: &mut Request<B>, permit: P) -> Self {
        let cell = headers::find_uncommon_header(request.headers(), &headers::IDEMPOTENCY_KEY)
            .map(|_| PermitCell::default());
        if let Some(cell) = &cell {
            request.extensions_mut().get_or_insert_default::<HeldPermits>().0.push(cell.clone());
        }
        Self { permit: Some(permit), cell, is_safe_method: request.method().is_safe() }
    }

    #[inline]
    pub(super) fn get_permit(&mut self) -> &mut P {
        self.permit.as_mut().expect("held until dropped")
    }

    /// Records `response`. A streaming body keeps a permit, or is replaced by a rejection.
    #[inline]
    pub(super) fn finish_with_response<R: Body>(
        mut self,
        response: Response<R>,
        link: &Link,
    ) -> (Response<ResponseBody<R, Self>>, ResponseSummary) {
        let (summary, ending) = classify_response(&response);
        if summary.is_rejection {
            self.get_permit().record_inner_rejection();
        }
        self.get_permit().record_ending(ending, Some(link));
        let is_stream = response.body().size_hint().exact().is_none();
        // With no stream permit free, a finite body or the response to a write keeps its slot instead.
        if is_stream
            && !self.get_permit().try_open_stream()
            && self.is_safe_method
            && is_unbounded(&response)
        {
            self.get_permit().report_rejection(ErrorKind::BulkheadFull);
            let rejection = Problem::of_own_layer(&Error::not_started(ErrorKind::BulkheadFull))
                .into_response(Wire::Http);
            let (summary, _) = classify_response(&rejection);
            return (rejection.map(Into::into), summary);
        }
        (ResponseBody::wrap(response, is_stream.then_some(self)), summary)
    }

    pub(super) fn finish_with_error(mut self, error: &Error, link: &Link) {
        self.get_permit().record_ending(Ending::of(error, |_| Verdict::TRANSIENT), Some(link));
    }
}

impl<P: ServerPermit> Guard for Serving<P> {}

impl<P: ServerPermit> Drop for Serving<P> {
    #[inline]
    fn drop(&mut self) {
        if let Some(cell) = self.cell.take() {
            self.get_permit().record_ending(Ending::Abandoned, None);
            cell.get_or_init(|| Box::new(self.permit.take()));
        }
    }
}

/// Classifies a server's own response. A client may retry a status that blames the request, such as
/// 408 or the 409 for a key that is in use, but it is not a failure of the server.
#[inline]
pub(super) fn classify_response<R>(response: &Response<R>) -> (ResponseSummary, Ending) {
    let wire = Wire::of(response.headers());
    let answer = Answer::of(response, wire);
    let status = answer.number(wire);
    let mut summary =
        ResponseSummary::new(answer.verdict(ClassifyContext::plain(wire), |_| false), status);
    if matches!(summary.verdict, Verdict::Transient(_)) {
        let is_server_fault =
            |status| if wire == Wire::Http { status >= 500 } else { code::is_server_fault(status) };
        if !status.is_some_and(is_server_fault) {
            summary.verdict = Verdict::CallerFault;
        }
        summary.is_rejection = is_rejection(response);
    }
    (
        summary,
        if answer.reports_timeout() { Ending::TimedOut } else { Ending::Answered(summary.verdict) },
    )
}

/// Recognizes a [`Problem`] that an inner layer has already turned into a response.
fn is_rejection<R>(response: &Response<R>) -> bool {
    let headers = response.headers();
    response.status() == StatusCode::SERVICE_UNAVAILABLE
        && headers.contains_key(headers::RETRY_AFTER_MS)
        && headers.get(CONTENT_TYPE).is_some_and(|value| value == "application/problem+json")
}

fn is_unbounded<R>(response: &Response<R>) -> bool {
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type =
        content_type.and_then(|value| value.split(';').next()).unwrap_or_default().trim();
    UNBOUNDED_CONTENT_TYPES.iter().any(|unbounded| media_type.eq_ignore_ascii_case(unbounded))
}
