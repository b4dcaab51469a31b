//! Groups requests into routes, each of which has its own latency and failure statistics.

mod budget;
mod candidates;
mod identifier;
mod pattern;
mod table;
mod tree;

use std::borrow::Cow;

pub(crate) use self::budget::{Allowance, RouteBudget};
pub use self::pattern::Pattern;
pub(crate) use self::table::RouteTable;

/// The route of a request, as a protocol's [rules](crate::gate::GateRules::route) return it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Route<'a> {
    /// A route with a name, such as a router's pattern.
    Named {
        /// The request's method, or empty if `name` alone identifies the route.
        method: &'a str,
        /// The name, in which no identifiers are replaced.
        name: Cow<'a, str>,
    },
    /// A method and a path, whose identifiers have not been replaced yet.
    Path {
        /// The request's method.
        method: &'a str,
        /// The path without its query.
        path: &'a str,
    },
}

impl Route<'_> {
    /// The only route of a protocol that does not distinguish routes.
    pub const ALL: Self = Self::Named { method: "", name: Cow::Borrowed("all") };
}
