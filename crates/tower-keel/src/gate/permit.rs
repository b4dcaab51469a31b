//! The permit of an admitted call, and the rules that record its outcome.

use std::sync::Arc;

use super::{Ending, Gate};
use crate::context::{Link, is_withdrawn};
use crate::error::{Error, ErrorKind};
use crate::registry::Entry;
use crate::route::Route;
use crate::rules::Plain;
use crate::telemetry::Event;
use crate::verdict::Verdict;

/// How a protocol reports an attempt's progress: to one gate, or to all of a preset's policies.
pub trait AttemptPermit {
    /// Records that the inner service returned `Pending`.
    fn record_pending(&mut self, link: &Link);

    /// Records a response head whose body will decide the ending.
    fn record_head(&mut self);

    /// Records the ending, unless one has been recorded.
    fn record_ending(&mut self, ending: Ending, link: Option<&Link>);

    /// Records that the response is an inner layer's rejection, before its ending is recorded.
    fn record_inner_rejection(&mut self) {}

    fn is_recorded(&self) -> bool;

    /// Whether other calls wait for this attempt's ending.
    fn is_probe(&self) -> bool;

    /// Moves a server's streaming response from the concurrency limit to the stream limit.
    fn try_open_stream(&mut self) -> bool;

    fn report_rejection(&self, kind: ErrorKind);
}

/// A call's permit from a gate. Dropping it releases the permit, and records [`Ending::Abandoned`]
/// unless an outcome has been recorded.
pub struct Permit<G: Gate> {
    pub(super) entry: Arc<Entry<G>>,
    pub(super) pass: G::Pass,
    pub(super) stage: Stage,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    Waiting,
    Running,
    Judged,
}

opaque_debug!(Permit<G: Gate>);

impl<G: Gate> Permit<G> {
    /// Records the call's outcome, unless one has been recorded. Pass the call's `link` during a
    /// poll, so that an outer retry layer learns if the gate now rejects calls.
    #[inline]
    pub fn judge(&mut self, ending: Ending, link: Option<&Link>) {
        if std::mem::replace(&mut self.stage, Stage::Judged) != Stage::Judged
            && let Some(until) = self.entry.state.judge(&mut self.pass, ending)
            && let Some(link) = link
        {
            link.amend(|report| report.refused_until = Some(until));
        }
    }

    /// Whether an outcome has been recorded.
    #[inline]
    pub fn is_judged(&self) -> bool {
        self.stage == Stage::Judged
    }

    /// See [`Gate::answered`].
    #[inline]
    pub fn answered(&mut self) {
        self.entry.state.answered(&mut self.pass);
    }

    /// See [`Gate::suspended`].
    #[inline]
    pub fn suspended(&mut self, link: &Link) {
        if let Some(until) = self.entry.state.suspended(&mut self.pass) {
            link.amend(|report| report.refused_until = Some(until));
        }
    }

    /// See [`Gate::is_awaited`].
    pub fn is_awaited(&self) -> bool {
        self.entry.state.is_awaited(&self.pass)
    }

    /// Reports to the gate's listeners that the call was rejected after admission.
    pub fn report_refusal(&self, kind: ErrorKind) {
        self.entry.reporter.emit(|| Event::Refused { kind });
    }

    /// See [`Gate::open_stream`].
    pub fn open_stream(&mut self) -> bool {
        self.entry.state.open_stream(&mut self.pass)
    }
}

impl<G: Gate> AttemptPermit for Permit<G> {
    #[inline]
    fn record_pending(&mut self, link: &Link) {
        self.suspended(link);
    }

    #[inline]
    fn record_head(&mut self) {
        self.answered();
    }

    #[inline]
    fn record_ending(&mut self, ending: Ending, link: Option<&Link>) {
        self.judge(ending, link);
    }

    #[inline]
    fn is_recorded(&self) -> bool {
        self.is_judged()
    }

    fn is_probe(&self) -> bool {
        self.is_awaited()
    }

    fn try_open_stream(&mut self) -> bool {
        self.open_stream()
    }

    fn report_rejection(&self, kind: ErrorKind) {
        self.report_refusal(kind);
    }
}

impl<G: Gate> Drop for Permit<G> {
    #[inline]
    fn drop(&mut self) {
        match self.stage {
            Stage::Waiting => self.judge(Ending::Excused, None),
            Stage::Running if is_withdrawn() => self.judge(Ending::Replaced, None),
            Stage::Running => self.judge(Ending::Abandoned, None),
            Stage::Judged => {}
        }
        self.entry.state.release(&mut self.pass);
    }
}

/// When a protocol's calls end, and how their responses are classified. One set of rules serves
/// every gate.
#[diagnostic::on_unimplemented(
    message = "a gate with the rules `{Self}` cannot wrap a service from `{Req}` to `{Res}`",
    note = "`::http`, `::grpc` and `::server` need `http::Request` and `http::Response`; for any other service use the layer's `call` or `when`"
)]
pub trait GateRules<G: Gate, Req, Res> {
    /// The permit, with whatever else is needed to end the call.
    type Call;
    /// The response, with whatever keeps the permit past its head.
    type Response;

    /// The request's route.
    fn route<'r>(&self, _request: &'r Req) -> Route<'r> {
        Route::ALL
    }

    /// The request's tenant.
    fn tenant(&self, _request: &Req) -> Option<String> {
        None
    }

    /// Called with an admitted request just before it is passed to the inner service.
    fn begin(&self, request: &mut Req, permit: Permit<G>) -> Self::Call;

    /// Called when the inner future returns `Pending`. Forward it to [`Permit::suspended`].
    fn suspended(_call: &mut Self::Call, _link: &Link) {}

    /// Records the outcome of a response, or stores the permit in it to record later.
    fn respond(call: Self::Call, response: Res, link: &Link) -> Self::Response;

    /// Records the outcome of an error.
    fn fail(call: Self::Call, error: &Error, link: &Link);
}

impl<G: Gate, Req, Res> GateRules<G, Req, Res> for Plain {
    type Call = Permit<G>;
    type Response = Res;

    #[inline]
    fn begin(&self, _: &mut Req, permit: Permit<G>) -> Permit<G> {
        permit
    }

    #[inline]
    fn suspended(permit: &mut Permit<G>, link: &Link) {
        permit.suspended(link);
    }

    #[inline]
    fn respond(mut permit: Permit<G>, response: Res, link: &Link) -> Res {
        permit.judge(Ending::Answered(Verdict::Success), Some(link));
        response
    }

    fn fail(mut permit: Permit<G>, error: &Error, link: &Link) {
        permit.judge(Ending::of(error, |_| Verdict::TRANSIENT), Some(link));
    }
}
