//! Reads a response body inside its attempt, so that a truncated download is retried and a
//! classifier sees the body.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Bytes, BytesMut};
use http::header::CONTENT_TYPE;
use http::response::Parts;
use http::{HeaderMap, Response};
use http_body::Body;

use crate::context::{Link, Report};
use crate::error::{BoxError, Error};
use crate::http::body::ResponseBody;
use crate::time::Moment;

/// A response extension with a body that was read to its end. It shares its bytes with the
/// response's own body.
#[derive(Clone, Debug)]
pub(crate) struct BufferedBody {
    pub(crate) data: Bytes,
    pub(crate) trailers: Option<HeaderMap>,
}

pub(super) struct BodyReader<R> {
    /// `None` once the response has been returned.
    response: Option<(Parts, Pin<Box<R>>)>,
    data: BytesMut,
    last_frame_at: Moment,
}

enum ReadEnd {
    Complete { trailers: Option<HeaderMap> },
    OverLimit,
}

impl<R: Body<Data = Bytes, Error: Into<BoxError> + 'static>> BodyReader<R> {
    /// An event stream may never end.
    pub(super) fn can_buffer(response: &Response<R>) -> bool {
        let content_type = response.headers().get(CONTENT_TYPE);
        !content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
    }

    pub(super) fn new(response: Response<R>) -> Self {
        let (head, body) = response.into_parts();
        Self {
            response: Some((head, Box::pin(body))),
            data: BytesMut::new(),
            last_frame_at: Moment::now(),
        }
    }

    /// Reads up to `limit` bytes. A longer body is returned whole, with its remainder unread.
    pub(super) fn poll<G>(
        &mut self,
        limit: usize,
        link: &Link,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Response<ResponseBody<R, G>>, Error>> {
        let Poll::Ready(end) = self.poll_frames(limit, cx) else {
            link.leave(Report {
                busy_until: Some(self.last_frame_at),
                is_reading_body: true,
                ..Report::default()
            });
            return Poll::Pending;
        };
        let (mut head, remainder) = self.response.take().expect("polled after completion");
        let data = std::mem::take(&mut self.data).freeze();
        let body = match end.map_err(|error| Error::other(error).after_sending()) {
            Ok(ReadEnd::Complete { trailers }) => {
                head.extensions
                    .insert(BufferedBody { data: data.clone(), trailers: trailers.clone() });
                ResponseBody::in_memory(data, trailers, None)
            }
            Ok(ReadEnd::OverLimit) => ResponseBody::in_memory(data, None, Some(remainder)),
            Err(error) if head.status.is_success() => return Poll::Ready(Err(link.pass_up(error))),
            // The status already determines the outcome.
            Err(error) => ResponseBody::failed(error),
        };
        link.leave(Report::default());
        Poll::Ready(Ok(Response::from_parts(head, body)))
    }

    fn poll_frames(
        &mut self,
        limit: usize,
        cx: &mut Context<'_>,
    ) -> Poll<Result<ReadEnd, R::Error>> {
        let (_, body) = self.response.as_mut().expect("polled after completion");
        while body.size_hint().lower().saturating_add(self.data.len() as u64) <= limit as u64 {
            let Some(frame) = ready!(body.as_mut().poll_frame(cx)).transpose()? else {
                return Poll::Ready(Ok(ReadEnd::Complete { trailers: None }));
            };
            match frame.into_data() {
                Ok(chunk) => self.data.extend_from_slice(&chunk),
                Err(last) => {
                    return Poll::Ready(Ok(ReadEnd::Complete {
                        trailers: last.into_trailers().ok(),
                    }));
                }
            }
            self.last_frame_at = Moment::now();
        }
        Poll::Ready(Ok(ReadEnd::OverLimit))
    }
}
