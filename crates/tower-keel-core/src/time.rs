//! Points in time with saturating arithmetic.

use std::ops::{Add, Sub};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

/// The nanosecond count of every duration that overflows an `i64`.
pub const FOREVER: i64 = i64::MAX;

/// A point in time, in nanoseconds from an epoch that the caller chooses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timestamp(pub i64);

impl Timestamp {
    /// Later than any clock reading.
    pub const NEVER: Self = Self(i64::MAX);
    /// Earlier than any clock reading.
    pub const PAST: Self = Self(i64::MIN);
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        match count_nanos(span) {
            FOREVER => Self::NEVER,
            nanos => Self(self.0.saturating_add(nanos)),
        }
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    #[inline]
    fn sub(self, span: Duration) -> Self {
        if self == Self::NEVER { self } else { Self(self.0.saturating_sub(count_nanos(span))) }
    }
}

impl Sub for Timestamp {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    #[inline]
    fn sub(self, earlier: Self) -> Duration {
        if self == Self::NEVER {
            return Duration::MAX;
        }
        Duration::from_nanos(self.0.saturating_sub(earlier.0).max(0).cast_unsigned())
    }
}

/// The nanoseconds in `span`, at most [`FOREVER`].
#[inline]
pub fn count_nanos(span: Duration) -> i64 {
    i64::try_from(span.as_nanos()).unwrap_or(FOREVER)
}

/// `span * factor`, saturating.
pub fn scale(span: Duration, factor: f64) -> Duration {
    if span.is_zero() {
        return span;
    }
    Duration::try_from_secs_f64(span.as_secs_f64() * factor).unwrap_or(Duration::MAX)
}

/// A timestamp that calls on many threads read and replace.
#[derive(Debug)]
pub struct AtomicTimestamp(AtomicI64);

impl AtomicTimestamp {
    pub fn new(timestamp: Timestamp) -> Self {
        Self(AtomicI64::new(timestamp.0))
    }

    #[inline]
    pub fn get(&self) -> Timestamp {
        Timestamp(self.0.load(Relaxed))
    }

    #[inline]
    pub fn set(&self, timestamp: Timestamp) {
        self.0.store(timestamp.0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arithmetic_saturates() {
        assert_eq!(Timestamp(-5) + Duration::MAX, Timestamp::NEVER);
        assert_eq!(Timestamp::NEVER - Duration::from_secs(1), Timestamp::NEVER);
        assert_eq!(Timestamp::NEVER - Timestamp(7), Duration::MAX);
        assert_eq!(Timestamp::PAST - Timestamp(7), Duration::ZERO);
        assert_eq!(scale(Duration::MAX, 2.0), Duration::MAX);
        assert_eq!(scale(Duration::ZERO, f64::INFINITY), Duration::ZERO);
    }
}
