//! The atomic behind shared state, replaced by loom's for model checking.

#[cfg(not(keel_loom))]
pub use std::sync::atomic::AtomicU64;

#[cfg(keel_loom)]
pub use model::AtomicU64;

#[cfg(keel_loom)]
mod model {
    use std::ops::Deref;
    use std::sync::atomic::Ordering;

    /// loom knows `try_update` only by its older name.
    #[derive(Debug)]
    pub struct AtomicU64(loom::sync::atomic::AtomicU64);

    impl AtomicU64 {
        pub fn new(value: u64) -> Self {
            Self(loom::sync::atomic::AtomicU64::new(value))
        }

        pub fn try_update(
            &self,
            set: Ordering,
            fetch: Ordering,
            change: impl FnMut(u64) -> Option<u64>,
        ) -> Result<u64, u64> {
            self.0.fetch_update(set, fetch, change)
        }
    }

    impl Deref for AtomicU64 {
        type Target = loom::sync::atomic::AtomicU64;

        fn deref(&self) -> &Self::Target {
            &self.0
        }
    }
}
