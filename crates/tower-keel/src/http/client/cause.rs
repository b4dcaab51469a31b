//! What the errors of hyper, h2, tonic and reqwest prove.

use std::error::Error as StdError;
use std::{fmt, io};

use crate::http::replay::Upload;
use crate::verdict::Verdict;
use crate::{BoxError, Error};
use hyper_util::client::legacy;

/// The cause of a transport error.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// No connection was made.
    Connect,
    /// The TLS handshake was rejected, as it is for a certificate that is not trusted.
    Handshake,
    /// The server refused the HTTP/2 stream without processing it.
    StreamRefused,
    /// The HTTP/2 connection is closing, and will not process this stream.
    GoAway {
        is_graceful: bool,
    },
    /// hyper dropped the request because its connection closed.
    Canceled,
    /// The connection broke, perhaps after the server had acted.
    Connection,
    /// The request was invalid, or its own body failed.
    Caller,
    Unknown,
}

impl Fault {
    pub(crate) fn of(error: &Error) -> Self {
        let mut fault = Self::Unknown;
        let mut sent_before = false;
        for cause in error.causes() {
            // A nested `Error` comes from another stack, and describes another request.
            sent_before |= cause.is::<AfterRedirect>() || cause.is::<Error>();
            match Self::classify_cause(cause) {
                Self::Unknown => {}
                // A deeper cause may be more specific.
                Self::Connection => fault = Self::Connection,
                Self::Caller => return Self::Caller,
                _ if sent_before => return Self::Connection,
                // The TLS libraries report what they reject as invalid data.
                Self::Connect if has_io_cause(error, io::ErrorKind::InvalidData) => {
                    return Self::Handshake;
                }
                decisive => return decisive,
            }
        }
        fault
    }

    fn classify_cause(cause: &(dyn StdError + 'static)) -> Self {
        #[cfg(feature = "tonic")]
        if cause.is::<tonic::ConnectError>() {
            return Self::Connect;
        }
        #[cfg(feature = "reqwest")]
        if let Some(error) = cause.downcast_ref::<reqwest::Error>() {
            return match error {
                _ if error.is_builder() || error.is_redirect() => Self::Caller,
                _ if error.is_timeout() => Self::Connection,
                _ => Self::Unknown,
            };
        }
        if let Some(error) = cause.downcast_ref::<legacy::Error>() {
            return match (error.is_connect(), error.source()) {
                (true, _) => Self::Connect,
                (false, None) => Self::Caller,
                (false, Some(_)) => Self::Unknown,
            };
        }
        if let Some(error) = cause.downcast_ref::<hyper::Error>() {
            return match error {
                _ if error.is_canceled() || error.is_closed() => Self::Canceled,
                _ if error.is_user() => Self::Caller,
                _ if error.is_parse() => Self::Unknown,
                _ => Self::Connection,
            };
        }
        if let Some(error) = cause.downcast_ref::<h2::Error>() {
            let is = |reason| error.reason() == Some(reason);
            return match error.is_remote() {
                true if error.is_go_away() => {
                    Self::GoAway { is_graceful: is(h2::Reason::NO_ERROR) }
                }
                true if is(h2::Reason::REFUSED_STREAM) => Self::StreamRefused,
                false if error.is_reset() && !error.is_library() => Self::Caller,
                _ => Self::Connection,
            };
        }
        if cause.is::<io::Error>() { Self::Connection } else { Self::Unknown }
    }

    /// Whether a graceful connection shutdown rejected the request.
    pub(crate) fn is_closing(self) -> bool {
        matches!(self, Self::GoAway { is_graceful: true } | Self::Canceled)
    }

    pub(crate) fn verdict(self) -> Verdict {
        match self {
            Self::Caller => Verdict::CallerFault,
            Self::Handshake => Verdict::Lasting,
            Self::Unknown => Verdict::TRANSIENT.no_retry(),
            _ => Verdict::TRANSIENT,
        }
    }
}

/// Whether `error` proves that a request, whose body had the progress `upload`, was not sent.
pub(super) fn is_unsent(error: &Error, upload: Option<&Upload>) -> bool {
    // Middleware may read the body itself, as it does to sign it.
    let upload = upload.filter(|_| !error.is_relayed());
    is_from_transport(error)
        && match Fault::of(error) {
            Fault::Connect | Fault::Handshake | Fault::StreamRefused => true,
            // hyper also fails a request with a GOAWAY that comes just after it has queued the
            // head, which is then still sent. It never reads the body of such a request.
            Fault::GoAway { .. } => upload.is_some_and(Upload::has_begun),
            // hyper reports the same for a queued request and for one whose stream it has opened,
            // but it inspects the body before it opens a stream.
            Fault::Canceled => upload.is_some_and(Upload::is_untouched),
            _ => false,
        }
}

/// Whether the error comes directly from a client that sends one request for each call. Any other
/// service may have sent this request, and failed on a later one.
fn is_from_transport(error: &Error) -> bool {
    #[cfg(feature = "reqwest")]
    if error.find::<reqwest::Error>().is_some() {
        // Any other reqwest client follows redirects and retries unobserved, even if it is vouched
        // for.
        return error.came_straight_from::<super::ReqwestFuture>();
    }
    #[cfg(feature = "tonic")]
    if error.came_straight_from::<tonic::transport::channel::ResponseFuture>() {
        return true;
    }
    error.is_vouched_for() || error.came_straight_from::<legacy::ResponseFuture>()
}

/// Whether the connector's own timeout expired.
pub(crate) fn is_connect_timeout(error: &Error) -> bool {
    #[cfg(feature = "reqwest")]
    let timed_out = error.find::<reqwest::Error>().is_some_and(reqwest::Error::is_timeout);
    #[cfg(not(feature = "reqwest"))]
    let timed_out = false;
    Fault::of(error) == Fault::Connect
        && (timed_out || has_io_cause(error, io::ErrorKind::TimedOut))
}

fn has_io_cause(error: &Error, kind: io::ErrorKind) -> bool {
    error.causes().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(|io| io.kind() == kind)
}

/// An error from a later hop than the first, so the request itself has been processed.
#[derive(Debug)]
pub(crate) struct AfterRedirect(pub(crate) BoxError);

impl fmt::Display for AfterRedirect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} after a redirect", self.0)
    }
}

impl StdError for AfterRedirect {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.0)
    }
}
