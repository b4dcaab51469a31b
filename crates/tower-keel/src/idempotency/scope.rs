//! Identifies the caller of a request.

use std::fmt;
use std::sync::Arc;

use http::request::Parts;
use tower_keel_store::ScopeId;

type IdentifyFn = dyn Fn(&Parts) -> Option<ScopeId> + Send + Sync;

/// Identifies the caller of a request, so that each caller has its own key namespace.
///
/// A scope is a stable identity, such as an account number. A token that may be refreshed between
/// attempts is not one, so authenticate outside the layer and scope by the result. A keyed request
/// whose identity is missing or empty is rejected. Stores see only a hash of the identity.
#[derive(Clone)]
pub struct Scope(Option<Arc<IdentifyFn>>);

impl Scope {
    /// The caller is the request extension of type `T`, which authentication has inserted.
    ///
    /// The identity is what `T` displays, so that must differ between callers and stay the same
    /// between releases. Use [`from_fn`](Self::from_fn) for a type that abbreviates or hides itself.
    pub fn extension<T: fmt::Display + Send + Sync + 'static>() -> Self {
        Self::from_fn(|request| request.extensions.get::<T>().map(T::to_string))
    }

    /// The caller is whatever `identify` returns.
    pub fn from_fn<I: AsRef<[u8]>>(
        identify: impl Fn(&Parts) -> Option<I> + Send + Sync + 'static,
    ) -> Self {
        Self(Some(Arc::new(move |request| {
            let identity = identify(request).filter(|identity| !identity.as_ref().is_empty())?;
            Some(ScopeId::from_identity(identity.as_ref()))
        })))
    }

    /// All callers share one set of keys, and no quota for each caller applies.
    ///
    /// Anyone who repeats a request with its key gets the stored response.
    pub fn single_tenant() -> Self {
        Self(None)
    }

    /// `Ok(None)` is the single tenant.
    pub(crate) fn identify(&self, request: &Parts) -> Result<Option<ScopeId>, UnknownCaller> {
        self.0.as_ref().map(|identify| identify(request).ok_or(UnknownCaller)).transpose()
    }
}

impl fmt::Debug for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("single_tenant", &self.0.is_none()).finish()
    }
}

pub(crate) struct UnknownCaller;
