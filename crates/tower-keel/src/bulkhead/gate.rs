//! The bulkhead as a gate, for the single layer.

use std::sync::Arc;
use std::task::{Context, Poll};

use super::{BulkheadPermit, BulkheadSettings, BulkheadSnapshot, OriginBulkhead, RouteLimiter};
use crate::context::CallContext;
use crate::error::Error;
use crate::gate::{Decision, Ending, Gate, Labels, Queued};
use crate::route::RouteTable;
use crate::settings::SettingsError;
use crate::telemetry::Reporter;
use crate::time::Moment;

/// The [`Gate`] of a [`BulkheadLayer`](super::BulkheadLayer).
#[derive(Debug)]
pub struct BulkheadState {
    origin: OriginBulkhead,
    routes: RouteTable<RouteLimiter>,
}

#[derive(Debug)]
pub struct BulkheadPass {
    permit: BulkheadPermit,
    route: Option<Arc<RouteLimiter>>,
}

impl Gate for BulkheadState {
    type Settings = BulkheadSettings;
    type Pass = BulkheadPass;
    type Queue = Queued;
    type Snapshot = BulkheadSnapshot;

    fn new(settings: &Arc<BulkheadSettings>, reporter: Reporter) -> Self {
        Self { origin: OriginBulkhead::new(settings, reporter), routes: RouteTable::new() }
    }

    fn update(&self, settings: &Arc<BulkheadSettings>) {
        self.origin.update(settings);
    }

    #[inline]
    fn admit(&self, call: &mut CallContext, labels: &impl Labels) -> Decision<BulkheadPass> {
        let route = self.origin.is_adaptive().then(|| {
            self.routes
                .get(&labels.route(), call.began(), |name| self.origin.new_route(name.into()))
        });
        let decision = self.origin.admit(route.as_deref(), call, || labels.tenant());
        decision.map(|permit| BulkheadPass { permit, route })
    }

    fn poll_turn(
        &self,
        pass: &mut BulkheadPass,
        due: &mut Moment,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        self.origin.poll_turn(pass.route.as_deref(), &mut pass.permit, due, cx)
    }

    #[inline]
    fn suspended(&self, pass: &mut BulkheadPass) -> Option<Moment> {
        pass.permit.record_pending();
        None
    }

    #[inline]
    fn answered(&self, pass: &mut BulkheadPass) {
        self.origin.record_head(pass.route.as_deref(), &mut pass.permit);
    }

    #[inline]
    fn judge(&self, pass: &mut BulkheadPass, ending: Ending) -> Option<Moment> {
        self.origin.record_ending(pass.route.as_deref(), &mut pass.permit, ending);
        None
    }

    #[inline]
    fn release(&self, pass: &mut BulkheadPass) {
        self.origin.release(pass.route.as_deref(), &mut pass.permit);
    }

    fn open_stream(&self, pass: &mut BulkheadPass) -> bool {
        self.origin.try_open_stream(&mut pass.permit)
    }

    fn snapshot(&self, key: Option<String>) -> BulkheadSnapshot {
        self.origin.take_snapshot(key, &self.routes)
    }

    fn validate(settings: &BulkheadSettings, can_wait: bool) -> Result<(), SettingsError> {
        let problem = "must be 0, as this bulkhead was built without a queue";
        SettingsError::require_value(
            can_wait || settings.queue == 0,
            "queue",
            settings.queue,
            problem,
        )?;
        let problem = "must be false, as this bulkhead was built without a queue";
        SettingsError::require_value(
            can_wait || !settings.adaptive,
            "adaptive",
            settings.adaptive,
            problem,
        )?;
        settings.validate()
    }

    fn combine(so_far: BulkheadSettings, new: BulkheadSettings) -> BulkheadSettings {
        so_far.and(new)
    }

    fn max_keys(settings: &BulkheadSettings) -> u32 {
        settings.max_keys
    }

    fn is_holding_back(&self) -> bool {
        self.origin.is_limiting()
    }
}
