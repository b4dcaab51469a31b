//! Connects clients, servers and replicas.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{HeaderName, Request, Response};
use tokio::task::AbortHandle;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, ServiceExt, service_fn};

use crate::backend::Backend;
use crate::scenario::Topology;
use crate::subject::{Role, Subject};

pub(crate) type HttpService = BoxCloneSyncService<Request<()>, Response<String>, BoxError>;

pub(crate) const CALL_HEADER: HeaderName = HeaderName::from_static("x-call");
pub(crate) const TENANT_HEADER: HeaderName = HeaderName::from_static("x-tenant");
pub(crate) const DEADLINE_HEADER: HeaderName =
    HeaderName::from_static("x-envoy-expected-rq-timeout-ms");

/// Followed by the replica's index.
pub(crate) const REPLICA_HOST_PREFIX: &str = "replica-";

/// Returns one service for each client.
pub(crate) fn build_clients(backend: &Arc<Backend>, subject: Subject) -> Vec<HttpService> {
    let scenario = &backend.scenario;
    let wrap = |role, inner| subject.wrap_service(backend, role, inner);
    let has_servers = !matches!(scenario.topology, Topology::Client | Topology::Call);
    let mut replicas = Vec::new();
    for replica_index in 0..scenario.replicas.len() {
        let handler = build_handler(backend.clone(), replica_index);
        replicas.push(if has_servers { wrap(Role::Server, handler) } else { handler });
    }
    let mut upstream = build_balancer(backend.clone(), replicas);
    let mut role = Role::Client { has_endpoints: scenario.replicas.len() > 1 };
    match scenario.topology {
        Topology::Server => return vec![upstream; scenario.client_count],
        Topology::Call => role = Role::Call,
        Topology::Client => {}
        Topology::ClientAndServer => upstream = isolate_task(upstream, subject),
        Topology::Chain => {
            for _ in 0..2 {
                let client = wrap(role, isolate_task(upstream, subject));
                upstream = wrap(Role::Server, client);
                role = Role::Client { has_endpoints: false };
            }
            upstream = isolate_task(upstream, subject);
        }
    }
    (0..scenario.client_count).map(|_| wrap(role, upstream.clone())).collect()
}

pub(crate) fn parse_header(request: &Request<()>, name: &HeaderName) -> Option<usize> {
    request.headers().get(name)?.to_str().ok()?.parse().ok()
}

pub(crate) fn get_call_index(request: &Request<()>) -> usize {
    parse_header(request, &CALL_HEADER).expect("middleware forwards `x-call`")
}

pub(crate) fn get_replica_index(request: &Request<()>) -> Option<usize> {
    request.uri().host()?.strip_prefix(REPLICA_HOST_PREFIX)?.parse().ok()
}

fn build_handler(backend: Arc<Backend>, replica_index: usize) -> HttpService {
    HttpService::new(service_fn(move |request| {
        let response = backend.clone().handle_request(replica_index, get_call_index(&request));
        async move { Ok(response.await) }
    }))
}

/// Sends a request to the replica that its host names, or else round-robin.
fn build_balancer(backend: Arc<Backend>, mut replicas: Vec<HttpService>) -> HttpService {
    if replicas.len() == 1 {
        return replicas.remove(0);
    }
    let shared = Arc::new((backend, replicas, AtomicUsize::new(0)));
    HttpService::new(service_fn(move |request| {
        let (backend, replicas, request_count) = &*shared;
        let index = get_replica_index(&request).unwrap_or_else(|| {
            let time = backend.get_time();
            let started = backend.scenario.replicas.iter().filter(|replica| replica.start <= time);
            request_count.fetch_add(1, Ordering::Relaxed) % started.count()
        });
        replicas[index].clone().oneshot(request)
    }))
}

/// Stands for a network hop: only headers and cancellation cross it, and no call context does.
fn isolate_task(server: HttpService, subject: Subject) -> HttpService {
    if subject.is_baseline() {
        return server;
    }
    HttpService::new(service_fn(move |mut request: Request<()>| {
        request.extensions_mut().clear();
        let task = tokio::spawn(server.clone().oneshot(request));
        let guard = AbortOnDrop(task.abort_handle());
        async move {
            let _guard = guard;
            let mut response = task.await.expect("the server does not panic")?;
            response.extensions_mut().clear();
            Ok(response)
        }
    }))
}

struct AbortOnDrop(AbortHandle);

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}
