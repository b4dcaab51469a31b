//! Sends each attempt to one of several origins.

use std::task::{Context, Poll};

use crate::context::{Forwarded, Link};
use crate::endpoints::{BalancerFuture, BalancerRules, ClassifyAttempt, Endpoints};
use crate::gate::Ending;
use crate::route::Route;
use crate::verdict::Verdict;
use crate::{BoxError, Error, SettingsError};
use http::header::HOST;
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri};
use tower_layer::Layer;
use tower_service::Service;

use super::cause::is_unsent;
use super::redirect::HopScope;
use super::rules::classify_error_ending;
use super::{CallOptions, ClientRules, Protocol};
use crate::http::Wire;
use crate::http::headers::IDEMPOTENCY_KEY;
use crate::http::headers::advice::RetryHeaders;
use crate::http::replay::Upload;
use crate::http::verdict::{Answer, ClassifyContext};

/// A scheme, a host and a port.
#[derive(Clone, Debug)]
pub struct Origin(Scheme, Authority);

impl Origin {
    /// Reads origins such as `http://10.0.0.1:8080`, and gives each with its name, for [`Endpoints`].
    ///
    /// # Errors
    /// Names one that is not an origin.
    pub fn parse_all(
        origins: impl IntoIterator<Item: AsRef<str>>,
    ) -> Result<Vec<(String, Self)>, SettingsError> {
        let parse = |(index, text): (usize, &str)| {
            let origin = text.trim().parse().ok().and_then(Self::of);
            // By its index, since the text may hold a password.
            let problem = format!(
                "number {} is not an origin such as `http://10.0.0.1:8080`, with no path or password",
                index + 1
            );
            SettingsError::require(origin.is_some(), "endpoints", problem)?;
            let Self(scheme, authority) = origin.expect("required above");
            Ok((format!("{scheme}://{authority}"), Self(scheme, authority)))
        };
        origins.into_iter().enumerate().map(|(index, text)| parse((index, text.as_ref()))).collect()
    }

    /// Whether the scheme is `https`.
    pub fn is_https(&self) -> bool {
        self.0 == Scheme::HTTPS
    }

    fn of(uri: Uri) -> Option<Self> {
        let is_bare = matches!(uri.scheme_str()?, "http" | "https")
            && uri.path_and_query().is_none_or(|path| path == "/")
            && !uri.authority()?.as_str().contains('@');
        let parts = is_bare.then(|| uri.into_parts())?;
        Some(Self(parts.scheme?, parts.authority?))
    }

    pub(super) fn address<B>(self, request: &mut Request<B>) {
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        let uri = Uri::builder().scheme(self.0).authority(self.1).path_and_query(path).build();
        *request.uri_mut() = uri.expect("each part came from a valid URI");
        // `Host` must equal `:authority` (RFC 9113, section 8.3.1), and the HTTP version is not
        // known until the client has a connection. An HTTP/1 client derives `Host` from the URI.
        request.headers_mut().remove(HOST);
    }
}

impl<P: Protocol, B, R> BalancerRules<Request<B>, Response<R>> for ClientRules<P> {
    type Classifier = AttemptClassifier<P>;

    fn route<'r>(&self, request: &'r Request<B>) -> Route<'r> {
        self.shared.route(request)
    }

    fn key<'r>(&self, request: &'r Request<B>) -> Option<&'r [u8]> {
        get_binding_key(request).map(HeaderValue::as_bytes)
    }

    fn create_classifier(&self, request: &Request<B>) -> AttemptClassifier<P> {
        AttemptClassifier {
            rules: self.clone(),
            has_key: CallOptions::of(request.extensions()).keyed
                || request.headers().contains_key(IDEMPOTENCY_KEY),
            upload: request.extensions().get().cloned(),
        }
    }
}

/// Classifies one HTTP or gRPC attempt for a set of [`Endpoints`].
pub struct AttemptClassifier<P> {
    rules: ClientRules<P>,
    has_key: bool,
    upload: Option<Upload>,
}

opaque_debug!(AttemptClassifier<P>);

