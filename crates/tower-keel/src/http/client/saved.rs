//! A request that is kept in order to be sent again, and the rules of doing so.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::Error;
use crate::context::record_retries_exhausted;
use crate::problem::FAILURE_KIND;
use crate::retry::{Assessment, Attempt, Resend, RetryRules, RetryTerms};
use crate::route::Route;
use crate::verdict::Verdict;
use http::{Method, Request, Response};

use super::cause::{Fault, is_unsent};
use super::follow::FollowedByPreset;
use super::header_copy::HeaderCopy;
use super::hops::{Hops, RedirectScope};
use super::prepare::TokenRenewed;
use super::redirect::HopScope;
use super::{Attempts, CallOptions, ClientRules, Protocol};
use crate::http::replay::{Keep, Replayable, Upload};
use crate::http::verdict::{Answer, ClassifyContext};
use crate::http::{Wire, headers};

/// The head and body of a request, as they were before the first attempt.
pub struct SavedRequest<Body> {
    /// Without its headers.
    head: Request<()>,
    headers: HeaderCopy,
    body: Body,
    classify_context: ClassifyContext,
    /// Of the latest attempt, unless two overlap.
    upload: Option<Upload>,
    /// Of the latest attempt, if a redirect would matter.
    hops: Option<Hops>,
    has_renewed_token: AtomicBool,
}

opaque_debug!(SavedRequest<Body>);

impl<Body> SavedRequest<Body> {
    #[inline]
    fn get_hop_scope(&self) -> Option<&HopScope> {
        HopScope::of(self.head.extensions())
    }

    #[inline]
    pub(super) fn follows_write(&self) -> bool {
        self.get_hop_scope().is_some_and(|scope| scope.follows_write)
    }

    #[inline]
    pub(super) fn has_key(&self) -> bool {
        self.classify_context.has_key
    }

    pub(super) fn is_repeatable(&self) -> bool {
        let has_left_origin = self.get_hop_scope().is_some_and(|scope| scope.has_left_origin)
            || self.get_redirect_scope() == Some(RedirectScope::CrossOrigin);
        is_repeatable(&self.head, !has_left_origin)
    }

    pub(super) fn is_unsent(&self, error: &Error) -> bool {
        is_unsent(error, self.upload.as_ref())
    }

    #[inline]
    pub(super) fn get_terms(&self) -> RetryTerms {
        let options = CallOptions::of(self.head.extensions());
        let is_read =
            (options.is_read || self.head.method().is_safe()) && options.repeatable != Some(false);
        RetryTerms {
            is_read,
            is_bound_to_endpoint: options.keyed && !is_read,
            attempts: options.attempts,
            ride_out: options.ride_out,
        }
    }

    /// After a redirect, a response is to another request than the one that would be repeated.
    #[inline]
    fn restrict_advice(&self, verdict: Verdict) -> Verdict {
        let mut advice = verdict.advice();
        advice.not_run = advice.not_run && self.get_redirect_scope().is_none();
        verdict.advised(advice)
    }

    /// How far a follower beneath may have taken the latest attempt.
    #[inline]
    fn get_redirect_scope(&self) -> Option<RedirectScope> {
        self.hops.as_ref()?.get_scope()
    }
}

impl<P: Protocol, B: Replayable, R> RetryRules<Request<B>, Response<R>> for ClientRules<P> {
    type Saved = SavedRequest<B::Saved>;

    #[inline]
    fn save(&self, request: &mut Request<B>) -> Self::Saved {
        self.save_request(request)
    }

    fn replay(&self, saved: &mut Self::Saved, resend: Resend) -> Option<Request<B>> {
        self.replay_request(saved, resend)
    }

    fn is_repeatable(&self, saved: &Self::Saved) -> bool {
        saved.is_repeatable()
    }

    #[inline]
    fn may_have_run_before(&self, saved: &Self::Saved) -> bool {
        saved.follows_write()
    }

    #[inline]
    fn terms(&self, saved: &Self::Saved) -> RetryTerms {
        saved.get_terms()
    }

    #[inline]
    fn route<'r>(&self, request: &'r Request<B>) -> Route<'r> {
        self.shared.route(request)
    }

    fn is_unsent(&self, saved: &Self::Saved, error: &Error) -> bool {
        saved.is_unsent(error)
    }

    fn assess_error(&self, saved: &Self::Saved, error: &Error) -> Assessment {
        self.assess_inner_error(saved, error)
    }

    #[inline]
    fn assess(&self, saved: &Self::Saved, response: &Response<R>) -> Assessment {
        self.assess_response(saved, response, &Answer::of(response, P::WIRE)).0
    }

    fn record(&self, response: &mut Response<R>, attempts: impl FnOnce() -> Vec<Attempt>) {
        response.extensions_mut().insert(Attempts(attempts()));
    }
}

