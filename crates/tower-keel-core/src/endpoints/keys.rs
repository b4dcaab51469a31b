//! Binds each recent idempotency key to the endpoint where it may have run.

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use twox_hash::XxHash3_64;

/// The number of keys in each of a table's two generations.
const GENERATION_CAPACITY: usize = 50_000;

/// Maps key hashes to address hashes.
#[derive(Debug, Default)]
pub struct KeyBindings {
    /// Never evicted. The number of leases bounds its size.
    in_flight: HashMap<u64, InFlightBinding>,
    /// Separate from `succeeded`, so that successes do not evict the keys that callers will repeat.
    unresolved: GenerationalTable,
    succeeded: GenerationalTable,
}

/// What one attempt did with its key.
#[derive(Clone, Copy, Debug)]
pub enum KeyOutcome {
    Unsent,
    MayHaveRun,
    Succeeded,
}

#[derive(Debug)]
struct InFlightBinding {
    address_hash: u64,
    lease_count: u32,
}

#[derive(Debug, Default)]
struct GenerationalTable {
    current: HashMap<u64, u64>,
    previous: HashMap<u64, u64>,
}

/// XXH3, which is the same in every process and every build. Enclosing quotes are ignored.
pub fn hash_key(key: &[u8]) -> u64 {
    let unquoted = key.strip_prefix(b"\"").and_then(|key| key.strip_suffix(b"\""));
    XxHash3_64::oneshot(unquoted.unwrap_or(key))
}

impl KeyBindings {
    /// Returns the address hash of the endpoint where the key is in flight or may have run.
    pub fn get_address_hash(&self, key_hash: u64) -> Option<u64> {
        let in_flight = self.in_flight.get(&key_hash).map(|binding| binding.address_hash);
        in_flight.or_else(|| self.get_completed(key_hash))
    }

    /// Whether the key may have run in an attempt other than the one that the caller holds.
    pub fn has_other_attempt(&self, key_hash: u64) -> bool {
        self.in_flight.get(&key_hash).is_some_and(|binding| binding.lease_count > 1)
            || self.get_completed(key_hash).is_some()
    }

    /// Binds the key before an attempt is sent. Each call needs one `release_key`.
    pub fn bind_key(&mut self, key_hash: u64, address_hash: u64) {
        let unbound = InFlightBinding { address_hash, lease_count: 0 };
        self.in_flight.entry(key_hash).or_insert(unbound).lease_count += 1;
    }

    /// Ends one attempt. The key stays bound unless all of its attempts were unsent.
    pub fn release_key(&mut self, key_hash: u64, outcome: KeyOutcome) {
        let Entry::Occupied(mut entry) = self.in_flight.entry(key_hash) else { return };
        let binding = entry.get_mut();
        match outcome {
            KeyOutcome::Unsent => {}
            KeyOutcome::MayHaveRun => self.unresolved.insert(key_hash, binding.address_hash),
            KeyOutcome::Succeeded => self.succeeded.insert(key_hash, binding.address_hash),
        }
        binding.lease_count -= 1;
        if binding.lease_count == 0 {
            entry.remove();
        }
    }

    fn get_completed(&self, key_hash: u64) -> Option<u64> {
        self.unresolved.get(key_hash).or_else(|| self.succeeded.get(key_hash))
    }
}

impl GenerationalTable {
    fn get(&self, key_hash: u64) -> Option<u64> {
        self.current.get(&key_hash).or_else(|| self.previous.get(&key_hash)).copied()
    }

    fn insert(&mut self, key_hash: u64, address_hash: u64) {
        if self.current.len() == GENERATION_CAPACITY {
            self.previous = std::mem::take(&mut self.current);
        }
        self.current.insert(key_hash, address_hash);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unsent_attempt_keeps_other_attempts_binding() {
        let mut bindings = KeyBindings::default();
        bindings.bind_key(1, 7);
        assert!(!bindings.has_other_attempt(1));
        bindings.bind_key(1, 7);
        assert!(bindings.has_other_attempt(1));
        bindings.release_key(1, KeyOutcome::Unsent);
        assert_eq!(bindings.get_address_hash(1), Some(7));
        bindings.release_key(1, KeyOutcome::Unsent);
        assert_eq!(bindings.get_address_hash(1), None);
    }

    #[test]
    fn successes_evict_only_successes() {
        let mut bindings = KeyBindings::default();
        bindings.bind_key(0, 7);
        bindings.bind_key(1, 7);
        bindings.release_key(1, KeyOutcome::MayHaveRun);
        for key_hash in 2..3 * GENERATION_CAPACITY as u64 {
            bindings.bind_key(key_hash, 7);
            bindings.release_key(key_hash, KeyOutcome::Succeeded);
        }
        assert_eq!([0, 1, 2].map(|key| bindings.get_address_hash(key)), [Some(7), Some(7), None]);
    }
}
