//! Distinguishes a repeat from a different request under the same key.

use bytes::BufMut;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use memchr::memmem;
use tower_keel_store::{Fingerprint, FormatVersion};
use twox_hash::XxHash3_128;

use super::config::Config;
use super::request::KeyedRequest;
use crate::idempotency::key::FINGERPRINT_DOMAIN;

impl<B> KeyedRequest<B> {
    /// Computes the fingerprint for a new record.
    pub(super) fn compute_fingerprint(&self, config: &Config) -> Fingerprint {
        let head = &self.head;
        let body = &self.body.data;
        let custom = config.canonicalize.as_ref().and_then(|canonicalize| canonicalize(head, body));
        match custom.or_else(|| Some(remove_boundary(body, parse_boundary(head)?))) {
            Some(canonical) => self.hash_with_body(FormatVersion::CanonicalBody, &canonical),
            None => self.hash_with_body(FormatVersion::RawBody, body),
        }
    }

    /// Whether this request, whose fingerprint is `computed`, matches a record's `stored` one.
    pub(super) fn matches_fingerprint(&self, computed: Fingerprint, stored: Fingerprint) -> bool {
        computed == stored
            || computed.version == FormatVersion::CanonicalBody
                && stored == self.hash_with_body(FormatVersion::RawBody, &self.body.data)
    }

    fn hash_with_body(&self, version: FormatVersion, body: &[u8]) -> Fingerprint {
        let head = &self.head;
        let uri = &head.uri;
        // A nested router strips its prefix, which may be the only difference between two requests.
        #[cfg(feature = "axum")]
        let uri = head.extensions.get::<axum::extract::OriginalUri>().map_or(uri, |uri| &uri.0);

        let fields = [head.method.as_str(), uri.path(), uri.query().unwrap_or_default()];
        let mut input = Vec::with_capacity(64 + fields.map(str::len).iter().sum::<usize>());
        input.put_u8(FINGERPRINT_DOMAIN);
        for field in fields {
            input.put_u64(field.len() as u64);
            input.put_slice(field.as_bytes());
        }
        // A fast hash is enough for the body: it is only ever compared with the same caller's
        // earlier body under the same key, so a forged collision gains them their own response.
        input.put_u64(body.len() as u64);
        input.put_u128(XxHash3_128::oneshot(body));
        Fingerprint { version, hash: self.key.compute_keyed_hash(&input) }
    }
}

/// Media type parsers reject boundaries that clients do send, such as an unquoted `--=_1`.
fn parse_boundary(head: &Parts) -> Option<&str> {
    let text = head.headers.get(CONTENT_TYPE)?.to_str().ok()?;
    if !text.get(..10)?.eq_ignore_ascii_case("multipart/") {
        return None;
    }
    let mut parameters = text.split(';').filter_map(|parameter| parameter.split_once('='));
    let (_, value) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("boundary"))?;
    Some(value.trim().trim_matches('"'))
}

/// Returns the length-prefixed pieces between the delimiters. No part may contain the delimiter
/// (RFC 2046, section 5.1.1), so the pieces do not depend on the choice of boundary.
fn remove_boundary(body: &[u8], boundary: &str) -> Vec<u8> {
    let delimiter = format!("\r\n--{boundary}");
    // The first one has no line break before it, unless there is a preamble.
    let body = body.strip_prefix(&delimiter.as_bytes()[2..]).unwrap_or(body);
    let mut pieces = Vec::with_capacity(body.len() + 8);
    let mut start = 0;
    for end in memmem::find_iter(body, &delimiter).chain([body.len()]) {
        pieces.put_u64((end - start) as u64);
        pieces.put_slice(&body[start..end]);
        start = end + delimiter.len();
    }
    pieces
}
