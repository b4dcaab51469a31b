//! Parses the headers with which servers specify whether and when to retry.

use std::iter;
use std::time::{Duration, SystemTime};

use crate::problem::{FAILURE_KIND, LASTING, RETRY_AFTER_MS};
use crate::verdict::RetryHint;
use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

use super::{GRPC_PUSHBACK, IDEMPOTENT_REPLAYED, SHOULD_RETRY, parse_integer};

/// Aliases of `retry-after-ms`: Azure's and AWS's.
const RETRY_AFTER_MS_ALIASES: [&str; 2] = ["x-ms-retry-after-ms", "x-amz-retry-after"];

/// Header names for a quota's reset time and remaining count, the most precise first.
const QUOTAS: [(&str, &str); 4] = [
    ("x-ratelimit-reset-after", "x-ratelimit-remaining"),
    ("ratelimit-reset", "ratelimit-remaining"),
    ("x-ratelimit-reset", "x-ratelimit-remaining"),
    ("x-rate-limit-reset", "x-rate-limit-remaining"),
];

/// The same for servers that keep several quotas at once, as OpenAI's do.
const PARALLEL_QUOTAS: [(&str, &str); 2] = [
    ("x-ratelimit-reset-requests", "x-ratelimit-remaining-requests"),
    ("x-ratelimit-reset-tokens", "x-ratelimit-remaining-tokens"),
];

/// The threshold from which a number of seconds is a Unix time. As a delay it would exceed thirty
/// years.
const MIN_UNIX_TIME: Duration = Duration::from_secs(1_000_000_000);

/// The retry information in a failed response's headers and trailers.
#[derive(Debug, Default)]
pub(crate) struct RetryHeaders {
    pub(crate) wait: Option<Duration>,
    pub(crate) has_retry_after: bool,
    pub(crate) should_retry: Option<bool>,
    pub(crate) is_quota_exhausted: bool,
    /// Set by Envoy, which does not retry such a response itself.
    pub(crate) is_rate_limited: bool,
    pub(crate) is_replayed: bool,
    pub(crate) is_lasting: bool,
}

impl RetryHeaders {
    pub(crate) fn parse<'a>(fields: impl Iterator<Item = &'a HeaderMap> + Clone) -> Self {
        let text = |name: &str| fields.clone().find_map(|fields| text(fields, name));
        let flag = |name: &str| {
            list(text(name)?)
                .filter_map(|flag| flag.to_ascii_lowercase().parse::<bool>().ok())
                .min()
        };
        let pushback = text(GRPC_PUSHBACK.as_str()).map(|millis| parse_integer(millis.as_bytes()));
        let retry_after = pushback.flatten().map(Duration::from_millis);
        let retry_after = retry_after.or_else(|| fields.clone().find_map(parse_retry_after));
        let quotas = || fields.clone().flat_map(quotas);
        Self {
            wait: retry_after.or_else(|| quotas().filter_map(Quota::wait).max()),
            has_retry_after: retry_after.is_some(),
            should_retry: match pushback {
                // Negative and malformed pushback both mean stop.
                Some(None) => Some(false),
                _ => SHOULD_RETRY.iter().filter_map(|name| flag(name.as_str())).min(),
            },
            is_quota_exhausted: quotas().any(|quota| quota.is_exhausted == Some(true)),
            is_rate_limited: text("x-envoy-ratelimited").is_some(),
            is_replayed: flag(IDEMPOTENT_REPLAYED.as_str()) == Some(true),
            is_lasting: text(FAILURE_KIND.as_str()) == Some(LASTING),
        }
    }

    pub(crate) fn advice(&self) -> RetryHint {
        let mut advice = RetryHint::default();
        advice.wait = self.wait;
        advice.stop = self.should_retry == Some(false)
            || self.is_replayed
            || self.is_rate_limited && self.wait.is_none();
        advice
    }
}

/// An explicit retry delay. A header in milliseconds takes precedence, as it is more precise.
fn parse_retry_after(fields: &HeaderMap) -> Option<Duration> {
    let in_millis = |name| Some(list(text(fields, name)?).filter_map(seconds).max()? / 1000);
    let until = |name| {
        let lines = fields.get_all(name).iter().filter_map(|line| line.to_str().ok());
        // A proxy may have folded several lines into one, and a date has a comma of its own.
        let values = lines.flat_map(|line| line.split(',').chain([line]));
        values.filter_map(|value| parse_delay(value.trim(), fields)).max()
    };
    in_millis(RETRY_AFTER_MS.as_str())
        .or_else(|| RETRY_AFTER_MS_ALIASES.into_iter().find_map(in_millis))
        .or_else(|| [RETRY_AFTER.as_str(), "x-retry-after"].into_iter().find_map(until))
        .or_else(|| retry_info(fields))
}

struct Quota {
    reset_after: Option<Duration>,
    is_exhausted: Option<bool>,
}

impl Quota {
    fn new(reset: Option<&str>, remaining: Option<&str>, fields: &HeaderMap) -> Self {
        Self {
            reset_after: reset.and_then(|time| parse_delay(time, fields)),
            is_exhausted: remaining.and_then(seconds).map(|remaining| remaining.is_zero()),
        }
    }

