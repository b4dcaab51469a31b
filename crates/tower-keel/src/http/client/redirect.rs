//! The request that follows a redirect (RFC 9110, section 15.4), and what it may carry.

use http::header::{self, HeaderName};
use http::{Extensions, HeaderMap, Method, Request, StatusCode, Uri};
use url::{Position, Url};

use super::CallOptions;
use super::destination::origin;
use crate::http::headers::IDEMPOTENCY_KEY;

/// The headers that tower-http and reqwest remove from a redirect to another origin.
pub(super) const CREDENTIAL_HEADERS: [HeaderName; 3] =
    [header::AUTHORIZATION, header::COOKIE, header::PROXY_AUTHORIZATION];

/// The headers that describe a request's body.
const CONTENT_HEADERS: [&str; 9] = [
    "content-digest",
    "content-encoding",
    "content-language",
    "content-length",
    "content-location",
    "content-type",
    "expect",
    "trailer",
    "transfer-encoding",
];

/// Stands in for the origin of a request that has only a path, as one for `endpoints` may.
const PLACEHOLDER_ORIGIN: &str = "http://placeholder.invalid";

/// A request's position in a redirect chain, in its extensions. A request without one is the first.
#[derive(Clone, Debug)]
pub(super) struct HopScope {
    /// The URI that the caller addressed.
    pub(super) first_uri: Uri,
    /// An earlier hop was a write, which may have run whatever becomes of this one.
    pub(super) follows_write: bool,
    /// This hop or an earlier one was at neither the first origin nor one of its replicas. It stays
    /// set on a return to the first origin, since a third party chose that path.
    pub(super) has_left_origin: bool,
    /// This hop names another origin than `first_uri` does, so `endpoints` must not reroute it.
    pub(super) bypasses_endpoints: bool,
}

impl HopScope {
    pub(super) fn new(first_uri: Uri) -> Self {
        Self { first_uri, follows_write: false, has_left_origin: false, bypasses_endpoints: false }
    }

    #[inline]
    pub(super) fn of(extensions: &Extensions) -> Option<&Self> {
        extensions.get()
    }

    /// Whether the hop must be treated differently from a first request.
    pub(super) fn is_restricted(&self) -> bool {
        self.follows_write || self.has_left_origin || self.bypasses_endpoints
    }

    /// Adds the restrictions of `other`.
    pub(super) fn restrict(&mut self, other: &Self) {
        self.follows_write |= other.follows_write;
        self.has_left_origin |= other.has_left_origin;
        self.bypasses_endpoints |= other.bypasses_endpoints;
    }
}

/// The next request of a redirect chain.
#[derive(Debug)]
pub(super) struct Redirect {
    pub(super) method: Method,
    pub(super) uri: Uri,
    pub(super) keeps_body: bool,
    pub(super) scope: HopScope,
}

impl Redirect {
    /// `None` unless `status` and `headers` redirect `request` to an HTTP or HTTPS URL.
    pub(super) fn resolve(
        request: &Request<()>,
        status: StatusCode,
        headers: &HeaderMap,
        is_replica: impl FnOnce(&Uri) -> bool,
    ) -> Option<Self> {
        let keeps_body = match status.as_u16() {
            301 | 302 => request.method() != Method::POST,
            303 => false,
            307 | 308 => true,
            _ => return None,
        };
        let keeps_method = keeps_body || request.method() == Method::HEAD;
        let method = if keeps_method { request.method().clone() } else { Method::GET };
        let location = str::from_utf8(headers.get(header::LOCATION)?.as_bytes()).ok()?;
        let uri = resolve_location(request.uri(), location)?;

        let previous_scope = HopScope::of(request.extensions()).cloned();
        let mut scope = previous_scope.unwrap_or_else(|| HopScope::new(request.uri().clone()));
        scope.follows_write |= !request.method().is_safe();
        scope.bypasses_endpoints = !is_same_origin(&uri, &scope.first_uri);
        scope.has_left_origin |= scope.bypasses_endpoints && !is_replica(&uri);
        Some(Self { method, uri, keeps_body, scope })
    }

