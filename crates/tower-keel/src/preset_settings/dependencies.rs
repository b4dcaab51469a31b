//! One settings file for all of a service's dependencies.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, Error};

use super::file::{self, Sections, Table};
use super::{ClientSettings, Section, SettingsError};

/// Shared `defaults`, and named `dependencies` that are merged over them.
///
/// Reading one checks every dependency's settings.
///
/// ```
/// # use tower_keel::preset::Dependencies;
/// let file: Dependencies = toml::from_str(r#"
///     [defaults]
///     deadline = "5s"
///
///     [dependencies.payments]
///     attempt_timeout = "750ms"
///     retry.attempts = 5
/// "#)?;
/// assert_eq!(file.get("payments")?.retry.attempts, 5);
/// # Ok::<(), tower_keel::BoxError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dependencies {
    defaults: ClientSettings,
    named: BTreeMap<String, ClientSettings>,
}

impl Dependencies {
    /// The settings of a dependency that has no section of its own.
    pub fn defaults(&self) -> ClientSettings {
        self.defaults.clone()
    }

    /// The settings of the dependency `name`.
    ///
    /// # Errors
    /// If it has no section, so that a misspelt name does not silently get the defaults.
    pub fn get(&self, name: &str) -> Result<ClientSettings, SettingsError> {
        let known = self.named.keys().collect::<Vec<_>>();
        let problem =
            format!("there is no such section (an empty one gives the defaults), only {known:?}");
        SettingsError::require(
            self.named.contains_key(name),
            &format!("dependencies.{name}"),
            problem,
        )?;
        Ok(self.named[name].clone())
    }
}

impl<'de> Deserialize<'de> for Dependencies {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(serde::Deserialize)]
        #[serde(deny_unknown_fields, expecting = "the sections `defaults` and `dependencies`")]
        struct File {
            defaults: Option<Section<ClientSettings>>,
            dependencies: Option<Sections<Option<Section<ClientSettings>>>>,
        }

        let Table::<File>(file) = file::read(from)?;
        let mut defaults = merge_section(ClientSettings::default(), file.defaults, "defaults")
            .map_err(Error::custom)?;
        defaults.mark_all_inherited();
        let mut named = BTreeMap::new();
        for (name, section) in file.dependencies.into_iter().flat_map(|sections| sections.0) {
            let settings =
                merge_section(defaults.clone(), section, &format!("dependencies.{name}"))
                    .map_err(Error::custom)?;
            named.insert(name, settings);
        }
        Ok(Self { defaults, named })
    }
}

fn merge_section(
    base: ClientSettings,
    section: Option<Section<ClientSettings>>,
    path: &str,
) -> Result<ClientSettings, SettingsError> {
    let settings = base.and(section.map(|section| section.0).unwrap_or_default());
    settings.validate().map_err(|error| error.within(path))?;
    Ok(settings)
}
