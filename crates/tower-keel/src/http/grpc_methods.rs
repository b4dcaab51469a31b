//! Sets of gRPC methods.

use std::sync::Arc;

use crate::SettingsError;
use hashbrown::HashSet;

/// Some gRPC methods, each written `/package.Service/Method`, or `/package.Service/*` for all of a
/// service.
#[derive(Clone, Debug, Default)]
pub struct Methods(Arc<HashSet<String>>);

impl Methods {
    /// The set of `paths`. The leading slash may be left out.
    ///
    /// # Errors
    /// If a path is not of that form, since it would silently match nothing.
    pub fn new(paths: impl IntoIterator<Item: AsRef<str>>) -> Result<Self, SettingsError> {
        let checked = paths.into_iter().map(|path| {
            let path = path.as_ref().trim().trim_start_matches('/');
            let valid = path.split_once('/').is_some_and(|(service, method)| {
                is_name(service) && (method == "*" || is_name(method))
            });
            let problem = format!("`{path}` is not of the form `/package.Service/Method`");
            SettingsError::require(valid, "methods", problem)?;
            Ok(format!("/{}", path.trim_end_matches('*')))
        });
        checked.collect::<Result<_, _>>().map(Arc::new).map(Self)
    }

    /// Whether the method at this request path is one of them.
    pub fn contains(&self, path: &str) -> bool {
        if self.0.is_empty() {
            return false;
        }
        // The last two segments, since a channel's origin may add a prefix.
        let mut slashes = path.rmatch_indices('/').map(|(index, _)| index);
        let (Some(method), Some(service)) = (slashes.next(), slashes.next()) else { return false };
        self.0.contains(&path[service..]) || self.0.contains(&path[service..=method])
    }
}

pub(crate) fn is_name(name: &str) -> bool {
    !name.is_empty()
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn method_and_wildcard_matching() {
        let methods = Methods::new(["/pay.Payments/Get", "shop.Catalog/*"]).unwrap();
        assert!(
            methods.contains("/pay.Payments/Get") && methods.contains("/api/shop.Catalog/List")
        );
        assert!(!methods.contains("/pay.Payments/GetAndCharge") && !methods.contains("/"));
        for malformed in ["Get", "pay.Payments.Get", "/pay.Payments/", "/pay.Payments/Get*"] {
            assert!(Methods::new([malformed]).is_err(), "{malformed}");
        }
    }
}
