//! A reqwest client as the inner service of the HTTP layers.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::BoxError;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body::Body as _;
use reqwest::{Body, ClientBuilder, ResponseBuilderExt, Url, redirect};
use tower::util::MapFutureLayer;
use tower_http::follow_redirect::RequestUri;
use tower_service::Service;

use super::cause::AfterRedirect;
use super::prepare::HasHookHeader;
use super::redirect::CREDENTIAL_HEADERS;
use super::{CallOptions, Hops};
use crate::http::replay::{Keep, Recording, ReplayBody, Replayable, Upload, record};
use crate::pipeline::Pipeline;

/// The idle time before an HTTP/2 ping: a ratio of the attempt timeout, a minimum and a maximum.
const PING_INTERVAL: (f64, Duration, Duration) =
    (0.4, Duration::from_secs(1), Duration::from_secs(10));
/// The ping timeout, in the same form. It is long, since a ping queues behind an upload.
const PING_TIMEOUT: (f64, Duration, Duration) =
    (1.5, Duration::from_secs(2), Duration::from_secs(60));

tokio::task_local! {
    /// reqwest does not pass the request to its connector or its redirect policy.
    static ATTEMPT: Attempt;
}

struct Attempt {
    connect_timeout: Duration,
    redirected: Cell<bool>,
    hops: Option<Hops>,
    has_hook_header: bool,
}

impl Attempt {
    /// Records `redirect`, and returns whether the request's headers may follow it.
    fn check_redirect(&self, redirect: &redirect::Attempt<'_>) -> bool {
        let has_target_origin = |first: &Url| first.origin() == redirect.url().origin();
        let is_cross_origin = !redirect.previous().first().is_some_and(has_target_origin);
        self.redirected.set(true);
        if let Some(hops) = &self.hops {
            // Only a GET follows a 303, so the write itself goes no further.
            hops.redirected(is_cross_origin && redirect.status() != StatusCode::SEE_OTHER);
        }
        !(is_cross_origin && self.has_hook_header)
    }
}

/// A reqwest client that makes one attempt per call, and reports which requests were not sent.
#[derive(Clone, Debug)]
pub struct ReqwestTransport {
    client: reqwest::Client,
    pipeline: Arc<Pipeline>,
}

impl ReqwestTransport {
    /// Builds the client with its own retries off, `redirects` as its policy, and the connect
    /// timeout of `pipeline`. HTTP/2 pings close a connection that has been unresponsive for about
    /// twice `attempt_timeout`.
    ///
    /// A request with a header from a `prepare` hook is not redirected to another origin.
    ///
    /// # Errors
    /// Those of [`ClientBuilder::build`].
    pub(crate) fn new(
        builder: ClientBuilder,
        redirects: redirect::Policy,
        pipeline: Arc<Pipeline>,
        attempt_timeout: Duration,
    ) -> reqwest::Result<Self> {
        let watched = redirect::Policy::custom(move |redirect| {
            let is_allowed = ATTEMPT.try_with(|attempt| attempt.check_redirect(&redirect));
            if is_allowed.unwrap_or(true) { redirects.redirect(redirect) } else { redirect.stop() }
        });
        let limited = MapFutureLayer::new(|connecting| {
            let limit =
                ATTEMPT.try_with(|attempt| attempt.connect_timeout).unwrap_or(Duration::MAX);
            async move { tokio::time::timeout(limit, connecting).await.map_err(io::Error::from)? }
        });
        let scale_timeout = |(ratio, min, max): (f64, Duration, Duration)| {
            attempt_timeout.min(max * 3).mul_f64(ratio).clamp(min, max)
        };
        let builder = builder
            .retry(reqwest::retry::never())
            .redirect(watched)
            // reqwest divides this among a host's addresses, so that each is tried.
            .connect_timeout(pipeline.settings.load().connect_timeout)
            .http2_keep_alive_interval(scale_timeout(PING_INTERVAL))
            .http2_keep_alive_timeout(scale_timeout(PING_TIMEOUT));
        Ok(Self { client: builder.connector_layer(limited).build()?, pipeline })
    }

    /// The client, for building requests.
    pub(crate) fn client(&self) -> &reqwest::Client {
        &self.client
    }

