//! The simulated replicas.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::header::RETRY_AFTER;
use http::{HeaderName, HeaderValue, Response};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep, sleep_until};

use crate::outcome::RequestRecord;
use crate::scenario::{Capacity, Effect, Event, Partition, Scenario, Scope, ServiceTime};
use crate::workload::Call;

/// Distinguishes a replica's response from one that middleware made.
pub(crate) const BACKEND_HEADER: HeaderName = HeaderName::from_static("x-backend");

/// The resolution of tokio's timers, and so the latency of an immediate response.
const TICK: Duration = Duration::from_millis(1);

/// The replicas of one run.
pub(crate) struct Backend {
    pub scenario: Scenario,
    pub calls: Arc<[Call]>,
    start: Instant,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// By replica index and partition key.
    partitions: HashMap<(usize, usize), PartitionState>,
    /// By call index.
    attempt_counts: Vec<u64>,
    in_flight: usize,
    requests: Vec<RequestRecord>,
}

#[derive(Default)]
struct PartitionState {
    in_flight: usize,
    pool: Option<Arc<Semaphore>>,
    /// Tokens taken from the bucket, or calls admitted in the window.
    quota_used: f64,
    quota_updated_at: f64,
}

/// A request that counts as in flight until it is dropped.
struct ActiveRequest {
    backend: Arc<Backend>,
    key: (usize, usize),
    call_index: usize,
    /// Uniform in `0..1`, and the same for the same attempt of a call under every subject.
    failure_sample: f64,
}

impl Backend {
    pub fn new(scenario: Scenario, calls: Arc<[Call]>) -> Self {
        let state = State { attempt_counts: vec![0; calls.len()], ..State::default() };
        Self { scenario, calls, start: Instant::now(), state: Mutex::new(state) }
    }

    /// Seconds since the start of the run.
    pub fn get_time(&self) -> f64 {
        self.start.elapsed().as_secs_f64()
    }

    pub async fn sleep_until_time(&self, time: f64) {
        sleep_until(self.start + convert_to_ticks(time)).await;
    }

    pub fn take_requests(&self) -> Vec<RequestRecord> {
        std::mem::take(&mut self.state.lock().unwrap().requests)
    }

    pub async fn handle_request(
        self: Arc<Self>,
        replica_index: usize,
        call_index: usize,
    ) -> Response<String> {
        let call = &self.calls[call_index];
        let failure_sample = self.record_request(replica_index, call_index);
        if call.is_cache_hit {
            sleep(convert_to_ticks(call.service_time).max(TICK)).await;
            return build_response(200);
        }
        let key = match self.scenario.partition {
            Partition::Shared => (replica_index, 0),
            Partition::Route => (replica_index, call.route),
            Partition::Tenant => (replica_index, call.tenant),
            Partition::Resource => (replica_index, call.resource),
        };
        if let Some(rejection) = self.check_quota(key) {
            sleep(TICK).await;
            return rejection;
        }
        let request = ActiveRequest::new(self.clone(), key, call_index, failure_sample);
        let status = match self.scenario.replicas[replica_index].capacity {
            Capacity::Pool { finishes_cancelled: true, .. } => {
                tokio::spawn(request.execute()).await.expect("the request does not panic")
            }
            _ => request.execute().await,
        };
        build_response(status)
    }

    /// Returns the request's failure sample.
    fn record_request(&self, replica_index: usize, call_index: usize) -> f64 {
        let state = &mut *self.state.lock().unwrap();
        let time = self.get_time();
        state.requests.push(RequestRecord { time, replica_index, in_flight: state.in_flight });
        state.attempt_counts[call_index] += 1;
        let attempt_id = (state.attempt_counts[call_index] << 32) + call_index as u64;
        self.sample_uniform(attempt_id)
    }

    /// A number in `0..1` that depends only on the seed and `id`.
    fn sample_uniform(&self, id: u64) -> f64 {
        Xoshiro256PlusPlus::seed_from_u64(self.scenario.seed.rotate_left(44) ^ id).random()
    }

    fn find_active_events(&self, replica_index: usize) -> impl Iterator<Item = &Event> {
        let time = self.get_time();
        self.scenario.events.iter().filter(move |event| {
            event.period.contains(&time) && event.replica.is_none_or(|index| index == replica_index)
        })
    }

    fn get_capacity_factor(&self, replica_index: usize) -> f64 {
        let factors = self.find_active_events(replica_index).map(|event| match event.effect {
            Effect::Capacity(factor) => factor,
            _ => 1.0,
        });
        factors.product()
    }

    fn scale_size(&self, size: usize, replica_index: usize) -> usize {
        (size as f64 * self.get_capacity_factor(replica_index)).ceil() as usize
    }

    /// Charges the request to the partition's quota, or returns the rejection.
    fn check_quota(&self, key: (usize, usize)) -> Option<Response<String>> {
        let time = self.get_time();
        let factor = self.get_capacity_factor(key.0);
        let mut state = self.state.lock().unwrap();
        let partition = state.partitions.entry(key).or_default();
        let previous_time = std::mem::replace(&mut partition.quota_updated_at, time);
        match self.scenario.replicas[key.0].capacity {
            Capacity::ConcurrencyQuota { size, status }
                if partition.in_flight >= self.scale_size(size, key.0) =>
            {
                return Some(build_response(status));
            }
            Capacity::TokenBucket { rate, burst } => {
                let refill = (time - previous_time) * rate * factor;
                partition.quota_used = (partition.quota_used - refill).max(0.0);
                if partition.quota_used + 1.0 > burst {
                    return Some(build_response(429));
                }
            }
            Capacity::FixedWindow { quota, window } => {
                if (time / window).floor() > (previous_time / window).floor() {
                    partition.quota_used = 0.0;
                }
                if partition.quota_used >= quota * factor {
                    let mut response = build_response(429);
                    let delay_seconds = (window - time % window).ceil() as u64;
                    response.headers_mut().insert(RETRY_AFTER, delay_seconds.into());
                    return Some(response);
                }
            }
            _ => {}
        }
        partition.quota_used += 1.0;
        None
    }

