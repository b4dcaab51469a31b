//! Route patterns.
//!
//! `matchit` does not fit: it rejects `/a/{id}` beside `/a/{*rest}`, and its catch-all does not match
//! an empty remainder.

use std::str::FromStr;

use super::Route;
use crate::settings::SettingsError;

/// A path as axum writes it, such as `/reports/{id}` or `/files/{*rest}`, with or without a method
/// before it. A gRPC method is the path `/pay.Payments/Charge`, and `/pay.Payments/*` is all of a
/// service. Of two that match a request, the lesser is the more specific.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    path: Vec<Segment>,
    method: Segment,
    /// The path up to its first wildcard, which excludes most requests in one comparison.
    prefix: Box<str>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Segment {
    Exact(String),
    Any,
    Rest,
}

impl FromStr for Pattern {
    type Err = SettingsError;

    fn from_str(source: &str) -> Result<Self, SettingsError> {
        let (method, path) = match source.trim().split_once(' ') {
            Some((method, path)) if method.chars().all(|c| c.is_ascii_alphabetic()) => {
                (Segment::Exact(method.to_ascii_uppercase()), path.trim())
            }
            _ => (Segment::Any, source.trim()),
        };
        let parse_segment =
            |text: &str| match text.strip_prefix('{').and_then(|t| t.strip_suffix('}')) {
                _ if text == "*" => Some(Segment::Rest),
                Some(name) if name.starts_with('*') => Some(Segment::Rest),
                Some(_) => Some(Segment::Any),
                None if text.starts_with(':') || text.contains(['{', '}', '*', '?', ' ']) => None,
                None => Some(Segment::Exact(text.into())),
            };
        let segments: Option<Vec<_>> = path.split('/').map(parse_segment).collect();
        let is_rest_last =
            |segments: &Vec<_>| !segments[..segments.len() - 1].contains(&Segment::Rest);
        let segments = segments.filter(|segments| path.starts_with('/') && is_rest_last(segments));
        let problem = format!(
            "`{source}` is not a route such as `/reports/{{id}}` or `GET /files/{{*rest}}`"
        );
        SettingsError::require(segments.is_some(), "routes", problem)?;
        let prefix = path.split(['{', '*']).next().unwrap_or_default().into();
        Ok(Self { path: segments.unwrap_or_default(), method, prefix })
    }
}

impl Pattern {
    /// Only a [`Route::Path`] can match.
    pub fn matches(&self, route: &Route<'_>) -> bool {
        let Route::Path { method, path } = *route else { return false };
        if !path.starts_with(&*self.prefix)
            || matches!(&self.method, Segment::Exact(expected) if expected != method)
        {
            return false;
        }
        let mut path_segments = path.split('/');
        for segment in &self.path {
            match (segment, path_segments.next()) {
                (Segment::Rest, Some(_)) => return true,
                (Segment::Any, Some(text)) if !text.is_empty() => {}
                (Segment::Exact(expected), Some(text)) if text == expected => {}
                _ => return false,
            }
        }
        path_segments.next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matches_method_and_segments() {
        for (pattern, path, matches) in [
            ("/reports/{id}", "/reports/7", true),
            ("/reports/{id}", "/reports/", false),
            ("/reports/{id}", "/reports/7/pages", false),
            ("/pay.Payments/*", "/pay.Payments/Get", true),
            (" get  /files/{*rest}", "/files/a/b", true),
            ("POST /files/{*rest}", "/files/a/b", false),
        ] {
            let route = Route::Path { method: "GET", path };
            assert_eq!(pattern.parse::<Pattern>().unwrap().matches(&route), matches, "{pattern}");
        }
    }

    #[test]
    fn rejects_invalid_patterns() {
        for pattern in ["", "reports", "/reports/:id", "/*/pages", "/reports?full", "GET, PUT /a"] {
            assert!(pattern.parse::<Pattern>().is_err(), "{pattern}");
        }
    }

    #[test]
    fn sorts_by_specificity() {
        let patterns =
            ["GET /a/b", "/a/b", "/a/{id}", "/a/*"].map(|text| text.parse::<Pattern>().unwrap());
        assert!(patterns.is_sorted());
    }
}
