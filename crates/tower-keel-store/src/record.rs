//! Records, and the claims that create and modify them.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::time::Duration;

use crate::error::StoreError;
use crate::outcome::Outcome;

const TRANSACTIONAL: u8 = 1;
/// The timeout of [`Claim::random`]. It equals the default `store_timeout`.
const TEST_CLAIM_TIMEOUT: Duration = Duration::from_secs(5);

/// Longer durations are clamped to these 100 years, so that no store's clock arithmetic overflows.
pub const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// The version of a record. Versions differ only in the input of the fingerprint.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum FormatVersion {
    /// The request body as it was sent.
    RawBody = 1,
    /// The canonical form of the request body.
    CanonicalBody = 2,
}

/// A hash of a request.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Fingerprint {
    /// Which form of the body was hashed.
    pub version: FormatVersion,
    /// The hash.
    pub hash: [u8; 16],
}

/// Identifies a record: a hash of the caller's scope and the key.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub struct RecordId([u8; 32]);

impl RecordId {
    #[doc(hidden)]
    pub fn from_bytes(hash: [u8; 32]) -> Self {
        Self(hash)
    }

    /// The hash. Its `Display` form is 64 lower-case hexadecimal digits.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

impl fmt::Display for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&blake3::Hash::from_bytes(self.0).to_hex())
    }
}

impl fmt::Debug for RecordId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RecordId({self})")
    }
}

/// A hash of a caller's identity, for stores that keep quotas.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct ScopeId([u8; 32]);

impl ScopeId {
    #[doc(hidden)]
    pub fn from_identity(identity: &[u8]) -> Self {
        Self(blake3::hash(identity).into())
    }

    /// The hash.
    pub fn as_bytes(&self) -> &[u8; 32] {
        &self.0
    }
}

/// Identifies one claim. It holds the format version, whether the route is transactional, the
/// request's fingerprint and a random owner.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Token([u8; 34]);

impl Token {
    #[doc(hidden)]
    pub fn new(fingerprint: Fingerprint, is_transactional: bool) -> Self {
        let mut bytes = [0; 34];
        bytes[0] = fingerprint.version as u8;
        bytes[1] = if is_transactional { TRANSACTIONAL } else { 0 };
        bytes[2..18].copy_from_slice(&fingerprint.hash);
        bytes[18..].copy_from_slice(uuid::Uuid::new_v4().as_bytes());
        Self(bytes)
    }

    /// Parses the output of [`as_bytes`](Self::as_bytes).
    ///
    /// # Errors
    ///
    /// If the bytes are corrupt, or of a format version that this release does not know.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, StoreError> {
        match (bytes, bytes.try_into()) {
            ([1 | 2, 0 | TRANSACTIONAL, ..], Ok(token)) => Ok(Self(token)),
            ([] | [1 | 2, ..], _) => Err(StoreError::failed("a record's token is corrupt")),
            ([version, ..], _) => Err(StoreError::failed(format!(
                "a record has format version {version}, and this release reads 1 and 2"
            ))),
        }
    }

    /// The bytes to store and to compare.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    #[doc(hidden)]
    pub fn is_transactional(&self) -> bool {
        self.0[1] == TRANSACTIONAL
    }

    #[doc(hidden)]
    pub fn fingerprint(&self) -> Fingerprint {
        let version =
            if self.0[0] == 1 { FormatVersion::RawBody } else { FormatVersion::CanonicalBody };
        Fingerprint { version, hash: std::array::from_fn(|index| self.0[2 + index]) }
    }
}

/// Each of these types ends in random bytes, so hashing the last eight is uniform enough.
macro_rules! impl_hash_by_suffix {
    ($($type:ty),*) => {$(
        impl Hash for $type {
            #[inline]
            fn hash<H: Hasher>(&self, state: &mut H) {
                state.write_u64(u64::from_ne_bytes(*self.0.last_chunk().expect("it has at least 8 bytes")));
            }
        }
    )*};
}

impl_hash_by_suffix!(RecordId, ScopeId, Token);

/// One attempt to acquire a record.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The record.
    pub id: RecordId,
    /// The caller, or `None` for a single tenant. The `id` already depends on it.
    pub scope: Option<ScopeId>,
    /// The token that the record must have for this claim to modify it.
    pub token: Token,
    /// How long the owner counts as alive without a renewal. At most 100 years; zero ends a lease.
    pub lease: Duration,
    /// How long the record is kept after its lease or its outcome. At most 100 years.
    pub retention: Duration,
    /// The timeout of one store operation. A connection that has been unresponsive for this long
    /// should not be reused.
    pub timeout: Duration,
}

impl Claim {
    /// Clamps each duration to [`MAX_DURATION`].
    #[doc(hidden)]
    pub fn new(
        id: RecordId,
        scope: Option<ScopeId>,
        token: Token,
        lease: Duration,
        retention: Duration,
        timeout: Duration,
    ) -> Self {
        Self {
            id,
            scope,
            token,
            lease: lease.min(MAX_DURATION),
            retention: retention.min(MAX_DURATION),
            timeout: timeout.min(MAX_DURATION),
        }
    }

    /// Creates a claim on a random id, to test a store.
    pub(crate) fn random(lease: Duration, retention: Duration) -> Self {
        let fingerprint = Fingerprint { version: FormatVersion::RawBody, hash: [0xff; 16] };
        let token = Token::new(fingerprint, false);
        let id = RecordId(blake3::hash(token.as_bytes()).into());
        Self::new(id, None, token, lease, retention, TEST_CLAIM_TIMEOUT)
    }
}

#[cfg(any(feature = "postgres", feature = "redis", feature = "sqlite"))]
impl Claim {
    pub(crate) fn lease_millis(&self) -> i64 {
        self.lease.as_nanos().div_ceil(1_000_000) as i64
    }

    pub(crate) fn retention_millis(&self) -> i64 {
        self.retention.as_nanos().div_ceil(1_000_000) as i64
    }
}

/// A record as [`Store::claim`](crate::Store::claim) found or created it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Record {
    /// The token of the claim that created it.
    pub token: Token,
    /// Whether the store's clock has reached the end of the lease. Unused once there is an outcome.
    pub lease_ended: bool,
    /// How the handler finished, if it has.
    pub outcome: Option<Outcome>,
}

impl Record {
    /// Creates a record with these fields.
    pub fn new(token: Token, lease_ended: bool, outcome: Option<Outcome>) -> Self {
        Self { token, lease_ended, outcome }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_version_error_names_version() {
        let error = Token::from_bytes(&[3; 50]).unwrap_err();
        assert!(error.to_string().contains("format version 3"), "{error}");
    }

    #[test]
    fn truncated_token_is_rejected() {
        let token =
            Token::new(Fingerprint { version: FormatVersion::RawBody, hash: [7; 16] }, true);
        assert_eq!(Token::from_bytes(token.as_bytes()).unwrap(), token);
        for length in 0..token.as_bytes().len() {
            assert!(Token::from_bytes(&token.as_bytes()[..length]).is_err());
        }
    }
}
