//! What every preset does for a call, whatever its protocol.
//!
//! A [`Pipeline`] holds a preset's settings and state. A call finds its [`Target`] once, and each
//! attempt passes [`Admission`], which yields its one [`Permit`].

mod admission;
mod fixed_limits;
mod memory;
mod permit;
mod preset_call;
mod settings;
mod state;

use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::MutexGuard;

pub(crate) use self::admission::{Admission, Tenants};
pub(crate) use self::permit::Permit;
pub(crate) use self::preset_call::{CallLimits, PresetCall};
pub(crate) use self::settings::{ResolvedSettings, RouteRule};
use self::state::RouteState;
pub(crate) use self::state::{OriginState, Target};
use crate::bulkhead::BulkheadSnapshot;
use crate::driver::RetryStats;
use crate::key::Key;
use crate::observe::Observer;
use crate::pacing::Quotas;
use crate::registry::Registry;
use crate::route::{Allowance, Route, RouteBudget};
use crate::telemetry::{Event, Listeners};
use crate::time::Moment;

/// The settings and state that all clones of a preset share.
#[derive(Debug)]
pub struct Pipeline {
    pub(crate) settings: ArcSwap<ResolvedSettings>,
    pub(crate) origins: Arc<Registry<OriginState>>,
    pub(crate) quotas: Quotas,
    pub(crate) observer: Observer,
    retry_stats: RetryStats,
    route_budget: Arc<RouteBudget>,
}

impl Pipeline {
    pub(crate) fn new(settings: ResolvedSettings, observer: Observer) -> Self {
        observer.get_listeners().emit(|| Event::Started);
        Self {
            origins: Registry::with_listeners(settings.clone(), observer.get_listeners().clone()),
            settings: ArcSwap::from_pointee(settings),
            quotas: Quotas::new(),
            observer,
            retry_stats: RetryStats::new(),
            route_budget: Arc::new(RouteBudget::new()),
        }
    }

    /// Replaces the settings. `lock` serializes updates, and is released before a listener can run.
    pub(crate) fn update_settings<T>(&self, settings: ResolvedSettings, lock: MutexGuard<'_, T>) {
        self.settings.store(Arc::new(settings.clone()));
        self.origins.store_settings(|current| *current = settings);
        drop(lock);
        self.origins.apply_settings(&self.origins.all());
    }

    #[inline]
    pub(crate) fn get_listeners(&self) -> &Listeners {
        &self.origins.listeners
    }

    pub(crate) fn take_bulkhead_snapshots(&self) -> Vec<BulkheadSnapshot> {
        let origins = self.origins.all().into_iter();
        origins
            .map(|origin| {
                origin
                    .state
                    .bulkhead
                    .take_snapshot(origin.reporter.key_text(), &origin.state.routes)
            })
            .collect()
    }

    /// The state of a call's origin and route, which is created at their first call.
    #[inline]
    pub(crate) fn find_target(
        &self,
        key: Option<Key<'_>>,
        route: &Route<'_>,
        now: Moment,
    ) -> Target {
        let origin = self.origins.get(key);
        let route = match origin.state.routes.find_state(route, now) {
            Some(state) => state,
            None => self.insert_route(&origin.state, route, now),
        };
        Target { origin, route }
    }

    /// Adds `route` within the budget of all routes, or returns the overflow route of `origin`.
    #[cold]
    fn insert_route(
        &self,
        origin: &OriginState,
        route: &Route<'_>,
        now: Moment,
    ) -> Arc<RouteState> {
        if self.route_budget.try_begin_prune(now) {
            for entry in self.origins.all() {
                entry.state.routes.prune_idle_routes(now);
            }
        }
        let settings = self.settings.load();
        let allowance = Allowance {
            budget: &self.route_budget,
            max_bytes: memory::get_max_route_bytes(&settings),
            state_bytes: memory::get_route_state_bytes(&settings, &origin.breaker.get_settings()),
        };
        origin
            .routes
            .insert_state(route, now, Some(allowance), |name| origin.create_route_state(name))
    }
}

impl AsRef<Self> for Pipeline {
    #[inline]
    fn as_ref(&self) -> &Self {
        self
    }
}