    /// Turns `head`, the request that was redirected, into the next one.
    pub(super) fn apply(self, head: &mut Request<()>) {
        if !is_same_origin(&self.uri, head.uri()) {
            head.headers_mut().remove(header::HOST);
        }
        if self.scope.has_left_origin {
            remove_credentials(head.headers_mut());
        }
        if !self.keeps_body {
            for name in CONTENT_HEADERS {
                head.headers_mut().remove(name);
            }
            head.headers_mut().remove(IDEMPOTENCY_KEY);
            if let Some(options) = head.extensions_mut().get_mut::<CallOptions>() {
                options.keyed = false;
            }
        }
        *head.method_mut() = self.method;
        *head.uri_mut() = self.uri;
        head.extensions_mut().insert(self.scope);
    }
}

/// Resolves `location` against `base` by the WHATWG URL Standard, as tower-http and reqwest do.
pub(super) fn resolve_location(base: &Uri, location: &str) -> Option<Uri> {
    let has_origin = base.scheme().is_some();
    let base = if has_origin { base.to_string() } else { format!("{PLACEHOLDER_ORIGIN}{base}") };
    let base = Url::parse(&base).ok()?;
    let mut url = base.join(location).ok()?;
    if !matches!(url.scheme(), "http" | "https") {
        return None;
    }
    url.set_username("").ok()?;
    url.set_password(None).ok()?;
    let is_relative = !has_origin && url.origin() == base.origin();
    let start = if is_relative { Position::BeforePath } else { Position::BeforeScheme };
    url[start..Position::AfterQuery].parse().ok()
}

/// `normalized` comes from [`resolve_location`]. `other` may spell its host otherwise.
fn is_same_origin(normalized: &Uri, other: &Uri) -> bool {
    origin(normalized) == origin(other)
        || resolve_location(other, "/").is_some_and(|root| origin(normalized) == origin(&root))
}

fn remove_credentials(headers: &mut HeaderMap) {
    let sensitive = headers.iter().filter(|(_, value)| value.is_sensitive());
    let sensitive: Vec<_> = sensitive.map(|(name, _)| name.clone()).collect();
    for name in sensitive.into_iter().chain(CREDENTIAL_HEADERS) {
        headers.remove(name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(method: &str, uri: &str, status: u16, location: &str) -> Option<Redirect> {
        let request = Request::builder().method(method).uri(uri).body(()).unwrap();
        let location = http::HeaderValue::from_bytes(location.as_bytes()).unwrap();
        let headers = HeaderMap::from_iter([(header::LOCATION, location)]);
        Redirect::resolve(&request, status.try_into().unwrap(), &headers, |_| false)
    }

    #[test]
    fn method_and_body() {
        for (method, status, expected) in [
            ("POST", 301, Some(("GET", false))),
            ("POST", 302, Some(("GET", false))),
            ("PUT", 302, Some(("PUT", true))),
            ("QUERY", 301, Some(("QUERY", true))),
            ("QUERY", 303, Some(("GET", false))),
            ("HEAD", 303, Some(("HEAD", false))),
            ("POST", 307, Some(("POST", true))),
            ("POST", 308, Some(("POST", true))),
            ("POST", 201, None),
            ("GET", 304, None),
        ] {
            let redirect = resolve(method, "http://a.test/", status, "/next");
            let actual = redirect.as_ref().map(|next| (next.method.as_str(), next.keeps_body));
            assert_eq!(actual, expected, "{method} {status}");
        }
    }

    #[test]
    fn location_and_origin() {
        let base = "http://a.test/orders/new";
        for (base, location, expected, has_left_origin) in [
            (base, "/done?id=1#top", "http://a.test/done?id=1", false),
            (base, "done", "http://a.test/orders/done", false),
            (base, "/a b", "http://a.test/a%20b", false),
            (base, "HTTP://A.test:80", "http://a.test/", false),
            (base, "https://a.test/x/../done", "https://a.test/done", true),
            (base, "//a.test:pass@b.test/done", "http://b.test/done", true),
            (base, "/\\b.test/done", "http://b.test/done", true),
            (base, "http://bücher.test/", "http://xn--bcher-kva.test/", true),
            ("http://127.1/", "/done", "http://127.0.0.1/done", false),
            ("/orders/new", "done?id=1", "/orders/done?id=1", false),
            ("/orders/new", "http://b.test/", "http://b.test/", true),
        ] {
            let redirect = resolve("GET", base, 302, location).unwrap();
            assert_eq!(redirect.uri.to_string(), expected);
            assert_eq!(redirect.scope.has_left_origin, has_left_origin, "{location}");
        }
        for location in ["file:///orders", "mailto:a@b.test", "http://[/"] {
            assert!(resolve("GET", base, 302, location).is_none(), "{location}");
        }
    }
}
