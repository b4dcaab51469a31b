//! Rules for plain calls, and for splitting a layer's state by key.
//!
//! A protocol has rules of its own by implementing [`RetryRules`](crate::retry::RetryRules),
//! [`GateRules`](crate::gate::GateRules) and [`TimeoutRules`](crate::timeout::TimeoutRules).

use std::error::Error as StdError;
use std::fmt;
use std::marker::PhantomData;

use crate::error::Error;
pub use crate::key::{Key, Partition, Unpartitioned};

/// The rules of a plain call: it ends when its future does, and says nothing of its own limits.
#[derive(Clone, Copy, Debug, Default)]
pub struct Plain;

/// A predicate on a `T`. Any `Fn(&T) -> bool` implements it.
pub trait Predicate<T> {
    /// Evaluates the predicate on `subject`.
    fn test(&self, subject: &T) -> bool;

    /// Whether the predicate is defined for `subject`.
    fn applies_to(&self, _subject: &T) -> bool {
        true
    }
}

impl<T, F: Fn(&T) -> bool> Predicate<T> for F {
    fn test(&self, subject: &T) -> bool {
        self(subject)
    }
}

/// A [`Predicate`] that is always true.
#[derive(Clone, Copy, Debug, Default)]
pub struct Always;

impl<T> Predicate<T> for Always {
    fn test(&self, _: &T) -> bool {
        true
    }
}

/// A [`Predicate`] that is always false.
#[derive(Clone, Copy, Debug, Default)]
pub struct Never;

impl<T> Predicate<T> for Never {
    fn test(&self, _: &T) -> bool {
        false
    }
}

/// A [`Predicate`] on an [`Error`] that applies `F` to its cause of type `E`, and is false if it
/// has none.
pub struct OnCause<E, F>(F, PhantomData<fn(&E)>);

impl<E, F> OnCause<E, F> {
    pub(crate) fn new(test: F) -> Self {
        Self(test, PhantomData)
    }
}

impl<E: StdError + 'static, F: Fn(&E) -> bool> Predicate<Error> for OnCause<E, F> {
    fn test(&self, error: &Error) -> bool {
        find_cause(error).is_some_and(&self.0)
    }

    fn applies_to(&self, error: &Error) -> bool {
        find_cause::<E>(error).is_some()
    }
}

fn find_cause<E: StdError + 'static>(error: &Error) -> Option<&E> {
    error.find().or_else(|| (error as &dyn StdError).downcast_ref())
}

impl<E, F: Clone> Clone for OnCause<E, F> {
    fn clone(&self) -> Self {
        Self::new(self.0.clone())
    }
}

impl<E, F> fmt::Debug for OnCause<E, F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "OnCause<{}>", std::any::type_name::<E>())
    }
}

/// The names behind each layer's `http`, `grpc` and `server` constructors.
///
/// The HTTP module gives each name one implementation of [`Is`](named::Is), from which the layer's
/// type is inferred.
pub mod named {
    /// Says which rules a name stands for.
    pub trait Is<Rules> {
        /// Those rules, on their defaults.
        fn rules() -> Rules;
    }

    /// The name of an HTTP client's rules.
    #[derive(Debug)]
    pub enum Http {}

    /// The name of a gRPC client's rules.
    #[derive(Debug)]
    pub enum Grpc {}

    /// The name of a server's rules.
    #[derive(Debug)]
    pub enum Server {}
}
