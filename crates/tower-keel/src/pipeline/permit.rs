//! An attempt's one permit, for the breaker and the bulkhead.

use std::borrow::Borrow;

use super::Target;
use crate::breaker::BreakerPermit;
use crate::bulkhead::BulkheadPermit;
use crate::context::{Link, is_withdrawn};
use crate::driver::Ending;
use crate::error::ErrorKind;
use crate::gate::AttemptPermit;
use crate::telemetry::Event;

/// What an attempt holds from its admission to the end of its response body. `T` owns or borrows
/// its [`Target`]. Dropping it records a cancellation, unless an ending has been recorded.
#[derive(Debug)]
pub struct Permit<T: Borrow<Target>> {
    pub(super) target: T,
    pub(super) breaker: Option<BreakerPermit>,
    pub(super) bulkhead: Option<BulkheadPermit>,
    is_recorded: bool,
}

impl<T: Borrow<Target>> Permit<T> {
    /// A permit that holds nothing until its attempt is admitted.
    #[inline]
    pub(crate) fn new(target: T) -> Self {
        Self { target, breaker: None, bulkhead: None, is_recorded: false }
    }
}

impl<T: Borrow<Target>> AttemptPermit for Permit<T> {
    #[inline]
    fn record_pending(&mut self, link: &Link) {
        let Target { origin, route } = self.target.borrow();
        if let Some(permit) = &mut self.bulkhead {
            permit.record_pending();
        }
        if self.breaker.is_some()
            && let Some(until) = origin.state.breaker.get_rejection_end(Some(&route.breaker))
        {
            link.amend(|report| report.refused_until = Some(until));
        }
    }

    #[inline]
    fn record_head(&mut self) {
        let Target { origin, route } = self.target.borrow();
        if let Some(permit) = &mut self.bulkhead {
            origin.state.bulkhead.record_head(Some(&route.limiter), permit);
        }
        if let Some(permit) = &mut self.breaker {
            origin.state.breaker.record_head(Some(&route.breaker), permit);
        }
    }

    #[inline]
    fn record_ending(&mut self, ending: Ending, link: Option<&Link>) {
        if std::mem::replace(&mut self.is_recorded, true) {
            return;
        }
        let Target { origin, route } = self.target.borrow();
        let state = &origin.state;
        if let Some(permit) = &mut self.bulkhead {
            state.bulkhead.record_ending(Some(&route.limiter), permit, ending);
        }
        if let Some(permit) = &self.breaker
            && let Some(until) =
                state.breaker.record_ending(Some(&route.breaker), &state.routes, permit, ending)
            && let Some(link) = link
        {
            link.amend(|report| report.refused_until = Some(until));
        }
    }

    /// An inner limit on one tenant or key says nothing of the server's capacity.
    fn record_inner_rejection(&mut self) {
        self.record_ending(Ending::Excused, None);
    }

    #[inline]
    fn is_recorded(&self) -> bool {
        self.is_recorded
    }

    #[inline]
    fn is_probe(&self) -> bool {
        self.breaker.as_ref().is_some_and(BreakerPermit::is_probe)
    }

    fn try_open_stream(&mut self) -> bool {
        let bulkhead = &self.target.borrow().origin.state.bulkhead;
        self.bulkhead.as_mut().is_none_or(|permit| bulkhead.try_open_stream(permit))
    }

    fn report_rejection(&self, kind: ErrorKind) {
        self.target.borrow().origin.reporter.emit(|| Event::Refused { kind });
    }
}

impl<T: Borrow<Target>> Drop for Permit<T> {
    #[inline]
    fn drop(&mut self) {
        if !self.is_recorded {
            let ending = if is_withdrawn() { Ending::Replaced } else { Ending::Abandoned };
            self.record_ending(ending, None);
        }
        let Target { origin, route } = self.target.borrow();
        if let Some(permit) = &mut self.bulkhead {
            origin.state.bulkhead.release(Some(&route.limiter), permit);
        }
    }
}
