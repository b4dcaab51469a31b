//! Reads and changes a running client preset.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{ClientSettings, Explanation, PresetBreakerHandle};
use crate::breaker::BreakerSnapshot;
use crate::bulkhead::BulkheadSnapshot;
use crate::endpoints::{EndpointSnapshot, Endpoints};
use crate::http::Origin;
use crate::observe::{Health, Observer};
use crate::pacing::PacingSnapshot;
use crate::pipeline::{Pipeline, ResolvedSettings};
use crate::problem::Wire;
use crate::retry::{Budget, BudgetSnapshot};
use crate::settings::SettingsError;

/// Reads and controls every service made from a client preset.
#[derive(Clone, Debug)]
pub struct ClientHandle(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    pipeline: Arc<Pipeline>,
    transport: Option<Transport>,
    breaker: PresetBreakerHandle,
    budget: Budget,
    /// The base of every reload.
    builder_settings: ClientSettings,
    /// Locked during an update, so that concurrent updates do not interleave.
    settings: Mutex<ClientSettings>,
}

/// What only HTTP and gRPC presets have.
#[derive(Debug)]
pub(super) struct Transport {
    pub(super) notes: Vec<String>,
    pub(super) wire: Wire,
    pub(super) endpoints: Option<Endpoints<Origin>>,
}

/// Checks `settings`, also for fields that have no effect on this `transport`.
fn resolve_settings(
    settings: &ClientSettings,
    transport: Option<&Transport>,
) -> Result<ResolvedSettings, SettingsError> {
    settings.validate()?;
    let Some(transport) = transport else {
        for field in [
            "connect_timeout",
            "idle_timeout",
            "buffered",
            "transient_statuses",
            "transient_codes",
            "routes",
        ] {
            settings.require_unset(field, "it is for HTTP and gRPC presets")?;
        }
        return ResolvedSettings::for_client(settings, &[]);
    };
    if transport.wire == Wire::Http {
        settings.require_unset("transient_codes", "HTTP has `transient_statuses`")?;
        return ResolvedSettings::for_client(settings, &settings.transient_statuses);
    }
    if transport.endpoints.is_none() {
        let advice =
            "set it on tonic's `Endpoint`, or give the preset `endpoints` and use its `channel()`";
        settings.require_unset("connect_timeout", advice)?;
    }
    settings.require_unset("transient_statuses", "gRPC has `transient_codes`")?;
    ResolvedSettings::for_client(settings, &settings.transient_codes.0)
}

/// The state of a client preset. Each list starts with the requests that have no origin or key.
#[derive(Clone, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ClientSnapshot {
    /// The preset's name.
    pub name: String,
    /// Its health, based on recent calls.
    pub health: Health,
    /// Each breaker.
    pub breakers: Vec<BreakerSnapshot>,
    /// Each retry budget.
    pub budgets: Vec<BudgetSnapshot>,
    /// Each bulkhead.
    pub bulkheads: Vec<BulkheadSnapshot>,
    /// The calls that are throttled for a quota.
    pub pacing: PacingSnapshot,
    /// Each replica, if the preset has endpoints.
    pub endpoints: Vec<EndpointSnapshot>,
}

impl ClientHandle {
    /// Creates a client preset's state, and the handle on it.
    pub(super) fn build(
        transport: Option<Transport>,
        builder_settings: ClientSettings,
        observer: Observer,
    ) -> Result<(Arc<Pipeline>, Self), SettingsError> {
        let settings = ClientSettings::default().and(builder_settings.clone());
        let pipeline =
            Arc::new(Pipeline::new(resolve_settings(&settings, transport.as_ref())?, observer));
        let shared = Shared {
            pipeline: pipeline.clone(),
            transport,
            breaker: PresetBreakerHandle::new(pipeline.origins.clone()),
            budget: Budget::from_registry(pipeline.origins.clone()),
            builder_settings,
            settings: Mutex::new(settings),
        };
        Ok((pipeline, Self(Arc::new(shared))))
    }