impl<P: Protocol, R> ClassifyAttempt<Response<R>> for AttemptClassifier<P> {
    fn classify_result(&self, result: Result<&Response<R>, &Error>) -> Ending {
        let classify_context =
            ClassifyContext { has_key: self.has_key, ..ClassifyContext::plain(P::WIRE) };
        let response = match result {
            Ok(response) => response,
            Err(error) => {
                let answer = Answer { error: Some(error), ..Answer::NONE };
                return classify_error_ending(error, || {
                    self.rules.shared.verdict(&answer, classify_context)
                });
            }
        };
        let answer = Answer::of(response, P::WIRE);
        let verdict = self.rules.shared.verdict(&answer, classify_context);
        if self.has_key && describes_first_request(&answer, verdict, P::WIRE) {
            return Ending::Excused;
        }
        Ending::Answered(verdict)
    }

    fn is_unsent(&self, error: &Error) -> bool {
        is_unsent(error, self.upload.as_ref())
    }
}

/// The idempotency key that binds `request` to one endpoint. A read may go to any.
pub(super) fn get_binding_key<B>(request: &Request<B>) -> Option<&HeaderValue> {
    let key = request.headers().get(IDEMPOTENCY_KEY)?;
    let is_read = request.method().is_safe() || CallOptions::of(request.extensions()).is_read;
    (!is_read).then_some(key)
}

/// A conflict or a replayed failure describes the first request with a key, and not the endpoint.
pub(super) fn describes_first_request(answer: &Answer<'_>, verdict: Verdict, wire: Wire) -> bool {
    verdict != Verdict::Success
        && (answer.is_conflict(wire) || RetryHeaders::parse(answer.fields()).is_replayed)
}

/// Replaces the origin of each request with that of one of its [`Endpoints`]. Put it inside retry
/// and the breaker, over a client that goes where a request's URI says. It removes any `Host` header.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{Layer, ServiceExt, service_fn};
/// # use tower_keel::endpoints::Endpoints;
/// # use tower_keel::http::{EndpointsLayer, Http, Origin};
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let echo = service_fn(async |sent: http::Request<()>| Ok::<_, Infallible>(http::Response::new(sent.uri().clone())));
/// let replicas = Endpoints::new(Origin::parse_all(["http://10.0.0.1"])?)?;
/// let client = EndpointsLayer::new(Http::default(), Some(replicas)).layer(echo);
///
/// let response = client.oneshot(http::Request::get("/stock").body(())?).await?;
/// assert_eq!(response.body(), "http://10.0.0.1/stock");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct EndpointsLayer<P>(Option<(Endpoints<Origin>, P)>);

impl<P> EndpointsLayer<P> {
    /// With no endpoints, it passes each request on as it is.
    pub fn new(rules: P, endpoints: Option<Endpoints<Origin>>) -> Self {
        Self(endpoints.map(|endpoints| (endpoints, rules)))
    }
}

impl<S, P: Clone> Layer<S> for EndpointsLayer<P> {
    type Service = ToEndpoints<S, P>;

    fn layer(&self, inner: S) -> ToEndpoints<S, P> {
        ToEndpoints { inner, layer: self.clone() }
    }
}

/// The service of an [`EndpointsLayer`].
#[derive(Clone, Debug)]
pub struct ToEndpoints<S, P> {
    inner: S,
    layer: EndpointsLayer<P>,
}

impl<S, P, B> Service<Request<B>> for ToEndpoints<S, P>
where
    S: Service<Request<B>, Error: Into<BoxError> + 'static>,
    P: BalancerRules<Request<B>, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = BalancerFuture<Forwarded<S::Future>, Origin, P::Classifier>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let mut link = Link::join::<Self, S>();
        let mut leased = None;
        if let Some((endpoints, rules)) = &self.layer.0
            && !HopScope::of(request.extensions()).is_some_and(|scope| scope.bypasses_endpoints)
        {
            match endpoints.lease(&mut link, &rules.route(&request), rules.key(&request)) {
                Ok((origin, lease)) => {
                    origin.address(&mut request);
                    leased = Some((lease, rules.create_classifier(&request)));
                }
                Err(rejection) => return BalancerFuture::refused(rejection, link),
            }
        }
        BalancerFuture::new(link.forward(&mut self.inner, request), leased, link)
    }
}
