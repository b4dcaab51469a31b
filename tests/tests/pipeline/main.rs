//! The presets' pipeline: its equivalence to the single layers, and its stages in combination.

mod backpressure;
mod differential;
mod endpoints;
mod hedges;
mod hooks;
mod nested_calls;
mod permits;
mod script;
mod updates;
