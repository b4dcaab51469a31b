//! Server scenarios: overload, and healthy traffic that resembles overload.

mod catalogue;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::Request;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::ServiceExt;

pub use self::catalogue::{SCENARIO_NAMES, Shape};
use crate::generate_poisson_times;

/// The callers' timeout, except for [`Callers::LongTimeout`].
const CALLER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Callers {
    SendDeadline,
    Disconnect,
    LongTimeout,
}

impl Callers {
    pub const ALL: [Self; 3] = [Self::SendDeadline, Self::Disconnect, Self::LongTimeout];
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub shape: Shape,
    /// How long the flows use their warm-up rates.
    pub warm_up: Duration,
    /// The delay between the warm-up and the start of measurement.
    pub settling_time: Duration,
    /// The minimum goodput and maximum median of an [`Outcome`]. `None` if the scenario is healthy.
    pub goal: Option<(f64, f64)>,
    pub flows: Vec<Flow>,
}

/// Calls of one kind.
#[derive(Clone, Debug)]
pub struct Flow {
    /// `{id}` is replaced with a random number in each call.
    pub path: String,
    pub tenant: &'static str,
    pub work: Work,
    /// Calls per second during the warm-up, and after it.
    pub rates: (f64, f64),
    /// The size and interval of bursts after the warm-up.
    pub bursts: Option<(u32, Duration)>,
    /// Callers cancel after this time, and their calls are not counted.
    pub cancel_after: Option<Duration>,
    /// The maximum ratio of its calls that may fail.
    pub max_failure_ratio: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// Holds one of the shared connections, and finishes even if its caller cancels.
    Pooled,
    /// Like `Pooled`, after an upload of this duration.
    PooledAfter(Duration),
    /// Busy-waits on its thread, so it requires the real clock.
    CpuBound,
    /// The latency during the warm-up and after it, independent of load.
    Step(Duration, Duration),
    /// The initial latency, final latency and ramp duration, with ±50% noise, independent of load.
    Ramp(Duration, Duration, Duration),
    /// A log-normal latency with this median. The 99th percentile is 20 times the median.
    LogNormal(Duration),
    /// Cache hit and miss latencies. The hit ratio falls from 95% to 50% after the warm-up.
    Cached(Duration, Duration),
}

#[derive(Debug)]
pub struct Outcome {
    /// Pooled calls that succeeded before their timeout, as a ratio of the pool's capacity.
    pub goodput: f64,
    /// Their median latency, as a multiple of the unloaded latency.
    pub median: f64,
    /// The highest failure ratio of any protected flow.
    pub failure_ratio: f64,
    /// Whether any protected flow exceeded its `max_failure_ratio`.
    pub exceeds_failure_limit: bool,
    pub callers: Callers,
}

impl Outcome {
    pub fn meets_goal(&self, scenario: &Scenario) -> bool {
        let is_met = |(min_goodput, max_median): (f64, f64)| match self.callers {
            Callers::SendDeadline => self.goodput >= min_goodput && self.median <= max_median,
            // The server learns the timeout only from calls that are lost.
            Callers::Disconnect => {
                self.goodput >= min_goodput.min(0.9) && self.median <= max_median
            }
            // These callers wait, unless `target_latency` is set.
            Callers::LongTimeout => self.goodput >= min_goodput,
        };
        !self.exceeds_failure_limit && scenario.goal.is_none_or(is_met)
    }
}

struct Backend {
    shape: Shape,
    warm_up_end: Instant,
    connections_free_at: BinaryHeap<Reverse<Instant>>,
    rng: StdRng,
}

impl Backend {
    /// Returns the completion time of `work`.
    fn schedule_work(&mut self, work: Work) -> Instant {
        const NORMAL_P99: f64 = 2.326;
        let now = Instant::now();
        let is_warming_up = now < self.warm_up_end;
        now + match work {
            Work::Pooled | Work::PooledAfter(_) => {
                let noise = self.shape.noise;
                let ratio = self.rng.random_range(1.0 - noise..=1.0 + noise);
                let mut free_at = self.connections_free_at.peek_mut().unwrap();
                free_at.0 = free_at.0.max(now) + self.shape.latency.mul_f64(ratio);
                free_at.0 - now
            }
            Work::CpuBound => self.shape.latency,
            Work::Step(before, after) => {
                if is_warming_up {
                    before
                } else {
                    after
                }
            }
            Work::Ramp(before, after, ramp_duration) => {
                let progress = (now - self.warm_up_end).div_duration_f64(ramp_duration).min(1.0);
                (before + (after - before).mul_f64(progress))
                    .mul_f64(self.rng.random_range(0.5..1.5))
            }
            Work::LogNormal(median) => {
                let normal = (0..12).map(|_| self.rng.random::<f64>()).sum::<f64>() - 6.0;
                // Capped below `CALLER_TIMEOUT`, so that no call fails in a healthy scenario.
                median.mul_f64(20f64.powf(normal / NORMAL_P99)).min(CALLER_TIMEOUT * 3 / 4)
            }
            Work::Cached(hit, miss) => {
                if self.rng.random_bool(if is_warming_up { 0.95 } else { 0.5 }) {
                    hit
                } else {
                    miss
                }
            }
        }
    }
}

