//! Prepares each attempt before it is sent, with a token, a signature or a trace header.

use std::marker::PhantomData;
use std::mem;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use crate::context::{Deferred, Link};
use crate::driver::{Attempt, AttemptFuture, AttemptStages, CallState};
use crate::gate::{Queued, TakeService};
use crate::rules::Key;
use crate::time::Moment;
use crate::{BoxError, Error, ErrorKind, Refusal};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode, Uri};
use tower_http::follow_redirect::RequestUri;
use tower_layer::Layer;
use tower_service::Service;

use super::Hops;
use super::destination::origin;
use super::redirect::{CREDENTIAL_HEADERS, HopScope, resolve_location};
use super::token::{BearerToken, Token};
use crate::http::replay::Replayable;
use crate::http::{code, headers};

static NOT_PREPARED: Refusal = Refusal::new("not_prepared", "the request could not be prepared");

/// W3C Trace Context, which is meant to reach every service on a call's path.
const TRACE_HEADERS: [&str; 2] = ["traceparent", "tracestate"];

/// A request extension. It indicates that the client beneath follows redirects that we cannot stop,
/// so that a request to which a hook adds a header is rejected.
#[derive(Clone, Copy, Debug)]
pub(crate) struct UnobservedRedirects;

/// A request extension. It indicates that a hook added a header which must not go to another
/// origin.
#[derive(Clone, Copy, Debug)]
pub(super) struct HasHookHeader;

/// An attempt that is about to be sent.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outgoing {
    /// Its method, URI, headers and extensions, which a hook may modify.
    pub head: Parts,
    /// A copy of its body, to sign, unless that is a stream. Changes to it are ignored.
    pub body: Option<Bytes>,
}

type Hook = dyn Fn(Outgoing) -> BoxFuture<'static, Result<Outgoing, BoxError>> + Send + Sync;

/// Runs async hooks on each attempt. Put it inside retry, as a preset does.
///
/// A hook that fails ends the call as a rejection named `not_prepared`, with its error as the
/// cause.
///
/// Hooks do not run once a redirect has left the origin that the caller addressed. A
/// `FollowRedirectLayer` beneath would forward their headers, so such a call is rejected too.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::http::PrepareLayer;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let sign = PrepareLayer::default().hook(async |mut attempt| {
///     let signature = attempt.body.as_ref().ok_or("a stream cannot be signed")?.len();
///     attempt.head.headers.insert("x-signature", signature.into());
///     Ok(attempt)
/// });
/// let echo = service_fn(async |sent: http::Request<String>| Ok::<_, Infallible>(http::Response::new(sent)));
///
/// let response = sign.layer(echo).oneshot(http::Request::new("order".into())).await?;
/// assert_eq!(response.body().headers()["x-signature"], "5");
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct PrepareLayer(Option<Arc<Steps>>);

#[derive(Clone, Default)]
struct Steps {
    token: Option<BearerToken>,
    hooks: Vec<Arc<Hook>>,
}

