//! The keys that partition a layer's state.

use std::borrow::Cow;
use std::fmt;

/// The longest name that a registry stores, in bytes. It fits any DNS name with a port.
pub(crate) const MAX_KEY_LENGTH: usize = 260;

/// Identifies the partition of a layer's state that a request belongs to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Key<'a> {
    scheme: Scheme,
    name: Cow<'a, str>,
}

/// Separate from the name, so that an origin can be borrowed from its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Scheme {
    None,
    Http,
    Https,
}

impl<'a> Key<'a> {
    /// A key from its text. An origin is written as `https://example.com` or `http://host:8080`.
    pub fn new(text: impl Into<Cow<'a, str>>) -> Self {
        let text = text.into();
        match text.strip_suffix('/').unwrap_or(&text).split_once("://") {
            Some((scheme @ ("http" | "https"), host)) if !host.contains(['/', '?', '#', '@']) => {
                Key::origin(scheme == "https", host).into_owned()
            }
            _ => Self { scheme: Scheme::None, name: text },
        }
    }

    /// The key of an origin: in lower case, and without credentials or a default port.
    #[inline]
    pub fn origin(secure: bool, authority: &'a str) -> Self {
        let (scheme, port) = if secure { (Scheme::Https, ":443") } else { (Scheme::Http, ":80") };
        let host = authority.strip_suffix(port).unwrap_or(authority);
        if host.bytes().any(|byte| byte == b'@' || byte.is_ascii_uppercase()) {
            let host = host.rsplit_once('@').map_or(host, |(_, host)| host);
            return Self { scheme, name: host.to_ascii_lowercase().into() };
        }
        Self { scheme, name: host.into() }
    }

    /// Whether it is an origin, and so holds no secret.
    pub fn is_origin(&self) -> bool {
        self.scheme != Scheme::None
    }

    /// The text to hash. Few keys differ only in their scheme.
    #[inline]
    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// Replaces a name that is longer than [`MAX_KEY_LENGTH`] with its BLAKE3 hash.
    #[inline]
    pub(crate) fn limit_length(self) -> Self {
        if self.name.len() > MAX_KEY_LENGTH { self.hash_name() } else { self }
    }

    #[cold]
    fn hash_name(&self) -> Self {
        let name = format!("blake3-{}", blake3::hash(self.name.as_bytes()));
        Self { scheme: self.scheme, name: name.into() }
    }

    pub(crate) fn into_owned(self) -> Key<'static> {
        let mut name = self.name.into_owned();
        name.shrink_to_fit();
        Key { scheme: self.scheme, name: Cow::Owned(name) }
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.scheme {
            Scheme::None => f.write_str(&self.name),
            Scheme::Http => write!(f, "http://{}", self.name),
            Scheme::Https => write!(f, "https://{}", self.name),
        }
    }
}

/// Splits a layer's state by request. Any `Fn(&Request) -> impl ToString` implements it.
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not give a key for requests of type `{Req}`",
    note = "pass `per_key` a closure that names its argument's type: `|request: &MyRequest| request.tenant`"
)]
pub trait Partition<Req> {
    /// Whether requests may have keys at all.
    fn has_keys(&self) -> bool {
        true
    }

    /// The request's key. Requests with none share one state.
    fn key<'r>(&self, request: &'r Req) -> Option<Key<'r>>;
}

/// One state for all requests.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unpartitioned;

impl<Req> Partition<Req> for Unpartitioned {
    #[inline]
    fn has_keys(&self) -> bool {
        false
    }

    #[inline]
    fn key<'r>(&self, _: &'r Req) -> Option<Key<'r>> {
        None
    }
}

impl<Req, F: Fn(&Req) -> T, T: ToString> Partition<Req> for F {
    fn key<'r>(&self, request: &'r Req) -> Option<Key<'r>> {
        Some(Key::new(self(request).to_string()))
    }
}
