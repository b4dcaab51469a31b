//! The redirects that a preset follows in one call.

use http::{Request, Response};
use tower_http::follow_redirect::RequestUri;

use super::CallOptions;
use super::redirect::Redirect;
use super::rules::Shared;
use crate::context::{Deadline, Link};
use crate::error::Error;
use crate::http::replay::{Keep, Replayable};

/// Which redirects a preset follows.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RedirectPolicy {
    /// The maximum number of redirects to follow in one call.
    pub(crate) max_hops: u32,
    /// Whether to stop before another origin, because the inner client adds credentials to every
    /// request.
    pub(crate) is_same_origin_only: bool,
}

/// A request extension that marks each hop of a [`RedirectChain`].
#[derive(Clone, Copy, Debug)]
pub(super) struct FollowedByPreset;

/// The latest request of a redirect chain, as it was before any attempt changed it.
pub(super) struct RedirectChain<SavedBody> {
    /// The caller's context, from which each hop starts.
    pub(super) link: Link,
    head: Request<()>,
    /// `None` once a redirect has dropped the body.
    body: Option<SavedBody>,
    hop_count: u32,
    policy: RedirectPolicy,
}

impl<SavedBody> RedirectChain<SavedBody> {
    /// `None` if `policy` follows no redirects.
    #[inline]
    pub(super) fn start<B: Replayable<Saved = SavedBody>>(
        request: &mut Request<B>,
        policy: RedirectPolicy,
        rules: &Shared,
        link: Link,
    ) -> Option<Box<Self>> {
        if policy.max_hops == 0 {
            return None;
        }
        rules.attach_hop_scope(request);
        request.extensions_mut().insert(FollowedByPreset);
        let mut head = super::saved::copy_head(request);
        *head.headers_mut() = request.headers().clone();
        let body =
            request.body_mut().save(&Keep { budget: Some(&rules.budget), watch_empty: false });
        Some(Box::new(Self { link, head, body: Some(body), hop_count: 0, policy }))
    }

    pub(super) fn has_redirected(&self) -> bool {
        self.hop_count > 0
    }

    /// The request that follows `response`, or `None` if that is the call's result. `deadline` is
    /// that of the hop that has just ended.
    pub(super) fn advance<B: Replayable<Saved = SavedBody>, R>(
        &mut self,
        response: &Response<R>,
        rules: &Shared,
        deadline: Deadline,
    ) -> Option<Request<B>> {
        let redirect = rules.resolve_redirect(&self.head, response)?;
        let is_allowed = self.hop_count < self.policy.max_hops
            && !(self.policy.is_same_origin_only && redirect.scope.has_left_origin);
        let body = if is_allowed { self.create_body(&redirect) } else { None };
        let Some(body) = body else {
            // An outer follower may still take it.
            rules.redirects.record(redirect);
            return None;
        };
        if !redirect.keeps_body {
            self.body = None;
        }
        self.hop_count += 1;
        redirect.apply(&mut self.head);
        if let Some(remaining) = deadline.remaining() {
            let options = self.head.extensions_mut().get_or_insert_default::<CallOptions>();
            *options = options.deadline(remaining);
        }
        Some(self.head.clone().map(|()| body))
    }

    /// Gives the final response its URI, and an error after a redirect its "may have run".
    pub(super) fn annotate_result<R>(&self, result: &mut Result<Response<R>, Error>) {
        match result {
            _ if !self.has_redirected() => {}
            Ok(response) => {
                response.extensions_mut().insert(RequestUri(self.head.uri().clone()));
            }
            Err(error) => error.mark_may_have_run(),
        }
    }

    fn create_body<B: Replayable<Saved = SavedBody>>(&self, redirect: &Redirect) -> Option<B> {
        match &self.body {
            Some(saved) if redirect.keeps_body => B::replay(saved, false),
            _ => B::create_empty(),
        }
    }
}
