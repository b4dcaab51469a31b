//! The clients that are compared. All have the same attempt timeout.

use std::time::Duration;

use keel_scenarios::client::{Request, Response};
use tower::timeout::TimeoutLayer;
use tower::util::{BoxCloneService, BoxCloneSyncService, MapErrLayer};
use tower::{Layer, ServiceExt};
use tower_keel::Keel;
use tower_resilience::circuitbreaker::CircuitBreakerError;

use crate::failure::{Failure, require_success};
use crate::peers::seatbelt::{self, Seatbelt};
use crate::peers::{Shareable, resilience, tower_recloser as tower_peer};

pub type Transport = BoxCloneSyncService<Request, Response, std::io::Error>;
pub type Client = BoxCloneService<Request, (), Failure>;

#[derive(Clone, Copy)]
pub struct Subject {
    pub name: &'static str,
    pub connect: fn(Transport, attempt_timeout: Duration) -> Client,
}

pub const ALL: &[Subject] =
    &[TIMEOUT_ONLY, THREE_ATTEMPTS, RESILIENCE, RECLOSER, SEATBELT, RECLOSER_TUNED, KEEL];

/// The subjects that use tokio's clock. The others read the real one.
pub const PAUSABLE: &[Subject] = &[TIMEOUT_ONLY, THREE_ATTEMPTS, KEEL];

pub const KEEL: Subject = Subject {
    name: "keel",
    connect: |backend, attempt_timeout| {
        let preset =
            Keel::http().attempt_timeout(attempt_timeout).build().expect("a limit above zero");
        preset.layer(backend).map_result(|result| require_success(&result?)).boxed_clone()
    },
};

pub const TIMEOUT_ONLY: Subject = Subject {
    name: "timeout-only",
    connect: |backend, attempt_timeout| {
        TimeoutLayer::new(attempt_timeout)
            .layer(fallible(backend))
            .map_err(tower_peer::failure)
            .boxed_clone()
    },
};

const THREE_ATTEMPTS: Subject = Subject {
    name: "three-tries",
    connect: |backend, attempt_timeout| {
        tower_peer::unbudgeted_retry()
            .layer((TIMEOUT_ONLY.connect)(backend, attempt_timeout))
            .boxed_clone()
    },
};

pub const RESILIENCE: Subject = Subject {
    name: resilience::NAME,
    connect: |backend, attempt_timeout| {
        let failure = MapErrLayer::new(|error| match error {
            CircuitBreakerError::OpenCircuit => Failure::Refused,
            CircuitBreakerError::Inner(_) => Failure::Backend,
        });
        (failure, resilience::standard_stack(attempt_timeout))
            .layer(fallible(backend))
            .boxed_clone()
    },
};

pub const RECLOSER: Subject = Subject {
    name: tower_peer::NAME,
    connect: |backend, attempt_timeout| {
        (
            tower_peer::budgeted_retry(),
            tower_peer::default_breaker(),
            TimeoutLayer::new(attempt_timeout),
        )
            .layer(fallible(backend))
            .boxed_clone()
    },
};

pub const RECLOSER_TUNED: Subject = Subject {
    name: "tower-recloser-tuned",
    connect: |backend, attempt_timeout| {
        // The limit is outside the breaker, which would count shed calls as the backend's failures.
        let bulkhead = (MapErrLayer::new(tower_peer::failure), tower_peer::bulkhead(200));
        let breaker = tower_peer::tuned_breaker();
        (tower_peer::budgeted_retry(), bulkhead, breaker, TimeoutLayer::new(attempt_timeout))
            .layer(fallible(backend))
            .boxed_clone()
    },
};

pub const SEATBELT: Subject = Subject {
    name: seatbelt::NAME,
    connect: |backend, attempt_timeout| {
        Seatbelt::start().stack(attempt_timeout).layer(fallible(backend)).boxed_clone()
    },
};

/// The backend with each 503 as an error, since the peers classify only errors as failures.
pub fn fallible(backend: Transport) -> impl Shareable<Request, Response = (), Error = Failure> {
    backend.map_err(|_| Failure::Backend).map_result(|result| require_success(&result?))
}
