//! Admission to a bounded capacity that several scopes share.

/// The last `1 / RESERVE_DIVISOR` of the capacity is a reserve.
const RESERVE_DIVISOR: usize = 4;
/// A scope may use the reserve while it holds at most `1 / SHARE_DIVISOR` of the free capacity, so
/// each large scope leaves most of the reserve to later ones.
const SHARE_DIVISOR: usize = 4;

/// Whether a scope that holds `scope_usage` of `total_usage` may add `requested` within `capacity`.
/// `scope_usage` is `None` for a single tenant.
pub fn has_capacity(
    capacity: usize,
    total_usage: usize,
    scope_usage: Option<usize>,
    requested: usize,
) -> bool {
    let Some(free) = capacity.checked_sub(total_usage + requested) else { return false };
    free >= capacity / RESERVE_DIVISOR
        || scope_usage.is_none_or(|usage| usage <= free / SHARE_DIVISOR)
}
