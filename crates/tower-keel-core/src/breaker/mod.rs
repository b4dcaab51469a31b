//! The circuit breaker: Resilience4j's state machine over a sliding window of results.

mod confirmation;
mod failure_run;
mod machine;
mod settings;
mod state;
mod window;

pub use self::confirmation::SampleId;
pub use self::machine::{CallResult, OutageStatus, Phase, StateMachine};
pub use self::settings::{BreakerSettings, Window};
pub use self::state::{BreakerState, Score};
pub use self::window::{Counts, SlidingWindow};
