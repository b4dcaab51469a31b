//! A request's headers, kept for a retry in one buffer.
//!
//! Nearly every copy is never used. Cloning the map would allocate for it, and for each value that
//! was made at run time.

use http::{HeaderMap, HeaderName, HeaderValue};

/// The typical length of a header line in bytes, for the initial capacity.
const TYPICAL_LINE_LENGTH: usize = 48;

/// A line for each value: whether it is sensitive, its name, a colon and its bytes. A name cannot
/// hold a colon, and neither can hold a line break.
pub(super) struct HeaderCopy(Vec<u8>);

impl HeaderCopy {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        let mut lines = Vec::with_capacity(headers.len() * TYPICAL_LINE_LENGTH);
        for (name, value) in headers {
            lines.push(value.is_sensitive().into());
            lines.extend_from_slice(name.as_ref());
            lines.push(b':');
            lines.extend_from_slice(value.as_bytes());
            lines.push(b'\n');
        }
        Self(lines)
    }

    /// `None` if a header was created unchecked and is invalid.
    pub(super) fn restore(&self) -> Option<HeaderMap> {
        let header = |line: &[u8]| {
            let (&is_sensitive, line) = line.strip_suffix(b"\n")?.split_first()?;
            let colon = line.iter().position(|&byte| byte == b':')?;
            let mut value = HeaderValue::from_bytes(&line[colon + 1..]).ok()?;
            value.set_sensitive(is_sensitive == 1);
            Some((HeaderName::from_lowercase(&line[..colon]).ok()?, value))
        };
        self.0.split_inclusive(|&byte| byte == b'\n').map(header).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::string::bytes_regex;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn round_trip_preserves_order_and_sensitivity(
            lines in vec(
                ("host|x-a|[a-z0-9!#$%&'*+.^_`|~-]{1,70}", bytes_regex("(?-u)[\t -~\\x80-\\xff]{0,80}").unwrap(), any::<bool>()),
                0..12,
            )
        ) {
            let mut headers = HeaderMap::new();
            for (name, bytes, is_sensitive) in lines {
                let mut value = HeaderValue::from_bytes(&bytes).unwrap();
                value.set_sensitive(is_sensitive);
                headers.append(name.parse::<HeaderName>().unwrap(), value);
            }
            let listed = |headers: &HeaderMap| {
                Vec::from_iter(headers.iter().map(|(name, value)| (name.clone(), value.clone(), value.is_sensitive())))
            };
            prop_assert_eq!(listed(&HeaderCopy::of(&headers).restore().unwrap()), listed(&headers));
        }
    }
}
