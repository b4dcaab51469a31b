//! One limit and its queue. A call over the limit waits, and is rejected only when it can no longer
//! finish before its deadline, or when the queue is full.

use super::failure_limit::FailureLimit;
use super::goodput_limit::{GoodputLimit, Load, PROBE_GAIN};
use super::route::RouteLoad;
use super::wait_queue::{FlowKey, QueueKey, WaitQueue};
use crate::priority::PriorityLevel;

/// The weight of one call in a moving average: that of TCP's smoothed round-trip time (RFC 6298).
const SMOOTHING_WEIGHT: f64 = 0.125;
/// In seconds: the timeout by which a backlog is judged if calls have no deadline. It is the
/// presets' default deadline, and rejects no call.
const FALLBACK_TIMEOUT: f64 = 30.0;
/// In mean latencies: the time that a call needs under overload, when a newer call can use the
/// permit. At one mean latency, about half of the admitted calls would time out.
const OVERLOAD_RESERVE: f64 = 2.0;
/// In timeouts: how long a limit lasts after the last call waited. It spans the gap between bursts.
const IDLE_TIMEOUT_COUNT: f64 = 4.0;
/// In mean latencies: the time with no admission after which one call is admitted over the limit.
/// Such probes use at most a quarter of one of the backend's workers.
const PROBE_INTERVAL: f64 = 4.0;

/// What the user configures.
#[derive(Clone, Copy, Debug)]
pub struct LimiterSettings {
    /// In seconds. It replaces each call's deadline if it is shorter.
    pub target_latency: f64,
    /// The most calls that wait for one limit.
    pub max_queue_len: usize,
    /// Admits every call, and only reports those that would be rejected.
    pub observe_only: bool,
}

/// What the limiter knows of a call.
#[derive(Clone, Copy, Debug)]
pub struct CallParameters {
    /// When the call times out.
    pub deadline: f64,
    /// Its priority.
    pub priority: PriorityLevel,
    /// A hash of its tenant's name. It is read only under a limit.
    pub tenant: u64,
}

/// The decision on a call.
#[derive(Debug)]
#[must_use]
pub enum Admission {
    /// Send the call, and release the permit when it ends.
    Admitted(Permit),
    /// Wait for a permit until [`Ticket::expiry`].
    Queued(Ticket),
    /// Do not send the call.
    Rejected,
}

/// The right to have one call in flight.
#[derive(Debug)]
#[must_use]
pub struct Permit {
    /// Whether the call was admitted only because of `observe_only`.
    pub would_be_rejected: bool,
    pub limiter_index: u32,
    arrival_time: f64,
    /// When the call was admitted. Advance it to exclude a later wait from the call's latency.
    pub admission_time: f64,
    /// The limiter's `admission_count` after this admission.
    sequence_number: u32,
    is_probe: bool,
    /// The number of calls in flight at admission, this one included.
    concurrency: u32,
    /// `None` if the call was admitted while there was no limit.
    flow: Option<FlowKey>,
}

/// A call's entry in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Ticket {
    /// When to call [`LimiterGroup::expire_ticket`](super::LimiterGroup::expire_ticket).
    pub expiry: f64,
    pub(super) limiter_index: u32,
    key: QueueKey,
    arrival_time: f64,
    deadline: f64,
}

/// How an admitted call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AttemptResult {
    /// The backend did the work.
    Success,
    /// The backend failed or throttled the call.
    Failure,
    /// The call timed out, or its caller stopped waiting.
    Cancelled,
    /// It says nothing of the backend's load: a bad request, a losing hedge, or an unsent call.
    Ignored,
}

/// The state of the limiter that a route uses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimiterSnapshot {
    /// The concurrency limit, if there is one.
    pub limit: Option<u32>,
    /// Whether a new call would wait.
    pub is_saturated: bool,
    /// Whether waiting calls are being lost.
    pub is_overloaded: bool,
}

#[derive(Debug)]
pub(super) struct Limiter<W> {
    index: u32,
    goodput_limit: GoodputLimit,
    failure_limit: FailureLimit,
    /// Each waiter with its arrival time.
    queue: WaitQueue<(W, f64)>,
    in_flight: u32,
    /// Set when a waiting call is lost, and cleared when a permit finds no waiter.
    is_overloaded: bool,
    /// When a call last had to wait, or there was last no limit.
    saturation_time: f64,
    /// The number of admissions, which wraps around, and the time of the last.
    admission_count: u32,
    last_admission_time: f64,
    /// With `observe_only`: when the calls that would have been queued would all have started.
    virtual_drain_time: f64,
    /// Moving averages, in seconds: of the latency of successes, of the time from arrival to the
    /// deadline, and of the time after which callers cancel. Each is infinite before its first sample.
    latency: f64,
    deadline_timeout: f64,
    cancel_timeout: f64,
}

