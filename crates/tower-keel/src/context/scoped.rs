//! Runs a future under a deadline and a priority of its own.

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::{Deadline, IS_INBOUND, Inherited, Priority};

pin_project! {
    /// The future of [`Deadline::scope`] and [`Priority::scope`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Scoped<F> {
        // For each, `None` inherits the enclosing scope's value.
        deadline: Option<Deadline>,
        priority: Option<Priority>,
        #[pin]
        future: F,
    }
}

impl<F> Scoped<F> {
    pub(super) fn new(deadline: Option<Deadline>, priority: Option<Priority>, future: F) -> Self {
        Self { deadline, priority, future }
    }
}

impl<F: Future> Future for Scoped<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let this = self.project();
        let deadline = this.deadline.unwrap_or_else(Deadline::current);
        let priority = this.priority.unwrap_or_else(Priority::current);
        let _entered =
            Inherited(deadline, Inherited::current().1.with_priority(priority).with(IS_INBOUND, 0))
                .enter();
        this.future.poll(cx)
    }
}
