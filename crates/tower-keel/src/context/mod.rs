//! Per-call state shared by layers: a [`CallContext`] is passed inward, and a [`Report`] outward.
//!
//! A layer participates through a [`Link`], which it creates in `call`. It trusts a report only if
//! that comes from the service that it directly wraps, because other code in between may have sent
//! the request. [`vouch`] extends that trust to middleware of your choice.

mod deadline;
mod deferred;
mod flags;
mod link;
mod priority;
mod report;
mod scoped;
mod vouch;

use std::cell::Cell;

use typeid::ConstTypeId;

pub use self::deadline::Deadline;
pub(crate) use self::deferred::Template;
pub use self::deferred::{Deferred, WhenReady};
use self::flags::{ContextFlags, IS_INBOUND, IS_WITHDRAWN, RESENDS};
pub use self::link::{Forwarded, Link};
pub use self::priority::Priority;
pub use self::report::Report;
pub(crate) use self::report::{EndpointId, History, PreviousEndpoint};
pub use self::scoped::Scoped;
pub use self::vouch::{Anything, VouchLayer, Vouched, VouchedFuture, vouch};
use crate::error::Cause;
pub(crate) use crate::error::SendStatus;
use crate::time::Moment;

/// What a call inherits from the outer layers. It is captured when the call is made, regardless of
/// which task polls the future.
#[derive(Clone, Copy, Debug)]
pub struct CallContext {
    deadline: Deadline,
    flags: ContextFlags,
    /// `NEVER` until a layer reads the clock.
    began: Moment,
}

impl CallContext {
    /// The time by which the call must complete.
    #[inline]
    pub fn deadline(&self) -> Deadline {
        self.deadline
    }

    /// Replaces the deadline for the layers inside.
    #[inline]
    pub fn set_deadline(&mut self, deadline: Deadline) {
        self.deadline = deadline;
    }

    /// The call's priority.
    #[inline]
    pub fn priority(&self) -> Priority {
        self.flags.priority()
    }

    /// Replaces the priority for the layers inside, and for the calls that a handler makes.
    #[inline]
    pub fn set_priority(&mut self, priority: Priority) {
        self.flags = self.flags.with_priority(priority);
    }

    /// The start time of the call or the current attempt. The clock is read once, and cached for
    /// the inner layers.
    #[inline]
    pub fn began(&mut self) -> Moment {
        if self.began == Moment::NEVER {
            self.began = Moment::now();
        }
        self.began
    }

    /// Clears the cached start time, so that the inner layers read the clock again.
    pub fn reset_start(&mut self) {
        self.began = Moment::NEVER;
    }

    /// Marks the call as a server's inbound request, which an inner layer's error then
    /// [reports](crate::Error::is_inbound). Calls that a handler makes do not inherit the flag.
    #[inline]
    pub fn set_inbound(&mut self) {
        self.flags = self.flags.with(IS_INBOUND, 1);
    }

    /// Marks the call as outbound, even if a handler made it before its first poll.
    #[inline]
    pub(crate) fn set_outbound(&mut self) {
        self.flags = self.flags.with(IS_INBOUND, 0);
    }

    /// Counts a resend, and records the endpoint in `report` for the next attempt.
    pub(crate) fn follow(&mut self, report: &Report, must_stay: bool) {
        self.set_resends(self.resends().saturating_add(1));
        if self.flags.previous_endpoint().is_none_or(|previous| !previous.must_stay)
            && let Some(endpoint) = report.endpoint
        {
            self.flags =
                self.flags.with_previous_endpoint(Some(PreviousEndpoint { endpoint, must_stay }));
        }
    }

    /// Takes the previous attempt's endpoint, so that nested calls do not inherit it.
    pub(crate) fn take_previous_endpoint(&mut self) -> Option<PreviousEndpoint> {
        let previous = self.flags.previous_endpoint();
        self.flags = self.flags.with_previous_endpoint(None);
        previous
    }

