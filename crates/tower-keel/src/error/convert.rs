//! Conversions that let a handler use `?`, and one that exists for its compile error.

use std::convert::Infallible;

use super::Error;

macro_rules! from_other {
    ($($feature:literal $type:ty,)*) => {$(
        #[cfg(feature = $feature)]
        impl From<$type> for Error {
            fn from(error: $type) -> Self {
                Self::other(error)
            }
        }
    )*};
}

impl From<http::Error> for Error {
    fn from(error: http::Error) -> Self {
        Self::other(error)
    }
}

from_other! {

    "reqwest" reqwest::Error,
    "tonic" tonic::Status,
}

/// Never implemented. It gives a useful message when a layer that can fail is put on an axum
/// router.
#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "this tower-keel layer can fail, and a server needs a response for every request",
    label = "its errors are not turned into responses",
    note = "use `Keel::server()`, or put `RespondLayer` outside in the same call: `.layer((RespondLayer::new(), your_layer))`"
)]
pub trait AnsweredByRespondLayer {
    fn never(error: Error) -> Infallible;
}

#[doc(hidden)]
impl From<Error> for Infallible
where
    for<'a> &'a (): AnsweredByRespondLayer,
{
    fn from(error: Error) -> Self {
        <&()>::never(error)
    }
}
