//! Records a streaming body while it is sent.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use crate::BoxError;
use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use parking_lot::Mutex;

use super::store::Store;
use super::upload::Stage;
use super::{Keep, Replayable, Upload};

/// Makes any streaming body [`Replayable`], such as hyper's `Incoming` in a proxy.
///
/// It never reads ahead, so a call that waits for each response before it sends more works through
/// it. Pin a body that is not `Unpin` with `Box::pin`.
pub struct ReplayBody<B> {
    buffer: Arc<Mutex<ReplayBuffer<B>>>,
    /// Only the newest reader may take frames from the source.
    generation: u32,
    sent: usize,
    sent_trailers: bool,
    upload: Upload,
}

/// What has been read of a [`ReplayBody`].
pub struct Recording<B>(Arc<Mutex<ReplayBuffer<B>>>);

opaque_debug!(ReplayBody<B>, Recording<B>);

impl<B> Drop for Recording<B> {
    /// A long stream that can no longer be retried frees its buffer at its next frame.
    fn drop(&mut self) {
        self.0.lock().recordings -= 1;
    }
}

struct ReplayBuffer<B> {
    source: B,
    /// Taken before the first read, so that every attempt has the same framing.
    size: SizeHint,
    /// Present while every byte read so far is stored, and the budget allows more.
    store: Option<Store>,
    trailers: Option<HeaderMap>,
    /// False once bytes were not kept, or the source failed.
    is_intact: bool,
    ended: bool,
    generation: u32,
    /// The reader that waits on the source.
    waiting: Option<Waker>,
    /// Of the newest reader.
    upload: Upload,
    watch_empty: bool,
    recordings: usize,
}

impl<B: Body> ReplayBody<B> {
    /// Wraps `body`. Nothing is recorded unless a retry layer asks for it.
    pub fn new(body: B) -> Self {
        let buffer = ReplayBuffer {
            size: body.size_hint(),
            ended: body.is_end_stream(),
            source: body,
            store: None,
            trailers: None,
            is_intact: true,
            generation: 0,
            waiting: None,
            upload: Upload::default(),
            watch_empty: false,
            recordings: 0,
        };
        let upload = buffer.upload.clone();
        Self {
            buffer: Arc::new(Mutex::new(buffer)),
            generation: 0,
            sent: 0,
            sent_trailers: false,
            upload,
        }
    }
}

impl<B: Body + Default> Default for ReplayBody<B> {
    fn default() -> Self {
        Self::new(B::default())
    }
}

impl<B> Replayable for ReplayBody<B> {
    type Saved = Recording<B>;

    fn save(&mut self, keep: &Keep<'_>) -> Recording<B> {
        let mut buffer = self.buffer.lock();
        if buffer.is_intact && buffer.store.is_none() {
            let budget =
                keep.budget.filter(|budget| buffer.size.lower() <= budget.body_limit() as u64);
            buffer.store = budget.map(Store::new);
        }
        buffer.watch_empty |= keep.watch_empty;
        buffer.recordings += 1;
        Recording(self.buffer.clone())
    }

    fn in_memory(&self) -> Option<Bytes> {
        (self.buffer.lock().size.exact() == Some(0)).then(Bytes::new)
    }

    fn upload(recording: &Recording<B>) -> Option<Upload> {
        let upload = recording.0.lock().upload.clone();
        // Boxing a body inspects it, and only what the transport does from here on counts.
        if upload.stage() == Stage::Inspected {
            upload.enter(Stage::Untouched);
        }
        Some(upload)
    }

    fn replay(Recording(shared): &Recording<B>, overlapping: bool) -> Option<Self> {
        let mut buffer = shared.lock();
        if !buffer.is_intact || (overlapping && !buffer.ended) {
            return None;
        }
        buffer.generation = buffer.generation.wrapping_add(1);
        buffer.upload = Upload::default();
        let generation = buffer.generation;
        let upload = buffer.upload.clone();
        let displaced = buffer.waiting.take();
        drop(buffer);
        if let Some(waker) = displaced {
            waker.wake();
        }
        Some(Self { buffer: shared.clone(), generation, sent: 0, sent_trailers: false, upload })
    }
}