impl<P: Protocol> ClientRules<P> {
    #[inline]
    pub(super) fn save_request<B: Replayable>(
        &self,
        request: &mut Request<B>,
    ) -> SavedRequest<B::Saved> {
        self.shared.attach_hop_scope(request);
        let head = copy_head(request);
        // A request that must not run twice needs its body's evidence to survive a GOAWAY.
        let watch_empty = !is_repeatable(&head, true) && head.method() != Method::CONNECT;
        let has_key = CallOptions::of(head.extensions()).keyed;
        let mut saved = SavedRequest {
            body: request.body_mut().save(&Keep { budget: Some(&self.shared.budget), watch_empty }),
            classify_context: ClassifyContext { wire: P::WIRE, has_key, is_repeat: false },
            head,
            headers: HeaderCopy::of(request.headers()),
            upload: None,
            hops: None,
            has_renewed_token: false.into(),
        };
        self.track_attempt(&mut saved, request);
        saved
    }

    pub(super) fn replay_request<B: Replayable>(
        &self,
        saved: &mut SavedRequest<B::Saved>,
        resend: Resend,
    ) -> Option<Request<B>> {
        let headers = saved.headers.restore()?;
        let body = B::replay(&saved.body, resend.overlapping)?;
        let mut request = saved.head.clone().map(|()| body);
        *request.headers_mut() = headers;
        if P::WIRE == Wire::Grpc && resend.previous > 0 {
            request.headers_mut().insert(headers::GRPC_PREVIOUS_ATTEMPTS, resend.previous.into());
        }
        self.track_attempt(saved, &mut request);
        if resend.overlapping {
            saved.upload = None;
        }
        saved.classify_context.is_repeat |= resend.may_have_run;
        Some(request)
    }

    pub(super) fn assess_inner_error<Body>(
        &self,
        saved: &SavedRequest<Body>,
        error: &Error,
    ) -> Assessment {
        if let Some(hops) = &saved.hops {
            hops.check_error(error);
        }
        let verdict = self
            .shared
            .verdict(&Answer { error: Some(error), ..Answer::NONE }, saved.classify_context);
        let mut assessment = Assessment::new(saved.restrict_advice(verdict));
        assessment.is_transparent_retry = Fault::of(error).is_closing();
        assessment
    }

    /// Classifies `response` once. Returns what it means for a retry, and the verdict on the backend.
    #[inline]
    pub(super) fn assess_response<Body, R>(
        &self,
        saved: &SavedRequest<Body>,
        response: &Response<R>,
        answer: &Answer<'_>,
    ) -> (Assessment, Verdict) {
        if response.status().is_redirection()
// A preset that follows redirects gives each hop its scope itself.
&& saved.head.extensions().get::<FollowedByPreset>().is_none()
&& let Some(redirect) = self.shared.resolve_redirect(&saved.head, response)
        {
            self.shared.redirects.record(redirect);
        }
        if let Some(hops) = &saved.hops {
            hops.check_response(response);
        }
        let verdict = self.shared.verdict(answer, saved.classify_context);
        let mut assessment = Assessment::new(saved.restrict_advice(verdict));
        assessment.status = answer.number(P::WIRE);
        match verdict {
            // The earlier attempt may still be running, which is no failure of the backend.
            Verdict::Transient(advice)
                if saved.classify_context.has_key && answer.is_conflict(P::WIRE) =>
            {
                assessment.may_be_running = advice.wait.is_none();
                if saved.classify_context.is_repeat {
                    return (assessment, Verdict::CallerFault);
                }
            }
            Verdict::CallerFault => {
                if let Some(renewed) = response.extensions().get::<TokenRenewed>()
                    && !saved.follows_write()
                    && !saved.has_renewed_token.swap(true, Relaxed)
                {
                    assessment.verdict = if renewed.may_have_run {
                        Verdict::THROTTLED
                    } else {
                        Verdict::THROTTLED.not_run()
                    };
                    assessment.is_transparent_retry = true;
                }
            }
            // If this fails a handler in turn, that handler's caller should not retry either.
            Verdict::Lasting if response.headers().contains_key(FAILURE_KIND) => {
                record_retries_exhausted()
            }
            _ => {}
        }
        (assessment, verdict)
    }

    #[inline]
    fn track_attempt<B: Replayable>(
        &self,
        saved: &mut SavedRequest<B::Saved>,
        attempt: &mut Request<B>,
    ) {
        saved.upload = B::upload(&saved.body);
        if let Some(upload) = &saved.upload {
            attempt.extensions_mut().insert(upload.clone());
        }
        let relies_on_judge = self.shared.has_judges() && !is_repeatable(&saved.head, false);
        if P::WIRE == Wire::Http && (saved.classify_context.has_key || relies_on_judge) {
            saved.hops = Some(Hops::attach(attempt));
        }
    }
}

/// The head of `request`, without its headers.
#[inline]
pub(super) fn copy_head<B>(request: &Request<B>) -> Request<()> {
    let mut head = Request::new(());
    *head.method_mut() = request.method().clone();
    *head.uri_mut() = request.uri().clone();
    *head.version_mut() = request.version();
    *head.extensions_mut() = request.extensions().clone();
    head
}

#[inline]
fn is_repeatable(head: &Request<()>, trusts_key: bool) -> bool {
    let options = CallOptions::of(head.extensions());
    options.repeatable.unwrap_or(options.keyed && trusts_key || head.method().is_idempotent())
}