    fn get_pool(self: &Arc<Self>, key: (usize, usize), size: usize) -> Arc<Semaphore> {
        let mut state = self.state.lock().unwrap();
        let pool = state.partitions.entry(key).or_default().pool.get_or_insert_with(|| {
            let pool = Arc::new(Semaphore::new(size));
            tokio::spawn(self.clone().resize_pool(pool.clone(), key.0, size));
            pool
        });
        pool.clone()
    }

    /// Applies the capacity factor at the start of each event.
    async fn resize_pool(self: Arc<Self>, pool: Arc<Semaphore>, replica_index: usize, size: usize) {
        let mut current_size = size;
        for event in &self.scenario.events {
            self.sleep_until_time(event.period.start).await;
            sleep(TICK).await;
            let new_size = self.scale_size(size, replica_index);
            pool.add_permits(new_size.saturating_sub(current_size));
            for _ in new_size..current_size {
                // Separate tasks, so that the calls that queue later cannot come between them.
                let pool = pool.clone();
                tokio::spawn(async move { pool.acquire().await.map(|permit| permit.forget()) });
            }
            current_size = new_size;
        }
    }
}

impl ActiveRequest {
    fn new(
        backend: Arc<Backend>,
        key: (usize, usize),
        call_index: usize,
        failure_sample: f64,
    ) -> Self {
        let mut state = backend.state.lock().unwrap();
        state.in_flight += 1;
        state.partitions.entry(key).or_default().in_flight += 1;
        drop(state);
        Self { backend, key, call_index, failure_sample }
    }

    /// Returns the response's status.
    async fn execute(self) -> u16 {
        let backend = &self.backend;
        let replica = &backend.scenario.replicas[self.key.0];
        let _connection = match replica.capacity {
            Capacity::Pool { size, .. } => {
                backend.get_pool(self.key, size).acquire_owned().await.ok()
            }
            _ => None,
        };
        let mut status = 200;
        let mut stall_time = 0.0;
        let mut latency = self.get_service_time() * replica.latency_factor;
        latency *= self.get_contention_factor(replica.capacity);
        for event in backend.find_active_events(self.key.0) {
            match event.effect {
                _ if !self.is_in_scope(&event.scope) => {}
                Effect::Fail { status: error_status, ratio, latency_factor } => {
                    if self.failure_sample < ratio {
                        status = error_status;
                        latency *= latency_factor;
                    }
                }
                Effect::Stall => stall_time = event.period.end - backend.get_time(),
                Effect::Latency(factor) => latency *= factor,
                Effect::Capacity(_) => {}
            }
        }
        sleep(convert_to_ticks(stall_time + latency).max(TICK)).await;
        match replica.error_threshold {
            Some((error_status, threshold)) if self.get_in_flight() > threshold => error_status,
            _ => status,
        }
    }

    fn get_in_flight(&self) -> usize {
        self.backend.state.lock().unwrap().partitions[&self.key].in_flight
    }

    fn get_service_time(&self) -> f64 {
        let call = &self.backend.calls[self.call_index];
        let time = self.backend.get_time();
        match self.backend.scenario.traffic[call.traffic_index].service_time {
            ServiceTime::GroupCommit { interval } => 2.0 * interval - time % interval,
            // Each period has one release, at a random offset.
            ServiceTime::LongPoll { max_interval } => {
                let period = max_interval / 2.0;
                let release_times = ((time / period) as u64..)
                    .map(|index| (index as f64 + self.backend.sample_uniform(index)) * period);
                let mut delays = release_times.map(|release_time| release_time - time);
                delays.find(|delay| *delay >= TICK.as_secs_f64()).expect("the range is unbounded")
            }
            _ => call.service_time,
        }
    }

    fn get_contention_factor(&self, capacity: Capacity) -> f64 {
        let get_load =
            |size| self.get_in_flight() as f64 / self.backend.scale_size(size, self.key.0) as f64;
        match capacity {
            Capacity::Sublinear { size } => (1.0 + get_load(size)).powf(0.7),
            Capacity::Thrashing { size } => get_load(size).max(1.0).powf(1.5),
            Capacity::Linear { size } if get_load(size) > 1.0 => 5.0,
            Capacity::Linear { size } => 1.0 + get_load(size),
            _ => 1.0,
        }
    }

    fn is_in_scope(&self, scope: &Scope) -> bool {
        let call = &self.backend.calls[self.call_index];
        match scope {
            Scope::All => true,
            Scope::Route(route) => call.route == *route,
            Scope::Tenant(tenant) => call.tenant == *tenant,
            Scope::Items(indexes) => indexes.contains(&self.call_index),
        }
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let mut state = self.backend.state.lock().unwrap();
        state.in_flight -= 1;
        state.partitions.entry(self.key).or_default().in_flight -= 1;
    }
}

/// Rounds to the nearest tick. tokio would round up, which biases short service times.
pub(crate) fn convert_to_ticks(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1000.0).round() as u64)
}

fn build_response(status: u16) -> Response<String> {
    let builder = Response::builder().status(status);
    let builder = builder.header(BACKEND_HEADER, HeaderValue::from_static("1"));
    builder.body(String::new()).expect("the scenario's statuses are valid")
}