    fn get_endpoints(&self) -> Option<&Endpoints<Origin>> {
        self.0.transport.as_ref()?.endpoints.as_ref()
    }

    /// The dependency's health, based on recent calls. It sends no request.
    pub fn health(&self) -> Health {
        self.0.pipeline.observer.get_health()
    }

    /// The state of every breaker, budget and bulkhead.
    pub fn snapshot(&self) -> ClientSnapshot {
        let pipeline = &self.0.pipeline;
        ClientSnapshot {
            name: pipeline.observer.get_name().into(),
            health: self.health(),
            breakers: self.0.breaker.snapshot(),
            budgets: self.0.budget.snapshot(),
            bulkheads: pipeline.take_bulkhead_snapshots(),
            pacing: pipeline.quotas.take_snapshot(),
            endpoints: self.get_endpoints().map(Endpoints::snapshot).unwrap_or_default(),
        }
    }

    /// Replaces the [`endpoints`](super::ClientBuilder::endpoints). One that stays keeps its state,
    /// and calls in flight continue.
    ///
    /// # Errors
    /// If the list is empty or malformed, or the preset was built with none. Nothing is then changed.
    pub fn set_endpoints(
        &self,
        origins: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<(), SettingsError> {
        let endpoints = self.get_endpoints();
        let problem = "can be replaced only in a preset that was built with some";
        SettingsError::require(endpoints.is_some(), "endpoints", problem)?;
        let origins = Origin::parse_all(origins)?;
        #[cfg(feature = "tonic")]
        if self.0.transport.as_ref().is_some_and(|transport| transport.wire == Wire::Grpc) {
            crate::grpc::require_tls_support(&origins)?;
        }
        endpoints.map_or(Ok(()), |endpoints| endpoints.set(origins))
    }

    /// Forces breakers open, closes them, or sets them to observe only.
    pub fn breaker(&self) -> &PresetBreakerHandle {
        &self.0.breaker
    }

    /// The retry budget, for a hedge layer to share.
    pub fn budget(&self) -> &Budget {
        &self.0.budget
    }

    /// The settings that the preset was built or last updated with.
    pub fn settings(&self) -> ClientSettings {
        self.0.settings.lock().clone()
    }

    /// Merges `overrides`, such as a file's, over the settings that the preset was built with, and
    /// applies the result. It replaces every earlier reload and update, so a field that `overrides`
    /// no longer sets returns to its value from the builder.
    ///
    /// # Errors
    /// Names a field that is out of range or contradicts another, and changes nothing.
    pub fn reload(&self, overrides: ClientSettings) -> Result<(), SettingsError> {
        self.update(self.0.builder_settings.clone().and(overrides))
    }

    /// Replaces all settings: a field that `settings` does not set returns to its default. To apply
    /// a file, use [`reload`](Self::reload). Breakers keep their state, and calls in flight
    /// continue.
    ///
    /// # Errors
    /// Names a field that is out of range or contradicts another, and changes nothing.
    pub fn update(&self, settings: ClientSettings) -> Result<(), SettingsError> {
        let settings = ClientSettings::default().and(settings);
        let resolved = resolve_settings(&settings, self.0.transport.as_ref())?;
        let mut current = self.0.settings.lock();
        *current = settings;
        self.0.pipeline.update_settings(resolved, current);
        Ok(())
    }

    /// The stack's order and limits, its worst-case time, and its maximum load on a backend.
    pub fn explain(&self) -> Explanation {
        let notes = self.0.transport.as_ref().map(|it| it.notes.clone());
        let mut explanation = Explanation::of_client(&self.settings(), notes);
        let replicas = self.get_endpoints().map(|endpoints| endpoints.snapshot().len());
        explanation
            .notes
            .extend(replicas.map(|count| format!("calls are spread over {count} replicas")));
        explanation
    }
}
