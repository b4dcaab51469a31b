//! A response body that holds a permit or a timeout until its stream ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use crate::timeout::Watch;
use crate::{BoxError, Error};
use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

pin_project! {
    /// A body that holds `G` until it ends, fails or is dropped. Frames pass through unchanged.
    ///
    /// It converts from [`Bytes`], so that a fallback can make a response of the same type.
    pub struct ResponseBody<B, G = ()> {
        #[pin]
        source: Source<B>,
        // Boxed, since each layer outside moves the response, and four guards would triple its size.
        guard: Option<Box<G>>,
    }
}

pin_project! {
    #[project = SourceProjection]
    enum Source<B> {
        Inner {
            #[pin]
            body: B,
        },
        InMemory {
            data: Bytes,
            // Boxed, as few bodies have either.
            trailers: Option<Box<HeaderMap>>,
            rest: Option<Pin<Box<B>>>,
        },
        // Holds the error until it is returned to the reader.
        Failed {
            error: Option<Box<Error>>,
        },
    }
}

opaque_debug!(ResponseBody<B, G>);

pub(crate) use sealed::{End, Guard};

mod sealed {
    use super::*;

    /// A value that a body holds, and notifies of its progress.
    pub trait Guard: Sized {
        fn poll_stalled(&mut self, _cx: &mut Context<'_>) -> Poll<Error> {
            Poll::Pending
        }

        /// Called for each frame except the last.
        fn on_frame(&mut self) -> Result<(), Error> {
            Ok(())
        }

        /// Called once, just before the guard is dropped.
        fn on_end(&mut self, _end: End<'_>) {}
    }

    #[derive(Clone, Copy, Debug)]
    pub enum End<'a> {
        Complete(Option<&'a HeaderMap>),
        Failed(&'a Error),
    }
}

impl Guard for () {}

impl Guard for Watch {
    fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        Self::poll_stalled(self, cx)
    }

    fn on_frame(&mut self) -> Result<(), Error> {
        Self::on_frame(self)
    }
}

/// Both guards see each event. An error of either ends the body.
impl<A: Guard, B: Guard> Guard for (A, B) {
    fn poll_stalled(&mut self, cx: &mut Context<'_>) -> Poll<Error> {
        match self.0.poll_stalled(cx) {
            Poll::Pending => self.1.poll_stalled(cx),
            ready => ready,
        }
    }

    fn on_frame(&mut self) -> Result<(), Error> {
        self.1.on_frame()?;
        self.0.on_frame()
    }

    #[inline]
    fn on_end(&mut self, end: End<'_>) {
        self.0.on_end(end);
        self.1.on_end(end);
    }
}

impl<B: Body, G: Guard> ResponseBody<B, G> {
    #[inline]
    pub(crate) fn wrap(response: Response<B>, guard: Option<G>) -> Response<Self> {
        let mut response = response.map(Self::new);
        if let Some(guard) = guard {
            response.body_mut().set_guard(guard);
        }
        response
    }

    /// Holds `guard` for as long as the body still reads from the peer.
    #[inline]
    pub(crate) fn set_guard(&mut self, mut guard: G) {
        match &self.source {
            // The reader may never poll a body that has already ended.
            Source::Inner { body } if body.is_end_stream() => guard.on_end(End::Complete(None)),
            Source::Inner { .. } | Source::InMemory { rest: Some(_), .. } => {
                self.guard = Some(Box::new(guard))
            }
            Source::InMemory { rest: None, .. } | Source::Failed { .. } => {}
        }
    }
}

impl<B, G> ResponseBody<B, G> {
    #[inline]
    pub(crate) fn new(body: B) -> Self {
        Self { source: Source::Inner { body }, guard: None }
    }

    pub(crate) fn failed(error: Error) -> Self {
        Self { source: Source::Failed { error: Some(Box::new(error)) }, guard: None }
    }

