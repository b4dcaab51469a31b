//! The HTTP preset as a middleware of reqwest-middleware.

use std::task::{Context, Poll, Waker};

use crate::http::client::{UnobservedRedirects, from_reqwest};
use futures_util::future::BoxFuture;
use http::{Extensions, Request, Response};
use parking_lot::Mutex;
use reqwest::Body;
use reqwest_middleware::{Error as MiddlewareError, Middleware, Next};
use tower::Service;

use super::HttpPreset;
use crate::Error;
use crate::http::Hops;
use crate::reqwest::with_options;

/// `ClientBuilder::new(client).with(preset)` puts the preset on a `ClientWithMiddleware`. Middleware
/// that is added after it runs for each attempt. A request's `with_extension` takes `CallOptions`.
///
/// Build the client with `Policy::none()`, and declare that with the preset's `follow_redirects`.
/// Otherwise any attempt may have been redirected to another origin, so a keyed write is not
/// retried, and a request to which a `prepare` hook adds a header is rejected.
#[async_trait::async_trait]
impl Middleware for HttpPreset {
    async fn handle(
        &self,
        request: reqwest::Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let mut request = with_options(request, extensions.get().copied())
            .map_err(MiddlewareError::middleware)?;
        if self.max_hops.is_none() {
            request.extensions_mut().insert(UnobservedRedirects);
        }
        let shared = Mutex::new(std::mem::take(extensions));
        let inner_chain =
            InnerChain { next, extensions: &shared, may_follow_redirects: self.max_hops.is_none() };
        // The client's default headers and the later middleware are unknown, and apply to each hop.
        let result = send_request(self.build_service(inner_chain, true), request).await;
        *extensions = shared.into_inner();
        Ok(result.map_err(MiddlewareError::middleware)?.map(Body::wrap).into())
    }
}

/// `oneshot`, for a service that is always ready. The bounds on tower's future would keep a call that
/// borrows from being `Send`.
fn send_request<S: Service<Req>, Req>(mut service: S, request: Req) -> S::Future {
    let ready = service.poll_ready(&mut Context::from_waker(Waker::noop()));
    debug_assert!(matches!(ready, Poll::Ready(Ok(()))));
    service.call(request)
}

/// The middleware after the preset, and the client.
#[derive(Clone)]
struct InnerChain<'a> {
    next: Next<'a>,
    extensions: &'a Mutex<Extensions>,
    may_follow_redirects: bool,
}

impl<'a> Service<Request<Body>> for InnerChain<'a> {
    type Response = Response<Body>;
    type Error = Error;
    type Future = BoxFuture<'a, Result<Response<Body>, Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { next, extensions, may_follow_redirects } = self.clone();
        let hops = request.extensions().get::<Hops>().cloned().unwrap_or_default();
        if may_follow_redirects {
            hops.out_of_sight(true);
        } else {
            hops.watched();
        }
        Box::pin(async move {
            // Two attempts may overlap, so each has a copy.
            let mut own = extensions.lock().clone();
            let request = reqwest::Request::try_from(request)?;
            let sent_url = request.url().clone();
            let result = next.run(request, &mut own).await;
            *extensions.lock() = own;
            let response = result.map_err(|error| match error {
                MiddlewareError::Reqwest(error) => Error::other(error),
                MiddlewareError::Middleware(error) => Error::other(error),
            })?;
            if *response.url() != sent_url {
                hops.redirected(true);
            }
            Ok(from_reqwest(response))
        })
    }
}
