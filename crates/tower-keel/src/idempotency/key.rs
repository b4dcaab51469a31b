//! The `Idempotency-Key` header, and the identifiers that are derived from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::http::headers::IDEMPOTENCY_KEY;
use http::{HeaderMap, HeaderValue};
use tower_keel_store::{RecordId, ScopeId};

const MAX_KEY_LENGTH: usize = 255;

// The first byte of each hash input, for domain separation. Stored records depend on these values.
const RECORD_DOMAIN: u8 = b'r';
pub(crate) const FINGERPRINT_DOMAIN: u8 = b'f';
const STEP_DOMAIN: u8 = b's';

/// The key of the request that a handler is running for.
///
/// [`IdempotencyLayer`](crate::idempotency::IdempotencyLayer) puts it in the extensions of each keyed request.
/// With the `axum` feature it is also an extractor; take `Option<RequestKey>` where the key is
/// optional.
#[derive(Clone)]
pub struct RequestKey(Arc<Inner>);

struct Inner {
    text: String,
    scope: Option<ScopeId>,
    record_id: RecordId,
    /// Derived from the scope and the key, and is never stored.
    secret: [u8; 32],
    is_released: AtomicBool,
}

impl RequestKey {
    /// The key that the caller sent, without quotes or escapes.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// A key for one of the handler's own outgoing calls, in the form of a UUID.
    ///
    /// It is a hash of the caller's scope, the incoming key and `step`. So it is the same each time
    /// this request runs, on any replica, and differs between callers and between steps.
    pub fn derive(&self, step: &str) -> String {
        let mut hasher = blake3::Hasher::new_keyed(&self.0.secret);
        hasher.update(&[STEP_DOMAIN]).update(step.as_bytes());
        uuid::Builder::from_custom_bytes(copy_prefix(hasher.finalize().as_bytes()))
            .into_uuid()
            .to_string()
    }

    /// Declares that the handler has had no effect, so its response is not stored and a repeat runs it
    /// again.
    ///
    /// It takes effect once the handler has responded, and is ignored if the handler panics or
    /// times out. On a transactional route the handler's writes are rolled back.
    pub fn release(&self) {
        self.0.is_released.store(true, Ordering::Release);
    }

    pub(crate) fn new(scope: Option<ScopeId>, text: String) -> Self {
        let mut hasher =
            blake3::Hasher::new_keyed(&scope.map_or([0; 32], |scope| *scope.as_bytes()));
        let mut output = [0; 64];
        hasher.update(&[RECORD_DOMAIN]).update(text.as_bytes()).finalize_xof().fill(&mut output);
        let record_id = RecordId::from_bytes(copy_prefix(&output));
        let secret = copy_prefix(&output[32..]);
        Self(Arc::new(Inner {
            text,
            scope,
            record_id,
            secret,
            is_released: AtomicBool::new(false),
        }))
    }

    pub(crate) fn scope(&self) -> Option<ScopeId> {
        self.0.scope
    }

    pub(crate) fn record_id(&self) -> RecordId {
        self.0.record_id
    }

    pub(crate) fn is_released(&self) -> bool {
        self.0.is_released.load(Ordering::Acquire)
    }

    /// Someone who can read the store, but does not know the key, cannot test guesses at `input`.
    pub(crate) fn compute_keyed_hash(&self, input: &[u8]) -> [u8; 16] {
        copy_prefix(blake3::keyed_hash(&self.0.secret, input).as_bytes())
    }
}

// The key is omitted, since requests and their extensions get logged.
opaque_debug!(RequestKey);

fn copy_prefix<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes[index])
}

/// Why a key was rejected.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum KeyError {
    Empty,
    TooLong,
    Repeated,
    NotPrintable,
    BadQuoting,
}

