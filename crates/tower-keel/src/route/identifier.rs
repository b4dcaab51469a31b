//! Recognizes path segments that are identifiers. They are left out of route names, since they have
//! unbounded cardinality and may be secrets or personal data.

/// The longest segment or route name, in bytes.
pub(super) const MAX_NAME_LENGTH: usize = 256;
/// The shortest token, UUID or hash, in bytes.
const MIN_TOKEN_LENGTH: usize = 16;
/// The most digits in a name, as in `sha256` or `v1p1beta1`.
const MAX_NAME_DIGITS: usize = 3;
/// The mean word length in a camel-case name is at least this many bytes. In random letters, it is 2.
const MIN_MEAN_WORD_LENGTH: usize = 3;

#[inline]
pub(super) fn is_identifier(segment: &[u8]) -> bool {
    if segment.len() > MAX_NAME_LENGTH {
        return true;
    }
    let mut digit_count = 0;
    for &byte in segment {
        match byte {
            b'0'..=b'9' => digit_count += 1,
            b'a'..=b'z' | b'A'..=b'Z' | b'-' | b'_' | b'.' | b':' | b'$' | b'*' => {}
            // As in an email address, a matrix parameter or percent-encoded text.
            _ => return true,
        }
    }
    digit_count > MAX_NAME_DIGITS
        || digit_count > 0 && !segment.iter().any(u8::is_ascii_alphabetic)
        || segment.len() >= MIN_TOKEN_LENGTH && contains_token(segment)
}

/// Dots and colons separate the parts of a JWT, and also those of a gRPC service or custom method.
fn contains_token(segment: &[u8]) -> bool {
    segment.split(|byte| matches!(byte, b'.' | b':')).any(is_token)
}

fn is_token(part: &[u8]) -> bool {
    if part.len() < MIN_TOKEN_LENGTH {
        return false;
    }
    let uppercase_count = part.iter().filter(|byte| byte.is_ascii_uppercase()).count();
    part.iter().any(u8::is_ascii_digit) || uppercase_count * MIN_MEAN_WORD_LENGTH > part.len()
}
