//! All that a preset knows of an origin and of its routes.

use std::sync::Arc;

use parking_lot::Mutex;

use super::ResolvedSettings;
use super::fixed_limits::FixedLimits;
use super::memory::get_max_origins;
use crate::breaker::{OriginBreaker, RouteBreaker};
use crate::bulkhead::{OriginBulkhead, RouteLimiter};
use crate::driver::OutageWaiters;
use crate::pacing::ThrottleWindow;
use crate::registry::{Entry, State};
use crate::retry::budget::{Balance, KeyedBalance};
use crate::retry::latency::ReadLatencies;
use crate::route::RouteTable;
use crate::telemetry::Reporter;

/// The state of one call's origin and route.
#[derive(Clone, Debug)]
pub struct Target {
    pub(crate) origin: Arc<Entry<OriginState>>,
    pub(crate) route: Arc<RouteState>,
}

/// The state of one origin, or of one key of the user's.
#[derive(Debug)]
pub(crate) struct OriginState {
    pub(crate) breaker: OriginBreaker,
    pub(crate) balance: Arc<Balance>,
    pub(crate) bulkhead: OriginBulkhead,
    pub(super) fixed_limits: FixedLimits,
    pub(super) outage_waiters: OutageWaiters,
    pub(crate) routes: RouteTable<RouteState>,
}

/// The state of one route of one origin.
#[derive(Debug)]
pub(crate) struct RouteState {
    pub(crate) name: Arc<str>,
    pub(super) breaker: RouteBreaker,
    pub(super) limiter: RouteLimiter,
    pub(super) throttle_window: ThrottleWindow,
    pub(super) read_latencies: Mutex<ReadLatencies>,
}

impl OriginState {
    pub(super) fn create_route_state(&self, name: String) -> RouteState {
        let name = Arc::<str>::from(name);
        RouteState {
            breaker: self.breaker.new_route(name.clone()),
            limiter: self.bulkhead.new_route(name.clone()),
            throttle_window: ThrottleWindow::new(),
            read_latencies: Mutex::default(),
            name,
        }
    }
}

impl State for OriginState {
    type Settings = ResolvedSettings;

    fn max_keys(settings: &ResolvedSettings) -> u32 {
        get_max_origins(settings)
    }

    fn new(settings: &Arc<ResolvedSettings>, reporter: &Reporter, unkeyed: Option<&Self>) -> Self {
        let breaker = OriginBreaker::new(&settings.breaker, reporter.clone());
        if let Some(unkeyed) = unkeyed {
            breaker.inherit(&unkeyed.breaker);
        }
        Self {
            breaker,
            balance: Arc::new(Balance::new(&settings.budget)),
            bulkhead: OriginBulkhead::new(&settings.bulkhead, reporter.clone()),
            fixed_limits: FixedLimits::default(),
            outage_waiters: OutageWaiters::default(),
            routes: RouteTable::new(),
        }
    }

    fn update(&self, settings: &Arc<ResolvedSettings>) {
        self.breaker.update(&settings.breaker, &self.routes);
        self.balance.update(&settings.budget);
        self.bulkhead.update(&settings.bulkhead);
        self.fixed_limits.update(settings);
    }

    /// Only the breaker's settings can be overridden for one origin.
    fn rebase_override(
        own: &Arc<ResolvedSettings>,
        shared: &ResolvedSettings,
    ) -> Arc<ResolvedSettings> {
        Arc::new(ResolvedSettings { breaker: own.breaker.clone(), ..shared.clone() })
    }

    fn is_holding_back(&self) -> bool {
        self.breaker.is_holding_back(&self.routes)
            || self.balance.is_empty()
            || self.bulkhead.is_limiting()
            || self.fixed_limits.is_limiting()
    }

    fn forget(&self) {
        self.breaker.forget(&self.routes);
    }
}

impl KeyedBalance for OriginState {
    fn get_balance(&self) -> &Arc<Balance> {
        &self.balance
    }

    fn get_budget_settings(settings: &mut ResolvedSettings) -> &mut crate::retry::BudgetSettings {
        Arc::make_mut(&mut settings.budget)
    }
}

impl AsRef<RouteBreaker> for RouteState {
    #[inline]
    fn as_ref(&self) -> &RouteBreaker {
        &self.breaker
    }
}

impl AsRef<RouteLimiter> for RouteState {
    #[inline]
    fn as_ref(&self) -> &RouteLimiter {
        &self.limiter
    }
}
