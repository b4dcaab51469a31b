//! The limits that a preset's settings state: its `rate_limit`, and each route's `rate_limit` and
//! `limit`.

use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::{ResolvedSettings, RouteRule};
use crate::context::CallContext;
use crate::error::{Error, ErrorKind};
use crate::rate_limit::{Gcra, RateLimitSettings, reserve_common_slot};
use crate::time::Moment;

/// One origin's limits. Each is created by the first call that it applies to.
#[derive(Debug, Default)]
pub(super) struct FixedLimits(Mutex<Limits>);

#[derive(Debug, Default)]
struct Limits {
    rate: Option<Gcra>,
    routes: Vec<RouteLimits>,
}

#[derive(Debug)]
struct RouteLimits {
    rule: Arc<RouteRule>,
    rate: Option<Gcra>,
    /// Each call in flight holds a clone.
    in_flight: RoutePermit,
}

/// Counts a call against its route's `limit` until it is dropped.
pub(super) type RoutePermit = Arc<()>;

impl FixedLimits {
    /// Admits a call, and gives the moment until which it must wait for a rate limit, if any.
    pub(super) fn admit(
        &self,
        settings: &ArcSwap<ResolvedSettings>,
        rule: Option<&Arc<RouteRule>>,
        context: &CallContext,
    ) -> Result<(Option<RoutePermit>, Option<Moment>), Error> {
        let Limits { rate, routes } = &mut *self.0.lock();
        // Loaded under the lock, so that no limit is created from settings that `update` replaced.
        let settings = settings.load();
        let rule = rule
            .and_then(|old| settings.route_rules.iter().find(|rule| rule.pattern == old.pattern));
        if rate.is_none() {
            *rate = settings.rate_limit.as_ref().map(Gcra::new);
        }
        let Some(rule) = rule else {
            return Ok((None, reserve_common_slot([rate.as_mut()], context)?));
        };
        let index = routes.iter().position(|route| route.rule.pattern == rule.pattern);
        let route = match index {
            Some(index) => &mut routes[index],
            None => routes.push_mut(RouteLimits {
                rule: rule.clone(),
                rate: rule.settings.rate_limit.as_ref().map(Gcra::new),
                in_flight: RoutePermit::default(),
            }),
        };
        let in_flight = Arc::strong_count(&route.in_flight) - 1;
        if route.rule.settings.limit.is_some_and(|limit| in_flight >= limit as usize) {
            return Err(Error::not_started(ErrorKind::BulkheadFull));
        }
        let due = reserve_common_slot([rate.as_mut(), route.rate.as_mut()], context)?;
        Ok((Some(route.in_flight.clone()), due))
    }

    /// A limit that stays keeps its count.
    pub(super) fn update(&self, settings: &ResolvedSettings) {
        let mut limits = self.0.lock();
        update_rate(&mut limits.rate, settings.rate_limit.as_ref());
        limits.routes.retain_mut(|route| {
            let mut rules = settings.route_rules.iter();
            let Some(rule) = rules.find(|rule| rule.pattern == route.rule.pattern) else {
                return false;
            };
            route.rule = rule.clone();
            update_rate(&mut route.rate, rule.settings.rate_limit.as_ref());
            true
        });
    }

    /// Whether evicting the origin would admit calls that a rate limit now delays or rejects.
    pub(super) fn is_limiting(&self) -> bool {
        let limits = self.0.lock();
        let route_rates = limits.routes.iter().flat_map(|route| &route.rate);
        route_rates.chain(&limits.rate).any(|rate| rate.is_holding_back(Moment::now()))
    }
}

fn update_rate(rate: &mut Option<Gcra>, settings: Option<&RateLimitSettings>) {
    match (rate.as_mut(), settings) {
        (Some(rate), Some(settings)) => rate.update(settings, Moment::now()),
        _ => *rate = settings.map(Gcra::new),
    }
}
