//! What a failure proves about whether its request was sent.

use typeid::ConstTypeId;

/// Whether a request was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SendStatus {
    NotSent,
    /// A foreign future returned an error, from which a protocol may still prove that nothing was
    /// sent.
    Unexamined {
        /// The type of that future. `None` for a service that the user vouched for as a whole.
        raised_by: Option<ConstTypeId>,
        /// Whether middleware that the user vouched for lies in between.
        is_relayed: bool,
    },
    #[default]
    MayHaveRun,
}
