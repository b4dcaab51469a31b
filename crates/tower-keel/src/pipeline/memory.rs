//! Divides a preset's memory bound of 64 MiB between its origins and its routes.
//!
//! Each state is counted at the size to which traffic can grow it. The remaining 24 MiB cover the
//! tables of fixed capacity: quotas, recent redirects, endpoints and metric handles.

use super::state::RouteState;
use super::{OriginState, ResolvedSettings};
use crate::breaker::{BreakerSettings, Window};
use crate::key::MAX_KEY_LENGTH;
use crate::registry::{DEFAULT_MAX_KEYS, Entry};

/// For all origins, each with its overflow route.
const MAX_ORIGIN_BYTES: usize = 24 << 20;
/// For the routes of all origins.
const MAX_ROUTE_BYTES: usize = 16 << 20;

/// An origin's registry slot, tenant counters, retry balance, empty queue and four copies of its key.
const ORIGIN_HEAP_BYTES: usize = 2048 + 4 * MAX_KEY_LENGTH;
/// An origin's rate limit and call counter for one route rule.
const ROUTE_RULE_BYTES: usize = 256;
/// A route's empty queue, its unreported breaker transitions and its reference counts.
const ROUTE_HEAP_BYTES: usize = 640;
/// The 512 latencies from which a route's `hedge_percentile` is computed.
const LATENCY_SAMPLE_BYTES: usize = 512 * 16;
/// One failed call of a count window, or one second of a time window.
const WINDOW_BUCKET_BYTES: usize = 32;
/// A longer window is counted at this size, or a preset would hold only a few origins and routes.
const MAX_WINDOW_BUCKETS: u64 = 1024;

/// The most origins that have a state. A `max_keys` above the default raises the memory bound.
pub(super) fn get_max_origins(settings: &ResolvedSettings) -> u32 {
    let max_keys = get_max_keys(settings);
    if max_keys > DEFAULT_MAX_KEYS {
        return max_keys;
    }
    let origin_bytes = size_of::<Entry<OriginState>>()
        + ORIGIN_HEAP_BYTES
        + ROUTE_RULE_BYTES * settings.route_rules.len()
        + get_window_bytes(&settings.breaker)
        + get_route_state_bytes(settings, &settings.breaker);
    (MAX_ORIGIN_BYTES / origin_bytes).clamp(1, max_keys as usize) as u32
}

/// The limit on the bytes of all routes.
pub(super) fn get_max_route_bytes(settings: &ResolvedSettings) -> usize {
    MAX_ROUTE_BYTES.saturating_mul(get_max_keys(settings).div_ceil(DEFAULT_MAX_KEYS) as usize)
}

/// The most bytes that one route retains. `breaker` holds the settings of its origin.
pub(super) fn get_route_state_bytes(
    settings: &ResolvedSettings,
    breaker: &BreakerSettings,
) -> usize {
    let mut bytes = size_of::<RouteState>() + ROUTE_HEAP_BYTES;
    if !settings.is_server && breaker.per_route == Some(true) {
        bytes += get_window_bytes(breaker);
    }
    if settings.retry.hedge_percentile.is_some() {
        bytes += LATENCY_SAMPLE_BYTES;
    }
    bytes
}

fn get_max_keys(settings: &ResolvedSettings) -> u32 {
    settings.breaker.max_keys.min(settings.budget.max_keys).min(settings.bulkhead.max_keys)
}

fn get_window_bytes(breaker: &BreakerSettings) -> usize {
    let length = match breaker.window {
        Window::Calls(call_count) => u64::from(call_count),
        Window::Time(duration) => duration.as_secs(),
    };
    // A bucket is added before the oldest is removed, and the ring buffer grows by doubling.
    (length + 1).next_power_of_two().min(MAX_WINDOW_BUCKETS) as usize * WINDOW_BUCKET_BYTES
}
