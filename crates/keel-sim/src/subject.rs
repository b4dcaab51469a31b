//! The middleware under test, and the baselines. Every preset is built here.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response, StatusCode};
use tokio::sync::Semaphore;
use tower::{BoxError, ServiceExt, service_fn};
use tower_keel::preset::{ClientBuilder, ClientHandle};
use tower_keel::{Keel, Verdict};

use crate::backend::{Backend, convert_to_ticks};
use crate::scenario::{Scenario, Topology};
use crate::topology::{HttpService, REPLICA_HOST_PREFIX, TENANT_HEADER};

/// The presets' default deadline, in seconds.
const DEFAULT_TIMEOUT: f64 = 30.0;

/// The middleware that a run uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Subject {
    /// No middleware.
    None,
    /// Rejects at once above this concurrency, in each server, or in each client if there is none.
    #[value(skip)]
    FixedLimit(usize),
    /// The presets, with default settings.
    Presets,
}

/// The position of one instance of the middleware.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Client { has_endpoints: bool },
    Call,
    Server,
}

impl Subject {
    pub(crate) fn is_baseline(self) -> bool {
        matches!(self, Self::None | Self::FixedLimit(_))
    }

    pub(crate) fn wrap_service(
        self,
        backend: &Arc<Backend>,
        role: Role,
        inner: HttpService,
    ) -> HttpService {
        let scenario = &backend.scenario;
        let has_servers = !matches!(scenario.topology, Topology::Client | Topology::Call);
        match (self, role) {
            (Self::FixedLimit(limit), _) if role == Role::Server || !has_servers => {
                build_fixed_limit(limit, inner)
            }
            (Self::None | Self::FixedLimit(_), _) => inner,
            (Self::Presets, Role::Client { has_endpoints }) => {
                build_client(backend, has_endpoints, inner)
            }
            (Self::Presets, Role::Call) => build_call(backend.clone(), inner),
            (Self::Presets, Role::Server) => build_server(scenario, inner),
        }
    }
}

fn build_fixed_limit(limit: usize, inner: HttpService) -> HttpService {
    let semaphore = Arc::new(Semaphore::new(limit));
    HttpService::new(service_fn(move |request| {
        let permit = semaphore.clone().try_acquire_owned();
        let admitted = permit.map(|permit| (permit, inner.clone().oneshot(request)));
        async move {
            match admitted {
                Ok((_permit, response)) => response.await,
                Err(_) => Ok(Response::builder().status(503).body(String::new())?),
            }
        }
    }))
}

/// The timeout of a preset that is not told the caller's. Users of slow calls raise the default.
fn get_fallback_timeout(scenario: &Scenario) -> Duration {
    convert_to_ticks(DEFAULT_TIMEOUT.max(2.0 * scenario.timeout))
}

fn configure_client<P>(mut builder: ClientBuilder<P>, scenario: &Scenario) -> ClientBuilder<P> {
    if scenario.sends_deadline {
        builder = builder.deadline(convert_to_ticks(scenario.timeout));
    } else if 2.0 * scenario.timeout > DEFAULT_TIMEOUT {
        builder = builder.deadline(get_fallback_timeout(scenario));
    }
    if let Some(time) = scenario.ride_out {
        builder = builder.ride_out(convert_to_ticks(time));
    }
    builder
}

fn build_client(backend: &Arc<Backend>, has_endpoints: bool, inner: HttpService) -> HttpService {
    let scenario = &backend.scenario;
    let mut builder = configure_client(Keel::http(), scenario);
    if has_endpoints {
        builder = builder.endpoints(list_endpoints(scenario, 0.0));
    }
    if scenario.has_fair_by {
        builder = builder.fair_by(|head| head.header(TENANT_HEADER.as_str()).unwrap_or("").into());
    }
    if scenario.has_unprocessed_statuses {
        builder = builder.judge(|answer, verdict| match answer.status.map(u16::from) {
            Some(429 | 503) => verdict.not_run(),
            _ => verdict,
        });
    }
    let preset = builder.build().expect("the client's settings are valid");
    if has_endpoints {
        tokio::spawn(add_late_endpoints(backend.clone(), preset.handle()));
    }
    let transport = service_fn(move |request: Request<_>| inner.clone().oneshot(request.map(drop)));
    let client = preset.layer(transport);
    HttpService::new(client.map_response(discard_body).map_err(BoxError::from))
}

fn list_endpoints(scenario: &Scenario, time: f64) -> Vec<String> {
    let started = scenario.replicas.iter().enumerate().filter(|(_, replica)| replica.start <= time);
    started.map(|(index, _)| format!("http://{REPLICA_HOST_PREFIX}{index}")).collect()
}

async fn add_late_endpoints(backend: Arc<Backend>, handle: ClientHandle) {
    for replica in backend.scenario.replicas.iter().filter(|replica| replica.start > 0.0) {
        backend.sleep_until_time(replica.start).await;
        let endpoints = list_endpoints(&backend.scenario, replica.start);
        handle.set_endpoints(endpoints).expect("the preset was built with endpoints");
    }
}

fn build_call(backend: Arc<Backend>, inner: HttpService) -> HttpService {
    let builder = configure_client(Keel::call(|_: &io::Error| true), &backend.scenario);
    let preset = builder.build().expect("the call's settings are valid");
    let is_read = backend.scenario.is_read;
    HttpService::new(service_fn(move |request: Request<()>| {
        let preset = preset.clone();
        let inner = inner.clone();
        async move {
            let route = request.uri().path().split('/').nth(1).unwrap_or_default();
            let call = preset.call().route(route).judge(classify_result);
            let send = || {
                let response = inner.clone().oneshot(request.clone());
                async move { response.await.map_err(io::Error::other) }
            };
            Ok(if is_read { call.read(send).await? } else { call.once(send()).await? })
        }
    }))
}

fn classify_result(result: Result<&Response<String>, &io::Error>, verdict: Verdict) -> Verdict {
    match result.map(Response::status) {
        Ok(StatusCode::TOO_MANY_REQUESTS) => Verdict::Throttled(Default::default()),
        Ok(status) if status.is_server_error() => Verdict::TRANSIENT,
        _ => verdict,
    }
}

fn build_server(scenario: &Scenario, handler: HttpService) -> HttpService {
    let mut builder = Keel::server().timeout(get_fallback_timeout(scenario));
    if scenario.has_fair_by {
        builder = builder.fair_by(|head| head.header(TENANT_HEADER.as_str()).unwrap_or("").into());
    }
    let server = builder.build().expect("the server's settings are valid").layer(handler);
    HttpService::new(server.map_response(discard_body).map_err(BoxError::from))
}

/// Every body is empty, so it is already complete.
fn discard_body<B>(response: Response<B>) -> Response<String> {
    response.map(|_| String::new())
}
