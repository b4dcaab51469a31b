//! Reduces the URLs in errors to their origins, since any other part of a URL may hold a secret.

use std::error::Error as StdError;

const REDACTED_PATH: &str = "/REDACTED";

/// Redacts each `scheme://` URL in `text`.
pub(super) fn redact_text(text: &str) -> String {
    let mut redacted = String::with_capacity(text.len());
    let mut remaining = text;
    while let Some(index) = remaining.find("://") {
        let (prefix, suffix) = remaining.split_at(index + "://".len());
        // A URL may contain punctuation, so only trailing punctuation belongs to the sentence.
        let word_length = suffix.find(|c: char| c.is_whitespace() || c == '"');
        let word = &suffix[..word_length.unwrap_or(suffix.len())];
        let url = word.trim_end_matches([')', '>', '`', '\'', '\\', ':', ';', ',', '.']);
        let (authority, path) = url.split_at(url.find(['/', '?', '#']).unwrap_or(url.len()));
        redacted.push_str(prefix);
        redacted.push_str(authority.rsplit_once('@').map_or(authority, |(_, host)| host));
        redacted.push_str(if matches!(path, "" | "/") { path } else { REDACTED_PATH });
        remaining = &suffix[url.len()..];
    }
    redacted.push_str(remaining);
    redacted
}

/// Redacts the URL that `error` holds, so that it is safe to print from any reporter.
#[cfg(feature = "reqwest")]
pub(super) fn redact_reqwest_error(error: &mut reqwest::Error) {
    let Some(url) = error.url_mut() else { return };
    // These fail only for a URL that cannot have credentials.
    let _ = url.set_username("");
    let _ = url.set_password(None);
    url.set_fragment(None);
    if url.path() != "/" || url.query().is_some() {
        url.set_path(REDACTED_PATH);
        url.set_query(None);
    }
}

/// Whether `cause` is a reqwest error whose URL has more than an origin.
pub(super) fn has_unredacted_url(_cause: &(dyn StdError + 'static)) -> bool {
    #[cfg(feature = "reqwest")]
    if let Some(url) = _cause.downcast_ref().and_then(reqwest::Error::url) {
        return redact_text(url.as_str()) != url.as_str();
    }
    false
}
