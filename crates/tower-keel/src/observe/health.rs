//! How an error affects a dependency's health.

pub use tower_keel_core::health::Health;
pub(super) use tower_keel_core::health::{HealthSample, HealthTracker};

use crate::error::{Cause, Error, ErrorKind};

pub(super) fn classify_error(error: &Error) -> HealthSample {
    match error.kind() {
        ErrorKind::Inner if error.0.is_lasting && error.may_have_run() => HealthSample::Success,
        ErrorKind::Timeout(_) => match error.0.cause {
            Cause::Inherited => HealthSample::Inconclusive,
            Cause::Request if error.is_inbound() => HealthSample::Inconclusive,
            Cause::Request | Cause::Backend => HealthSample::Failure,
        },
        kind if kind.is_throttle() => HealthSample::Throttled,
        kind if kind.is_refusal() && error.is_inbound() => HealthSample::Inconclusive,
        _ => HealthSample::Failure,
    }
}
