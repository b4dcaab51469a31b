//! Declaring, merging, validating and deserializing settings.

#[cfg(feature = "serde")]
pub mod file;
mod macros;
mod merge;
#[cfg(feature = "serde")]
mod scalar;
#[cfg(feature = "serde")]
mod section;

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

pub use self::merge::{ExplicitFields, FieldNames, Merge};
#[cfg(feature = "serde")]
pub use self::section::{ReadKey, Section};

/// The default of every `max_keys` setting.
pub const DEFAULT_MAX_KEYS: u32 = 10_000;

/// A setting that is out of range, or that contradicts another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingsError {
    field: String,
    value: Option<String>,
    problem: Cow<'static, str>,
}

impl SettingsError {
    /// The path of the field, such as `retry.attempts`.
    pub fn field(&self) -> &str {
        &self.field
    }

    /// Fails, naming `field`, unless `holds`.
    ///
    /// # Errors
    /// If it does not hold.
    pub fn require(
        holds: bool,
        field: &str,
        problem: impl Into<Cow<'static, str>>,
    ) -> Result<(), Self> {
        if holds {
            return Ok(());
        }
        Err(Self { field: field.into(), value: None, problem: problem.into() })
    }

    /// Fails unless `holds`, with a message such as "`attempts` is 0, and must be at least 1".
    ///
    /// # Errors
    /// If it does not hold.
    pub fn require_value(
        holds: bool,
        field: &str,
        value: impl fmt::Debug,
        requirement: impl Into<Cow<'static, str>>,
    ) -> Result<(), Self> {
        Self::require(holds, field, requirement)
            .map_err(|error| Self { value: Some(format!("{value:?}")), ..error })
    }

    /// Puts the name of the enclosing section before the field's.
    #[must_use]
    pub fn within(self, section: &str) -> Self {
        Self { field: format!("{section}.{}", self.field), ..self }
    }

    #[doc(hidden)]
    pub fn require_share(share: f64, field: &str) -> Result<(), Self> {
        let requirement = "must be above 0 and at most 1 (write 50% as 0.5, or \"50%\" in a file)";
        Self::require_value(share > 0.0 && share <= 1.0, field, share, requirement)
    }

    #[doc(hidden)]
    pub fn require_time(time: Duration, field: &str) -> Result<(), Self> {
        let requirement =
            "must be above zero (no limit is `Duration::MAX`, or \"never\" in a file)";
        Self::require_value(!time.is_zero(), field, time, requirement)
    }

    #[doc(hidden)]
    pub fn require_some(count: u32, field: &str) -> Result<(), Self> {
        Self::require_value(count > 0, field, count, "must be at least 1")
    }
}

impl fmt::Display for SettingsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { field, value, problem } = self;
        match value {
            Some(value) => write!(f, "`{field}` is {value}, and {problem}"),
            None => write!(f, "invalid setting `{field}`: {problem}"),
        }
    }
}

impl std::error::Error for SettingsError {}

/// Formats a duration for an error message, with `Duration::MAX` as a file writes it.
pub fn format_duration(duration: Duration) -> impl fmt::Debug + fmt::Display {
    fmt::from_fn(move |f| match duration {
        Duration::MAX => f.write_str("\"never\""),
        _ => write!(f, "{duration:?}"),
    })
}
