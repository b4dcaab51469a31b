//! Which breaker, budget and bulkhead a request belongs to.

use crate::rules::{Key, Partition};
use http::{Request, Uri};

use super::redirect::HopScope;
use crate::http::labels::{Head, Rule};

/// Splits a layer's state by where requests go. Pass it to `per_key`.
#[derive(Clone)]
pub struct Destination(By);

#[derive(Clone)]
enum By {
    Nothing,
    Origin,
    Key(Rule<String>),
}

opaque_debug!(Destination);

impl Destination {
    /// By origin: scheme, host and port, with the host in lower case and a default port left out.
    /// Requests with no such origin share one state.
    pub fn origin() -> Self {
        Self(By::Origin)
    }

    /// One state for all requests, as on a tonic channel.
    pub fn single() -> Self {
        Self(By::Nothing)
    }

    /// By a key of your own, which shows in snapshots but never in logs or metrics.
    pub fn by(key: impl Fn(Head<'_>) -> String + Send + Sync + 'static) -> Self {
        Self(By::Key(Rule::new(key)))
    }
}

impl<B> Partition<Request<B>> for Destination {
    fn has_keys(&self) -> bool {
        self.is_keyed()
    }

    #[inline]
    fn key<'r>(&self, request: &'r Request<B>) -> Option<Key<'r>> {
        self.get_key(request)
    }
}

impl Destination {
    #[inline]
    pub(super) fn is_keyed(&self) -> bool {
        !matches!(self.0, By::Nothing)
    }

    #[inline]
    pub(super) fn get_key<'r, B>(&self, request: &'r Request<B>) -> Option<Key<'r>> {
        match &self.0 {
            By::Nothing => None,
            By::Origin => origin(request.uri()),
            By::Key(key_of) => Some(Key::new(key_of.apply(request))),
        }
    }
}

/// The origin of a redirect hop that has left the preset's one destination.
#[inline]
pub(super) fn get_foreign_origin<B>(request: &Request<B>) -> Option<Key<'_>> {
    let scope = HopScope::of(request.extensions())?;
    if scope.has_left_origin && scope.bypasses_endpoints { origin(request.uri()) } else { None }
}

/// A URL with another scheme will fail, and must not count against the host's real origin.
#[inline]
pub(super) fn origin(uri: &Uri) -> Option<Key<'_>> {
    let secure = match uri.scheme_str()? {
        "https" => true,
        "http" => false,
        _ => return None,
    };
    Some(Key::origin(secure, uri.authority()?.as_str()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn origin_key_is_normalized() {
        let key = |uri: &str| origin(&uri.parse().unwrap()).map(|key| key.to_string());
        for uri in ["https://a.test", "HTTPS://A.Test:443/x?y", "https://user:secret@a.test/"] {
            assert_eq!(key(uri).as_deref(), Some("https://a.test"), "{uri}");
        }
        assert_eq!(key("http://a.test:443").as_deref(), Some("http://a.test:443"));
        assert_eq!(key("http://[::1]:8080").as_deref(), Some("http://[::1]:8080"));
        assert_eq!(key("ws://a.test"), None);
        assert_eq!(Key::new("https://A.test:443/").to_string(), "https://a.test");
        assert_eq!(key("/pay.Payments/Get"), None);
    }
}
