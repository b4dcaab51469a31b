//! A preset's settings, in the form that a call reads.

use std::sync::Arc;
use std::time::Duration;

use crate::breaker::BreakerSettings;
use crate::bulkhead::BulkheadSettings;
use crate::preset_settings::{ClientSettings, RouteSettings, Routes, ServerSettings};
use crate::rate_limit::RateLimitSettings;
use crate::retry::{BudgetSettings, RetrySettings};
use crate::route::{Pattern, Route};
use crate::settings::SettingsError;
use crate::time::scale;

/// A connection is silent after this ratio of the liveness timeout, since a caller's own deadline
/// often expires slightly before it.
const SILENCE_RATIO: f64 = 0.75;

/// An immutable snapshot of valid settings, with every default filled in.
#[derive(Clone, Debug)]
pub(crate) struct ResolvedSettings {
    pub(crate) is_server: bool,
    pub(crate) deadline: Duration,
    /// Whether nobody set `deadline`, so that a request's longer attempt timeout raises it.
    pub(crate) is_deadline_default: bool,
    pub(crate) attempt_timeout: Duration,
    pub(crate) connect_timeout: Duration,
    pub(crate) idle_timeout: Duration,
    /// How long an origin must have sent no response before its connection is retired.
    pub(crate) silence_timeout: Duration,
    pub(crate) buffer_limit: usize,
    /// Further HTTP statuses or gRPC codes that are transient.
    pub(crate) transient_statuses: Arc<[u16]>,
    pub(crate) is_pacing_enabled: bool,
    pub(crate) retry: RetrySettings,
    pub(crate) budget: Arc<BudgetSettings>,
    pub(crate) breaker: Arc<BreakerSettings>,
    pub(crate) bulkhead: Arc<BulkheadSettings>,
    pub(crate) rate_limit: Option<RateLimitSettings>,
    /// Most specific first.
    pub(crate) route_rules: Vec<Arc<RouteRule>>,
}

/// The settings of the requests that match `pattern`.
#[derive(Debug)]
pub(crate) struct RouteRule {
    pub(crate) pattern: Pattern,
    pub(crate) settings: RouteSettings,
}

impl ResolvedSettings {
    /// `settings` must be valid. `transient_statuses` is the list for the preset's protocol.
    pub(crate) fn for_client(
        settings: &ClientSettings,
        transient_statuses: &[u16],
    ) -> Result<Self, SettingsError> {
        Ok(Self {
            is_server: false,
            deadline: settings.deadline_in_force(),
            is_deadline_default: !settings.has_deadline(),
            attempt_timeout: settings.attempt_timeout.unwrap_or(Duration::MAX),
            connect_timeout: settings.connect_timeout,
            idle_timeout: settings.idle_timeout,
            silence_timeout: scale(settings.get_liveness_timeout(), SILENCE_RATIO),
            buffer_limit: settings.buffered,
            transient_statuses: transient_statuses.into(),
            is_pacing_enabled: settings.pacing,
            retry: settings.retry.clone(),
            budget: Arc::new(settings.budget.clone()),
            breaker: Arc::new(settings.breaker_in_force()),
            bulkhead: Arc::new(settings.bulkhead.clone()),
            rate_limit: settings.rate_limit.clone(),
            route_rules: parse_route_rules(&settings.routes)?,
        })
    }

    pub(crate) fn for_server(settings: &ServerSettings) -> Result<Self, SettingsError> {
        settings.validate()?;
        Ok(Self {
            is_server: true,
            deadline: settings.timeout,
            is_deadline_default: false,
            idle_timeout: Duration::MAX,
            is_pacing_enabled: false,
            bulkhead: Arc::new(settings.bulkhead.clone()),
            rate_limit: settings.rate_limit.clone(),
            route_rules: parse_route_rules(&settings.routes)?,
            ..Self::for_client(&ClientSettings::default(), &[])?
        })
    }

    /// The most specific rule that matches the request's method and path.
    #[inline]
    pub(crate) fn find_route_rule<'r>(
        &self,
        get_route: impl FnOnce() -> Route<'r>,
    ) -> Option<&Arc<RouteRule>> {
        if self.route_rules.is_empty() {
            return None;
        }
        let route = get_route();
        self.route_rules.iter().find(|rule| rule.pattern.matches(&route))
    }

    /// The timeout of a whole call on a route with `rule`, whose other timeouts need `min_timeout`.
    #[inline]
    pub(crate) fn get_call_timeout(
        &self,
        rule: Option<&RouteRule>,
        min_timeout: Option<Duration>,
    ) -> Duration {
        match (rule.and_then(|rule| rule.settings.deadline), min_timeout) {
            (Some(timeout), _) => timeout,
            (None, Some(min_timeout)) if self.is_deadline_default => self.deadline.max(min_timeout),
            (None, _) => self.deadline,
        }
    }
}

fn parse_route_rules(routes: &Routes) -> Result<Vec<Arc<RouteRule>>, SettingsError> {
    let rules = routes.parsed()?.into_iter();
    Ok(rules.map(|(pattern, settings)| Arc::new(RouteRule { pattern, settings })).collect())
}
