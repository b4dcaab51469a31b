//! The primitives behind shared state, swapped for loom's when model checking.

#[cfg(not(keel_loom))]
pub(crate) use parking_lot::Mutex;
pub(crate) use tower_keel_core::sync::AtomicU64;

#[cfg(keel_loom)]
pub(crate) use model::Mutex;

#[cfg(keel_loom)]
mod model {
    #[derive(Debug)]
    pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

    impl<T> Mutex<T> {
        pub(crate) fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub(crate) fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }
}
