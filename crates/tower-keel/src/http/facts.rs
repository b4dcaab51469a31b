//! The request attributes that telemetry may record. Paths can hold secrets, so they are excluded.

use super::grpc_methods::is_name;
use std::borrow::Cow;

use crate::observe::{Facts, Protocol};
use http::header::FORWARDED;
use http::{HeaderMap, HeaderName, Method, Request, Uri};

use crate::http::labels::Rule;
use crate::http::{Wire, headers};

const STANDARD_METHODS: [Method; 10] = [
    Method::GET,
    Method::POST,
    Method::PUT,
    Method::PATCH,
    Method::DELETE,
    Method::HEAD,
    Method::OPTIONS,
    Method::CONNECT,
    Method::TRACE,
    Method::QUERY,
];

static X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// A query parameter's value is redacted if its name ends with one of these, in any case. They cover
/// the parameters that OpenTelemetry lists for `url.full`, and those of OAuth and API keys.
const SENSITIVE_NAME_SUFFIXES: [&str; 9] =
    ["sig", "signature", "credential", "token", "key", "keyid", "secret", "password", "code"];

pub(crate) fn of<'r, B>(
    request: &'r Request<B>,
    wire: Wire,
    route_namer: Option<&Rule<Option<String>>>,
    pattern: Option<&'r str>,
    with_url: bool,
) -> Facts<'r> {
    let mut facts = Facts::default();
    let uri = request.uri();
    let (protocol, safe_route) = match wire {
        Wire::Http => (Protocol::Http, pattern),
        Wire::Grpc => (Protocol::Grpc, grpc_method(uri.path())),
    };
    let named = route_namer.and_then(|route_namer| route_namer.apply(request));
    let is_standard = STANDARD_METHODS.contains(request.method());
    facts.protocol = protocol;
    facts.method = if is_standard { request.method().as_str() } else { "_OTHER" };
    facts.route = named.map(Cow::Owned).or(safe_route.map(Cow::Borrowed));
    facts.scheme = uri.scheme_str();
    facts.host = uri.host();
    let default_port = || uri.scheme_str().map(|scheme| if scheme == "https" { 443 } else { 80 });
    facts.port = uri.port_u16().or_else(default_port);
    facts.url = with_url.then(|| redact_url(uri));
    facts
}

fn grpc_method(path: &str) -> Option<&str> {
    let method = path.strip_prefix('/')?;
    let (service, name) = method.split_once('/')?;
    (is_name(service) && is_name(name)).then_some(method)
}

/// The scheme of a server's request: the one that a proxy reports, or else the request's own. An
/// HTTP/1 request has none, and a layer cannot see whether its connection has TLS.
pub(crate) fn get_server_scheme<B>(request: &Request<B>) -> &'static str {
    let scheme = get_forwarded_scheme(request.headers()).or(request.uri().scheme_str());
    if scheme.is_some_and(|scheme| scheme.eq_ignore_ascii_case("https")) { "https" } else { "http" }
}

/// The first element of either header describes the original request (RFC 7239, section 4).
fn get_forwarded_scheme(headers: &HeaderMap) -> Option<&str> {
    let get_first_element = |name: &HeaderName| {
        headers::find_uncommon_header(headers, name)?.to_str().ok()?.split(',').next()
    };
    let proto = get_first_element(&FORWARDED).and_then(|element| {
        let mut pairs = element.split(';').filter_map(|pair| pair.trim().split_once('='));
        pairs.find(|(name, _)| name.eq_ignore_ascii_case("proto")).map(|(_, value)| value)
    });
    let scheme = proto.or_else(|| get_first_element(&X_FORWARDED_PROTO))?;
    Some(scheme.trim_matches([' ', '"']))
}

/// The URL without its user information or the values of sensitive query parameters.
fn redact_url(uri: &Uri) -> String {
    let mut url = String::new();
    if let Some(scheme) = uri.scheme_str() {
        url.push_str(scheme);
        url.push_str("://");
    }
    if let Some(authority) = uri.authority().map(|authority| authority.as_str()) {
        url.push_str(authority.rsplit_once('@').map_or(authority, |(_, host)| host));
    }
    url.push_str(uri.path());
    if let Some(query) = uri.query() {
        let parameters: Vec<_> = query.split('&').map(redact_parameter).collect();
        url.push('?');
        url.push_str(&parameters.join("&"));
    }
    url
}

fn redact_parameter(parameter: &str) -> Cow<'_, str> {
    match parameter.split_once('=') {
        Some((name, _)) if is_sensitive_name(name) => format!("{name}=REDACTED").into(),
        _ => parameter.into(),
    }
}

fn is_sensitive_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SENSITIVE_NAME_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
}
