//! TLS for `https://` gRPC endpoints.
//!
//! Without a TLS feature, tonic connects to an `https://` URI in plaintext. The application enables
//! that feature on its own tonic dependency, where `cfg` cannot test it. Name resolution can: a glob
//! import from tonic shadows the stand-ins in [`stub`] exactly when tonic has the real items.

use std::time::Duration;

use crate::SettingsError;
use http::uri::Scheme;
use tonic::transport::Endpoint;

#[allow(unused_imports, reason = "unused if tonic has TLS")]
use self::stub::{ClientTlsConfig, TlsConfigExt};
use crate::http::client::Origin;

const MISSING_FEATURE: &str = "has an `https://` origin, but tonic was built without TLS: enable tonic's \
    `tls-ring` or `tls-aws-lc` feature, and `tls-native-roots` or `tls-webpki-roots` for a public CA";

/// Checks that a tonic channel can use TLS for each `https://` origin of [`Origin::parse_all`].
///
/// # Errors
/// Names the tonic features to enable.
pub fn require_tls_support(origins: &[(String, Origin)]) -> Result<(), SettingsError> {
    require_tls(origins.iter().any(|(_, origin)| origin.is_https()), is_tls_supported())
}

/// Enables TLS if `endpoint` is `https`, and fails if it would connect in plaintext.
pub(super) fn configure_tls(
    endpoint: Endpoint,
    handshake_timeout: Duration,
) -> Result<Endpoint, SettingsError> {
    #[allow(unused_imports, reason = "unused if tonic has no TLS")]
    use tonic::transport::*;

    let is_https = endpoint.uri().scheme() == Some(&Scheme::HTTPS);
    require_tls(is_https, is_tls_supported())?;
    if !is_https {
        return Ok(endpoint);
    }
    let config = ClientTlsConfig::new().with_enabled_roots().timeout(handshake_timeout);
    // This fails on a system with no root certificates, where the user may still configure a CA.
    // If the user does not, tonic rejects every connection.
    Ok(endpoint.clone().tls_config(config).unwrap_or(endpoint))
}

fn require_tls(is_https: bool, is_supported: bool) -> Result<(), SettingsError> {
    SettingsError::require(!is_https || is_supported, "endpoints", MISSING_FEATURE)
}

fn is_tls_supported() -> bool {
    #[allow(unused_imports, reason = "unused if tonic has no TLS")]
    use tonic::transport::*;

    typeid::of::<ClientTlsConfig>() != typeid::of::<stub::ClientTlsConfig>()
}

/// Stand-ins that let [`configure_tls`] compile if tonic has no TLS. They are never called.
#[allow(dead_code, reason = "unused if tonic has TLS")]
mod stub {
    use std::time::Duration;

    use tonic::transport::Endpoint;

    pub(super) struct ClientTlsConfig;

    impl ClientTlsConfig {
        pub(super) fn new() -> Self {
            Self
        }

        pub(super) fn with_enabled_roots(self) -> Self {
            self
        }

        pub(super) fn timeout(self, _: Duration) -> Self {
            self
        }
    }

    /// tonic's inherent method takes precedence where it exists.
    pub(super) trait TlsConfigExt: Sized {
        fn tls_config(self, _: ClientTlsConfig) -> Option<Self> {
            None
        }
    }

    impl TlsConfigExt for Endpoint {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn https_without_tls_names_feature() {
        let error = require_tls(true, false).unwrap_err();
        assert_eq!(error.field(), "endpoints");
        assert!(error.to_string().contains("`tls-ring`"), "{error}");
        require_tls(false, false).unwrap();
        require_tls(true, true).unwrap();
    }

    /// Holds in a build with tonic's TLS and in one without.
    #[tokio::test]
    async fn https_is_never_plaintext() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let origin = format!("https://{}", listener.local_addr().unwrap());
        let validation = require_tls_support(&Origin::parse_all([&origin]).unwrap());
        let endpoint = configure_tls(origin.parse().unwrap(), Duration::from_secs(60));
        assert_eq!(validation.is_ok(), endpoint.is_ok());
        let Ok(endpoint) = endpoint else { return assert!(!is_tls_supported()) };

        tokio::spawn(async move { endpoint.connect().await });
        let mut first_byte = [0];
        listener.accept().await.unwrap().0.peek(&mut first_byte).await.unwrap();
        assert_eq!(first_byte, [22], "expected a TLS handshake record");
    }
}