    /// Whether the client's default headers, which it adds to every request, may hold a credential.
    pub(crate) fn has_default_credentials(&self) -> bool {
        // reqwest shows them only in its `Debug` output. If that changes, assume the worst.
        let description = format!("{:?}", self.client);
        let Some((_, headers)) = description.split_once("default_headers: {") else { return true };
        headers.contains(": Sensitive")
            || CREDENTIAL_HEADERS.iter().any(|name| headers.contains(name.as_str()))
    }
}

impl Service<Request<Body>> for ReqwestTransport {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = ReqwestFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let connect_timeout = CallOptions::of(request.extensions())
            .connect
            .unwrap_or_else(|| self.pipeline.settings.load().connect_timeout);
        let client = self.client.clone();
        let has_hook_header = request.extensions().get::<HasHookHeader>().is_some();
        let hops = request.extensions().get::<Hops>().cloned();
        if let Some(hops) = &hops {
            hops.mark_reqwest_watched();
        }
        ReqwestFuture(Box::pin(ATTEMPT.scope(
            Attempt { connect_timeout, redirected: Cell::new(false), hops, has_hook_header },
            async move {
                match client.execute(request.try_into()?).await {
                    Ok(response) => Ok(from_reqwest(response)),
                    Err(error) if ATTEMPT.with(|attempt| attempt.redirected.get()) => {
                        Err(AfterRedirect(error.into()).into())
                    }
                    Err(error) => Err(error.into()),
                }
            },
        )))
    }
}

/// The same response, which keeps its final URL when it is converted back. The caller must
/// have recorded any redirect in the request's [`Hops`].
pub(crate) fn from_reqwest(response: reqwest::Response) -> Response<Body> {
    // reqwest's conversion drops the URL, and takes it back only from a builder's extension.
    let with_url = Response::builder().url(response.url().clone()).body(());
    let mut response = Response::from(response);
    response.extensions_mut().remove::<RequestUri>();
    response
        .extensions_mut()
        .extend(with_url.expect("only a URL is set").into_parts().0.extensions);
    response
}

/// The future of a [`ReqwestTransport`]. Its type shows that an error is the transport's own.
pub struct ReqwestFuture(Pin<Box<dyn Future<Output = Result<Response<Body>, BoxError>> + Send>>);

opaque_debug!(ReqwestFuture);

impl Future for ReqwestFuture {
    type Output = Result<Response<Body>, BoxError>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

/// What is kept of a [`reqwest::Body`].
#[derive(Debug)]
pub enum SavedBody {
    InMemory(Bytes),
    Streaming(Recording<Body>),
}

impl Replayable for Body {
    type Saved = SavedBody;

    fn save(&mut self, keep: &Keep<'_>) -> SavedBody {
        // reqwest follows a 307 only with a body that is in memory or empty, so no other is wrapped.
        if self.as_bytes().is_none_or(|bytes| bytes.is_empty() && keep.watch_empty) {
            return SavedBody::Streaming(record(self, keep, Self::wrap));
        }
        // Reading it is the only way to its bytes that does not copy them.
        let bytes = match Pin::new(&mut *self).poll_frame(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Some(Ok(frame))) => frame.into_data().unwrap_or_default(),
            _ => Bytes::new(),
        };
        *self = bytes.clone().into();
        SavedBody::InMemory(bytes)
    }

    fn in_memory(&self) -> Option<Bytes> {
        // An empty body that is being watched does not report its end until it has been read.
        let is_empty = self.size_hint().exact() == Some(0);
        self.as_bytes().map(Bytes::copy_from_slice).or_else(|| is_empty.then(Bytes::new))
    }

    fn create_empty() -> Option<Self> {
        Some(Self::default())
    }

    fn upload(saved: &SavedBody) -> Option<Upload> {
        match saved {
            SavedBody::InMemory(bytes) => Upload::unwatched(bytes.len() as u64),
            SavedBody::Streaming(recording) => ReplayBody::upload(recording),
        }
    }

    fn replay(saved: &SavedBody, overlapping: bool) -> Option<Self> {
        match saved {
            SavedBody::InMemory(bytes) => Some(bytes.clone().into()),
            SavedBody::Streaming(recording) => {
                ReplayBody::replay(recording, overlapping).map(Self::wrap)
            }
        }
    }
}
