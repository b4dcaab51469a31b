//! The encoding of a handler's result. `docs/idempotency.md` gives the layout.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

const RESPONSE: u8 = 0;
const NOT_STORED: u8 = 1;
const FAILED: u8 = 2;

/// How a handler finished. To a store it is opaque bytes, and cheap to clone.
#[derive(Clone)]
pub struct Outcome(Bytes);

/// The content of an [`Outcome`].
#[derive(Clone, Debug, PartialEq)]
pub enum DecodedOutcome {
    /// The handler's complete response.
    Response {
        /// Its status.
        status: StatusCode,
        /// Its headers.
        headers: HeaderMap,
        /// Its body.
        body: Bytes,
        /// Its trailers, if it had any.
        trailers: Option<HeaderMap>,
    },
    /// The status of a response that was too large or too slow to store.
    NotStored(StatusCode),
    /// The handler panicked, or returned an error instead of a complete response.
    Failed,
}

impl Outcome {
    /// The maximum size of an outcome without a response.
    pub(crate) const MARKER_SIZE: usize = 3;

    /// Wraps the output of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Self {
        Self(bytes.into())
    }

    /// The bytes to store. There is always at least one.
    pub fn to_bytes(&self) -> Bytes {
        self.0.clone()
    }

    /// The length of [`to_bytes`](Self::to_bytes).
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Copies `body`, which may be a slice that would keep a larger buffer alive.
    #[doc(hidden)]
    pub fn from_response(
        status: StatusCode,
        headers: &HeaderMap,
        body: &[u8],
        trailers: Option<&HeaderMap>,
    ) -> Self {
        let field_bytes = get_encoded_size(headers) + trailers.map_or(0, get_encoded_size);
        let mut output = Vec::with_capacity(12 + field_bytes + body.len());
        output.put_u8(RESPONSE);
        output.put_u16(status.as_u16());
        write_fields(&mut output, headers);
        output.put_u8(trailers.is_some().into());
        if let Some(trailers) = trailers {
            write_fields(&mut output, trailers);
        }
        output.put_u64(body.len() as u64);
        output.put_slice(body);
        Self::from_bytes(output)
    }

    #[doc(hidden)]
    pub fn not_stored(status: StatusCode) -> Self {
        let [high, low] = status.as_u16().to_be_bytes();
        Self::from_bytes(vec![NOT_STORED, high, low])
    }

    #[doc(hidden)]
    pub fn failed() -> Self {
        Self::from_bytes(&[FAILED][..])
    }

    /// Replaces a response with a marker that keeps only its status.
    pub(crate) fn without_response(&self) -> Self {
        match self.0[..] {
            [RESPONSE, high, low, ..] => Self::from_bytes(vec![NOT_STORED, high, low]),
            _ => self.clone(),
        }
    }

    /// Returns `None` if the bytes are corrupt.
    #[doc(hidden)]
    pub fn decode(self) -> Option<DecodedOutcome> {
        let mut input = self.0;
        let decoded = match input.try_get_u8().ok()? {
            RESPONSE => {
                let status = read_status(&mut input)?;
                let headers = read_fields(&mut input)?;
                let trailers = match input.try_get_u8().ok()? {
                    0 => None,
                    1 => Some(read_fields(&mut input)?),
                    _ => return None,
                };
                let length = input.try_get_u64().ok()?;
                if input.len() as u64 != length {
                    return None;
                }
                return Some(DecodedOutcome::Response { status, headers, body: input, trailers });
            }
            NOT_STORED => DecodedOutcome::NotStored(read_status(&mut input)?),
            FAILED => DecodedOutcome::Failed,
            _ => return None,
        };
        input.is_empty().then_some(decoded)
    }
}

/// Omits the response.
impl fmt::Debug for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outcome").field("size", &self.size()).finish()
    }
}

fn get_encoded_size(fields: &HeaderMap) -> usize {
    4 + fields.iter().map(|(name, value)| 9 + name.as_str().len() + value.len()).sum::<usize>()
}

// No length in a stored outcome exceeds 32 bits, since `max_response_bytes` is less than that.
fn write_fields(output: &mut Vec<u8>, fields: &HeaderMap) {
    output.put_u32(fields.len() as u32);
    for (name, value) in fields {
        for text in [name.as_str().as_bytes(), value.as_bytes()] {
            output.put_u32(text.len() as u32);
            output.put_slice(text);
        }
        output.put_u8(value.is_sensitive().into());
    }
}

fn read_fields(input: &mut Bytes) -> Option<HeaderMap> {
    let mut fields = HeaderMap::new();
    for _ in 0..input.try_get_u32().ok()? {
        let name = HeaderName::from_bytes(&read_bytes(input)?).ok()?;
        let mut value = HeaderValue::from_maybe_shared(read_bytes(input)?).ok()?;
        value.set_sensitive(input.try_get_u8().ok()? != 0);
        fields.try_append(name, value).ok()?;
    }
    Some(fields)
}

fn read_bytes(input: &mut Bytes) -> Option<Bytes> {
    let length = input.try_get_u32().ok()? as usize;
    if length > input.len() {
        return None;
    }
    Some(input.split_to(length))
}

fn read_status(input: &mut Bytes) -> Option<StatusCode> {
    StatusCode::from_u16(input.try_get_u16().ok()?).ok()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::option;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn generate_fields() -> impl Strategy<Value = HeaderMap> {
        let value = vec(prop_oneof![0x20..0x7f_u8, 0x80..=0xff_u8], 0..20);
        vec(("[a-c]{1,2}", value), 0..6).prop_map(|fields| {
            let parse = |(name, value): (String, Vec<u8>)| {
                (name.parse::<HeaderName>().unwrap(), HeaderValue::from_bytes(&value).unwrap())
            };
            fields.into_iter().map(parse).collect()
        })
    }

    prop_compose! {
        fn generate_responses()(
            status in 100..1000_u16,
            headers in generate_fields(),
            trailers in option::of(generate_fields()),
            length in 0..50_usize,
            byte: u8,
        ) -> (Outcome, DecodedOutcome) {
            let status = StatusCode::from_u16(status).unwrap();
            let body = Bytes::from(vec![byte; length]);
            let outcome = Outcome::from_response(status, &headers, &body, trailers.as_ref());
            (outcome, DecodedOutcome::Response { status, headers, body, trailers })
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn response_round_trips((outcome, decoded) in generate_responses()) {
            prop_assert_eq!(outcome.size(), outcome.to_bytes().len());
            prop_assert_eq!(Outcome::from_bytes(outcome.to_bytes()).decode(), Some(decoded.clone()));
            prop_assert_eq!(outcome.decode(), Some(decoded));
        }

        #[test]
        fn truncated_outcome_is_rejected((outcome, _) in generate_responses(), length: prop::sample::Index) {
            let bytes = outcome.to_bytes();
            prop_assert_eq!(Outcome::from_bytes(bytes.slice(..length.index(bytes.len()))).decode(), None);
        }

        #[test]
        fn corrupt_outcome_keeps_its_size((outcome, _) in generate_responses(), index in 0..200_usize, byte: u8) {
            let mut bytes = outcome.to_bytes().to_vec();
            bytes[index % outcome.size()] = byte;
            if let Some(DecodedOutcome::Response { status, headers, body, trailers }) = Outcome::from_bytes(bytes).decode() {
                let reencoded = Outcome::from_response(status, &headers, &body, trailers.as_ref());
                prop_assert_eq!(reencoded.size(), outcome.size());
            }
        }
    }
}
