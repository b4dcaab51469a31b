//! Seeded callers and an in-process backend, with a subject between them.

mod backend;
mod scenario;
pub mod subjects;
mod traffic;
mod trial;

pub use self::scenario::{Fault, Route, Scale, Scenario};
pub use self::subjects::Subject;
pub use self::traffic::Bursts;
pub use self::trial::{Trial, create_paused_runtime, describe_recovery};
