//! The inner service's error, as an [`Error`](super::Error) holds it.

use std::error::Error as StdError;
use std::{fmt, io, iter};

use super::BoxError;
use super::redact::{has_unredacted_url, redact_text};

pub(super) enum Source {
    Boxed(BoxError),
    // Boxing it would hide the type of the error that it holds.
    Anyhow(anyhow::Error),
}

impl Source {
    /// The error that `Error::source` returns.
    ///
    /// A hyper server whose handler fails looks through that chain for an HTTP/2 reason, and resets
    /// its own stream with it. REFUSED_STREAM would tell its caller that the handler never ran, so
    /// the chain ends before one. It also ends before a URL that could not be redacted in place.
    pub(super) fn get_exposed_error(&self) -> &(dyn StdError + 'static) {
        let must_hide = |cause| is_refused_stream(cause) || has_unredacted_url(cause);
        if self.causes().any(must_hide) { self } else { self.inner() }
    }

    /// Redacts the URL of an outermost reqwest error. A nested one cannot be mutated.
    pub(super) fn redact_url(&mut self) {
        #[cfg(feature = "reqwest")]
        if let Some(error) = match self {
            Self::Boxed(error) => error.downcast_mut(),
            Self::Anyhow(error) => error.downcast_mut(),
        } {
            super::redact::redact_reqwest_error(error);
        }
    }

    pub(super) fn causes(&self) -> impl Iterator<Item = &(dyn StdError + 'static)> {
        iter::successors(Some(self.inner()), |&cause| {
            if let Some(io) = cause.downcast_ref::<io::Error>() {
                // Its `source` skips the error that it wraps.
                return io.get_ref().map(|inner| inner as _);
            }
            cause.source().map(|next| next.downcast_ref().map_or(next, Self::inner))
        })
    }

    pub(super) fn downcast<E: StdError + Send + Sync + 'static>(self) -> Result<E, Self> {
        match self {
            Self::Boxed(error) => error.downcast().map(|error| *error).map_err(Self::Boxed),
            Self::Anyhow(error) => error.downcast().map_err(Self::Anyhow),
        }
    }

    pub(super) fn into_box(self) -> BoxError {
        match self {
            Self::Boxed(error) => error,
            Self::Anyhow(error) => error.reallocate_into_boxed_dyn_error_without_backtrace(),
        }
    }

    pub(super) fn inner(&self) -> &(dyn StdError + 'static) {
        match self {
            Self::Boxed(error) => error.as_ref(),
            Self::Anyhow(error) => error.as_ref(),
        }
    }
}

fn is_refused_stream(_cause: &(dyn StdError + 'static)) -> bool {
    if let Some(error) = _cause.downcast_ref::<h2::Error>() {
        return error.reason() == Some(h2::Reason::REFUSED_STREAM);
    }
    false
}

/// As the end of a chain, it prints all the causes that it hides.
impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages: Vec<_> = self.causes().map(ToString::to_string).collect();
        f.write_str(&redact_text(&messages.join(": ")))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let inner = self.inner();
        let text = if f.alternate() { format!("{inner:#?}") } else { format!("{inner:?}") };
        f.write_str(&redact_text(&text))
    }
}

impl StdError for Source {}
