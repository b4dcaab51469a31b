//! Settings, runtime updates and telemetry.

mod environment;
mod files;
mod health;
mod reload;
mod spans;
mod telemetry;
mod validation;
