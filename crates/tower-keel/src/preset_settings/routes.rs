//! Settings for some of a preset's routes.

use std::collections::BTreeMap;
use std::time::Duration;

use super::presets::{validate_attempt_timeout, validate_rate};
use super::{Merge, SettingsError};
#[cfg(feature = "serde")]
use super::{Section, file};
use crate::rate_limit::RateLimitSettings;
use crate::route::Pattern;

tower_keel_core::settings! {
    /// What one route has in place of its preset's settings. A server has no use for the last five.
    pub struct RouteSettings {
        /// The limit on a whole call, or on a server the time to the response head.
        deadline: Option<Duration> as Duration = None,
        /// The most calls that wait for their response head at once. The rest are refused.
        limit: Option<u32> as u32 = None,
        /// A limit on its rate, besides any that the whole preset has.
        rate_limit: Option<RateLimitSettings> as RateLimitSettings = None,
        /// The limit on each attempt.
        attempt_timeout: Option<Duration> as Duration = None,
        /// The limit on the wait for each frame of a response body.
        idle_timeout: Option<Duration> as Duration = None,
        /// Whether its answers are long streams, so that the time limits end at the response head.
        streaming: bool = false,
        /// Attempts in all, the first included.
        attempts: Option<u32> as u32 = None,
        /// While an outage is younger than this, its calls wait for it to end.
        ride_out: Option<Duration> as Duration = None,
    }
    shorthands {
        timeout: Duration,
    }
}

/// The settings of each route, by its [`Pattern`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Routes(pub BTreeMap<String, RouteSettings>);

impl Routes {
    /// Adds to what the route that `pattern` names already has.
    pub fn add(&mut self, pattern: impl Into<String>, settings: RouteSettings) {
        self.0.entry(pattern.into()).or_default().merge_from(settings, true);
    }

    /// Each route, with the most specific first.
    ///
    /// # Errors
    /// Names a pattern that is malformed, or that means the same as another.
    pub fn parsed(&self) -> Result<Vec<(Pattern, RouteSettings)>, SettingsError> {
        let parse =
            |(text, settings): (&String, &RouteSettings)| Ok((text.parse()?, settings.clone()));
        let mut routes: Vec<(Pattern, _)> = self.0.iter().map(parse).collect::<Result<_, _>>()?;
        routes.sort_by(|(one, _), (other, _)| one.cmp(other));
        let are_distinct = routes.windows(2).all(|pair| pair[0].0 != pair[1].0);
        SettingsError::require(are_distinct, "routes", "names one route in two ways")?;
        Ok(routes)
    }

    /// `preset_deadline` is the preset's, if one was set.
    pub(super) fn validate(
        &self,
        is_server: bool,
        preset_deadline: Option<Duration>,
    ) -> Result<(), SettingsError> {
        self.parsed()?;
        let validate = |(pattern, route): (&String, &RouteSettings)| {
            route
                .validate(is_server, preset_deadline)
                .map_err(|error| error.within(&format!("routes.\"{pattern}\"")))
        };
        self.0.iter().try_for_each(validate)
    }
}

#[cfg(feature = "serde")]
impl file::Setting for Routes {
    type Change = file::Sections<Option<Section<RouteSettings>>>;

    fn apply(&mut self, change: Self::Change) {
        for (pattern, section) in change.0 {
            self.add(pattern, section.map(|section| section.0).unwrap_or_default());
        }
    }
}

impl Merge for Routes {
    fn merge_from(&mut self, other: Self, _: bool) {
        for (pattern, settings) in other.0 {
            self.add(pattern, settings);
        }
    }
}

impl RouteSettings {
    /// Sets `deadline`, under the name that a server uses for it.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        self.deadline(timeout)
    }

    fn validate(
        &self,
        is_server: bool,
        preset_deadline: Option<Duration>,
    ) -> Result<(), SettingsError> {
        let Self { deadline, attempt_timeout, idle_timeout, .. } = *self;
        for (time, field) in [
            (deadline, "deadline"),
            (attempt_timeout, "attempt_timeout"),
            (idle_timeout, "idle_timeout"),
        ] {
            time.map_or(Ok(()), |time| SettingsError::require_time(time, field))?;
        }
        SettingsError::require_some(self.attempts.unwrap_or(1), "attempts")?;
        if let Some((timeout, deadline)) = attempt_timeout.zip(deadline.or(preset_deadline)) {
            validate_attempt_timeout(timeout, deadline)?;
        }
        validate_rate(self.rate_limit.as_ref())?;
        let for_clients = [
            (attempt_timeout.is_some(), "attempt_timeout"),
            (idle_timeout.is_some(), "idle_timeout"),
            (self.streaming, "streaming"),
            (self.attempts.is_some(), "attempts"),
            (self.ride_out.is_some(), "ride_out"),
        ];
        for_clients.into_iter().try_for_each(|(is_set, field)| {
            SettingsError::require(!is_set || !is_server, field, "has no effect on a server")
        })
    }
}