impl KeyError {
    pub(crate) fn message(self) -> &'static str {
        match self {
            Self::Empty => "The Idempotency-Key header is empty.",
            Self::TooLong => "The Idempotency-Key header is longer than 255 characters.",
            Self::Repeated => "The request has more than one Idempotency-Key header.",
            Self::NotPrintable => "The Idempotency-Key header must be printable ASCII.",
            Self::BadQuoting => {
                "The Idempotency-Key header starts with a quote but is not one quoted string."
            }
        }
    }
}

/// Reads the request's key, if it has one. The quoted and bare spellings give the same text.
pub(crate) fn parse_key(headers: &HeaderMap) -> Result<Option<String>, KeyError> {
    let mut values = headers.get_all(IDEMPOTENCY_KEY).iter();
    match (values.next(), values.next()) {
        (None, _) => Ok(None),
        (Some(value), None) => parse_value(value).map(Some),
        (Some(_), Some(_)) => Err(KeyError::Repeated),
    }
}

fn parse_value(value: &HeaderValue) -> Result<String, KeyError> {
    let text = value.to_str().map_err(|_| KeyError::NotPrintable)?.trim_ascii();
    if text.contains('\t') {
        return Err(KeyError::NotPrintable);
    }
    let key = if text.starts_with('"') {
        let item: sfv::Item = sfv::Parser::new(text).parse().map_err(|_| KeyError::BadQuoting)?;
        item.bare_item.as_string().ok_or(KeyError::BadQuoting)?.as_str().to_owned()
    } else {
        text.to_owned()
    };
    match key.len() {
        0 => Err(KeyError::Empty),
        1..=MAX_KEY_LENGTH => Ok(key),
        _ => Err(KeyError::TooLong),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse_bytes(value: impl AsRef<[u8]>) -> Result<String, KeyError> {
        parse_value(&HeaderValue::from_bytes(value.as_ref()).unwrap())
    }

    #[test]
    fn invalid_key_errors() {
        assert_eq!(parse_bytes(""), Err(KeyError::Empty));
        assert_eq!(parse_bytes(r#""""#), Err(KeyError::Empty));
        assert_eq!(parse_bytes("k".repeat(256)), Err(KeyError::TooLong));
        assert_eq!(parse_bytes(format!("\"{}\"", "k".repeat(256))), Err(KeyError::TooLong));
        assert_eq!(parse_bytes("clé"), Err(KeyError::NotPrintable));
        assert_eq!(parse_bytes("a\tb"), Err(KeyError::NotPrintable));
        assert_eq!(parse_bytes(r#""open"#), Err(KeyError::BadQuoting));
        assert_eq!(parse_bytes(r#""a", "b""#), Err(KeyError::BadQuoting));
        assert_eq!(parse_bytes(r#""a\n""#), Err(KeyError::BadQuoting));

        let twice = ["a", "a"].map(|key| (IDEMPOTENCY_KEY, HeaderValue::from_static(key)));
        assert_eq!(parse_key(&HeaderMap::from_iter(twice)), Err(KeyError::Repeated));
    }

    #[test]
    fn parameters_are_ignored() {
        assert_eq!(parse_bytes(r#""order-1";attempt=2"#).unwrap(), "order-1");
    }

    #[test]
    fn max_length_key_is_accepted() {
        assert_eq!(parse_bytes("k".repeat(255)).unwrap().len(), 255);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn quoted_and_bare_keys_are_equal(key in "[!#-~]([ -~]{0,253}[!-~])?") {
            let quoted = format!("\"{}\"", key.replace('\\', r"\\").replace('"', "\\\""));
            prop_assert_eq!(parse_bytes(quoted), Ok(key.clone()));
            prop_assert_eq!(parse_bytes(&key), Ok(key));
        }

        #[test]
        fn only_short_printable_keys_are_accepted(value in "\"?[\t -~é]{0,300}\"?") {
            if let Ok(key) = parse_bytes(value) {
                prop_assert!((1..=255).contains(&key.len()));
                prop_assert!(key.bytes().all(|byte| (0x20..=0x7e).contains(&byte)));
            }
        }
    }
}
