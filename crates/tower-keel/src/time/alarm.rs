//! One timer for all of a call's timeouts and waits.

use std::task::{Context, Poll, ready};

use super::{Moment, Timer};

/// Collects the moments that one poll of a call waits for, and arms one timer for the earliest.
/// A call that does not reach any of them never reads the clock for them.
#[derive(Debug)]
pub(crate) struct Alarm {
    timer: Timer,
    /// The latest moment that the timer has fired for.
    fired_at: Moment,
    /// The earliest moment that the current poll waits for.
    next: Moment,
    has_just_fired: bool,
}

impl Alarm {
    #[inline]
    pub(crate) fn new() -> Self {
        Self {
            timer: Timer::default(),
            fired_at: Moment::PAST,
            next: Moment::NEVER,
            has_just_fired: false,
        }
    }

    /// Whether the timer has reached `moment`. If not, the call is polled again when it does.
    #[inline]
    pub(crate) fn is_due(&mut self, moment: Moment) -> bool {
        if moment <= self.fired_at {
            return true;
        }
        self.next = self.next.min(moment);
        false
    }

    /// Whether this poll of the call is due to the timer alone. It is true once for each expiry.
    #[inline]
    pub(crate) fn take_fired(&mut self) -> bool {
        std::mem::take(&mut self.has_just_fired)
    }

    /// Ready when a moment that was passed to [`is_due`](Self::is_due) since the last poll is due.
    #[inline]
    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.has_just_fired = false;
        let next = std::mem::replace(&mut self.next, Moment::NEVER);
        ready!(self.timer.poll_until(next, cx));
        self.fired_at = next;
        self.has_just_fired = true;
        Poll::Ready(())
    }
}
