//! The client side of idempotency keys: one key for all the attempts of a call.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::context::{Forwarded, Link};
use crate::http::client::CallOptions;
use crate::http::grpc_methods::Methods;
use crate::http::headers::IDEMPOTENCY_KEY;
use crate::{BoxError, Error};
use http::{HeaderValue, Request, Response};
use pin_project_lite::pin_project;
use tower_layer::Layer;
use tower_service::Service;
use uuid::Uuid;
use uuid::fmt::Hyphenated;

/// Gives a write a random `Idempotency-Key`, and so lets a retry layer inside repeat it. A key that
/// the caller set is kept. The caller can read the key from the response's `Idempotency-Key` header,
/// or from [`Error::idempotency_key`].
///
/// Adding this layer asserts that the destination honours keys. One that ignores them would run a
/// retried write twice.
///
/// ```
/// # use std::convert::Infallible;
/// # use tower::{ServiceBuilder, ServiceExt};
/// # use tower_keel::retry::RetryLayer;
/// # use tower_keel::idempotency::IdempotencyKeyLayer;
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), tower::BoxError> {
/// let client = ServiceBuilder::new()
///     .layer(IdempotencyKeyLayer::http())
///     .layer(RetryLayer::http())
///     .service_fn(|request: http::Request<String>| async move {
///         assert!(request.headers().contains_key("idempotency-key"));
///         Ok::<_, Infallible>(http::Response::new(String::new()))
///     });
///
/// client.oneshot(http::Request::post("/charges").body("120".into())?).await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct IdempotencyKeyLayer {
    /// `None` for every HTTP method that is not idempotent.
    methods: Option<Methods>,
}

impl IdempotencyKeyLayer {
    /// For requests whose method is not idempotent, such as POST and PATCH.
    pub fn http() -> Self {
        Self { methods: None }
    }

    /// For calls to these unary methods.
    pub fn grpc(methods: Methods) -> Self {
        Self { methods: Some(methods) }
    }
}

impl IdempotencyKeyLayer {
    /// Marks a matching request as keyed, gives it a key if it has none, and returns the key.
    #[inline]
    pub(super) fn stamp_request<B>(&self, request: &mut Request<B>) -> Option<HeaderValue> {
        let needs_key = match &self.methods {
            Some(methods) => methods.contains(request.uri().path()),
            None => {
                !request.method().is_idempotent() || request.headers().contains_key(IDEMPOTENCY_KEY)
            }
        };
        needs_key.then(|| {
            let options = request.extensions_mut().get_or_insert_default::<CallOptions>();
            *options = options.keyed();
            request.headers_mut().entry(IDEMPOTENCY_KEY).or_insert_with(random_key).clone()
        })
    }
}

impl<S> Layer<S> for IdempotencyKeyLayer {
    type Service = KeyStamp<S>;

    fn layer(&self, inner: S) -> KeyStamp<S> {
        KeyStamp { inner, layer: self.clone() }
    }
}

/// The service of an [`IdempotencyKeyLayer`].
#[derive(Clone, Debug)]
pub struct KeyStamp<S> {
    inner: S,
    layer: IdempotencyKeyLayer,
}

impl<S, B, R> Service<Request<B>> for KeyStamp<S>
where
    S: Service<Request<B>, Response = Response<R>>,
    S::Error: Into<BoxError> + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = KeyStampFuture<S::Future>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::other)
    }

    #[inline]
    fn call(&mut self, mut request: Request<B>) -> Self::Future {
        let key = self.layer.stamp_request(&mut request);
        KeyStampFuture { inner: Link::join::<Self, S>().forward(&mut self.inner, request), key }
    }
}

pin_project! {
    /// The future of a [`KeyStamp`].
    #[derive(Debug)]
    pub struct KeyStampFuture<F> {
        #[pin]
        inner: Forwarded<F>,
        key: Option<HeaderValue>,
    }
}

impl<F, R, E> Future for KeyStampFuture<F>
where
    F: Future<Output = Result<Response<R>, E>>,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Response<R>, Error>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut result = ready!(this.inner.poll(cx));
        if let Some(key) = this.key.take() {
            result = attach_key(result, key);
        }
        Poll::Ready(result)
    }
}

/// Puts `key` on the response or the error, so that the caller can repeat the request.
pub(super) fn attach_key<R>(
    result: Result<Response<R>, Error>,
    key: HeaderValue,
) -> Result<Response<R>, Error> {
    match result {
        Ok(mut response) => {
            response.headers_mut().insert(IDEMPOTENCY_KEY, key);
            Ok(response)
        }
        Err(error) => Err(error.with_idempotency_key(String::from_utf8_lossy(key.as_bytes()))),
    }
}

/// In quotes, since the header's value is a structured field string.
fn random_key() -> HeaderValue {
    let mut quoted = [b'"'; Hyphenated::LENGTH + 2];
    Uuid::new_v4().hyphenated().encode_lower(&mut quoted[1..=Hyphenated::LENGTH]);
    HeaderValue::from_bytes(&quoted).expect("a UUID is printable")
}
