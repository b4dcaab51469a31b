//! Which errors of a plain call are the backend's fault.

use crate::context::Link;
use crate::error::Error;
use crate::gate::{Ending, Gate, GateRules, Permit};
use crate::rules::{Always, Never, Predicate};
use crate::verdict::Verdict;

/// The rules of a plain call whose errors are told apart, built by
/// [`CircuitBreakerLayer::when`](super::CircuitBreakerLayer::when).
#[derive(Clone, Copy, Debug)]
pub struct Faults<F = Always, I = Never> {
    pub(super) failure: F,
    pub(super) ignored: I,
}

impl<G: Gate, F, I, Req, Res> GateRules<G, Req, Res> for Faults<F, I>
where
    F: Predicate<Error> + Clone,
    I: Predicate<Error> + Clone,
{
    type Call = (Permit<G>, Self);
    type Response = Res;

    #[inline]
    fn begin(&self, _: &mut Req, permit: Permit<G>) -> Self::Call {
        (permit, self.clone())
    }

    #[inline]
    fn suspended((permit, _): &mut Self::Call, link: &Link) {
        permit.suspended(link);
    }

    #[inline]
    fn respond((mut permit, _): Self::Call, response: Res, link: &Link) -> Res {
        permit.judge(Ending::Answered(Verdict::Success), Some(link));
        response
    }

    fn fail((mut permit, rules): Self::Call, error: &Error, link: &Link) {
        let judge = |error: &Error| match error {
            _ if rules.ignored.test(error) => Verdict::CallerFault,
            _ if rules.failure.test(error) => Verdict::TRANSIENT,
            _ => Verdict::Success,
        };
        permit.judge(Ending::of(error, judge), Some(link));
    }
}