impl Scenario {
    /// Sends the scenario's traffic to a router that `protect` has wrapped.
    pub async fn run(
        &self,
        callers: Callers,
        duration: Duration,
        protect: impl FnOnce(Router) -> Router,
    ) -> Outcome {
        tower_keel::seed_thread_rng(self.shape.seed);
        let start = Instant::now();
        let app = protect(self.build_router(start)).with_state(());
        let mut rng = StdRng::seed_from_u64(self.shape.seed);
        let mut arrivals = Vec::new();
        for (index, flow) in self.flows.iter().enumerate() {
            let times = flow.generate_arrivals(self.warm_up, duration, &mut rng);
            arrivals.extend(times.into_iter().map(|at| (at, index)));
        }
        arrivals.sort();

        let mut calls = Vec::new();
        for (at, index) in arrivals {
            sleep_until(start + at).await;
            let call = self.flows[index].call(index, app.clone(), callers, rng.random());
            calls.push((at, index, tokio::spawn(call)));
        }
        let measurement_window = self.warm_up + self.settling_time..self.warm_up + duration;
        let mut latencies = Vec::new();
        let mut failure_counts = vec![0.0; self.flows.len()];
        let mut call_counts = vec![0.0; self.flows.len()];
        for (at, index, call) in calls {
            let latency = call.await.unwrap();
            failure_counts[index] += f64::from(latency.is_none());
            call_counts[index] += 1.0;
            if matches!(
                self.flows[index].work,
                Work::Pooled | Work::PooledAfter(_) | Work::CpuBound
            ) {
                latencies.extend(
                    latency.filter(|&latency| measurement_window.contains(&(at + latency))),
                );
            }
        }
        latencies.sort();
        let mut failure_ratio = 0.0_f64;
        let mut exceeds_failure_limit = false;
        for (index, flow) in self.flows.iter().enumerate() {
            if flow.max_failure_ratio < 1.0 {
                let flow_ratio = failure_counts[index] / call_counts[index];
                failure_ratio = failure_ratio.max(flow_ratio);
                exceeds_failure_limit |= flow_ratio > flow.max_failure_ratio;
            }
        }
        let median = latencies.get(latencies.len() / 2).copied().unwrap_or_default();
        Outcome {
            goodput: latencies.len() as f64
                / (self.shape.capacity() * (duration - self.settling_time).as_secs_f64()),
            median: median.div_duration_f64(self.shape.latency),
            failure_ratio,
            exceeds_failure_limit,
            callers,
        }
    }

    fn build_router(&self, start: Instant) -> Router {
        let backend = Arc::new(Mutex::new(Backend {
            shape: self.shape,
            warm_up_end: start + self.warm_up,
            connections_free_at: vec![Reverse(start); self.shape.connections as usize].into(),
            rng: StdRng::seed_from_u64(!self.shape.seed),
        }));
        let work_by_flow: Arc<[Work]> = self.flows.iter().map(|flow| flow.work).collect();
        let handler = async move |request: Request| {
            let flow: usize = request.headers()["flow"].to_str().unwrap().parse().unwrap();
            let work = work_by_flow[flow];
            if let Work::PooledAfter(upload) = work {
                sleep(upload).await;
            }
            let completion_time = backend.lock().unwrap().schedule_work(work);
            match work {
                Work::CpuBound => while Instant::now() < completion_time {},
                _ => sleep_until(completion_time).await,
            }
        };
        let mut paths: Vec<_> = self.flows.iter().map(|flow| &flow.path).collect();
        paths.dedup();
        // A fallback has no matched path, as under plain hyper.
        paths.retain(|_| self.shape.has_router);
        let routes = Router::new().fallback(handler.clone());
        paths
            .into_iter()
            .fold(routes, |app, path| app.route(path, axum::routing::any(handler.clone())))
    }
}

impl Flow {
    fn generate_arrivals(
        &self,
        warm_up: Duration,
        duration: Duration,
        rng: &mut StdRng,
    ) -> Vec<Duration> {
        let mut times = generate_poisson_times(self.rates.0, Duration::ZERO..warm_up, rng);
        times.extend(generate_poisson_times(self.rates.1, warm_up..warm_up + duration, rng));
        if let Some((calls, interval)) = self.bursts {
            let starts = (0..).map(|index| interval * index).take_while(|&at| at < duration);
            times.extend(starts.flat_map(|at| vec![warm_up + at; calls as usize]));
        }
        times
    }

    /// Returns the latency of a successful call, or `None` for a failure.
    fn call(
        &self,
        flow: usize,
        app: Router,
        callers: Callers,
        id: u32,
    ) -> impl Future<Output = Option<Duration>> + use<> {
        let caller_timeout = match (self.cancel_after, self.work, callers) {
            (Some(cancel_after), ..) => cancel_after,
            (_, Work::PooledAfter(_), _) | (.., Callers::LongTimeout) => CALLER_TIMEOUT * 10,
            _ => CALLER_TIMEOUT,
        };
        let mut request = Request::get(self.path.replace("{id}", &id.to_string()));
        if callers == Callers::SendDeadline && self.cancel_after.is_none() {
            request =
                request.header("x-envoy-expected-rq-timeout-ms", caller_timeout.as_millis() as u64);
        }
        let request =
            request.header("tenant", self.tenant).header("flow", flow).body(Body::empty());
        async move {
            let start = Instant::now();
            let Ok(response) = timeout(caller_timeout, app.oneshot(request.unwrap())).await.ok()?;
            response.status().is_success().then(|| start.elapsed())
        }
    }
}
