//! A request's route, priority and tenant.

use std::sync::Arc;

use crate::Priority;
use crate::route::Route;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri};

/// Carries a call's priority to the next service.
pub(crate) const PRIORITY: HeaderName = HeaderName::from_static("call-priority");

/// A request without its body.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Head<'a> {
    /// Its method.
    pub method: &'a Method,
    /// Its URI.
    pub uri: &'a Uri,
    /// Its headers.
    pub headers: &'a HeaderMap,
    /// Its extensions.
    pub extensions: &'a Extensions,
}

impl<'a> Head<'a> {
    pub(crate) fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }

    /// A header's value, if it is present and is text.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.headers.get(name)?.to_str().ok()
    }
}

/// A user-supplied function of a request's head.
pub(crate) struct Rule<T>(Arc<dyn Fn(Head<'_>) -> T + Send + Sync>);

opaque_debug!(Rule<T>);

impl<T> Clone for Rule<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Rule<T> {
    pub(crate) fn new(rule: impl Fn(Head<'_>) -> T + Send + Sync + 'static) -> Self {
        Self(Arc::new(rule))
    }

    pub(crate) fn apply<B>(&self, request: &Request<B>) -> T {
        self.0(Head::of(request))
    }
}

/// The user's name for the route, or else the router's `pattern`, or else the request's path.
#[inline]
pub(crate) fn route<'r, B>(
    request: &'r Request<B>,
    route_namer: Option<&Rule<Option<String>>>,
    pattern: Option<&'r str>,
) -> Route<'r> {
    let method = request.method().as_str();
    match (route_namer.and_then(|route_namer| route_namer.apply(request)), pattern) {
        (Some(name), _) => Route::Named { method: "", name: name.into() },
        // A catch-all pattern does not identify a route.
        (_, Some(name)) if !name.contains("{*") => Route::Named { method, name: name.into() },
        _ => path(request),
    }
}

#[inline]
pub(crate) fn path<B>(request: &Request<B>) -> Route<'_> {
    Route::Path { method: request.method().as_str(), path: request.uri().path() }
}

#[inline]
pub(crate) fn matched_pattern<B>(_request: &Request<B>) -> Option<&str> {
    #[cfg(feature = "axum")]
    return _request.extensions().get().map(axum::extract::MatchedPath::as_str);
    #[cfg(not(feature = "axum"))]
    None
}

pub(crate) fn read_priority(value: &HeaderValue) -> Option<Priority> {
    let text = value.to_str().ok()?.trim();
    [Priority::Sheddable, Priority::Normal, Priority::Critical]
        .into_iter()
        .find(|priority| text.eq_ignore_ascii_case(priority.as_str()))
}
