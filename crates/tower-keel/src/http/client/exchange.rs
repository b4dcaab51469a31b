//! A client's attempt, from its admission to the end of its response body, as its permit records it.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use http::{HeaderMap, Request, Response, StatusCode};
use http_body::Body;

use super::rules::{Shared, classify_error_ending};
use super::{CallOptions, ClientRules, Protocol};
use crate::context::{Deadline, Link};
use crate::error::Error;
use crate::gate::{AttemptPermit, Ending, Gate, GateRules, Permit};
use crate::http::Wire;
use crate::http::body::{End, Guard, ResponseBody};
use crate::http::replay::{Keep, Replayable, Upload};
use crate::http::verdict::{Answer, ClassifyContext, get_final_code};
use crate::route::Route;
use crate::time::{Moment, Timer};
use crate::verdict::Verdict;

/// A response body that has not failed after this long counts as a success, however it ends.
const STREAM_SUCCESS_DELAY: Duration = Duration::from_secs(1);

/// Holds the permit `P` to the end of the response body, and records how the attempt ended.
pub struct Exchange<P: AttemptPermit> {
    pub(super) permit: P,
    pub(super) upload: Option<Upload>,
    /// See [`Report::short_of_time`](crate::context::Report::short_of_time).
    pub(super) short_deadline: Option<Deadline>,
    rules: Arc<Shared>,
    classify_context: ClassifyContext,
    is_streaming: bool,
    stage: Awaiting,
    /// The response head, kept only for a user's classifier.
    head: Option<Box<(StatusCode, HeaderMap)>>,
    /// When the body reaches [`STREAM_SUCCESS_DELAY`].
    success_at: Option<Moment>,
    timer: Timer,
}

/// What the exchange waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Awaiting {
    Head,
    /// The caller has a head or a frame, and has not polled for the next.
    Caller,
    Frame,
}

opaque_debug!(Exchange<P: AttemptPermit>);

impl<G: Gate, P: Protocol, B: Replayable, R: Body> GateRules<G, Request<B>, Response<R>>
    for ClientRules<P>
{
    type Call = Exchange<Permit<G>>;
    type Response = Response<ResponseBody<R, Self::Call>>;

    #[inline]
    fn route<'r>(&self, request: &'r Request<B>) -> Route<'r> {
        self.shared.route(request)
    }

    fn tenant(&self, request: &Request<B>) -> Option<String> {
        self.get_tenant(request)
    }

    #[inline]
    fn suspended(call: &mut Self::Call, link: &Link) {
        call.permit.suspended(link);
    }

    #[inline]
    fn begin(&self, request: &mut Request<B>, permit: Permit<G>) -> Self::Call {
        let options = CallOptions::of(request.extensions());
        let mut exchange = Exchange::new(permit, self, options.keyed, options.streaming);
        exchange.upload = watch_upload(request);
        exchange
    }

    #[inline]
    fn respond(mut call: Self::Call, response: Response<R>, link: &Link) -> Self::Response {
        call.short_deadline = link.report().and_then(|report| report.short_of_time);
        let answer = Answer::of(&response, P::WIRE);
        call.record_head(&answer, call.rules.verdict(&answer, call.classify_context), link);
        ResponseBody::wrap(response, Some(call))
    }

    fn fail(mut call: Self::Call, error: &Error, link: &Link) {
        call.short_deadline = link.report().and_then(|report| report.short_of_time);
        let ending = call.classify_error(error, || call.get_error_verdict(error));
        call.permit.judge(ending, Some(link));
    }
}

/// The upload that an outer layer tracks, or else a new tracker for a streaming body.
#[inline]
fn watch_upload<B: Replayable>(request: &mut Request<B>) -> Option<Upload> {
    if !B::MAY_STREAM {
        return None;
    }
    request.extensions().get().cloned().or_else(|| {
        let upload = B::upload(&request.body_mut().save(&Keep::NOTHING))?;
        request.extensions_mut().insert(upload.clone());
        Some(upload)
    })
}

impl<P: AttemptPermit> Exchange<P> {
    #[inline]
    pub(super) fn new<W: Protocol>(
        permit: P,
        rules: &ClientRules<W>,
        has_key: bool,
        is_streaming: bool,
    ) -> Self {
        Self {
            permit,
            upload: None,
            short_deadline: None,
            rules: rules.shared.clone(),
            classify_context: ClassifyContext { wire: W::WIRE, has_key, is_repeat: false },
            is_streaming,
            stage: Awaiting::Head,
            head: None,
            success_at: None,
            timer: Timer::default(),
        }
    }

    /// Records a response head with `verdict`, and returns its ending so far.
    #[inline]
    pub(super) fn record_head(
        &mut self,
        answer: &Answer<'_>,
        verdict: Verdict,
        link: &Link,
    ) -> Ending {
        self.stage = Awaiting::Caller;
        let ending = self.classify_response(answer, verdict);
        let is_complete = answer.code.is_some() || answer.body.is_some();
        // A stream may be idle for hours, and a probe must not block other calls for so long.
        if verdict != Verdict::Success || is_complete || self.is_streaming && self.permit.is_probe()
        {
            self.permit.record_ending(ending, Some(link));
            return ending;
        }
        self.permit.record_head();
        if self.rules.has_judges() {
            self.head = answer.status.zip(answer.headers.cloned()).map(Box::new);
        }
        ending
    }