impl PrepareLayer {
    /// Adds a hook, which runs after any token and the hooks before it.
    pub fn hook<F>(self, hook: impl Fn(Outgoing) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Outgoing, BoxError>> + Send + 'static,
    {
        self.change(|steps| steps.hooks.push(Arc::new(move |attempt| hook(attempt).boxed())))
    }

    /// Sends this token with each attempt that has no `Authorization` header of its own.
    pub fn bearer_token(self, token: BearerToken) -> Self {
        self.change(|steps| steps.token = Some(token))
    }

    fn change(mut self, change: impl FnOnce(&mut Steps)) -> Self {
        change(Arc::make_mut(self.0.get_or_insert_default()));
        self
    }
}

impl Steps {
    /// `has_inner_follower` is true if the service beneath follows redirects.
    async fn run(
        self: Arc<Self>,
        mut attempt: Outgoing,
        has_inner_follower: bool,
    ) -> Result<Prepared, BoxError> {
        let mut token = None;
        if let Some(bearer) = &self.token
            && !attempt.head.headers.contains_key(AUTHORIZATION)
            && let Some(audience) = find_audience(bearer, &attempt.head)?
        {
            token = bearer.get(audience).await?;
        }
        if let Some(token) = &token {
            attempt.head.headers.insert(AUTHORIZATION, token.header.clone());
        }
        let scope = HopScope::of(&attempt.head.extensions);
        if self.hooks.is_empty() || scope.is_some_and(|scope| scope.has_left_origin) {
            return Ok((attempt.head, token));
        }

        let is_unobserved =
            has_inner_follower || attempt.head.extensions.get::<UnobservedRedirects>().is_some();
        let original_headers = attempt.head.headers.clone();
        for hook in &self.hooks {
            attempt = hook(attempt).await?;
        }
        if let Some(name) = find_hook_header(&original_headers, &attempt.head.headers) {
            if is_unobserved {
                return Err(format!(
                    "a `prepare` hook set header `{name}`, which the client beneath could forward \
                     to another origin; turn off its redirects, and set `follow_redirects` on the preset"
                )
                .into());
            }
            attempt.head.extensions.insert(HasHookHeader);
        }
        Ok((attempt.head, token))
    }
}

/// The URI to check against the audience of `bearer`, or `None` if the request gets no token.
fn find_audience<'a>(bearer: &BearerToken, head: &'a Parts) -> Result<Option<&'a Uri>, BoxError> {
    let scope = HopScope::of(&head.extensions);
    let has_left_origin = scope.is_some_and(|scope| scope.has_left_origin);
    let Some(named) = bearer.get_named_origin() else {
        return Ok((!has_left_origin).then_some(&head.uri));
    };
    if origin(&head.uri).is_none() {
        return Err(format!(
            "`bearer_token` is for {named}, and the request's URI has no origin to check; \
             over a tonic `Channel`, omit `for_origin`"
        )
        .into());
    }
    let addressed_uri = match scope {
        Some(scope) if !has_left_origin && origin(&scope.first_uri) == Some(Key::new(named)) => {
            &scope.first_uri
        }
        _ => return Ok(Some(&head.uri)),
    };
    // The request goes to the named origin, or to one of its replicas.
    if addressed_uri.scheme() != head.uri.scheme() {
        return Err(
            format!("`bearer_token` is for {named}, and the endpoint has another scheme").into()
        );
    }
    Ok(Some(addressed_uri))
}

/// A header that differs from `original`, and that a redirect follower would wrongly forward.
fn find_hook_header<'a>(original: &HeaderMap, prepared: &'a HeaderMap) -> Option<&'a HeaderName> {
    prepared.keys().find(|&name| {
        !CREDENTIAL_HEADERS.contains(name)
            && !TRACE_HEADERS.contains(&name.as_str())
            && prepared.get_all(name) != original.get_all(name)
    })
}

/// Whether a follower beneath reports another URI for `response` than `sent_uri`.
fn has_other_uri<R>(response: &Response<R>, sent_uri: &Uri) -> bool {
    response.extensions().get().is_some_and(|RequestUri(last_uri)| {
        last_uri != sent_uri && resolve_location(last_uri, "") != resolve_location(sent_uri, "")
    })
}

impl PrepareLayer {
    #[inline]
    pub(super) fn has_steps(&self) -> bool {
        self.0.is_some()
    }

    /// Moves the head of `request` into the steps, if there are any. `S` is the inner service.
    pub(super) fn begin<S, B: Replayable>(&self, request: &mut Request<B>) -> Option<Preparation> {
        let steps = self.0.clone()?;
        // tower-http's follower cannot be detected at run time until it has forwarded the headers.
        let has_inner_follower =
            !steps.hooks.is_empty() && std::any::type_name::<S>().contains("::FollowRedirect<");
        let body = if steps.hooks.is_empty() { None } else { request.body().in_memory() };
        let (mut head, ()) = Request::new(()).into_parts();
        swap_head(request, &mut head);
        let running = steps.clone().run(Outgoing { head, body }, has_inner_follower).boxed();
        Some(Preparation { steps, running: Some(running), sent_token: None })
    }
}

fn swap_head<B>(request: &mut Request<B>, head: &mut Parts) {
    mem::swap(request.method_mut(), &mut head.method);
    mem::swap(request.uri_mut(), &mut head.uri);
    mem::swap(request.version_mut(), &mut head.version);
    mem::swap(request.headers_mut(), &mut head.headers);
    mem::swap(request.extensions_mut(), &mut head.extensions);
}

/// The head after every step, and the token that it carries.
type Prepared = (Parts, Option<Arc<Token>>);

/// The steps of one attempt.
pub struct Preparation {
    steps: Arc<Steps>,
    /// `None` once the request has its head back.
    running: Option<BoxFuture<'static, Result<Prepared, BoxError>>>,
    sent_token: Option<(Arc<Token>, Hops, Uri)>,
}