    /// Servers describe their quotas in every response, also on one that failed for another reason.
    fn wait(self) -> Option<Duration> {
        self.reset_after.filter(|_| self.is_exhausted != Some(false))
    }
}

fn quotas(fields: &HeaderMap) -> impl Iterator<Item = Quota> {
    // Each header may be a list, with an item for each of several windows.
    let windows = move |(reset, remaining)| {
        let items = |name| text(fields, name).into_iter().flat_map(list).map(Some);
        let count = items(reset).count().max(items(remaining).count());
        let padded = |name| items(name).chain(iter::repeat(None));
        let whole_date = text(fields, reset).filter(|text| text.starts_with(char::is_alphabetic));
        let count = whole_date.map_or(count, |_| 1);
        let pairs = padded(reset).zip(padded(remaining)).take(count);
        pairs.map(move |(reset, remaining)| Quota::new(whole_date.or(reset), remaining, fields))
    };
    let find_quota_headers =
        |test: fn(Quota) -> bool| QUOTAS.into_iter().find(|&names| windows(names).any(test));
    let main = find_quota_headers(|quota| quota.reset_after.is_some())
        .or_else(|| find_quota_headers(|quota| quota.is_exhausted.is_some()));

    // The IETF draft's `"name";r=0;t=30, ...`, and its earlier `limit=9, remaining=0, reset=30`.
    let lines = fields.get_all("ratelimit").iter().filter_map(|line| line.to_str().ok());
    let drafts = lines.flat_map(|line| line.split(',').chain([line])).filter_map(|policy| {
        let value = |names: [&str; 2]| {
            let mut pairs = policy.split([',', ';']).filter_map(|pair| pair.trim().split_once('='));
            pairs.find(|(name, _)| names.contains(name)).map(|(_, value)| value)
        };
        Some(Quota::new(value(["t", "reset"]), Some(value(["r", "remaining"])?), fields))
    });
    main.into_iter().chain(PARALLEL_QUOTAS).flat_map(windows).chain(drafts)
}

/// Reads seconds, a Unix time in seconds or milliseconds, a date, or a time with units. A point in
/// time is measured against the response's own `Date`, as the two clocks may differ.
fn parse_delay(value: &str, fields: &HeaderMap) -> Option<Duration> {
    let point = match seconds(value) {
        Some(wait) if wait < MIN_UNIX_TIME || wait == Duration::MAX => return Some(wait),
        Some(unix) if unix < MIN_UNIX_TIME * 1000 => SystemTime::UNIX_EPOCH + unix,
        Some(unix_millis) => SystemTime::UNIX_EPOCH + unix_millis / 1000,
        None => match humantime::parse_duration(value) {
            Ok(wait) => return Some(wait),
            Err(_) => {
                httpdate::parse_http_date(&value.replace(" UTC", " GMT").replace(" +0000", " GMT"))
                    .ok()
                    .or_else(|| humantime::parse_rfc3339_weak(value).ok())?
            }
        },
    };
    let date = text(fields, DATE.as_str()).and_then(|date| httpdate::parse_http_date(date).ok());
    Some(point.duration_since(date.unwrap_or_else(SystemTime::now)).unwrap_or_default())
}

/// Digits with any decimals, saturating.
fn seconds(value: &str) -> Option<Duration> {
    let is_decimal = value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
    let seconds = value.parse().ok().filter(|_| is_decimal)?;
    Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
}

/// The items of a header that a proxy may have folded from several lines.
fn list(line: &str) -> impl Iterator<Item = &str> {
    line.split(',').map(str::trim)
}

fn text<'a>(fields: &'a HeaderMap, name: &str) -> Option<&'a str> {
    fields.get(name)?.to_str().ok().map(str::trim)
}

/// `google.rpc.RetryInfo`, among a status's details or in a trailer of its own.
#[cfg(feature = "tonic")]
fn retry_info(fields: &HeaderMap) -> Option<Duration> {
    use prost::Message;
    use tonic::metadata::{Binary, MetadataValue};
    use tonic_types::{RetryInfo, RpcStatusExt, pb};

    let decoded = |name| -> Option<bytes::Bytes> {
        let field = HeaderMap::from_iter([(
            http::HeaderName::from_static(name),
            fields.get(name)?.clone(),
        )]);
        tonic::metadata::MetadataMap::from_headers(field)
            .get_bin(name)
            .map(MetadataValue::<Binary>::to_bytes)?
            .ok()
    };
    let in_details =
        || pb::Status::decode(decoded("grpc-status-details-bin")?).ok()?.get_details_retry_info();
    let alone =
        || pb::RetryInfo::decode(decoded("google.rpc.retryinfo-bin")?).ok().map(RetryInfo::from);
    in_details().or_else(alone)?.retry_delay
}