    /// What has been read of a body, and then its trailers or its unread `rest`.
    pub(crate) fn in_memory(
        data: Bytes,
        trailers: Option<HeaderMap>,
        rest: Option<Pin<Box<B>>>,
    ) -> Self {
        Self {
            source: Source::InMemory { data, trailers: trailers.map(Box::new), rest },
            guard: None,
        }
    }
}

impl<B, G> From<Bytes> for ResponseBody<B, G> {
    fn from(bytes: Bytes) -> Self {
        Self::in_memory(bytes, None, None)
    }
}

impl<B, G> Default for ResponseBody<B, G> {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<B, G> Body for ResponseBody<B, G>
where
    B: Body<Data = Bytes>,
    B::Error: Into<BoxError> + 'static,
    G: Guard,
{
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Error>>> {
        let mut this = self.project();
        let mut body = match this.source.as_mut().project() {
            SourceProjection::Inner { body } => body,
            SourceProjection::InMemory { data, .. } if !data.is_empty() => {
                return Poll::Ready(Some(Ok(Frame::data(std::mem::take(data)))));
            }
            SourceProjection::InMemory { rest: Some(rest), .. } => rest.as_mut(),
            SourceProjection::InMemory { trailers, .. } => {
                return Poll::Ready(trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))));
            }
            SourceProjection::Failed { error } => {
                return Poll::Ready(error.take().map(|error| Err(*error)));
            }
        };
        let polled = body.as_mut().poll_frame(cx);
        let guard = this.guard.as_deref_mut();
        let error = match polled {
            Poll::Pending => ready!(guard.map_or(Poll::Pending, |guard| guard.poll_stalled(cx))),
            Poll::Ready(Some(Err(error))) => Error::other(error),
            // The reader may never poll again after the last frame.
            Poll::Ready(Some(Ok(frame))) if frame.is_trailers() || body.is_end_stream() => {
                end(this.guard, End::Complete(frame.trailers_ref()));
                return Poll::Ready(Some(Ok(frame)));
            }
            Poll::Ready(Some(Ok(frame))) => match guard.map_or(Ok(()), G::on_frame) {
                Ok(()) => return Poll::Ready(Some(Ok(frame))),
                Err(error) => error,
            },
            Poll::Ready(None) => {
                end(this.guard, End::Complete(None));
                return Poll::Ready(None);
            }
        };
        end(this.guard, End::Failed(&error));
        // Releases the connection, and the permits of inner layers.
        this.source.set(Source::Failed { error: None });
        Poll::Ready(Some(Err(error)))
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Inner { body } => body.is_end_stream(),
            Source::InMemory { data, trailers, rest } => {
                data.is_empty()
                    && trailers.is_none()
                    && rest.as_ref().is_none_or(|rest| rest.is_end_stream())
            }
            Source::Failed { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Inner { body } => body.size_hint(),
            Source::InMemory { data, trailers, rest } => {
                // An exact size would make HTTP/1.1 use Content-Length, which cannot carry trailers.
                let none =
                    if trailers.is_some() { SizeHint::new() } else { SizeHint::with_exact(0) };
                SizeHint::with_exact(data.len() as u64)
                    + rest.as_ref().map_or(none, |rest| rest.size_hint())
            }
            Source::Failed { .. } => SizeHint::default(),
        }
    }
}

#[inline]
fn end(guard: &mut Option<Box<impl Guard>>, how: End<'_>) {
    if let Some(mut guard) = guard.take() {
        guard.on_end(how);
    }
}

/// A body type that can hold any other, so that a layer can return the type that it received.
pub trait FromBody: Sized {
    /// Boxes `body`.
    fn from_body<B>(body: B) -> Self
    where
        B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;
}

macro_rules! from_body {
    ($($(#[$cfg:meta])* $type:ty = $make:expr;)*) => {$(
        $(#[$cfg])*
        impl FromBody for $type {
            fn from_body<B>(body: B) -> Self
            where
                B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
            {
                $make(body)
            }
        }
    )*};
}

from_body! {
    http_body_util::combinators::UnsyncBoxBody<Bytes, BoxError> =
        |body| Self::new(http_body_util::BodyExt::map_err(body, Into::into));
    #[cfg(feature = "axum")]
    axum_core::body::Body = Self::new;
    #[cfg(feature = "tonic")]
    tonic::body::Body = Self::new;
}