    /// The number of previous attempts.
    pub(crate) fn resends(&self) -> u8 {
        self.flags.get(RESENDS) as u8
    }

    #[inline]
    pub(crate) fn set_resends(&mut self, resends: u8) {
        self.flags = self.flags.with(RESENDS, resends.into());
    }

    /// The origin of the deadline. It is `Inherited` unless a timeout linked to this layer set it.
    #[inline]
    pub(crate) fn deadline_cause(&self) -> Cause {
        self.flags.deadline_cause()
    }

    #[inline]
    pub(crate) fn set_deadline_cause(&mut self, cause: Cause) {
        self.flags = self.flags.with_deadline_cause(cause);
    }

    pub(crate) fn is_inbound(&self) -> bool {
        self.flags.get(IS_INBOUND) == 1
    }
}

/// Runs `work`, and returns whether any call inside it exhausted its retries. A server uses this to
/// tell its own caller not to retry.
///
/// This needs no link to the call, since a false positive can only prevent a retry.
#[inline]
pub fn watch_retries<T>(work: impl FnOnce() -> T) -> (T, bool) {
    let was_exhausted = CURRENT.with(|current| current.retries_spent.replace(false));
    let output = work();
    let is_exhausted = CURRENT.with(|current| current.retries_spent.get());
    CURRENT.with(|current| current.retries_spent.set(is_exhausted || was_exhausted));
    (output, is_exhausted)
}

/// Records, for any enclosing [`watch_retries`], that a call has exhausted its retries.
pub fn record_retries_exhausted() {
    CURRENT.with(|current| current.retries_spent.set(true));
}

/// Runs `work`, which drops an attempt that another has replaced. The inner gates then record
/// [`Ending::Replaced`](crate::gate::Ending::Replaced) instead of a cancellation.
pub fn withdraw(work: impl FnOnce()) {
    let Inherited(deadline, flags) = Inherited::current();
    let _entered = Inherited(deadline, flags.with(IS_WITHDRAWN, 1)).enter();
    work();
}

pub(crate) fn is_withdrawn() -> bool {
    Inherited::current().1.get(IS_WITHDRAWN) == 1
}

thread_local! {
    static CURRENT: Current = const { Current::new() };
}

/// The state passed between layers. `Service::call` has no parameter for it, and a generic request
/// has no extensions.
struct Current {
    deadline: Cell<Deadline>,
    flags: Cell<ContextFlags>,
    /// The type of the service that is being called. `began` is valid only for that service.
    callee_type: Cell<Option<&'static ConstTypeId>>,
    began: Cell<Moment>,
    /// The layer that set `report`. `None` if none has since the last poll began.
    reporter: Cell<Option<&'static link::ServiceTypes>>,
    report: Cell<Option<Report>>,
    retries_spent: Cell<bool>,
}

impl Current {
    const fn new() -> Self {
        Self {
            deadline: Cell::new(Deadline::NEVER),
            flags: Cell::new(ContextFlags::NONE),
            callee_type: Cell::new(None),
            began: Cell::new(Moment::NEVER),
            reporter: Cell::new(None),
            report: Cell::new(None),
            retries_spent: Cell::new(false),
        }
    }
}

/// The part of a context that also reaches calls made by foreign code inside a layer.
#[derive(Clone, Copy)]
struct Inherited(Deadline, ContextFlags);

impl Inherited {
    #[inline]
    fn current() -> Self {
        CURRENT.with(|current| Self(current.deadline.get(), current.flags.get()))
    }

    /// Makes this current until the result is dropped.
    #[inline]
    fn enter(self) -> Entered {
        let outer = Self::current();
        self.set();
        Entered { outer }
    }

    #[inline]
    fn set(self) {
        CURRENT.with(|current| {
            current.deadline.set(self.0);
            current.flags.set(self.1);
        });
    }
}

struct Entered {
    outer: Inherited,
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        self.outer.set();
    }
}
