// The error must say: add `.repeatable(|request| ..)`, or `.only_unsent()`

use tower::{Layer, ServiceExt};

fn main() {
    let service = tower::service_fn(async |()| Err::<(), _>(std::io::Error::other("down")));
    let retry = tower_keel::RetryLayer::when(|_: &std::io::Error| true);
    let _ = ServiceExt::<()>::oneshot(retry.layer(service), ());
}