    /// Records an error in place of a response. `get_verdict` is called for the inner service's own.
    pub(super) fn record_error(
        &mut self,
        error: &Error,
        get_verdict: impl FnOnce() -> Verdict,
        link: &Link,
    ) -> Ending {
        let ending = self.classify_error(error, get_verdict);
        self.permit.record_ending(ending, Some(link));
        ending
    }

    /// Lets the timeouts that restart on progress see the upload's.
    #[inline]
    pub(super) fn report_upload_progress(&self, link: &Link) {
        if let Some(upload) = &self.upload {
            upload.report_progress(link);
        }
    }

    /// A failure that the caller caused does not count against the backend.
    #[inline]
    fn classify_response(&self, answer: &Answer<'_>, verdict: Verdict) -> Ending {
        if !matches!(verdict, Verdict::Transient(_)) {
            return Ending::Answered(verdict);
        }
        let is_timeout =
            answer.reports_timeout() || answer.status == Some(StatusCode::REQUEST_TIMEOUT);
        match self.short_deadline {
            _ if is_timeout && self.is_upload_stalled() => Ending::Excused,
            Some(deadline) if is_timeout || deadline.remaining() == Some(Duration::ZERO) => {
                Ending::Abandoned
            }
            _ if answer.reports_timeout() => Ending::TimedOut,
            _ => Ending::Answered(verdict),
        }
    }

    fn classify_error(&self, error: &Error, get_verdict: impl FnOnce() -> Verdict) -> Ending {
        match classify_error_ending(error, get_verdict) {
            Ending::Answered(verdict) => self.classify_response(&self.get_head(), verdict),
            _ if self.stage == Awaiting::Caller => Ending::Excused,
            _ if error.may_have_run() && self.is_upload_stalled() => Ending::Excused,
            ending => ending,
        }
    }

    fn get_error_verdict(&self, error: &Error) -> Verdict {
        self.rules.verdict(&Answer { error: Some(error), ..self.get_head() }, self.classify_context)
    }

    fn get_head(&self) -> Answer<'_> {
        let Some((status, headers)) = self.head.as_deref() else { return Answer::NONE };
        Answer { status: Some(*status), headers: Some(headers), ..Answer::NONE }
    }

    fn is_upload_stalled(&self) -> bool {
        self.upload.as_ref().is_some_and(Upload::is_stalled)
    }

    fn get_success_moment(&mut self) -> Moment {
        *self.success_at.get_or_insert_with(|| Moment::now() + STREAM_SUCCESS_DELAY)
    }

    #[inline]
    fn record_success(&mut self) {
        self.permit.record_ending(Ending::Answered(Verdict::Success), None);
    }
}

impl<P: AttemptPermit> Guard for Exchange<P> {
    fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        self.stage = Awaiting::Frame;
        if self.is_streaming && !self.permit.is_recorded() {
            let success_at = self.get_success_moment();
            if self.timer.poll_until(success_at, cx).is_ready() {
                self.record_success();
            }
        }
        Poll::Pending
    }

    fn on_frame(&mut self) -> Result<(), Error> {
        self.stage = Awaiting::Caller;
        if self.permit.is_recorded() {
            return Ok(());
        }
        // A gRPC frame is a whole message, which is enough for a probe.
        let completes_probe = self.classify_context.wire == Wire::Grpc && self.permit.is_probe();
        if completes_probe || self.get_success_moment() <= Moment::now() {
            self.record_success();
        }
        Ok(())
    }

    #[inline]
    fn on_end(&mut self, end: End<'_>) {
        let ending = match (end, self.classify_context.wire) {
            _ if self.permit.is_recorded() => return,
            (End::Complete(None), Wire::Http) => Ending::Answered(Verdict::Success),
            (End::Complete(trailers), wire) => {
                let code = (wire == Wire::Grpc).then(|| get_final_code(trailers));
                let answer = Answer { code, trailers, ..self.get_head() };
                self.classify_response(&answer, self.rules.verdict(&answer, self.classify_context))
            }
            (End::Failed(error), _) => self.classify_error(error, || self.get_error_verdict(error)),
        };
        self.permit.record_ending(ending, None);
    }
}

impl<P: AttemptPermit> Drop for Exchange<P> {
    /// A caller that stops reading is no failure of the backend. One that was still waiting has
    /// cancelled the call, which the permit itself records.
    #[inline]
    fn drop(&mut self) {
        match self.stage {
            _ if self.permit.is_recorded() => {}
            Awaiting::Caller => self.record_success(),
            _ if self.is_upload_stalled() => self.permit.record_ending(Ending::Excused, None),
            Awaiting::Head | Awaiting::Frame => {}
        }
    }
}