impl<B> Body for ReplayBody<B>
where
    B: Body<Data = Bytes> + Unpin,
    B::Error: Into<BoxError>,
{
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let this = self.get_mut();
        let mut buffer = this.buffer.lock();
        if this.generation != buffer.generation && !(buffer.ended && buffer.is_intact) {
            return Poll::Ready(Some(Err("a later attempt took over the request body".into())));
        }
        let polled = match buffer.store.as_mut().and_then(|store| store.read(this.sent)) {
            Some(chunk) => Poll::Ready(Ok(Some(chunk))),
            None => buffer.poll_source(cx),
        };
        this.upload.enter(if polled.is_ready() { Stage::Flowing } else { Stage::Stalled });
        Poll::Ready(match ready!(polled)? {
            Some(chunk) => {
                this.sent += chunk.len();
                this.upload.record_frame(chunk.len() as u64);
                Some(Ok(Frame::data(chunk)))
            }
            None if std::mem::replace(&mut this.sent_trailers, true) => None,
            None => buffer.trailers.clone().map(Frame::trailers).map(Ok),
        })
    }

    fn is_end_stream(&self) -> bool {
        self.upload.record_inspection();
        let buffer = self.buffer.lock();
        buffer.ended
            && (self.upload.has_begun() || !buffer.watch_empty)
            && (buffer.is_intact || self.generation == buffer.generation)
            && self.sent >= buffer.store.as_ref().map_or(0, Store::len)
            && (self.sent_trailers || buffer.trailers.is_none())
    }

    fn size_hint(&self) -> SizeHint {
        let size = self.buffer.lock().size;
        let sent = self.sent as u64;
        let mut remaining = SizeHint::new();
        remaining.set_lower(size.lower().saturating_sub(sent));
        if let Some(upper) = size.upper() {
            remaining.set_upper(upper.saturating_sub(sent));
        }
        remaining
    }
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> ReplayBuffer<B> {
    /// Reads and records the next chunk. `None` when the data has ended.
    fn poll_source(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, BoxError>> {
        if self.ended {
            return Poll::Ready(Ok(None));
        }
        let Poll::Ready(next) = Pin::new(&mut self.source).poll_frame(cx) else {
            self.waiting = Some(cx.waker().clone());
            return Poll::Pending;
        };
        let frame = next.transpose().map_err(Into::into).inspect_err(|_| self.discard())?;
        Poll::Ready(Ok(match frame.map(Frame::into_data) {
            Some(Ok(chunk)) => {
                self.ended = self.source.is_end_stream();
                self.record_chunk(&chunk);
                Some(chunk)
            }
            last => {
                self.ended = true;
                self.trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                None
            }
        }))
    }

    fn record_chunk(&mut self, chunk: &Bytes) {
        let is_kept = chunk.is_empty()
            || self.recordings > 0 && self.store.as_mut().is_some_and(|store| store.append(chunk));
        if !is_kept {
            self.discard();
        }
    }

    fn discard(&mut self) {
        self.is_intact = false;
        self.store = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::convert::Infallible;

    use proptest::prelude::*;

    use super::*;

    /// Is pending once before each frame.
    struct YieldingBody(VecDeque<Frame<Bytes>>, bool);

    impl Body for YieldingBody {
        type Data = Bytes;
        type Error = Infallible;

        fn poll_frame(
            mut self: Pin<&mut Self>,
            _: &mut Context<'_>,
        ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
            self.1 = !self.1;
            if self.1 { Poll::Pending } else { Poll::Ready(self.0.pop_front().map(Ok)) }
        }
    }

    #[derive(Debug, Default, PartialEq)]
    struct Read {
        data: Vec<u8>,
        trailers: Option<HeaderMap>,
    }

    fn read(
        body: &mut ReplayBody<YieldingBody>,
        polls: usize,
        into: &mut Read,
    ) -> Result<(), BoxError> {
        for _ in 0..polls {
            if body.is_end_stream() {
                break;
            }
            let polled = Pin::new(&mut *body).poll_frame(&mut Context::from_waker(Waker::noop()));
            if let Poll::Ready(Some(frame)) = polled {
                match frame?.into_data() {
                    Ok(data) => into.data.extend(data),
                    Err(trailers) => into.trailers = trailers.into_trailers().ok(),
                }
            }
        }
        Ok(())
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn replay_is_complete_or_fails(
            chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 0..8), 0..8),
            has_trailers: bool,
            limit in 0usize..48,
            polls_of_attempts in prop::collection::vec(0usize..20, 0..4),
        ) {
            let trailers = has_trailers.then(|| HeaderMap::from_iter([(http::header::ETAG, 1.into())]));
            let sent = Read { data: chunks.concat(), trailers: trailers.clone() };
            let frames = chunks.into_iter().map(|chunk| Frame::data(chunk.into()));
            let source = YieldingBody(frames.chain(trailers.map(Frame::trailers)).collect(), false);

            let mut newest = (ReplayBody::new(source), Read::default());
            let budget = crate::http::replay::ReplayBudget::new(limit, 0);
            let recording = newest.0.save(&Keep { budget: Some(&budget), watch_empty: false });
            let mut displaced = Vec::new();
            for polls in polls_of_attempts {
                read(&mut newest.0, polls, &mut newest.1).unwrap();
                let again = ReplayBody::replay(&recording, false);
                prop_assert!(again.is_some() || sent.data.len() > limit);
                prop_assert!(again.is_none() || newest.1.data.len() <= limit);
                displaced.extend(again.map(|body| std::mem::replace(&mut newest, (body, Read::default()))));
            }

            read(&mut newest.0, 100, &mut newest.1).unwrap();
            prop_assert_eq!(&newest.1, &sent);
            for (mut body, mut actual) in displaced {
                // One that had ended before it was displaced may report an error, but never a short end.
                prop_assert!(read(&mut body, 100, &mut actual).is_err() || actual == sent);
            }
        }
    }
}
