//! Points in time whose arithmetic never overflows, and a cheap timer, on tokio's clock.

mod alarm;
mod timer;

use std::ops::{Add, Sub};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::Instant;
pub(crate) use tower_keel_core::time::scale;
use tower_keel_core::time::{FOREVER, Timestamp, count_nanos};

pub(crate) use self::alarm::Alarm;
pub use self::timer::Timer;

// Real time, since a paused clock is private to one runtime and the epoch is common to all.
#[expect(clippy::disallowed_methods)]
static EPOCH: LazyLock<std::time::Instant> = LazyLock::new(std::time::Instant::now);

/// A point on tokio's clock, in nanoseconds from a process-wide epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Moment(i64);

impl Moment {
    /// Later than any reading of the clock.
    pub const NEVER: Self = Self(i64::MAX);
    /// Earlier than any reading of the clock.
    pub const PAST: Self = Self(i64::MIN);

    /// Reads tokio's clock.
    #[inline]
    pub fn now() -> Self {
        let (epoch, now) = (*EPOCH, Instant::now().into_std());
        match now.checked_duration_since(epoch) {
            Some(since) => Self(count_nanos(since)),
            // A clock that was paused before the epoch was taken.
            None => Self(-count_nanos(epoch - now)),
        }
    }

    pub(crate) fn instant(self) -> Instant {
        let offset = Duration::from_nanos(self.0.unsigned_abs());
        Instant::from_std(if self.0 < 0 { *EPOCH - offset } else { *EPOCH + offset })
    }
}

impl From<Moment> for Timestamp {
    #[inline]
    fn from(moment: Moment) -> Self {
        Self(moment.0)
    }
}

impl From<Timestamp> for Moment {
    #[inline]
    fn from(timestamp: Timestamp) -> Self {
        Self(timestamp.0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        (Timestamp::from(self) + span).into()
    }
}

impl Sub<Duration> for Moment {
    type Output = Self;

    #[inline]
    fn sub(self, span: Duration) -> Self {
        (Timestamp::from(self) - span).into()
    }
}

impl Sub for Moment {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        Timestamp::from(self) - Timestamp::from(earlier)
    }
}

/// A moment that calls on many threads read and replace.
#[derive(Debug)]
pub(crate) struct AtomicMoment(AtomicI64);

impl AtomicMoment {
    pub(crate) fn new(moment: Moment) -> Self {
        Self(AtomicI64::new(moment.0))
    }

    #[inline]
    pub(crate) fn get(&self) -> Moment {
        Moment(self.0.load(Relaxed))
    }

    #[inline]
    pub(crate) fn set(&self, moment: Moment) {
        self.0.store(moment.0, Relaxed);
    }
}

/// A setting that every call reads and an update may replace.
#[derive(Debug)]
pub struct AtomicDuration(AtomicI64);

impl AtomicDuration {
    /// Holds `span`.
    pub fn new(span: Duration) -> Self {
        Self(AtomicI64::new(count_nanos(span)))
    }

    /// The value.
    #[inline]
    pub fn get(&self) -> Duration {
        match self.0.load(Relaxed) {
            FOREVER => Duration::MAX,
            nanos => Duration::from_nanos(nanos.cast_unsigned()),
        }
    }

    /// Replaces the value.
    pub fn set(&self, span: Duration) {
        self.0.store(count_nanos(span), Relaxed);
    }
}
