//! The calls of one caller to one route, once some of them have been throttled.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use rand::RngExt;
use tokio::sync::oneshot;
use tower_keel_core::pacing::{AdaptiveRate, RetryAfterHold};
use tower_keel_core::wait_queue::{QueueKey, WaitQueue};

use crate::context::{CallContext, Priority};
use crate::error::{Error, ErrorKind};
use crate::random::ThreadRng;
use crate::time::{Moment, scale};
use crate::verdict::Verdict;

/// A call waits for at most half of its time, and this long.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// A call that is held looks again within this long, since any success ends the hold.
const LOOK_AGAIN: Duration = Duration::from_millis(250);
const MAX_WAITING: usize = 100_000;

#[derive(Debug)]
pub(super) struct Quota {
    pub(super) pace: AdaptiveRate,
    pub(super) hold: RetryAfterHold,
    pub(super) last_throttled: Moment,
    line: WaitQueue<oneshot::Sender<Moment>>,
    /// The latest turn that has been handed out. Its call hands out the next when it takes it.
    promised: Moment,
    in_flight: u32,
}

/// A call's part in a [`Quota`]. Dropping it gives that up.
#[derive(Debug)]
pub(super) struct Claim {
    quota: Arc<Mutex<Quota>>,
    priority: Priority,
    began: Moment,
    give_up_at: Moment,
    stage: Stage,
}

#[derive(Debug)]
enum Stage {
    Arriving,
    Held,
    InLine(QueueKey, oneshot::Receiver<Moment>),
    Promised(Moment),
    /// In this phase of the pace.
    Sent(u32),
}

impl Quota {
    pub(super) fn new(now: Moment) -> Self {
        let (pace, hold, line) =
            (AdaptiveRate::new(now), RetryAfterHold::default(), WaitQueue::new());
        Self { pace, hold, last_throttled: now, line, promised: now, in_flight: 0 }
    }

    fn hand_out_turns(&mut self, now: Moment) {
        while (self.promised <= now || !self.pace.is_slowed())
            && let Some(waiter) = self.line.pop()
        {
            self.promised = self.pace.get_next_slot(now).into();
            self.pace.reserve_slot(self.promised, true);
            // A waiter leaves the line under this lock before it drops its receiver.
            let _ = waiter.send(self.promised);
        }
    }
}

impl Claim {
    pub(super) fn new(quota: Arc<Mutex<Quota>>, call: &mut CallContext) -> Self {
        let began = call.began();
        let give_up_at = began + ((call.deadline().moment() - began) / 2).min(LONGEST_WAIT);
        Self { quota, priority: call.priority(), began, give_up_at, stage: Stage::Arriving }
    }

    /// Ready when the call may go or is refused. Otherwise it is to be asked again at `due`.
    pub(super) fn poll(
        &mut self,
        due: &mut Moment,
        now: Moment,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let refusal = || Error::not_started(ErrorKind::RateLimited);
        let mut quota = self.quota.lock();
        loop {
            quota.hand_out_turns(now);
            self.stage = match &mut self.stage {
                Stage::Held if now < *due => return Poll::Pending,
                Stage::Arriving | Stage::Held => {
                    let is_arriving = matches!(self.stage, Stage::Arriving);
                    if let Some(until) = quota.hold.check_hold(is_arriving, now).map(Moment::from) {
                        if until > self.give_up_at {
                            return Poll::Ready(Err(refusal().with_retry_after(until - now)));
                        }
                        (self.stage, *due) = (
                            Stage::Held,
                            now + scale(LOOK_AGAIN, ThreadRng.random_range(0.2..1.0)),
                        );
                        return Poll::Pending;
                    }
                    let turn = Moment::from(quota.pace.get_next_slot(now));
                    if turn <= now && quota.line.is_empty() {
                        quota.pace.reserve_slot(turn, false);
                        Stage::Promised(turn)
                    } else if quota.line.len() >= MAX_WAITING {
                        return Poll::Ready(Err(refusal()));
                    } else {
                        let (sender, receiver) = oneshot::channel();
                        Stage::InLine(quota.line.push(self.priority, sender), receiver)
                    }
                }
                Stage::InLine(_, turn) => match Pin::new(turn).poll(cx) {
                    Poll::Ready(turn) => Stage::Promised(turn.unwrap_or(now)),
                    Poll::Pending => {
                        let has_helped = quota.pace.has_helped();
                        let most = if has_helped {
                            LONGEST_WAIT
                        } else {
                            quota.pace.get_experiment_timeout()
                        };
                        *due = self.give_up_at.min(self.began + most);
                        match (now >= *due, has_helped) {
                            (false, _) => return Poll::Pending,
                            (true, true) => return Poll::Ready(Err(refusal())),
                            (true, false) => quota.pace.abort_experiment(now),
                        }
                        continue;
                    }
                },
                Stage::Promised(turn) if now < self.give_up_at.min(*turn) => {
                    *due = self.give_up_at.min(*turn);
                    return Poll::Pending;
                }
                Stage::Promised(_) => {
                    quota.in_flight += 1;
                    Stage::Sent(quota.pace.phase)
                }
                Stage::Sent(_) => return Poll::Ready(Ok(())),
            };
        }
    }

    pub(super) fn judge(&self, verdict: Verdict, now: Moment) {
        let (Stage::Sent(phase), mut quota) = (&self.stage, self.quota.lock()) else { return };
        let others = quota.in_flight - 1;
        let is_throttled = match verdict {
            Verdict::Throttled(advice) => {
                quota.hold.record_throttled(advice.wait, others, now);
                quota.last_throttled = now;
                true
            }
            Verdict::Transient(_) => return,
            _ => {
                quota.hold.record_success(now);
                false
            }
        };
        if *phase == quota.pace.phase {
            quota.pace.record_response(is_throttled, others, now);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let (mut quota, now) = (self.quota.lock(), Moment::now());
        if matches!(self.stage, Stage::InLine(..) | Stage::Promised(_)) {
            quota.pace.record_cancellation(now - self.began, now);
        }
        match self.stage {
            Stage::Arriving | Stage::Held => {}
            Stage::InLine(place, _) if quota.line.remove(place) => {}
            // It will not be there to hand out the next turn.
            Stage::InLine(..) | Stage::Promised(_) => {
                let unused = std::mem::replace(&mut quota.promised, now);
                quota.pace.release_slot(unused);
                quota.line.record_loss();
            }
            Stage::Sent(_) => quota.in_flight -= 1,
        }
        quota.hand_out_turns(now);
    }
}
