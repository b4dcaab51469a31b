//! Cancellation that allocates nothing if the future is ready at its first poll.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

/// Runs `future`, and returns `None` if the signal resolves first. `create_signal` is called only
/// once `future` has been pending.
pub(super) fn run_until<T, S: Future<Output = ()>>(
    create_signal: impl Fn() -> S,
    mut future: impl Future<Output = T> + Unpin,
) -> impl Future<Output = Option<T>> {
    let mut signal = None;
    poll_fn(move |cx| match Pin::new(&mut future).poll(cx) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending => {
            // A future that exhausts the task's budget at each poll must not starve the signal.
            let unconstrained = || Box::pin(tokio::task::coop::unconstrained(create_signal()));
            signal.get_or_insert_with(unconstrained).as_mut().poll(cx).map(|()| None)
        }
    })
}

/// Returns `None` if `future` is still pending after `timeout`.
pub(super) fn run_with_timeout<T>(
    timeout: Duration,
    future: impl Future<Output = T> + Unpin,
) -> impl Future<Output = Option<T>> {
    run_until(move || tokio::time::sleep(timeout), future)
}
