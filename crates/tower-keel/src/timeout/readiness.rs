//! The wait for the inner service to be ready, which counts against the call that follows it.
//!
//! Tower does not say when a caller stops waiting. So the waiting task is woken at intervals, and a
//! wait that no caller has resumed is not charged to the next call.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::task;
use tower_service::Service;

use crate::context::Deadline;
use crate::error::{BoxError, Error};
use crate::time::{Moment, Timer};

/// How many times a waiting caller is woken within its timeout.
const WAKEUPS_PER_TIMEOUT: u32 = 16;
/// A caller that misses this many consecutive wakeups has stopped waiting.
const MAX_MISSED_WAKEUPS: u32 = 2;
/// How late a busy runtime may be in running a caller that still waits.
const MAX_SCHEDULING_DELAY: Duration = Duration::from_millis(20);

/// Bounds a service's `poll_ready` by a timeout.
#[derive(Debug, Default)]
pub(crate) struct Readiness(Option<Box<Wait>>);

#[derive(Debug)]
struct Wait {
    start: Moment,
    last_poll: Moment,
    timeout: Duration,
    task: Option<task::Id>,
    timer: Timer,
    has_expired: bool,
}

impl Readiness {
    /// Ready when `inner` is, or when the wait exceeds the timeout. The timeout's error then comes
    /// from the call, since an error from `poll_ready` means that the service has failed.
    #[inline]
    pub(crate) fn poll<S: Service<Req, Error: Into<BoxError> + 'static>, Req>(
        &mut self,
        inner: &mut S,
        get_timeout: impl FnOnce() -> Duration,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let Poll::Ready(ready) = inner.poll_ready(cx) else {
            return self.poll_expiry(get_timeout(), cx).map(Ok);
        };
        if let Some(wait) = &mut self.0 {
            wait.has_expired = false;
        }
        Poll::Ready(ready.map_err(Error::other))
    }

    /// For a call that is made at `now`: when its wait began, and whether the service is ready.
    #[inline]
    pub(crate) fn take_wait(&mut self, now: Moment) -> (Moment, bool) {
        let Some(mut wait) = self.0.take() else { return (now, true) };
        wait.resume(now);
        (wait.start, !wait.has_expired)
    }

    #[cold]
    fn poll_expiry(&mut self, timeout: Duration, cx: &mut Context<'_>) -> Poll<()> {
        let wait = self.0.get_or_insert_with(|| {
            let start = Moment::now();
            let (task, timer) = (task::try_id(), Timer::default());
            Box::new(Wait { start, last_poll: start, timeout, task, timer, has_expired: false })
        });
        wait.timeout = timeout;
        loop {
            let now = Moment::now();
            wait.resume(now);
            let expiry = (wait.start + timeout).min(Deadline::current().moment());
            wait.has_expired = now >= expiry;
            if wait.has_expired {
                return Poll::Ready(());
            }
            ready!(wait.timer.poll_until(expiry.min(now + timeout / WAKEUPS_PER_TIMEOUT), cx));
        }
    }
}

impl Wait {
    /// Restarts the wait if the caller at `now` is not the one that began it.
    fn resume(&mut self, now: Moment) {
        let max_interval =
            (self.timeout / WAKEUPS_PER_TIMEOUT * MAX_MISSED_WAKEUPS).max(MAX_SCHEDULING_DELAY);
        if self.task != task::try_id() || now > self.last_poll + max_interval {
            self.start = now;
            self.task = task::try_id();
        }
        self.last_poll = now;
    }
}
