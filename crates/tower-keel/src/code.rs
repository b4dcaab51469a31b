//! gRPC's status codes.

use tower_keel_core::settings::Merge;
#[cfg(feature = "serde")]
use tower_keel_core::settings::file;

macro_rules! codes {
    ($($name:ident = $number:literal,)*) => {
        $(#[doc = concat!("Code ", $number, ".")] pub const $name: u16 = $number;)*

        /// The name of a code, such as `NOT_FOUND`. One that gRPC does not define is `UNKNOWN`.
        pub fn name(code: u16) -> &'static str {
            match code {
                $($number => stringify!($name),)*
                _ => "UNKNOWN",
            }
        }

        /// The code with this name or number. Case and separators do not matter, so `NOT_FOUND`,
        /// `NotFound` and `not-found` are one.
        pub fn parse(written: &str) -> Option<u16> {
            let plain = |name: &str| name.replace(['_', '-', ' '], "").to_ascii_uppercase();
            let is_written = |&(name, number): &(&str, u16)| {
                plain(name) == plain(written) || written.trim().parse() == Ok(number)
            };
            [$((stringify!($name), $number)),*].into_iter().find(is_written).map(|(_, number)| number)
        }
    };
}

codes! {
    OK = 0,
    CANCELLED = 1,
    UNKNOWN = 2,
    INVALID_ARGUMENT = 3,
    DEADLINE_EXCEEDED = 4,
    NOT_FOUND = 5,
    ALREADY_EXISTS = 6,
    PERMISSION_DENIED = 7,
    RESOURCE_EXHAUSTED = 8,
    FAILED_PRECONDITION = 9,
    ABORTED = 10,
    OUT_OF_RANGE = 11,
    UNIMPLEMENTED = 12,
    INTERNAL = 13,
    UNAVAILABLE = 14,
    DATA_LOSS = 15,
    UNAUTHENTICATED = 16,
}

/// Some codes, as a setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Codes(pub Vec<u16>);

impl From<Vec<u16>> for Codes {
    fn from(codes: Vec<u16>) -> Self {
        Self(codes)
    }
}

/// Whether the code says that the request itself is wrong.
pub fn is_callers_fault(code: u16) -> bool {
    matches!(
        code,
        INVALID_ARGUMENT
            | NOT_FOUND
            | ALREADY_EXISTS
            | PERMISSION_DENIED
            | FAILED_PRECONDITION
            | OUT_OF_RANGE
            | UNAUTHENTICATED
    )
}

/// Whether the code says that the server failed, as a 5xx does in HTTP.
pub fn is_server_fault(code: u16) -> bool {
    matches!(code, UNKNOWN | DEADLINE_EXCEEDED | INTERNAL | UNAVAILABLE | DATA_LOSS)
}

impl Merge for Codes {
    fn merge_from(&mut self, other: Self, is_explicit: bool) {
        self.0.merge_from(other.0, is_explicit);
    }
}

#[cfg(feature = "serde")]
impl file::Setting for Codes {
    type Change = Self;

    fn apply(&mut self, change: Self) {
        *self = change;
    }
}

#[cfg(feature = "serde")]
impl<'de> serde::Deserialize<'de> for Codes {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        file::read_list(from, parse, "a gRPC code").map(Self)
    }
}
