//! The other libraries, each set up as its documentation advises.

pub mod resilience;
pub mod seatbelt;
pub mod tower_recloser;

use tower::Service;

/// A service that every library can wrap, and that any task can call.
pub trait Shareable<Req>:
    Service<Req, Response: Send, Error: Send, Future: Send> + Clone + Send + Sync + 'static
{
}

impl<S, Req> Shareable<Req> for S where
    S: Service<Req, Response: Send, Error: Send, Future: Send> + Clone + Send + Sync + 'static
{
}
