//! Detects the redirects that a follower beneath our layers takes within one attempt.
//!
//! A write that received a redirect may have run, regardless of the next request's outcome. And an
//! idempotency key is only known to be honoured by the origin that the write was sent to.

use std::sync::Arc;

use crate::Error;
use http::{Request, Response};
use hyper_util::client::legacy::connect::CaptureConnection;
use parking_lot::Mutex;
use tower_http::follow_redirect::RequestUri;

use super::connection_watch::watch_connection;

/// How far redirects took a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RedirectScope {
    SameOrigin,
    CrossOrigin,
}

/// Records whether one attempt at a write was redirected beneath the layers. A retry layer puts it
/// in the request's extensions when that could make a retry unsafe.
///
/// tower-http's `FollowRedirect` and our reqwest client are detected without help. Code of your own
/// that follows redirects should call [`redirected`](Self::redirected).
#[derive(Clone, Debug, Default)]
pub struct Hops(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    /// Of the redirects that are known to have happened.
    observed: Option<RedirectScope>,
    /// Of those that may have happened unobserved.
    assumed: Option<RedirectScope>,
    is_watched: bool,
    /// Our reqwest client, which records its redirects, sent the request.
    #[cfg(feature = "reqwest")]
    is_reqwest_watched: bool,
}

impl Hops {
    pub(super) fn attach<B>(request: &mut Request<B>) -> Self {
        // An outer layer may already be tracking this attempt.
        let hops = request.extensions().get::<Self>().cloned().unwrap_or_default();
        let connection = watch_connection(request);
        request.extensions_mut().insert(ResendDetector { hops: hops.clone(), connection });
        request.extensions_mut().insert(hops.clone());
        hops
    }

    /// Records that a redirect is being followed, and whether the write goes to another origin.
    pub fn redirected(&self, to_another_origin: bool) {
        let mut state = self.0.lock();
        state.observed = state.observed.max(Some(RedirectScope::new(to_another_origin)));
    }

    /// Promises that any redirect will be recorded, or that none is followed. A result of reqwest
    /// or of `FollowRedirect` is otherwise assumed to have come through another origin.
    pub fn watched(&self) {
        self.0.lock().is_watched = true;
    }

    /// Records that a client may be following redirects unobserved: to any origin if
    /// `is_out_of_sight`, and otherwise only within the request's own.
    pub fn out_of_sight(&self, is_out_of_sight: bool) {
        self.0.lock().assumed = Some(RedirectScope::new(is_out_of_sight));
    }

    /// The same as [`watched`](Self::watched), but does not cover the layers above the client.
    #[cfg(feature = "reqwest")]
    pub(super) fn mark_reqwest_watched(&self) {
        self.0.lock().is_reqwest_watched = true;
    }

    pub(super) fn has_observed_redirect(&self) -> bool {
        self.0.lock().observed.is_some()
    }

    /// The widest scope, observed or assumed.
    pub(super) fn get_scope(&self) -> Option<RedirectScope> {
        let state = self.0.lock();
        state.observed.max(state.assumed)
    }

    /// A reqwest error does not say whether redirects came before it.
    pub(super) fn check_error(&self, _error: &Error) {
        #[cfg(feature = "reqwest")]
        if _error.find::<reqwest::Error>().is_some() && !self.0.lock().is_reqwest_watched {
            self.assume_cross_origin();
        }
    }

    /// `FollowRedirect`, which reqwest also uses, puts the last URI in every response. That URI
    /// proves nothing, since a chain may pass through another origin and return.
    pub(super) fn check_response<R>(&self, response: &Response<R>) {
        if response.extensions().get::<RequestUri>().is_some() {
            self.assume_cross_origin();
        }
    }

    fn assume_cross_origin(&self) {
        let mut state = self.0.lock();
        if !state.is_watched {
            state.assumed = Some(RedirectScope::CrossOrigin);
        }
    }
}

impl RedirectScope {
    fn new(is_cross_origin: bool) -> Self {
        if is_cross_origin { Self::CrossOrigin } else { Self::SameOrigin }
    }
}

/// A request extension that records a redirect if it is cloned after the request got a connection.
/// That is the only trace of `FollowRedirect` when its next hop fails or times out.
pub(super) struct ResendDetector {
    hops: Hops,
    pub(super) connection: Option<CaptureConnection>,
}

impl Clone for ResendDetector {
    fn clone(&self) -> Self {
        if self.connection.as_ref().is_some_and(|capture| capture.connection_metadata().is_some()) {
            self.hops.redirected(true);
        }
        Self { hops: self.hops.clone(), connection: self.connection.clone() }
    }
}
