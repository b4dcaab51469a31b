//! The rate limit as a gate.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{Gcra, RateLimitSettings};
use crate::context::CallContext;
use crate::error::{Error, ErrorKind};
use crate::gate::{Decision, Gate, Labels, Queued};
use crate::settings::SettingsError;
use crate::telemetry::Reporter;
use crate::time::Moment;

/// The [`Gate`] of a [`RateLimitLayer`](super::RateLimitLayer).
#[derive(Debug)]
pub struct Rate {
    limiter: Mutex<Gcra>,
}

/// The state of one rate limit.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct RateLimitSnapshot {
    /// The key, or `None` for requests that have none.
    pub key: Option<String>,
    /// The time until the next call is admitted.
    pub wait: Duration,
}

impl Gate for Rate {
    type Settings = RateLimitSettings;
    type Pass = ();
    type Queue = Queued;
    type Snapshot = RateLimitSnapshot;

    fn new(settings: &Arc<RateLimitSettings>, _: Reporter) -> Self {
        Self { limiter: Mutex::new(Gcra::new(settings)) }
    }

    fn update(&self, settings: &Arc<RateLimitSettings>) {
        self.limiter.lock().update(settings, Moment::now());
    }

    #[inline]
    fn admit(&self, call: &mut CallContext, _: &impl Labels) -> Decision<()> {
        match reserve_common_slot([Some(&mut self.limiter.lock())], call) {
            Ok(None) => Decision::Admit(()),
            Ok(Some(slot)) => Decision::Wait((), slot),
            Err(rejection) => Decision::Refuse(rejection),
        }
    }

    fn snapshot(&self, key: Option<String>) -> RateLimitSnapshot {
        let now = Moment::now();
        RateLimitSnapshot { key, wait: Moment::from(self.limiter.lock().get_next_slot(now)) - now }
    }

    fn validate(settings: &RateLimitSettings, _: bool) -> Result<(), SettingsError> {
        settings.validate()
    }

    fn combine(current: RateLimitSettings, new: RateLimitSettings) -> RateLimitSettings {
        current.and(new)
    }

    fn max_keys(settings: &RateLimitSettings) -> u32 {
        settings.max_keys
    }

    fn is_holding_back(&self) -> bool {
        self.limiter.lock().is_holding_back(Moment::now())
    }
}

/// Reserves the first slot that all `limiters` allow, and returns it unless it is now. A call that
/// one of them rejects reserves nothing.
#[inline]
pub(crate) fn reserve_common_slot<const N: usize>(
    limiters: [Option<&mut Gcra>; N],
    call: &CallContext,
) -> Result<Option<Moment>, Error> {
    // Read under their locks, so that no slot precedes one that another thread has reserved.
    let now = Moment::now();
    let mut slot = now;
    for limiter in limiters.iter().flatten() {
        let next_slot = Moment::from(limiter.get_next_slot(now));
        if next_slot - now > limiter.max_wait.min((call.deadline().moment() - now) / 2) {
            return Err(
                Error::not_started(ErrorKind::RateLimited).with_retry_after(next_slot - now)
            );
        }
        slot = slot.max(next_slot);
    }
    for limiter in limiters.into_iter().flatten() {
        limiter.reserve_slot(slot);
    }
    Ok((slot > now).then_some(slot))
}
