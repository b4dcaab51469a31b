//! Per-request options, and the attempt history of a response.

use std::time::Duration;

use crate::preset_settings::RouteSettings;
use crate::retry::Attempt;
use crate::timeout::Terms;
use crate::{Deadline, Limit, Priority};
use http::Extensions;

/// Settings for one request. Put them in its extensions.
///
/// ```
/// # use std::time::Duration;
/// # use tower_keel::http::CallOptions;
/// let search = http::Request::post("http://127.0.0.1:3000/search")
///     .extension(CallOptions::new().repeatable(true).deadline(Duration::from_secs(2)))
///     .body(String::new());
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CallOptions {
    pub(crate) connect: Option<Duration>,
    pub(crate) attempt: Option<Duration>,
    idle: Option<Duration>,
    deadline: Option<Duration>,
    pub(crate) repeatable: Option<bool>,
    pub(crate) is_read: bool,
    pub(crate) attempts: Option<u32>,
    pub(crate) ride_out: Option<Duration>,
    priority: Option<Priority>,
    pub(crate) streaming: bool,
    pub(crate) keyed: bool,
    pub(crate) buffered: Option<usize>,
    /// When a stream's `grpc-timeout` expires.
    pub(crate) stream_deadline: Option<Deadline>,
}

impl CallOptions {
    /// Options that override nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Overrides the connect timeout.
    pub fn connect_timeout(self, time: Duration) -> Self {
        Self { connect: Some(time), ..self }
    }

    /// Overrides the attempt timeout. It also raises the default deadline.
    pub fn attempt_timeout(self, time: Duration) -> Self {
        Self { attempt: Some(time), ..self }
    }

    /// Overrides the timeout for each frame of the response body.
    pub fn idle_timeout(self, time: Duration) -> Self {
        Self { idle: Some(time), ..self }
    }

    /// Overrides the timeout of the whole call. A shorter inherited deadline takes precedence.
    pub fn deadline(self, time: Duration) -> Self {
        Self { deadline: Some(time), ..self }
    }

    /// Sets whether the request is safe to repeat, whatever its method.
    pub fn repeatable(self, repeatable: bool) -> Self {
        Self { repeatable: Some(repeatable), ..self }
    }

    /// Marks the request as read-only, whatever its method. It can then be retried and hedged.
    pub fn read(self) -> Self {
        Self { is_read: true, repeatable: Some(true), ..self }
    }

    /// Replaces the number of attempts, the first included. Zero counts as one.
    pub fn attempts(self, attempts: u32) -> Self {
        Self { attempts: Some(attempts.max(1)), ..self }
    }

    /// Keeps retrying during an outage that has lasted less than `time`. Overrides the preset's
    /// setting.
    pub fn ride_out(self, time: Duration) -> Self {
        Self { ride_out: Some(time), ..self }
    }

    /// Replaces the priority that the call would inherit.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// For an event stream, or a long download or upload. The attempt timeout and the deadline
    /// count from the upload's last progress and end at the response head. Only the idle timeout
    /// applies to the response body.
    pub fn streaming(self) -> Self {
        Self { streaming: true, ..self }
    }

    /// Reads up to `limit` bytes of the response body inside the attempt, in place of the preset's
    /// setting. Zero reads none.
    pub fn buffered(self, limit: usize) -> Self {
        Self { buffered: Some(limit), ..self }
    }

    /// Declares that the request has an `Idempotency-Key` header which its destination honours, so
    /// that it is safe to repeat there.
    pub fn keyed(self) -> Self {
        Self { keyed: true, ..self }
    }

    #[inline]
    pub(crate) fn of(extensions: &Extensions) -> &Self {
        const NONE: &CallOptions = &CallOptions {
            connect: None,
            attempt: None,
            idle: None,
            deadline: None,
            repeatable: None,
            is_read: false,
            attempts: None,
            ride_out: None,
            priority: None,
            streaming: false,
            keyed: false,
            buffered: None,
            stream_deadline: None,
        };
        extensions.get().unwrap_or(NONE)
    }

    /// Merges `overrides` into these options.
    pub fn and(self, overrides: Self) -> Self {
        Self {
            connect: overrides.connect.or(self.connect),
            attempt: overrides.attempt.or(self.attempt),
            idle: overrides.idle.or(self.idle),
            deadline: overrides.deadline.or(self.deadline),
            repeatable: overrides.repeatable.or(self.repeatable),
            is_read: overrides.is_read || self.is_read,
            attempts: overrides.attempts.or(self.attempts),
            ride_out: overrides.ride_out.or(self.ride_out),
            priority: overrides.priority.or(self.priority),
            streaming: overrides.streaming || self.streaming,
            keyed: overrides.keyed || self.keyed,
            buffered: overrides.buffered.or(self.buffered),
            stream_deadline: self.stream_deadline,
        }
    }

    pub(crate) fn apply_route_defaults(&mut self, route: &RouteSettings) {
        self.attempt = self.attempt.or(route.attempt_timeout);
        self.idle = self.idle.or(route.idle_timeout);
        self.streaming |= route.streaming;
        self.attempts = self.attempts.or(route.attempts);
        self.ride_out = self.ride_out.or(route.ride_out);
    }

    #[inline]
    pub(crate) fn fill(&self, terms: &mut Terms) {
        terms.time = if terms.limit == Limit::Deadline { self.deadline } else { self.attempt };

        terms.idle = self.idle;
        terms.priority = self.priority.unwrap_or(terms.priority);
        terms.streaming = self.streaming;
    }
}

/// The attempts behind a response, in its extensions.
#[derive(Clone, Debug)]
pub struct Attempts(pub(crate) Vec<Attempt>);

impl Attempts {
    /// Each attempt, in order. Empty if the first one succeeded, unless the retry layer's
    /// `always_record` is on.
    pub fn of(extensions: &Extensions) -> &[Attempt] {
        extensions.get::<Self>().map_or(&[], |attempts| &attempts.0)
    }
}
