//! A count-based or time-based sliding window of results.

use std::collections::VecDeque;

use super::Window;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub calls: u64,
    pub failed: u64,
    pub slow: u64,
}

/// A sliding window whose operations take amortized constant time.
#[derive(Debug)]
pub struct SlidingWindow {
    window: Window,
    /// For a time window, each second's results. For a count window, only the failed and slow
    /// results, each with its sequence number.
    buckets: VecDeque<(u64, Counts)>,
    /// The sequence number of the newest result in a count window.
    sequence: u64,
    total: Counts,
}

impl SlidingWindow {
    pub fn new(window: Window) -> Self {
        Self { window, buckets: VecDeque::new(), sequence: 0, total: Counts::default() }
    }

    pub fn window(&self) -> Window {
        self.window
    }

    /// As of the last call to [`slide`](Self::slide) or [`add`](Self::add).
    pub fn get_counts(&self) -> Counts {
        self.total
    }

    pub fn has_only_fast_successes(&self) -> bool {
        self.total.failed == 0 && self.total.slow == 0
    }

    /// Adds one result, or any number of fast successes.
    pub fn add(&mut self, counts: Counts, second: u64) {
        self.sequence += counts.calls;
        match (self.window, self.buckets.back_mut()) {
            (Window::Time(_), Some((newest, bucket))) if *newest >= second => bucket.add(counts),
            (Window::Time(_), _) => self.buckets.push_back((second, counts)),
            (Window::Calls(_), _) if counts.failed + counts.slow == 0 => {}
            (Window::Calls(_), _) => {
                self.buckets.push_back((self.sequence, Counts { calls: 0, ..counts }));
            }
        }
        self.total.add(counts);
        self.slide(second);
    }

    /// Removes the results that have left the window.
    pub fn slide(&mut self, second: u64) {
        let (newest, size) = match self.window {
            Window::Time(time) => (second, time.as_secs()),
            Window::Calls(calls) => {
                self.total.calls = self.total.calls.min(calls.into());
                (self.sequence, calls.into())
            }
        };
        while let Some((_, expired)) =
            self.buckets.pop_front_if(|(index, _)| *index + size <= newest)
        {
            self.total.calls -= expired.calls;
            self.total.failed -= expired.failed;
            self.total.slow -= expired.slow;
        }
    }

    /// Keeps the results, unless the new window is of the other kind.
    pub fn resize(&mut self, window: Window) {
        if std::mem::discriminant(&window) != std::mem::discriminant(&self.window) {
            *self = Self::new(window);
        }
        self.window = window;
    }
}

impl Counts {
    fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.failed += other.failed;
        self.slow += other.slow;
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const FAILURE: Counts = Counts { calls: 1, failed: 1, slow: 0 };

    fn create_successes(calls: u64) -> Counts {
        Counts { calls, ..Counts::default() }
    }

    #[test]
    fn count_window_expiry() {
        let mut counts = SlidingWindow::new(Window::Calls(5));
        counts.add(FAILURE, 0);
        counts.add(create_successes(4), 0);
        assert_eq!(counts.get_counts(), Counts { calls: 5, ..FAILURE });
        counts.add(create_successes(1), 0);
        assert_eq!(counts.get_counts(), create_successes(5));
    }

    #[test]
    fn time_window_expiry_and_resize() {
        let mut counts = SlidingWindow::new(Window::Time(Duration::from_secs(2)));
        counts.add(FAILURE, 0);
        counts.add(create_successes(3), 1);
        assert_eq!(counts.get_counts(), Counts { calls: 4, ..FAILURE });
        counts.slide(2);
        assert_eq!(counts.get_counts(), create_successes(3));
        counts.resize(Window::Calls(10));
        assert_eq!(counts.get_counts(), create_successes(0));
    }
}
