//! The timeouts of one attempt, from its start to the end of its response body.

use std::task::{Context, Poll};
use std::time::Duration;

use super::Terms;
use crate::context::{CallContext, Deadline, Link};
use crate::error::{Cause, Error, Limit};
use crate::telemetry::{Event, Listeners};
use crate::time::{Alarm, Moment, Timer};

/// The last part of an attempt's time, as a divisor, in which downstream hops time out first.
const NEAR_EXPIRY_DIVISOR: u32 = 4;
/// A server withholds its remaining time divided by this from the calls that its handler makes, so
/// that it can still respond.
const SERVER_MARGIN_DIVISOR: u32 = 10;
/// The most time that it withholds.
const MAX_SERVER_MARGIN: Duration = Duration::from_millis(20);

/// When a timeout expires, which one it is, and who set it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expiry {
    pub(crate) at: Moment,
    pub(crate) limit: Limit,
    pub(crate) cause: Cause,
}

impl Expiry {
    const NEVER: Self = Self { at: Moment::NEVER, limit: Limit::Deadline, cause: Cause::Backend };

    /// The earlier of this and `deadline`. On a tie the backend has still had its full time.
    #[inline]
    fn or_deadline(self, deadline: Moment, cause: Cause) -> Self {
        match deadline {
            at if at > self.at || at == Moment::NEVER => self,
            at if at == self.at => Self { limit: Limit::Deadline, ..self },
            at => Self { at, limit: Limit::Deadline, cause },
        }
    }
}

/// The earliest of a call's configured timeouts and deadlines.
#[derive(Clone, Debug)]
pub(crate) struct TimeLimit {
    pub(crate) expiry: Expiry,
    stream: Option<Box<StreamTimeouts>>,
}

/// The timeouts of a streaming call, which restart whenever its upload makes progress.
#[derive(Clone, Debug)]
struct StreamTimeouts {
    /// The duration and the initial expiry of each, innermost first.
    restartable: Vec<(Duration, Expiry)>,
    /// The deadline that progress cannot extend.
    fixed: Expiry,
    /// The request's own deadline, which alone applies after the response head.
    body_deadline: Deadline,
}

impl TimeLimit {
    /// Combines the `configured` timeout, counted from `start`, with the request's `terms` and the
    /// deadline that `context` inherited.
    #[inline]
    pub(crate) fn new(
        terms: &Terms,
        configured: Duration,
        start: Moment,
        context: &CallContext,
    ) -> Self {
        let duration = terms.time.unwrap_or(configured);
        let is_shortened = terms.limit == Limit::Deadline && duration < configured;
        let cause = if is_shortened { Cause::Request } else { Cause::Backend };
        let own = Expiry { at: start + duration, limit: terms.limit, cause };
        let inherited = match context.deadline_cause() {
            // The outer timeout layer extends its own expiry with the upload.
            Cause::Backend | Cause::Request if terms.streaming => Deadline::NEVER,
            _ => context.deadline(),
        };
        let fixed = Expiry::NEVER
            .or_deadline(terms.deadline.moment(), Cause::Request)
            .or_deadline(inherited.moment(), context.deadline_cause());
        let stream = terms.streaming.then(|| {
            let restartable = vec![(duration, own)];
            Box::new(StreamTimeouts { restartable, fixed, body_deadline: terms.deadline })
        });
        Self { expiry: own.or_deadline(fixed.at, fixed.cause), stream }
    }

    pub(crate) fn get_fixed_deadline(&self) -> Deadline {
        if self.stream.is_some() { Deadline::NEVER } else { Deadline::at(self.expiry.at) }
    }

    /// Makes this the deadline of a client's inner layers.
    #[inline]
    pub(crate) fn apply_to_client(&self, context: &mut CallContext) {
        context.set_deadline(Deadline::at(self.expiry.at));
        if self.expiry.limit == Limit::Deadline {
            context.set_deadline_cause(self.expiry.cause);
        }
    }

    /// Makes this, less a margin, the deadline of a server's handler.
    #[inline]
    pub(crate) fn apply_to_server(&self, context: &mut CallContext, now: Moment) {
        let margin = ((self.expiry.at - now) / SERVER_MARGIN_DIVISOR).min(MAX_SERVER_MARGIN);
        context.set_deadline(Deadline::at(self.expiry.at - margin));
    }
}

/// The timeouts of one attempt. A protocol keeps it in the response body to enforce them there.
#[derive(Debug)]
pub struct Watch {
    start: Moment,
    pub(crate) limit: TimeLimit,
    idle_timeout: Duration,
    /// `NEVER` unless the reader is waiting for a frame.
    idle_expiry: Moment,
    /// Used only by the response body. Before that, the call's [`Alarm`] is.
    timer: Timer,
    /// `None` while nothing listens, which saves a reference count.
    listeners: Option<Listeners>,
}

