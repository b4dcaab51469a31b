//! Timers that are reused from call to call.
//!
//! Arming and cancelling a tokio `Sleep` each take a lock that the whole runtime shares. Nearly all
//! timeouts never expire, so a finished call leaves its `Sleep` armed in a per-thread pool. The
//! next call lets it fire early and only then moves it to its own expiry.

use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use pin_project_lite::pin_project;
use tokio::runtime::{self, Handle};
use tokio::task::coop;
use tokio::time::{Sleep, sleep_until};

use super::Moment;

/// Idle timers kept for each thread.
const POOL_SIZE: usize = 1024;

thread_local! {
    static POOL: RefCell<Vec<Pin<Box<PooledSleep>>>> = const { RefCell::new(Vec::new()) };
}

/// Wakes a task at a given moment. It costs nothing until it is first polled.
#[derive(Debug, Default)]
pub struct Timer(Option<Pin<Box<PooledSleep>>>);

impl Timer {
    /// Ready once `expiry` has passed. Each poll may name another expiry.
    #[inline]
    pub fn poll_until(&mut self, expiry: Moment, cx: &mut Context<'_>) -> Poll<()> {
        match expiry {
            Moment::NEVER => Poll::Pending,
            Moment::PAST => Poll::Ready(()),
            _ => self
                .0
                .get_or_insert_with(|| PooledSleep::lease(expiry))
                .as_mut()
                .poll_until(expiry, cx),
        }
    }
}

impl Drop for Timer {
    #[inline]
    fn drop(&mut self) {
        if let Some(pooled) = self.0.take() {
            PooledSleep::recycle(pooled);
        }
    }
}

pin_project! {
    #[derive(Debug)]
    struct PooledSleep {
        #[pin]
        sleep: Sleep,
        armed_expiry: Moment,
        waker: Option<Waker>,
        runtime: runtime::Id,
    }
}

impl PooledSleep {
    fn lease(expiry: Moment) -> Pin<Box<Self>> {
        let runtime = Handle::current().id();
        match POOL.try_with(|pool| pool.borrow_mut().pop()) {
            Ok(Some(pooled)) if pooled.runtime == runtime => return pooled,
            // The thread has moved on to another runtime; do not keep the old one alive.
            Ok(Some(_)) => drop(POOL.take()),
            Ok(None) | Err(_) => {}
        }
        Box::pin(Self {
            sleep: sleep_until(expiry.instant()),
            armed_expiry: expiry,
            waker: None,
            runtime,
        })
    }

    fn recycle(pooled: Pin<Box<Self>>) {
        let _surplus = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            if pool.len() == POOL_SIZE {
                return Some(pooled);
            }
            pool.push(pooled);
            None
        });
    }

    fn poll_until(self: Pin<&mut Self>, expiry: Moment, cx: &mut Context<'_>) -> Poll<()> {
        let mut this = self.project();
        if !this.waker.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            *this.waker = Some(cx.waker().clone());
        } else if *this.armed_expiry <= expiry && !this.sleep.is_elapsed() {
            return Poll::Pending;
        }
        loop {
            if *this.armed_expiry <= expiry {
                // A call that exhausts the task's whole budget on each poll must still time out.
                ready!(Pin::new(&mut coop::unconstrained(this.sleep.as_mut())).poll(cx));
                if *this.armed_expiry == expiry {
                    return Poll::Ready(());
                }
            }
            *this.armed_expiry = expiry;
            this.sleep.as_mut().reset(expiry.instant());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::time::Duration;

    use super::*;

    fn paused_runtime() -> runtime::Runtime {
        runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap()
    }

    /// Leaves a timer in the pool, armed for `seconds` from now.
    async fn leave_armed_timer(seconds: u64) {
        let expiry = Moment::now() + Duration::from_secs(seconds);
        let polled = poll_fn(|cx| Poll::Ready(Timer::default().poll_until(expiry, cx))).await;
        assert!(polled.is_pending());
    }

    async fn measure_wait_seconds(seconds: u64) -> u64 {
        let start = Moment::now();
        let mut timer = Timer::default();
        poll_fn(|cx| timer.poll_until(start + Duration::from_secs(seconds), cx)).await;
        (Moment::now() - start).as_secs()
    }

    #[tokio::test(start_paused = true)]
    async fn reused_timer_fires_at_new_expiry() {
        for previous_expiry in [1, 5, 60] {
            leave_armed_timer(previous_expiry).await;
            assert_eq!(measure_wait_seconds(5).await, 5);
            leave_armed_timer(previous_expiry).await;
            assert_eq!(tokio::spawn(measure_wait_seconds(5)).await.unwrap(), 5);
        }
    }

    #[test]
    fn no_reuse_across_runtimes() {
        let idle = paused_runtime();
        let current = paused_runtime();
        idle.block_on(leave_armed_timer(1));
        let bounded =
            async { tokio::time::timeout(Duration::from_secs(60), measure_wait_seconds(5)).await };
        assert_eq!(current.block_on(bounded), Ok(5));
        drop(current);
        assert_eq!(idle.block_on(measure_wait_seconds(2)), 2);
    }
}
