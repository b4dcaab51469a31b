//! The trivial service under every subject.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Uri;
use http_body_util::Empty;
use tower::Service;

use crate::failure::Failure;

pub type Request = http::Request<Empty<Bytes>>;
pub type Response = http::Response<Empty<Bytes>>;

/// A GET with no headers.
pub fn get(uri: Uri) -> Request {
    let mut request = Request::default();
    *request.uri_mut() = uri;
    request
}

/// Responds to a number with a number, and to an HTTP request with an empty 200.
#[derive(Clone, Copy)]
pub enum Stub {
    /// Responds at the first poll.
    Ready,
    /// Is pending once, as every real call is.
    Pending,
    /// Never responds.
    Hung,
}

impl Stub {
    pub fn respond<T>(self, value: T) -> StubFuture<T> {
        StubFuture { stub: self, value: Some(value) }
    }
}

/// A request that a [`Stub`] accepts.
pub trait StubRequest {
    type Response: Default + Unpin;
}

impl StubRequest for u64 {
    type Response = u64;
}

impl StubRequest for Request {
    type Response = Response;
}

impl<Req: StubRequest> Service<Req> for Stub {
    type Response = Req::Response;
    type Error = Failure;
    type Future = StubFuture<Result<Req::Response, Failure>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        std::hint::black_box(request);
        self.respond(Ok(Req::Response::default()))
    }
}

pub struct StubFuture<T> {
    stub: Stub,
    value: Option<T>,
}

impl<T: Unpin> Future for StubFuture<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        match self.stub {
            Stub::Ready => return Poll::Ready(self.value.take().expect("polled after completion")),
            Stub::Pending => {
                self.stub = Stub::Ready;
                cx.waker().wake_by_ref();
            }
            Stub::Hung => {}
        }
        Poll::Pending
    }
}