impl Watch {
    /// Call while the body has no frame ready. Ready when a timeout has expired.
    pub fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        if self.idle_expiry == Moment::NEVER {
            self.idle_expiry = Moment::now() + self.idle_timeout;
        }
        let expiry = self.get_first_expiry();
        self.timer.poll_until(expiry.at, cx).map(|()| self.expire(expiry).with_io_cause())
    }

    /// Call on each frame but the last, so that an endless body that never stalls also times out.
    ///
    /// # Errors
    /// If the attempt timeout or the deadline has expired.
    pub fn on_frame(&mut self) -> Result<(), Error> {
        self.idle_expiry = Moment::NEVER;
        let expiry = self.limit.expiry;
        if expiry.at != Moment::NEVER && Moment::now() >= expiry.at {
            return Err(self.expire(expiry).with_io_cause());
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn new(
        start: Moment,
        limit: TimeLimit,
        idle_timeout: Duration,
        listeners: &Listeners,
    ) -> Self {
        Self {
            start,
            limit,
            idle_timeout,
            idle_expiry: Moment::NEVER,
            timer: Timer::default(),
            listeners: listeners.any().then(|| listeners.clone()),
        }
    }

    /// Adds an attempt timeout of `duration`, counted from `start`, to the deadline.
    #[inline]
    pub(crate) fn start_attempt_timeout(&mut self, start: Moment, duration: Duration) {
        let own = Expiry { at: start + duration, limit: Limit::Attempt, cause: Cause::Backend };
        self.start = start;
        self.limit.expiry = own.or_deadline(self.limit.expiry.at, self.limit.expiry.cause);
        if let Some(stream) = &mut self.limit.stream {
            stream.restartable.insert(0, (duration, own));
        }
    }

    /// Fails, as not sent, if there is no time left at `now`.
    #[inline]
    pub(crate) fn require_time_left(&self, now: Moment) -> Result<(), Error> {
        if self.limit.expiry.at > now { Ok(()) } else { Err(self.expire_now().mark_not_sent()) }
    }

    /// The error of a timeout that is due while the inner service is pending.
    #[inline]
    pub(crate) fn check_pending(&mut self, link: &Link, alarm: &mut Alarm) -> Option<Error> {
        self.idle_expiry = Moment::NEVER;
        if let Some(report) = link.report()
            && let Some(busy_until) = report.busy_until
        {
            self.extend_for_transfer(busy_until, report.is_reading_body);
        }
        let expiry = self.get_first_expiry();
        alarm.is_due(expiry.at).then(|| self.interrupt(expiry, link))
    }

    #[cold]
    fn interrupt(&self, expiry: Expiry, link: &Link) -> Error {
        let report = link.report().unwrap_or_default();
        link.raise(report.annotate_error(self.expire(expiry)))
    }

    #[cold]
    fn extend_for_transfer(&mut self, busy_until: Moment, is_response_body: bool) {
        if is_response_body {
            self.idle_expiry = busy_until + self.idle_timeout;
        }
        if let Some(stream) = &self.limit.stream {
            let extend = |outer: Expiry, &(duration, initial): &(Duration, Expiry)| {
                let at = initial.at.max(busy_until + duration);
                Expiry { at, ..initial }.or_deadline(outer.at, outer.cause)
            };
            self.limit.expiry = stream.restartable.iter().rev().fold(stream.fixed, extend);
        }
    }

    /// Keeps only the timeouts that apply after the response head.
    #[inline]
    pub(crate) fn begin_body(&mut self) {
        self.idle_expiry = Moment::NEVER;
        if let Some(stream) = self.limit.stream.take() {
            let deadline = stream.body_deadline.moment();
            self.limit.expiry = Expiry::NEVER.or_deadline(deadline, Cause::Request);
        }
    }

    /// From when a failure is likely due to downstream hops that time out just before this one.
    fn get_near_expiry(&self) -> Moment {
        self.limit.expiry.at - (self.limit.expiry.at - self.start) / NEAR_EXPIRY_DIVISOR
    }

    pub(crate) fn is_near_expiry(&self) -> bool {
        Moment::now() >= self.get_near_expiry()
    }

    /// The value of [`Report::short_of_time`](crate::context::Report::short_of_time).
    #[inline]
    pub(crate) fn get_short_deadline(&self) -> Option<Deadline> {
        (self.limit.expiry.cause != Cause::Backend).then(|| Deadline::at(self.get_near_expiry()))
    }

    /// An inner layer may be the first to see this timeout expire, as its inherited deadline.
    #[cold]
    pub(crate) fn attribute_error(&self, error: Error, link: &Link) -> Error {
        if error.0.cause != Cause::Inherited || Moment::now() < self.limit.expiry.at {
            return error;
        }
        let mut error = error.into_timeout(self.limit.expiry.limit);
        error.0.cause = self.expire_now().0.cause;
        link.raise(error)
    }

    /// The error of the attempt timeout or the deadline, whichever is earlier.
    pub(crate) fn expire_now(&self) -> Error {
        self.expire(self.limit.expiry)
    }

    #[inline]
    fn get_first_expiry(&self) -> Expiry {
        let idle = Expiry { at: self.idle_expiry, limit: Limit::Idle, cause: Cause::Backend };
        if idle.at < self.limit.expiry.at { idle } else { self.limit.expiry }
    }

    #[cold]
    fn expire(&self, Expiry { limit, cause, .. }: Expiry) -> Error {
        // An inherited deadline is reported by the layer that set it.
        if let Some(listeners) = self.listeners.as_ref().filter(|_| cause != Cause::Inherited) {
            listeners.emit(|| Event::TimedOut { limit });
        }
        Error::timeout(limit, cause)
    }
}
