//! A simulator of overload and faults, on tokio's paused clock.
//!
//! [`generate_scenario`] draws a [`Scenario`] from a seed, and [`named`] has fixed ones.
//! [`simulate`] runs a scenario through one [`Subject`]. [`evaluate`] also runs the baselines, and
//! checks each [`Goal`].

mod backend;
pub mod cli;
mod generator;
mod goals;
pub mod named;
mod outcome;
mod runner;
pub mod scenario;
mod subject;
mod topology;
mod workload;

pub use self::generator::generate_scenario;
pub use self::goals::{Evaluation, Goal, Violation, evaluate};
pub use self::outcome::{CallRecord, Failure, Outcome, RequestRecord};
pub use self::runner::simulate;
pub use self::scenario::Scenario;
pub use self::subject::Subject;
