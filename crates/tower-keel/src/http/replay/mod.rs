//! Request bodies that can be sent again.

mod body;
mod store;
mod upload;

use crate::BoxError;
use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use http_body::Body;
use http_body_util::combinators::{BoxBody, UnsyncBoxBody};
use http_body_util::{BodyExt, Empty, Full};

pub use self::body::{Recording, ReplayBody};
pub(crate) use self::store::ReplayBudget;
pub use self::upload::Upload;
use crate::http::body::FromBody;

/// A request body that a retry can send again, as the same type.
///
/// A body in memory is cloned. A streaming body is recorded while it is sent, up to
/// a limit; past that it is sent once, whole. Wrap a body of any other type in [`ReplayBody::new`].
#[diagnostic::on_unimplemented(
    message = "the layers cannot watch or resend a request body of type `{Self}`",
    note = "wrap it with `request.map(tower_keel::http::ReplayBody::new)`, and name that type in your client",
    note = "for the body of axum, tonic or reqwest, turn on the tower-keel feature of that name"
)]
pub trait Replayable: Sized {
    /// The saved state of the body.
    type Saved;

    /// False if every body of this type is in memory, so that it never waits for the caller.
    const MAY_STREAM: bool = true;

    /// Saves the body, or starts to record it.
    fn save(&mut self, keep: &Keep<'_>) -> Self::Saved;

    /// A copy of the body from its start, if one is available. Unless `overlapping`, it may take
    /// the stream from an earlier attempt.
    fn replay(saved: &Self::Saved, overlapping: bool) -> Option<Self>;

    /// An empty body, for the GET that follows a 303. With `None`, such a redirect is returned to
    /// the caller.
    fn create_empty() -> Option<Self> {
        None
    }

    /// All of its bytes, if they are in memory.
    fn in_memory(&self) -> Option<Bytes> {
        None
    }

    /// Tracks the upload of the latest copy, if it streams or is large.
    #[inline]
    fn upload(_saved: &Self::Saved) -> Option<Upload> {
        None
    }
}

/// Options for saving a body.
#[derive(Clone, Copy, Debug)]
pub struct Keep<'a> {
    /// `None` to track the upload without recording it.
    pub(crate) budget: Option<&'a ReplayBudget>,
    /// Whether an empty body, too, should show that the transport has read it.
    pub(crate) watch_empty: bool,
}

impl Keep<'_> {
    pub(crate) const NOTHING: Self = Self { budget: None, watch_empty: false };
}

/// For a request that has no body at all.
impl Replayable for () {
    type Saved = ();

    const MAY_STREAM: bool = false;

    fn save(&mut self, _: &Keep<'_>) {}

    fn create_empty() -> Option<Self> {
        Some(())
    }

    fn replay((): &(), _: bool) -> Option<()> {
        Some(())
    }

    fn in_memory(&self) -> Option<Bytes> {
        Some(Bytes::new())
    }
}

macro_rules! cloned {
    ($(impl$(<$data:ident>)? for $type:ty;)*) => {$(
        impl$(<$data: Buf + Clone>)? Replayable for $type {
            type Saved = Self;

            const MAY_STREAM: bool = false;

            fn save(&mut self, _: &Keep<'_>) -> Self {
                self.clone()
            }

            fn in_memory(&self) -> Option<Bytes> {
                let mut data = self.clone().collect().now_or_never()?.ok()?.aggregate();
                Some(data.copy_to_bytes(data.remaining()))
            }

            #[inline]
            fn upload(saved: &Self) -> Option<Upload> {
                Upload::unwatched(saved.size_hint().lower())
            }

            fn create_empty() -> Option<Self> {
                Some(Self::default())
            }

            fn replay(saved: &Self, _: bool) -> Option<Self> {
                Some(saved.clone())
            }
        }
    )*};
}

cloned! {
    impl<D> for Full<D>;
    impl<D> for Empty<D>;
    impl for String;
}

macro_rules! recorded {
    ($($(#[$cfg:meta])* $type:ty = $wrap:expr;)*) => {$(
        $(#[$cfg])*
        impl Replayable for $type {
            /// `None` for an empty body that is not watched.
            type Saved = Option<Recording<Self>>;

            fn save(&mut self, keep: &Keep<'_>) -> Self::Saved {
                (keep.watch_empty || !self.is_end_stream()).then(|| record(self, keep, $wrap))
            }

            fn replay(saved: &Self::Saved, overlapping: bool) -> Option<Self> {
                match saved {
                    Some(recording) => ReplayBody::replay(recording, overlapping).map($wrap),
                    None => Some(Self::default()),
                }
            }

            fn create_empty() -> Option<Self> {
                Some(Self::default())
            }

            fn in_memory(&self) -> Option<Bytes> {
                // An empty body that is being watched does not report its end until it has been read.
                (self.size_hint().exact() == Some(0)).then(Bytes::new)
            }

            fn upload(saved: &Self::Saved) -> Option<Upload> {
                ReplayBody::upload(saved.as_ref()?)
            }
        }
    )*};
}

recorded! {
    BoxBody<Bytes, BoxError> = BoxBody::new;
    UnsyncBoxBody<Bytes, BoxError> = Self::from_body;
    #[cfg(feature = "axum")]
    axum_core::body::Body = Self::from_body;
    #[cfg(feature = "tonic")]
    tonic::body::Body = Self::from_body;
}

/// Replaces `body` with a reader of the returned recording.
pub(crate) fn record<B: Body + Default>(
    body: &mut B,
    keep: &Keep<'_>,
    wrap: impl FnOnce(ReplayBody<B>) -> B,
) -> Recording<B> {
    let mut reader = ReplayBody::new(std::mem::take(body));
    let recording = reader.save(keep);
    *body = wrap(reader);
    recording
}