impl Default for LimiterSettings {
    fn default() -> Self {
        Self { target_latency: f64::INFINITY, max_queue_len: 100_000, observe_only: false }
    }
}

impl<W> Limiter<W> {
    pub fn new(index: u32, now: f64) -> Self {
        Self {
            index,
            goodput_limit: GoodputLimit::new(now),
            failure_limit: FailureLimit::new(),
            queue: WaitQueue::new(),
            in_flight: 0,
            is_overloaded: false,
            saturation_time: now,
            admission_count: 0,
            last_admission_time: now,
            virtual_drain_time: now,
            latency: f64::INFINITY,
            deadline_timeout: f64::INFINITY,
            cancel_timeout: f64::INFINITY,
        }
    }

    pub fn has_limit(&self) -> bool {
        self.get_limit().is_finite()
    }

    /// Whether it has a limit, or a backlog that it cannot limit because other calls bypass it.
    pub fn is_congested(&self) -> bool {
        self.has_limit() || self.goodput_limit.has_partial_backlog()
    }

    /// Records that all routes but one have moved to another limiter.
    pub fn record_isolation(&mut self, now: f64, route: RouteLoad) {
        if route.latency > PROBE_GAIN * route.min_latency {
            self.goodput_limit.restart_detection(now);
        } else {
            // The route's latency has not risen, so its calls are slow and not queued.
            self.goodput_limit = GoodputLimit::new(now);
        }
    }

    /// The number of calls that are in flight or wait.
    pub fn count_calls(&self) -> usize {
        self.in_flight as usize + self.queue.len()
    }

    pub fn take_snapshot(&self, settings: &LimiterSettings) -> LimiterSnapshot {
        LimiterSnapshot {
            limit: self.has_limit().then(|| self.get_limit() as u32),
            is_saturated: !settings.observe_only
                && (!self.has_free_permit() || !self.queue.is_empty()),
            is_overloaded: self.is_overloaded,
        }
    }

    pub fn remove_idle_limit(&mut self, now: f64) {
        if !self.has_limit() || !self.queue.is_empty() {
            self.saturation_time = now;
        } else if now - self.saturation_time > IDLE_TIMEOUT_COUNT * self.get_timeout() {
            self.goodput_limit.remove_limit();
            self.failure_limit.remove_limit();
        }
    }

    pub fn admit_call(
        &mut self,
        settings: &LimiterSettings,
        now: f64,
        call: CallParameters,
        create_waiter: impl FnOnce() -> W,
    ) -> Admission {
        let deadline = call.deadline.min(now + settings.target_latency);
        let timeout = if deadline.is_finite() { deadline - now } else { FALLBACK_TIMEOUT };
        update_average(&mut self.deadline_timeout, timeout);
        if !self.has_limit() {
            return Admission::Admitted(self.create_permit(now, now, None));
        }
        let flow = FlowKey { priority: call.priority, tenant: call.tenant };
        if self.has_free_permit() && self.queue.is_empty() {
            self.is_overloaded = false;
            return Admission::Admitted(self.create_permit(now, now, Some(flow)));
        }
        self.saturation_time = now;
        if settings.observe_only {
            let start_time = self.virtual_drain_time.max(now);
            let would_be_rejected = start_time > self.get_expiry(now, deadline);
            if !would_be_rejected {
                let service_interval = self.goodput_limit.get_goodput().recip();
                self.virtual_drain_time =
                    start_time + service_interval.min(self.latency).min(timeout);
            }
            let permit = self.create_permit(now, now, Some(flow));
            return Admission::Admitted(Permit { would_be_rejected, ..permit });
        }
        if now - self.last_admission_time > (PROBE_INTERVAL * self.latency).min(self.get_timeout())
        {
            // Calls that hang hold their permits, and would hide the backend's recovery.
            let permit = self.create_permit(now, now, Some(flow));
            return Admission::Admitted(Permit { is_probe: true, ..permit });
        }
        if self.queue.len() >= settings.max_queue_len {
            self.record_loss(now);
            return Admission::Rejected;
        }
        Admission::Queued(Ticket {
            expiry: self.get_expiry(now, deadline),
            limiter_index: self.index,
            key: self.queue.push(flow, (create_waiter(), now)),
            arrival_time: now,
            deadline,
        })
    }

    pub fn pop_waiter(&mut self, settings: &LimiterSettings, now: f64) -> Option<(W, Permit)> {
        if self.queue.is_empty() || !self.has_free_permit() && !settings.observe_only {
            return None;
        }
        let (flow, (waiter, arrival_time)) = self.queue.pop(self.is_overloaded)?;
        self.saturation_time = now;
        Some((waiter, self.create_permit(now, arrival_time, Some(flow))))
    }

    pub fn expire_ticket(&mut self, now: f64, ticket: &mut Ticket) -> Option<W> {
        ticket.expiry = self.get_expiry(ticket.arrival_time, ticket.deadline);
        if ticket.expiry > now || !self.queue.contains(ticket.key) {
            return None;
        }
        self.record_loss(now);
        self.queue.remove(ticket.key).map(|(waiter, _)| waiter)
    }

