//! The servers that are compared. Each has one limit for the whole router.

use std::convert::Infallible;

use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use keel_scenarios::server::Scenario;
use little_loadshedder::{LoadShed, LoadShedResponse};
use tower::limit::ConcurrencyLimit;
use tower::load_shed::LoadShed as RejectUnlessReady;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_resilience_adaptive::{AdaptiveLimiterLayer, Gradient2, Vegas};

pub(super) struct Subject {
    pub(super) name: &'static str,
    pub(super) apply_middleware: fn(Router, &Scenario) -> Router,
}

/// `KEEL` must be last.
pub(super) const ALL: &[Subject] = &[BARE, FIXED, VEGAS, GRADIENT2, LITTLE, KEEL];

pub(super) const BARE: Subject = Subject { name: "bare", apply_middleware: |app, _| app };

pub(super) const KEEL: Subject = Subject {
    name: "keel",
    apply_middleware: |app, scenario| {
        app.layer(scenario.preset().build().expect("the defaults are valid"))
    },
};

/// A fixed limit, tuned to the backend's connection count.
const FIXED: Subject = Subject {
    name: "tower, fixed",
    apply_middleware: |app, scenario| {
        let limited = ConcurrencyLimit::new(app, 2 * scenario.shape.connections as usize);
        map_errors_to_503(RejectUnlessReady::new(limited))
    },
};

const VEGAS: Subject = Subject {
    name: "Vegas",
    apply_middleware: |app, _| {
        let limiter = AdaptiveLimiterLayer::new(Vegas::builder().build().expect("its defaults"));
        map_errors_to_503(RejectUnlessReady::new(limiter.layer(app)))
    },
};

const GRADIENT2: Subject = Subject {
    name: "Gradient2",
    apply_middleware: |app, _| {
        let limiter =
            AdaptiveLimiterLayer::new(Gradient2::builder().build().expect("its defaults"));
        map_errors_to_503(RejectUnlessReady::new(limiter.layer(app)))
    },
};

/// Its target is the maximum latency that the scenarios' goal allows.
const LITTLE: Subject = Subject {
    name: "little-loadshedder",
    apply_middleware: |app, scenario| {
        const SMOOTHING: f64 = 0.01;
        let shedder = LoadShed::new(app, SMOOTHING, 3 * scenario.shape.latency);
        map_errors_to_503(ServiceExt::<Request>::map_result(
            shedder,
            |result: Result<_, Infallible>| match result {
                Ok(LoadShedResponse::Inner(response)) => Ok(response),
                Ok(LoadShedResponse::Overload) => Err(BoxError::from("overloaded")),
            },
        ))
    },
};

pub(super) fn map_errors_to_503<S>(service: S) -> Router
where
    S: Service<Request, Response = Response, Error: Send, Future: Send>
        + Clone
        + Send
        + Sync
        + 'static,
{
    Router::new().fallback(async move |request| {
        let result = service.oneshot(request).await;
        result.unwrap_or_else(|_| StatusCode::SERVICE_UNAVAILABLE.into_response())
    })
}
