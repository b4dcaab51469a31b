//! The stacks under the soak, with limits low enough to exercise every rejection and queueing path.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_keel::bulkhead::{BulkheadHandle, BulkheadSnapshot};
use tower_keel::preset::{ClientHandle, ClientSettings, ServerHandle};
use tower_keel::{
    BulkheadLayer, BulkheadSettings, CircuitBreakerLayer, HedgeLayer, Keel, RetryLayer,
    RetrySettings, TimeoutLayer,
};

use super::backend::respond;
use crate::failure::Failure;

const MILLISECOND: Duration = Duration::from_millis(1);
const TIMEOUT: Duration = Duration::from_millis(10);
/// Fewer than the soak's origins, so that state is evicted all the time.
const MAX_KEYS: u32 = 64;

pub type Stack = BoxCloneSyncService<Request<Body>, Response<Body>, Failure>;

pub struct Stacks {
    pub services: [Stack; 3],
    client: ClientHandle,
    server: ServerHandle,
    standalone: BulkheadHandle,
}

impl Stacks {
    pub fn new() -> anyhow::Result<Self> {
        let retry = RetrySettings::default().backoff(MILLISECOND);
        let bulkhead = BulkheadSettings::default().limit(32).queue(16).queue_wait(5 * MILLISECOND);
        let ClientSettings { budget, breaker, .. } = ClientSettings::default();
        let breaker = breaker.fixed_open_wait(5 * MILLISECOND).max_keys(MAX_KEYS);

        let client = Keel::http()
            .idempotency_keys()
            .attempt_timeout(TIMEOUT)
            .retry(retry.clone())
            .budget(budget.max_keys(MAX_KEYS))
            .breaker(breaker.clone())
            .bulkhead(bulkhead.clone().adaptive(true).max_keys(MAX_KEYS))
            .build()?;
        let server = Keel::server()
            .timeout(TIMEOUT)
            .bulkhead(bulkhead.clone().adaptive(true).streams(16))
            .build()?;
        let standalone_bulkhead = BulkheadLayer::http(0).with(bulkhead)?;
        let standalone = standalone_bulkhead.handle();
        let hedged = (
            RetryLayer::http().with(retry)?,
            HedgeLayer::http(MILLISECOND),
            CircuitBreakerLayer::http().with(breaker)?,
            TimeoutLayer::http(TIMEOUT),
            standalone_bulkhead,
        );

        let backend = service_fn(respond);
        let handler = service_fn(|request| {
            let failed = |_| Ok::<_, Infallible>(StatusCode::INTERNAL_SERVER_ERROR.into_response());
            respond(request).map(move |result| result.or_else(failed))
        });
        let services = [
            Stack::new(client.layer(backend).map_response(box_body).map_err(Failure::from)),
            Stack::new(
                server.layer(handler).map_response(box_body).map_err(|never| match never {}),
            ),
            Stack::new(hedged.layer(backend).map_response(box_body).map_err(Failure::from)),
        ];
        Ok(Self { services, client: client.handle(), server: server.handle(), standalone })
    }

    /// Counts the in-flight, queued and streaming calls of all bulkheads.
    pub fn count_held_permits(&self) -> u32 {
        let others = [self.server.snapshot().bulkhead, self.standalone.counts()];
        let count_permits =
            |snapshot: BulkheadSnapshot| snapshot.in_flight + snapshot.queued + snapshot.streams;
        self.client.snapshot().bulkheads.into_iter().chain(others).map(count_permits).sum()
    }
}

fn box_body<B>(response: Response<B>) -> Response<Body>
where
    B: http_body::Body<Data = bytes::Bytes, Error: Into<BoxError>> + Send + 'static,
{
    response.map(Body::new)
}