    pub fn cancel_ticket(&mut self, now: f64, ticket: &Ticket) -> Option<W> {
        let (waiter, _) = self.queue.remove(ticket.key)?;
        self.record_loss(now);
        update_average(&mut self.cancel_timeout, now - ticket.arrival_time);
        Some(waiter)
    }

    pub fn release_permit(&mut self, now: f64, permit: Permit, mut result: AttemptResult) {
        let is_premature = self.latency.is_finite() && now - permit.arrival_time < self.latency;
        if result == AttemptResult::Cancelled && is_premature {
            // The call would not have finished at any load.
            result = AttemptResult::Ignored;
        }
        // A backend may check its load when a call starts or when it ends.
        let concurrency = permit.concurrency.min(self.in_flight);
        let latency = now - permit.admission_time;
        if result != AttemptResult::Ignored {
            let is_success = result == AttemptResult::Success;
            self.goodput_limit.record_completion(latency, is_success, self.in_flight);
        }
        let is_saturated = f64::from(self.in_flight + 1) > self.failure_limit.get_limit();
        self.in_flight -= 1;
        if let Some(flow) = permit.flow {
            self.queue.record_release(flow);
        }
        match result {
            AttemptResult::Success => {
                update_average(&mut self.latency, latency);
                self.cancel_timeout = self.cancel_timeout.max(now - permit.arrival_time);
                self.failure_limit.record_success(concurrency, is_saturated);
                if permit.is_probe {
                    self.record_probe_success(&permit);
                }
            }
            AttemptResult::Failure => {
                self.failure_limit.record_failure(concurrency, self.in_flight)
            }
            AttemptResult::Cancelled => {
                update_average(&mut self.cancel_timeout, now - permit.arrival_time);
                self.failure_limit.record_failure(concurrency, self.in_flight);
            }
            AttemptResult::Ignored => {}
        }
        let has_waited = permit.admission_time > permit.arrival_time;
        let has_timed_out = result == AttemptResult::Cancelled;
        if has_waited && has_timed_out {
            self.record_loss(now);
        }
        let timeout = self.get_timeout();
        if self.goodput_limit.is_window_complete(now, self.in_flight, timeout) {
            let load = Load {
                in_flight: self.in_flight,
                timeout,
                failure_limit: self.failure_limit.get_limit(),
                has_waiters: !self.queue.is_empty(),
                is_overloaded: self.is_overloaded,
            };
            self.goodput_limit.finish_window(now, &load);
            self.failure_limit.rotate_window();
        }
    }

    fn record_loss(&mut self, now: f64) {
        if !std::mem::replace(&mut self.is_overloaded, true) {
            self.goodput_limit.record_overload(now);
        }
    }

    /// A success above the limit refutes the failure limit. If the probe also overtook most of the
    /// calls before it, those calls are hung and not queued.
    #[cold]
    fn record_probe_success(&mut self, permit: &Permit) {
        self.failure_limit.remove_limit();
        let later_call_count = self.admission_count.wrapping_sub(permit.sequence_number);
        if self.in_flight.saturating_sub(later_call_count) > permit.concurrency / 2 {
            self.goodput_limit.remove_limit();
        }
    }

    fn get_limit(&self) -> f64 {
        self.goodput_limit.get_limit().min(self.failure_limit.get_limit())
    }

    fn get_timeout(&self) -> f64 {
        self.deadline_timeout.min(self.cancel_timeout)
    }

    fn has_free_permit(&self) -> bool {
        f64::from(self.in_flight + 1) <= self.get_limit()
    }

    /// The last time at which a call can start. It may always wait for half of its time, because
    /// the latency may date from a backlog that has since drained.
    fn get_expiry(&self, arrival_time: f64, deadline: f64) -> f64 {
        let reserve = self.latency * if self.is_overloaded { OVERLOAD_RESERVE } else { 1.0 };
        (deadline - reserve).max(arrival_time.midpoint(deadline))
    }

    fn create_permit(&mut self, now: f64, arrival_time: f64, flow: Option<FlowKey>) -> Permit {
        self.in_flight += 1;
        self.admission_count = self.admission_count.wrapping_add(1);
        self.last_admission_time = now;
        if let Some(flow) = flow {
            self.queue.record_acquire(flow);
        }
        Permit {
            would_be_rejected: false,
            limiter_index: self.index,
            arrival_time,
            admission_time: now,
            sequence_number: self.admission_count,
            is_probe: false,
            concurrency: self.in_flight,
            flow,
        }
    }
}

#[inline]
pub(super) fn update_average(average: &mut f64, sample: f64) {
    if average.is_finite() {
        *average += SMOOTHING_WEIGHT * (sample - *average);
    } else {
        *average = sample;
    }
}
