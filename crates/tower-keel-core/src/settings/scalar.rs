//! Parses single values. Each goes through its text, so `64`, `64.0` and `"64"` are equal in every
//! format, and in environment variables.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use serde::de::{self, Deserialize, Deserializer, Unexpected, Visitor};

use crate::breaker::Window;

/// A value that a file gives as a string, a number or a boolean.
#[derive(Debug)]
pub struct Scalar<T>(pub T);

/// A type that a [`Scalar`] can hold.
pub trait ParseScalar: Sized {
    /// The accepted forms, for error messages.
    const EXPECTED: &str;

    /// Parses `text`, which has no surrounding whitespace.
    fn parse_scalar(text: &str) -> Option<Self>;
}

impl ParseScalar for String {
    const EXPECTED: &str = "a string or a number";

    fn parse_scalar(text: &str) -> Option<Self> {
        Some(text.into())
    }
}

impl ParseScalar for bool {
    const EXPECTED: &str = "true or false";

    fn parse_scalar(text: &str) -> Option<Self> {
        match text.to_lowercase().as_str() {
            "true" | "on" | "yes" | "1" => Some(true),
            "false" | "off" | "no" | "0" => Some(false),
            _ => None,
        }
    }
}

impl ParseScalar for f64 {
    const EXPECTED: &str = r#"a number such as 0.5, or a percentage such as "50%""#;

    fn parse_scalar(text: &str) -> Option<Self> {
        let number: Self = match text.strip_suffix('%') {
            // Dividing by 100 would round twice, so that 99.9% differed from 0.999.
            Some(percentage) => format!("{}e-2", percentage.trim_end()).parse().ok()?,
            None => text.parse().ok()?,
        };
        number.is_finite().then_some(number)
    }
}

impl ParseScalar for u32 {
    const EXPECTED: &str = "an integer from 0 to 4294967295, with no thousands separator";

    fn parse_scalar(text: &str) -> Option<Self> {
        parse_integer(text)
    }
}

impl ParseScalar for usize {
    const EXPECTED: &str =
        r#"a non-negative integer with no thousands separator, or a size such as "2 MiB""#;

    fn parse_scalar(text: &str) -> Option<Self> {
        if text.ends_with(char::is_alphabetic) {
            text.parse::<bytesize::ByteSize>().ok()?.as_u64().try_into().ok()
        } else {
            parse_integer(text)
        }
    }
}

impl ParseScalar for Duration {
    const EXPECTED: &str = r#"a duration with a unit, such as "250ms" or "1m 30s", or "never""#;

    fn parse_scalar(text: &str) -> Option<Self> {
        // In lower case, so that "5M" is five minutes and not five months.
        match text.to_lowercase().as_str() {
            "never" => Some(Self::MAX),
            text => humantime::parse_duration(text).ok(),
        }
    }
}

impl ParseScalar for Window {
    const EXPECTED: &str = r#"a number of calls, or a duration such as "10s""#;

    fn parse_scalar(text: &str) -> Option<Self> {
        match parse_integer(text.strip_suffix("calls").unwrap_or(text).trim_end()) {
            Some(call_count) => Some(Self::Calls(call_count)),
            None => Duration::parse_scalar(text).map(Self::Time),
        }
    }
}

/// Also accepts `1_000`, and the `64.0` and `1e+06` that templates produce.
pub fn parse_integer<T: std::str::FromStr>(text: &str) -> Option<T> {
    // "1.000" is a thousand in some locales, and one in others.
    if text.ends_with(".000") {
        return None;
    }
    let text = text.replace('_', "");
    // An `f64` with no fraction is formatted as an integer.
    text.parse().ok().or_else(|| text.parse::<f64>().ok()?.to_string().parse().ok())
}

impl<'de, T: ParseScalar> Deserialize<'de> for Scalar<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor(PhantomData)).map(Self)
    }
}

struct ScalarVisitor<T>(PhantomData<T>);

impl<T: ParseScalar> ScalarVisitor<T> {
    fn parse<E: de::Error>(self, text: &str, original: Unexpected<'_>) -> Result<T, E> {
        T::parse_scalar(text.trim()).ok_or_else(|| E::invalid_value(original, &self))
    }
}

impl<T: ParseScalar> Visitor<'_> for ScalarVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.parse(&value.to_string(), Unexpected::Bool(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
        self.parse(&value.to_string(), Unexpected::Signed(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
        self.parse(&value.to_string(), Unexpected::Unsigned(value))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<T, E> {
        self.parse(&value.to_string(), Unexpected::Float(value))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<T, E> {
        self.parse(value, Unexpected::Str(value))
    }
}
