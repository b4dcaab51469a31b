//! The presets' settings.

#[cfg(feature = "serde")]
mod dependencies;
mod presets;
mod routes;

use tower_keel_core::settings::{Merge, SettingsError, format_duration};
#[cfg(feature = "serde")]
use tower_keel_core::settings::{Section, file};

#[cfg(feature = "serde")]
pub use self::dependencies::Dependencies;
pub use self::presets::{ClientSettings, ServerSettings};
pub use self::routes::{RouteSettings, Routes};
