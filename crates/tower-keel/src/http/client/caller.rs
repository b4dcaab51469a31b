//! The pacing rules: which quota a request uses, and whether its response reports it exhausted.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use crate::Error;
use crate::context::Link;
use crate::gate::{Ending, GateRules, Permit};
use crate::pacing::Pacer;
use crate::route::Route;
use http::{Request, Response};

use super::destination::origin;
use super::rules::Shared;
use super::{ClientRules, Protocol};
use crate::http::verdict::{Answer, ClassifyContext};

/// Headers that commonly carry credentials.
const CREDENTIAL_HEADER_NAMES: [&str; 8] = [
    "authorization",
    "proxy-authorization",
    "cookie",
    "api-key",
    "apikey",
    "x-api-key",
    "x-auth-token",
    "x-goog-api-key",
];

/// The rules of a client's [`PacingLayer`](crate::pacing::PacingLayer), made by
/// [`ClientRules::for_pacing`]. Calls share a rate limit if they have the same origin, route and
/// credentials. Only a keyed hash of the credentials is kept.
pub struct PacingRules<P>(ClientRules<P>);

/// A call under [`PacingRules`].
pub struct PacedCall {
    permit: Permit<Pacer>,
    /// Kept only if the user has set a classifier with `judge`.
    rules: Option<Arc<Shared>>,
}

opaque_debug!(PacingRules<P>, PacedCall);

impl<P> ClientRules<P> {
    /// The same rules, for a pacing layer.
    pub fn for_pacing(&self) -> PacingRules<P> {
        PacingRules(self.clone())
    }
}

impl<P> Clone for PacingRules<P> {
    fn clone(&self) -> Self {
        self.0.for_pacing()
    }
}

impl<P: Protocol, B, R> GateRules<Pacer, Request<B>, Response<R>> for PacingRules<P> {
    type Call = PacedCall;
    type Response = Response<R>;

    fn route<'r>(&self, request: &'r Request<B>) -> Route<'r> {
        self.0.shared.route(request)
    }

    fn tenant(&self, request: &Request<B>) -> Option<String> {
        Some(hash_quota_owner(request))
    }

    #[inline]
    fn begin(&self, _: &mut Request<B>, permit: Permit<Pacer>) -> PacedCall {
        PacedCall { permit, rules: self.0.shared.has_judges().then(|| self.0.shared.clone()) }
    }

    #[inline]
    fn respond(mut call: PacedCall, response: Response<R>, _: &Link) -> Response<R> {
        let answer = Answer::of(&response, P::WIRE);
        let classify_context = ClassifyContext::plain(P::WIRE);
        let verdict = match &call.rules {
            Some(rules) => rules.verdict(&answer, classify_context),
            None => answer.verdict(classify_context, |_| false),
        };
        call.permit.judge(Ending::Answered(verdict), None);
        response
    }

    fn fail(mut call: PacedCall, _: &Error, _: &Link) {
        call.permit.judge(Ending::Excused, None);
    }
}

/// Identifies the origin and the credentials of `request`, and reveals neither.
pub(super) fn hash_quota_owner<B>(request: &Request<B>) -> String {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    // A signature, which differs in every request, comes after the signer's name and a comma.
    let credentials = CREDENTIAL_HEADER_NAMES
        .map(|name| request.headers().get(name)?.as_bytes().split(|&byte| byte == b',').next());
    let origin = origin(request.uri()).map(|origin| origin.to_string());
    HASHER.hash_one((origin, credentials)).to_string()
}
