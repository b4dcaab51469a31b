//! Whether a wait that the server asked of some calls holds the rest back. It reads no clock.

use std::time::Duration;

use crate::time::Timestamp;

/// Throttled calls in a row that show that nearly all are.
const RUN: u32 = 8;
/// The run must also be this many times the usual one, since one busy user makes long runs.
const PAST_USUAL_RUN: f64 = 10.0;
/// And no call may have passed for this long.
const NO_PASS_FOR: Duration = Duration::from_secs(1);
/// The usual run moves one part in this many towards each.
const SMOOTHING: f64 = 8.0;
/// While they are held, one call in this many goes through, and at least one in this long.
const TRICKLE: (u32, Duration) = (10, Duration::from_secs(1));

#[derive(Debug, Default)]
pub struct RetryAfterHold {
    run: u32,
    usual_run: f64,
    last_pass: Option<Timestamp>,
    held: Option<Held>,
}

#[derive(Debug)]
struct Held {
    until: Timestamp,
    last_let_through: Timestamp,
    arrivals: u32,
}

impl RetryAfterHold {
    pub fn is_on(&self, now: impl Into<Timestamp>) -> bool {
        let now = now.into();
        self.held.as_ref().is_some_and(|held| now < held.until)
    }

    /// Until when a call is held, unless it is part of the trickle.
    pub fn check_hold(
        &mut self,
        is_arriving: bool,
        now: impl Into<Timestamp>,
    ) -> Option<Timestamp> {
        let now = now.into();
        let held = self.held.as_mut().filter(|held| now < held.until)?;
        held.arrivals += u32::from(is_arriving);
        if held.arrivals >= TRICKLE.0 || now >= held.last_let_through + TRICKLE.1 {
            (held.arrivals, held.last_let_through) = (0, now);
            return None;
        }
        Some(held.until)
    }

    pub fn record_success(&mut self, now: impl Into<Timestamp>) {
        let now = now.into();
        self.last_pass = Some(now);
        // A run that was held for says nothing of the runs that come by chance.
        let run = if self.held.take().is_some() { self.run.min(RUN * 4) } else { self.run };
        self.usual_run += (f64::from(run) - self.usual_run) / SMOOTHING;
        self.run = 0;
    }

    /// `in_flight` counts the other calls, which may yet pass.
    pub fn record_throttled(
        &mut self,
        wait: Option<Duration>,
        in_flight: u32,
        now: impl Into<Timestamp>,
    ) {
        let now = now.into();
        self.run = self.run.saturating_add(1);
        let is_most = self.run >= RUN.max(in_flight.saturating_mul(2))
            && self.last_pass.is_none_or(|pass| now >= pass + NO_PASS_FOR)
            && f64::from(self.run) >= self.usual_run * PAST_USUAL_RUN;
        if let Some(until) = wait.filter(|_| is_most).map(|wait| now + wait) {
            self.held.get_or_insert(Held { until, last_let_through: now, arrivals: 0 }).until =
                until;
        }
    }
}
