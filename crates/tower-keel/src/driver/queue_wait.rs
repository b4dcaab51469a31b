//! An attempt's wait for admission, as listeners see it.

use crate::telemetry::{Event, Reporter};
use crate::time::{Alarm, Moment};

/// Counts an attempt as waiting until it is dropped.
#[derive(Debug)]
pub(crate) struct QueueWait {
    start: Moment,
    /// When the policy that the attempt waits for must be polled again.
    pub(crate) due: Moment,
    reporter: Reporter,
}

impl QueueWait {
    pub(crate) fn new(start: Moment, due: Moment, reporter: &Reporter) -> Self {
        reporter.emit(|| Event::Waiting { change: 1 });
        Self { start, due, reporter: reporter.clone() }
    }

    /// Arranges another poll at `due`.
    pub(crate) fn set_alarm(&self, alarm: &mut Alarm, waker: &std::task::Waker) {
        if alarm.is_due(self.due) {
            waker.wake_by_ref();
        }
    }

    /// Reports that the attempt was admitted.
    pub(crate) fn report_admission(&self) {
        self.reporter.emit(|| Event::Waited { time: Moment::now() - self.start });
    }
}

impl Drop for QueueWait {
    fn drop(&mut self) {
        self.reporter.emit(|| Event::Waiting { change: -1 });
    }
}
