//! A breaker's states, and its classification of a call.

/// The state of a circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize), serde(rename_all = "snake_case"))]
pub enum BreakerState {
    /// Admits every call, and opens when too many fail.
    Closed,
    /// Rejects calls. The first one after the open wait makes it half-open.
    Open,
    /// Admits a few probes, whose results close or reopen it.
    HalfOpen,
    /// Rejects every call until its handle changes the state.
    ForcedOpen,
    /// Admits every call and records nothing, until its handle changes the state.
    Disabled,
    /// Admits and records every call but never opens, until its handle changes the state.
    MetricsOnly,
}

impl BreakerState {
    /// A short fixed name, for labels and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Closed => "closed",
            Self::Open => "open",
            Self::HalfOpen => "half_open",
            Self::ForcedOpen => "forced_open",
            Self::Disabled => "disabled",
            Self::MetricsOnly => "metrics_only",
        }
    }
}

/// How a breaker classifies a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Score {
    /// The backend responded.
    Success,
    /// The backend is at fault.
    Failure,
    /// The call does not indicate the backend's health.
    Ignored,
}

impl Score {
    /// A short fixed name, for labels and logs.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Success => "success",
            Self::Failure => "failure",
            Self::Ignored => "ignored",
        }
    }
}

impl BreakerState {
    #[doc(hidden)]
    pub fn admits_all(self) -> bool {
        matches!(self, Self::Closed | Self::Disabled | Self::MetricsOnly)
    }

    #[doc(hidden)]
    pub fn get_severity(self) -> u8 {
        match self {
            Self::Closed | Self::Disabled | Self::MetricsOnly => 0,
            Self::HalfOpen => 1,
            Self::Open | Self::ForcedOpen => 2,
        }
    }

    #[doc(hidden)]
    pub fn is_manual(self) -> bool {
        matches!(self, Self::ForcedOpen | Self::Disabled | Self::MetricsOnly)
    }
}
