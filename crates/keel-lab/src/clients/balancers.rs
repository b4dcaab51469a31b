//! The peer libraries' load balancers.

use std::time::Duration;

use keel_scenarios::client::{REPLICAS, Request, set_replica};
use tower::balance::p2c::Balance;
use tower::buffer::Buffer;
use tower::discover::ServiceList;
use tower::load::{CompleteOnResponse, PendingRequestsDiscover};
use tower::timeout::Timeout;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_resilience_outlier::{OutlierDetectionLayer, OutlierDetector};

use crate::failure::Failure;
use crate::peers::{Shareable, tower_recloser};
use crate::sim::Subject;
use crate::sim::subjects::{Client, Transport, fallible};

pub(super) const BALANCE: Subject = Subject {
    name: "tower Balance",
    connect: |backend, attempt_timeout| {
        create_balancer(create_replicas(backend, attempt_timeout).collect())
    },
};

/// As in its quick start: ejects a replica for 30 s after five consecutive errors.
pub(super) const OUTLIER: Subject = Subject {
    name: "Balance and outlier",
    connect: |backend, attempt_timeout| {
        let detector = OutlierDetector::new()
            .max_ejection_percent(50)
            .base_ejection_duration(Duration::from_secs(30));
        let monitored =
            create_replicas(backend, attempt_timeout).zip(REPLICAS).map(|(replica, name)| {
                detector.register(name, 5);
                let layer =
                    OutlierDetectionLayer::builder().detector(detector.clone()).instance_name(name);
                layer.build().expect("it has a detector and a name").layer(replica)
            });
        create_balancer(monitored.collect())
    },
};

fn create_replicas(
    backend: Transport,
    attempt_timeout: Duration,
) -> impl Iterator<Item: Shareable<Request, Response = (), Error = Failure>> {
    (0..REPLICAS.len()).map(move |replica| {
        let addressed = fallible(backend.clone()).map_request(move |mut request| {
            set_replica(&mut request, replica);
            request
        });
        Timeout::new(addressed, attempt_timeout).map_err(tower_recloser::failure)
    })
}

/// Power-of-two-choices balancing, with budgeted retries for safe methods.
fn create_balancer<S>(create_replicas: Vec<S>) -> Client
where
    S: Service<Request, Response = (), Error: Into<BoxError> + 'static, Future: Send>
        + Send
        + 'static,
{
    const BUFFER_CAPACITY: usize = 1024;
    let loads = PendingRequestsDiscover::new(
        ServiceList::new(create_replicas),
        CompleteOnResponse::default(),
    );
    let single_attempt =
        Buffer::new(Balance::new(loads), BUFFER_CAPACITY).map_err(tower_recloser::failure);
    let retried = tower_recloser::budgeted_retry().layer(single_attempt.clone());
    Client::new(tower::service_fn(move |request: Request| {
        let service = if request.method().is_safe() {
            retried.clone().boxed()
        } else {
            single_attempt.clone().boxed()
        };
        service.oneshot(request)
    }))
}
