//! The upload progress of one attempt's request body.

use std::sync::Arc;
use std::time::Duration;

use crate::context::Link;
use crate::time::Moment;
use parking_lot::Mutex;

/// The transport does not report when a frame has been written, so a frame is assumed to be in
/// transit for as long as this rate requires.
const MIN_BYTES_PER_SECOND: u64 = 64 << 10;

/// The progress of a request body in one attempt. The first layer that needs it puts it in the
/// request's extensions, for the layers inside.
#[derive(Clone, Debug, Default)]
pub struct Upload(Arc<Mutex<Progress>>);

#[derive(Debug, Default)]
struct Progress {
    stage: Stage,
    busy_until: Option<Moment>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    #[default]
    Untouched,
    /// The transport has called `is_end_stream`, or its reads cannot be observed.
    Inspected,
    /// The last read gave a frame, or the end.
    Flowing,
    /// The last read found that the caller had nothing to send.
    Stalled,
}

impl Upload {
    /// For a body in memory, whose reads cannot be observed. `None` if its upload time is
    /// negligible.
    #[inline]
    pub fn unwatched(length: u64) -> Option<Self> {
        (length > MIN_BYTES_PER_SECOND).then(|| {
            let upload = Self::default();
            upload.enter(Stage::Inspected);
            upload.record_frame(length);
            upload
        })
    }

    /// Whether the transport is known not to have accessed the body.
    pub fn is_untouched(&self) -> bool {
        self.stage() == Stage::Untouched
    }

    /// Whether the transport is known to have begun reading the body.
    pub fn has_begun(&self) -> bool {
        self.stage() >= Stage::Flowing
    }

    /// Whether the transport is waiting for the caller to supply more of the body.
    pub fn is_stalled(&self) -> bool {
        self.stage() == Stage::Stalled
    }

    /// Until when the last frame that the transport took may have been in transit.
    pub fn busy_until(&self) -> Option<Moment> {
        self.0.lock().busy_until
    }

    /// Lets the timeouts that restart on progress see this upload's.
    pub(crate) fn report_progress(&self, link: &Link) {
        if let Some(busy_until) = self.busy_until() {
            link.amend(|report| report.busy_until = Some(busy_until));
        }
    }

    pub(super) fn stage(&self) -> Stage {
        self.0.lock().stage
    }

    pub(super) fn enter(&self, stage: Stage) {
        self.0.lock().stage = stage;
    }

    pub(super) fn record_inspection(&self) {
        let mut progress = self.0.lock();
        progress.stage = progress.stage.max(Stage::Inspected);
    }

    pub(super) fn record_frame(&self, length: u64) {
        self.0.lock().busy_until =
            Some(Moment::now() + Duration::from_secs(length / MIN_BYTES_PER_SECOND));
    }
}
