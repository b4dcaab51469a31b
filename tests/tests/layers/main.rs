//! Each layer's behaviour, on mocks and a paused clock.

mod adaptive;
mod breaker;
mod bulkhead;
mod classification;
mod client_scenarios;
mod closures;
mod composition;
mod context;
mod endpoints;
mod faults;
mod hedge;
mod http_bodies;
mod http_rules;
mod isolation;
mod keys;
mod outages;
mod pacing;
mod prepare;
mod preset_breaker;
mod preset_timeouts;
mod priority;
mod rate_limit;
mod retry;
mod route_settings;
mod routes;
mod server_scenarios;
mod stragglers;
mod timeout;

use tower_keel::breaker::Window;
use tower_keel::{BreakerSettings, Error, ErrorKind};

/// Opens for 1 s after `failures` consecutive failures, then admits one probe.
fn opens_after(failures: u32) -> BreakerSettings {
    let settings = BreakerSettings::default().window(Window::Calls(failures)).failure_rate(1.0);
    settings.fixed_open_wait(keel_tests::ms(1000)).probes(1)
}

fn error_kind<T: std::fmt::Debug>(result: Result<T, Error>) -> ErrorKind {
    result.unwrap_err().kind()
}
