//! The thread-local generator behind every random decision, and the hashers that it seeds.

use std::cell::RefCell;
use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};

use foldhash::{SharedSeed, fast::FoldHasher};
use rand::rngs::StdRng;
use rand::{Rng, RngExt, SeedableRng, TryRng};

thread_local! {
    static GENERATOR: RefCell<StdRng> = RefCell::new(rand::make_rng());
}

/// Seeds this thread's generator, so that a test or a simulation is repeatable.
///
/// The generator supplies jitter, endpoint selection, and the keys of hashers that affect decisions.
/// Call this before building any layer, and run on a current-thread runtime with a paused clock.
/// The sequence for a seed may change between releases.
///
/// By default the operating system supplies the seed. Keep that in production, where processes that
/// share a seed would retry simultaneously. Idempotency keys and lease tokens ignore `seed`.
///
/// ```
/// tower_keel::seed_thread_rng(7);
/// ```
pub fn seed_thread_rng(seed: u64) {
    GENERATOR.set(StdRng::seed_from_u64(seed));
}

/// A handle to the current thread's generator.
#[derive(Debug)]
pub(crate) struct ThreadRng;

impl TryRng for ThreadRng {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(GENERATOR.with_borrow_mut(Rng::next_u32))
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(GENERATOR.with_borrow_mut(Rng::next_u64))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        GENERATOR.with_borrow_mut(|generator| generator.try_fill_bytes(bytes))
    }
}

/// foldhash, which is hashbrown's default, with both of its seeds from [`ThreadRng`].
pub(crate) struct FastHasher {
    seed: u64,
    shared_seed: SharedSeed,
}

impl FastHasher {
    pub(crate) fn new() -> Self {
        Self { seed: ThreadRng.random(), shared_seed: SharedSeed::from_u64(ThreadRng.random()) }
    }

    #[inline]
    pub(crate) fn hash_one(&self, value: impl Hash) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared_seed);
        value.hash(&mut hasher);
        hasher.finish()
    }
}

impl Default for FastHasher {
    fn default() -> Self {
        Self::new()
    }
}

/// SipHash with a secret prefix from [`ThreadRng`], for hashes that must resist collisions.
pub(crate) struct KeyedHasher {
    key: u128,
}

impl KeyedHasher {
    pub(crate) fn new() -> Self {
        Self { key: ThreadRng.random() }
    }

    pub(crate) fn hash_one(&self, value: impl Hash) -> u64 {
        let mut hasher = DefaultHasher::new();
        (self.key, value).hash(&mut hasher);
        hasher.finish()
    }
}

opaque_debug!(FastHasher, KeyedHasher);
