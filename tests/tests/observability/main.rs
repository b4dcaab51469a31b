//! What errors, spans, snapshots, metrics and `health()` report.

mod cors;
mod gauges;
mod redaction;
mod series_cache;
mod server_health;
mod spans;
