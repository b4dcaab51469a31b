//! The breaker as a gate, for the single layer.

use std::sync::Arc;

use super::origin::{BreakerPermit, OriginBreaker, RouteBreaker};
use super::{BreakerSettings, BreakerSnapshot, BreakerState};
use crate::context::CallContext;
use crate::error::ErrorKind;
use crate::gate::{Decision, Ending, Gate, Labels, NoQueue};
use crate::route::RouteTable;
use crate::settings::SettingsError;
use crate::telemetry::Reporter;
use crate::time::Moment;

/// The [`Gate`] of a [`CircuitBreakerLayer`](super::CircuitBreakerLayer).
#[derive(Debug)]
pub struct Circuit {
    origin: OriginBreaker,
    routes: RouteTable<RouteBreaker>,
}

#[derive(Debug)]
pub struct CircuitPass {
    permit: BreakerPermit,
    route: Option<Arc<RouteBreaker>>,
}

impl Gate for Circuit {
    type Settings = BreakerSettings;
    type Pass = CircuitPass;
    type Queue = NoQueue;
    type Snapshot = BreakerSnapshot;

    fn new(settings: &Arc<BreakerSettings>, reporter: Reporter) -> Self {
        Self { origin: OriginBreaker::new(settings, reporter), routes: RouteTable::new() }
    }

    fn update(&self, settings: &Arc<BreakerSettings>) {
        self.origin.update(settings, &self.routes);
    }

    #[inline]
    fn admit(&self, call: &mut CallContext, labels: &impl Labels) -> Decision<CircuitPass> {
        let now = call.began();
        let route = self.origin.is_per_route().then(|| {
            self.routes.get(&labels.route(), now, |name| self.origin.new_route(name.into()))
        });
        match self.origin.admit(route.as_deref(), call) {
            Ok(permit) => Decision::Admit(CircuitPass { permit, route }),
            Err(rejection) => Decision::Refuse(rejection),
        }
    }

    #[inline]
    fn suspended(&self, pass: &mut CircuitPass) -> Option<Moment> {
        self.origin.get_rejection_end(pass.route.as_deref())
    }

    #[inline]
    fn answered(&self, pass: &mut CircuitPass) {
        self.origin.record_head(pass.route.as_deref(), &mut pass.permit);
    }

    #[inline]
    fn judge(&self, pass: &mut CircuitPass, ending: Ending) -> Option<Moment> {
        self.origin.record_ending(pass.route.as_deref(), &self.routes, &pass.permit, ending)
    }

    #[inline]
    fn is_awaited(&self, pass: &CircuitPass) -> bool {
        pass.permit.is_probe()
    }

    #[inline]
    fn refuses_all(&self) -> Option<ErrorKind> {
        self.origin.rejects_all().then_some(ErrorKind::CircuitOpen)
    }

    fn snapshot(&self, key: Option<String>) -> BreakerSnapshot {
        self.origin.take_snapshot(key, &self.routes)
    }

    fn validate(settings: &BreakerSettings, _: bool) -> Result<(), SettingsError> {
        settings.validate()
    }

    fn combine(current: BreakerSettings, new: BreakerSettings) -> BreakerSettings {
        current.and(new)
    }

    fn max_keys(settings: &BreakerSettings) -> u32 {
        settings.max_keys
    }

    fn inherit(&self, unkeyed: &Self) {
        self.origin.inherit(&unkeyed.origin);
    }

    fn is_holding_back(&self) -> bool {
        self.origin.is_holding_back(&self.routes)
    }

    fn forget(&self) {
        self.origin.forget(&self.routes);
    }
}

impl Circuit {
    pub(super) fn force(&self, state: BreakerState) {
        self.origin.force(state, &self.routes);
    }
}
