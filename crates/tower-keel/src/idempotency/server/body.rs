//! A body with a buffered prefix.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::BodyExt;

/// The body of a response from [`Idempotency`](crate::idempotency::Idempotency): the bytes that the layer has
/// buffered, and then the rest of the inner body.
pub struct IdempotencyBody<B> {
    pub(super) data: Bytes,
    pub(super) trailers: Option<Box<HeaderMap>>,
    rest: Option<B>,
}

impl<B> IdempotencyBody<B> {
    pub(super) fn streaming(body: B) -> Self {
        Self { rest: Some(body), ..Self::default() }
    }

    pub(super) fn buffered(data: Bytes, trailers: Option<HeaderMap>) -> Self {
        Self { data, trailers: trailers.map(Box::new), rest: None }
    }

    pub(super) fn is_buffered(&self) -> bool {
        self.rest.is_none()
    }
}

impl<B: Body<Data = Bytes> + Unpin> IdempotencyBody<B> {
    /// Reads until the body ends, is known to be longer than `limit`, or has reached a length that
    /// `try_reserve` rejects. If this is cancelled, what was read is kept.
    pub(super) async fn read_up_to(
        &mut self,
        limit: usize,
        mut try_reserve: impl FnMut(usize) -> bool,
    ) -> Result<(), B::Error> {
        while let Some(rest) = &mut self.rest {
            if rest.size_hint().lower().saturating_add(self.data.len() as u64) > limit as u64
                || !try_reserve(self.data.len())
            {
                break;
            }
            match rest.frame().await.transpose()?.map(Frame::into_data) {
                Some(Ok(chunk)) => self.append_chunk(chunk),
                // Trailers are the last frame.
                Some(Err(frame)) => {
                    self.trailers = frame.into_trailers().ok().map(Box::new);
                    self.rest = None;
                }
                None => self.rest = None,
            }
        }
        Ok(())
    }

    /// A body of one chunk is never copied.
    fn append_chunk(&mut self, chunk: Bytes) {
        if self.data.is_empty() {
            self.data = chunk;
        } else {
            let mut data = BytesMut::from(mem::take(&mut self.data));
            data.extend_from_slice(&chunk);
            self.data = data.freeze();
        }
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for IdempotencyBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.data)))));
        }
        match &mut self.rest {
            Some(rest) => Pin::new(rest).poll_frame(cx),
            None => {
                Poll::Ready(self.trailers.take().map(|trailers| Ok(Frame::trailers(*trailers))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.data.is_empty()
            && self.trailers.is_none()
            && self.rest.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let buffered_bytes = self.data.len() as u64;
        let rest = match &self.rest {
            Some(rest) => rest.size_hint(),
            // An exact size would make HTTP/1.1 use Content-Length, which cannot carry trailers.
            None if self.trailers.is_some() => SizeHint::new(),
            None => SizeHint::with_exact(0),
        };
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(buffered_bytes));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(buffered_bytes));
        }
        hint
    }
}

impl<B> Default for IdempotencyBody<B> {
    fn default() -> Self {
        Self::buffered(Bytes::new(), None)
    }
}

opaque_debug!(IdempotencyBody<B>);