#[cfg(not(feature = "tonic"))]
fn retry_info(_: &HeaderMap) -> Option<Duration> {
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// For lines that are written `name: value | name: value`, at Unix time 1,799,159,340.
    fn advice(lines: &str) -> RetryHint {
        let lines = lines.split(" | ").chain(["date: Tue, 05 Jan 2027 14:29:00 GMT"]);
        let fields: HeaderMap = lines
            .map(|line| line.split_once(": ").unwrap())
            .map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap()))
            .collect();
        RetryHeaders::parse([&fields].into_iter()).advice()
    }

    #[test]
    fn retry_delay_formats() {
        for lines in [
            "retry-after:  060 ",
            "retry-after: 60.0",
            "retry-after: 60, 60",
            "retry-after: 1 | retry-after: 60",
            "retry-after: Tue, 05 Jan 2027 14:30:00 GMT",
            "retry-after: Tuesday, 05-Jan-27 14:30:00 GMT",
            "retry-after: Tue Jan  5 14:30:00 2027",
            "retry-after: Tue, 05 Jan 2027 14:30:00 UTC",
            "retry-after: Tue, 05 Jan 2027 14:30:00 +0000",
            "retry-after-ms: 60000 | retry-after: 61",
            "retry-after-ms: 60000, 60000",
            "x-ratelimit-reset: 60, 60",
            "x-ratelimit-reset: 1, 60, 900 | x-ratelimit-remaining: 0, 0, 70",
            "x-ms-retry-after-ms: 60000",
            "x-amz-retry-after: 60000",
            "x-retry-after: 60",
            "grpc-retry-pushback-ms: 60000",
            "ratelimit-reset: 60",
            "x-ratelimit-reset: 60 | x-ratelimit-remaining: 0",
            "x-ratelimit-reset: 1799159400",
            "x-ratelimit-reset: 1799159400000",
            "x-ratelimit-reset: 2027-01-05T14:30:00Z",
            "x-rate-limit-reset: 1799159400",
            "x-ratelimit-reset-after: 60.000 | x-ratelimit-reset: 1799159401",
            "x-ratelimit-reset-requests: 20ms | x-ratelimit-reset-tokens: 1m0s",
            r#"ratelimit: "day";r=7;t=9000, "burst";r=0;t=60"#,
            "ratelimit: limit=100, remaining=0, reset=60",
            "retry-after: 60 | x-ratelimit-reset: 3600",
        ] {
            assert_eq!(advice(lines).wait, Some(Duration::from_secs(60)), "{lines}");
        }
    }

    #[test]
    fn past_date_and_overflow_saturate() {
        assert_eq!(advice("retry-after: Tue, 05 Jan 2027 14:00:00 GMT").wait, Some(Duration::ZERO));
        assert_eq!(advice("retry-after: 99999999999999999999999").wait, Some(Duration::MAX));
    }

    #[test]
    fn malformed_values_and_available_quotas_ignored() {
        for lines in [
            "retry-after: ",
            "retry-after: -1",
            "retry-after: 1e3",
            "retry-after: NaN",
            "retry-after: soon",
            "grpc-status-details-bin: %%%",
            "x-ratelimit-reset: 3600 | x-ratelimit-remaining: 4999",
            "ratelimit: limit=100, remaining=1, reset=60",
        ] {
            assert_eq!(advice(lines), RetryHint::default(), "{lines}");
        }
    }

    #[test]
    fn stop_retry_headers() {
        for line in [
            "should-retry: False",
            "x-should-retry: false",
            "x-should-retry: false, false",
            "stripe-should-retry: false",
            "idempotent-replayed: true",
            "grpc-retry-pushback-ms: -1",
            "grpc-retry-pushback-ms: later",
        ] {
            assert!(advice(&format!("{line} | retry-after: 1")).stop, "{line}");
        }
        assert!(advice("x-envoy-ratelimited: true").stop);
        assert!(!advice("x-envoy-ratelimited: true | x-ratelimit-reset: 1").stop);
    }

    #[cfg(feature = "tonic")]
    #[test]
    fn google_retry_info() {
        use tonic_types::{ErrorDetails, StatusExt};

        let minute = Some(Duration::from_secs(60));
        let details = ErrorDetails::with_retry_info(minute);
        let status = tonic::Status::with_error_details(tonic::Code::ResourceExhausted, "", details);
        assert_eq!(parse_retry_after(status.into_http::<()>().headers()), minute);
        assert_eq!(advice("google.rpc.retryinfo-bin: CgIIPA").wait, minute);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_integer_parses(digits in "[0-9]{1,25}") {
            let wait = advice(&format!("retry-after: {digits}")).wait.unwrap();
            prop_assert!(digits.len() > 9 || wait.as_secs() == digits.parse::<u64>().unwrap());
        }

        #[test]
        fn date_is_relative_to_date_header(now in 0u64..4_000_000_000, wait in 0u64..1_000_000) {
            let date = |secs| httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + Duration::from_secs(secs));
            let lines = format!("date: {} | retry-after: {}", date(now), date(now + wait));
            prop_assert_eq!(advice(&lines).wait, Some(Duration::from_secs(wait)));
        }
    }
}
