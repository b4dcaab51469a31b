//! The callers.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use http::{Method, Request};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::backend::{BACKEND_HEADER, Backend, convert_to_ticks};
use crate::outcome::{CallRecord, Failure, Outcome};
use crate::scenario::{Arrivals, Scenario, Topology};
use crate::subject::Subject;
use crate::topology::{CALL_HEADER, DEADLINE_HEADER, HttpService, TENANT_HEADER, build_clients};
use crate::workload::{Call, generate_calls};

/// Runs `scenario` through `subject`, on a runtime of its own.
///
/// # Panics
/// If it is called inside a tokio runtime, or if the middleware panics.
pub fn simulate(scenario: &Scenario, subject: Subject) -> Outcome {
    simulate_calls(scenario, &generate_calls(scenario).into(), subject)
}

pub(crate) fn simulate_calls(
    scenario: &Scenario,
    calls: &Arc<[Call]>,
    subject: Subject,
) -> Outcome {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().expect("it opens no resources");
    tower_keel::seed_thread_rng(scenario.seed);
    runtime.block_on(async {
        let backend = Arc::new(Backend::new(scenario.clone(), calls.clone()));
        let clients = build_clients(&backend, subject);
        let callers = Arc::new(Callers { backend, clients, records: Mutex::default() });
        let mut tasks = JoinSet::new();
        for traffic_index in 0..scenario.traffic.len() {
            tasks.spawn(callers.clone().send_traffic(traffic_index));
        }
        tasks.join_all().await;
        let calls = std::mem::take(&mut *callers.records.lock().unwrap());
        Outcome { calls, requests: callers.backend.take_requests() }
    })
}

struct Callers {
    backend: Arc<Backend>,
    clients: Vec<HttpService>,
    records: Mutex<Vec<CallRecord>>,
}

impl Callers {
    async fn send_traffic(self: Arc<Self>, traffic_index: usize) {
        let calls = &self.backend.calls;
        let traffic = &self.backend.scenario.traffic[traffic_index];
        let call_indexes: Arc<[usize]> =
            (0..calls.len()).filter(|index| calls[*index].traffic_index == traffic_index).collect();
        let mut tasks = JoinSet::new();
        if let Arrivals::ClosedLoop { worker_count, .. } = traffic.arrivals {
            self.backend.sleep_until_time(traffic.start).await;
            let cursor = Arc::new(AtomicUsize::new(0));
            for worker_index in 0..worker_count {
                let client_index = worker_index % self.clients.len();
                let callers = self.clone();
                tasks.spawn(callers.run_worker(client_index, call_indexes.clone(), cursor.clone()));
            }
        } else {
            for &call_index in call_indexes.iter() {
                let call = &calls[call_index];
                if call.arrival_time > self.backend.get_time() {
                    self.backend.sleep_until_time(call.arrival_time).await;
                }
                tasks.spawn(self.clone().run_call(call.client_index, call_index));
            }
        }
        tasks.join_all().await;
    }

    async fn run_worker(
        self: Arc<Self>,
        client_index: usize,
        call_indexes: Arc<[usize]>,
        cursor: Arc<AtomicUsize>,
    ) {
        while let Some(&call_index) = call_indexes.get(cursor.fetch_add(1, Ordering::Relaxed)) {
            self.clone().run_call(client_index, call_index).await;
        }
    }

    async fn run_call(self: Arc<Self>, client_index: usize, call_index: usize) {
        let scenario = &self.backend.scenario;
        let start = self.backend.get_time();
        let mut failure = self.send_request(client_index, call_index).await;
        for _ in 0..scenario.caller_retry_count {
            if failure.is_none() {
                break;
            }
            sleep(convert_to_ticks(scenario.caller_retry_delay)).await;
            failure = self.send_request(client_index, call_index).await;
        }
        let Call { route, tenant, .. } = self.backend.calls[call_index];
        let end = self.backend.get_time();
        self.records.lock().unwrap().push(CallRecord { route, tenant, start, end, failure });
    }

    async fn send_request(&self, client_index: usize, call_index: usize) -> Option<Failure> {
        let scenario = &self.backend.scenario;
        let call = &self.backend.calls[call_index];
        let call_timeout = convert_to_ticks(scenario.timeout);
        let mut request = Request::new(());
        *request.method_mut() = if scenario.is_read { Method::GET } else { Method::POST };
        *request.uri_mut() = call.uri.clone();
        request.headers_mut().insert(CALL_HEADER, call_index.into());
        if scenario.has_fair_by {
            request.headers_mut().insert(TENANT_HEADER, call.tenant.into());
        }
        // In the other topologies, the client preset has the deadline.
        if scenario.sends_deadline && scenario.topology == Topology::Server {
            request.headers_mut().insert(DEADLINE_HEADER, (call_timeout.as_millis() as u64).into());
        }
        match timeout(call_timeout, self.clients[client_index].clone().oneshot(request)).await {
            Err(_) => Some(Failure::Timeout),
            Ok(Ok(response)) if response.status().is_success() => None,
            Ok(Ok(response)) if response.headers().contains_key(BACKEND_HEADER) => {
                Some(Failure::Backend(response.status().as_u16()))
            }
            Ok(Ok(response)) => Some(Failure::Middleware(response.status().as_u16())),
            Ok(Err(error)) => {
                let error = error.downcast_ref::<tower_keel::Error>();
                Some(Failure::Error(error.map_or("other", |error| error.kind().as_str())))
            }
        }
    }
}