/// A response extension. It indicates that the token was rejected, and that the next attempt gets a
/// new one.
#[derive(Clone, Copy, Debug)]
pub(super) struct TokenRenewed {
    /// The 401 may be the response to an unobserved redirect.
    pub(super) may_have_run: bool,
}

impl Preparation {
    /// Ready when the steps have run, and `request` has its prepared head.
    pub(super) fn poll<B>(
        &mut self,
        request: &mut Request<B>,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let Some(running) = &mut self.running else { return Poll::Ready(Ok(())) };
        let prepared = ready!(running.as_mut().poll(cx));
        self.running = None;
        let (mut head, token) = prepared.map_err(|cause| {
            Error::not_started(ErrorKind::Refused(&NOT_PREPARED)).caused_by(cause)
        })?;
        swap_head(request, &mut head);
        self.sent_token = token.map(|token| (token, Hops::attach(request), request.uri().clone()));
        Poll::Ready(Ok(()))
    }

    pub(super) fn check_token<R>(&self, response: &mut Response<R>) {
        let (Some(bearer), Some((token, hops, uri))) = (&self.steps.token, &self.sent_token) else {
            return;
        };
        hops.check_response(response);
        let is_rejected = response.status() == StatusCode::UNAUTHORIZED
            || headers::grpc_status(response.headers()) == Some(code::UNAUTHENTICATED);
        // After a redirect, the first request may have run, and the token may not have gone along.
        if !hops.has_observed_redirect()
            && !has_other_uri(response, uri)
            && bearer.record_response(token, is_rejected)
            && bearer.retries_unauthorized
        {
            response
                .extensions_mut()
                .insert(TokenRenewed { may_have_run: hops.get_scope().is_some() });
        }
    }
}

impl<S> Layer<S> for PrepareLayer {
    type Service = Prepare<S>;

    fn layer(&self, inner: S) -> Prepare<S> {
        Prepare { inner, layer: self.clone() }
    }
}

/// The service of a [`PrepareLayer`].
#[derive(Clone)]
pub struct Prepare<S> {
    inner: S,
    layer: PrepareLayer,
}

opaque_debug!(PrepareLayer, Prepare<S>);

impl<S, B, R> Service<Request<B>> for Prepare<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static> + Clone,
    B: Replayable,
{
    type Response = Response<R>;
    type Error = Error;
    type Future = AttemptFuture<
        PrepareStages<S, B>,
        S::Future,
        Box<Deferred<S, Request<B>>>,
        Option<Preparation>,
    >;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let link = Link::join::<Self, S>();
        let preparation = self.layer.begin::<S, B>(&mut request);
        let request = Deferred::new(Queued::take(&mut self.inner), request, Moment::PAST);
        AttemptFuture::new(
            PrepareStages(PhantomData),
            link,
            Attempt::queued(Box::new(request), preparation),
        )
    }
}

pub struct PrepareStages<S, B>(PhantomData<fn(S, B)>);

impl<S, B, R> AttemptStages for PrepareStages<S, B>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError> + 'static>,
{
    type Request = Box<Deferred<S, Request<B>>>;
    type Guard = Option<Preparation>;
    type Future = S::Future;
    type Response = Response<R>;
    type Output = Result<Response<R>, Error>;

    fn poll_send(
        &mut self,
        queued: &mut Self::Request,
        preparation: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        if let Some(preparation) = preparation {
            ready!(preparation.poll(queued.get_request(), cx))?;
        }
        let (mut service, request) = ready!(queued.poll(&mut call.link, cx))?;
        Poll::Ready(Ok(call.link.call(&mut service, request)))
    }

    fn poll_response(
        &mut self,
        future: Pin<&mut S::Future>,
        _: &mut Self::Guard,
        call: &mut CallState,
        cx: &mut Context<'_>,
    ) -> Poll<Self::Output> {
        call.link.poll(future, cx)
    }

    fn finish(
        &mut self,
        mut result: Self::Output,
        preparation: Self::Guard,
        _: &mut CallState,
    ) -> Self::Output {
        if let (Ok(response), Some(preparation)) = (&mut result, preparation) {
            preparation.check_token(response);
        }
        result
    }
}

opaque_debug!(Preparation, PrepareStages<S, B>);
