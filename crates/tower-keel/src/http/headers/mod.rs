//! The headers that the layers read and write. A malformed value is ignored unless noted.

pub(crate) mod advice;

use std::fmt::NumBuffer;
use std::time::Duration;

pub use crate::problem::{GRPC_PUSHBACK, GRPC_STATUS, RETRY_AFTER_MS, SHOULD_RETRY};
use http::{HeaderMap, HeaderName, HeaderValue};

/// The key that makes a request safe to send again.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
/// `true` on a stored response that is sent again.
pub const IDEMPOTENT_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
/// The milliseconds that an HTTP caller will wait.
pub const EXPECTED_TIMEOUT: HeaderName = HeaderName::from_static("x-envoy-expected-rq-timeout-ms");
/// The time that a gRPC caller will wait.
pub const GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// How many attempts came before this one.
pub const GRPC_PREVIOUS_ATTEMPTS: HeaderName =
    HeaderName::from_static("grpc-previous-rpc-attempts");

/// The units of `grpc-timeout` in nanoseconds, finest first.
const GRPC_UNITS: [(u8, u64); 6] = [
    (b'n', 1),
    (b'u', 1_000),
    (b'm', 1_000_000),
    (b'S', 1_000_000_000),
    (b'M', 60_000_000_000),
    (b'H', 3_600_000_000_000),
];
const GRPC_MAX_AMOUNT: u64 = 99_999_999;

/// The time that `grpc-timeout` allows.
#[inline]
pub fn grpc_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) =
        find_uncommon_header(headers, &GRPC_TIMEOUT)?.as_bytes().trim_ascii().split_last()?;
    let amount = parse_integer(digits).filter(|&amount| amount <= GRPC_MAX_AMOUNT)?;
    let &(_, nanos) = GRPC_UNITS.iter().find(|(letter, _)| letter == unit)?;
    Some(Duration::from_nanos(nanos) * amount as u32)
}

/// The time that a header of milliseconds allows. Zero means no limit, as it does to Envoy.
#[inline]
pub fn timeout_ms(headers: &HeaderMap, name: &HeaderName) -> Option<Duration> {
    parse_integer(find_uncommon_header(headers, name)?.as_bytes())
        .filter(|&millis| millis > 0)
        .map(Duration::from_millis)
}

/// At least 1, since zero would mean no limit. `None` if the milliseconds overflow a `u32`.
#[inline]
pub(crate) fn timeout_ms_value(time: Duration) -> Option<HeaderValue> {
    Some(u32::try_from(time.as_millis()).ok()?.max(1).into())
}

/// Rounded down to the finest unit that fits. `None` if none does.
pub(crate) fn grpc_timeout_value(time: Duration) -> Option<HeaderValue> {
    let fits = |&(_, nanos): &(u8, u64)| {
        time.as_nanos() < u128::from(nanos) * u128::from(GRPC_MAX_AMOUNT + 1)
    };
    let (unit, nanos) = GRPC_UNITS.into_iter().find(fits)?;
    let amount = (time.as_nanos() / u128::from(nanos)) as u32;
    let mut digits = NumBuffer::new();
    let text = [amount.max(1).format_into(&mut digits).as_bytes(), &[unit]].concat();
    HeaderValue::try_from(text).ok()
}

/// The code in `grpc-status`. One that cannot be read is `UNKNOWN`.
#[inline]
pub fn grpc_status(headers: &HeaderMap) -> Option<u16> {
    let code = parse_integer(find_uncommon_header(headers, &GRPC_STATUS)?.as_bytes())
        .and_then(|code| code.try_into().ok());
    Some(code.unwrap_or(crate::http::code::UNKNOWN))
}

/// Looks up a header that is usually absent. Comparing a few names is faster than hashing a long
/// one.
#[inline]
pub(crate) fn find_uncommon_header<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> Option<&'a HeaderValue> {
    headers.keys().any(|present| present == name).then(|| headers.get(name))?
}

/// Digits only, saturating.
fn parse_integer(text: &[u8]) -> Option<u64> {
    let digits = Some(text.trim_ascii()).filter(|digits| !digits.is_empty())?;
    digits.iter().try_fold(0u64, |number, &digit| {
        let digit = char::from(digit).to_digit(10)?;
        Some(number.saturating_mul(10).saturating_add(digit.into()))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn headers(lines: &[(&'static str, &str)]) -> HeaderMap {
        lines.iter().map(|&(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect()
    }

    #[test]
    fn grpc_timeout_syntax() {
        let time = |value| grpc_timeout(&headers(&[("grpc-timeout", value)]));
        assert_eq!(time("200m"), Some(Duration::from_millis(200)));
        assert_eq!(time("99999999H"), Some(Duration::from_hours(99_999_999)));
        for malformed in ["", "m", "200", "200s", "-1S", "100000000n"] {
            assert_eq!(time(malformed), None, "{malformed}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn grpc_timeout_round_trip(nanos in 1u64..) {
            let time = Duration::from_nanos(nanos >> (nanos % 64)).max(Duration::from_nanos(1));
            let written = HeaderMap::from_iter([(GRPC_TIMEOUT, grpc_timeout_value(time).unwrap())]);
            let read = grpc_timeout(&written).unwrap();
            prop_assert!(read <= time && time - read <= time / 100_000);
        }

        #[test]
        fn integer_parsing_matches_std(text in "[0-9]{1,19}|[ -~]{0,12}") {
            let expected = text.trim().parse().ok().filter(|_| !text.contains('+'));
            let sent = headers(&[("x-ms", &text)]);
            let millis = expected.filter(|&millis| millis > 0).map(Duration::from_millis);
            prop_assert_eq!(timeout_ms(&sent, &HeaderName::from_static("x-ms")), millis);
        }
    }
}
