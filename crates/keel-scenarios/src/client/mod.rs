//! Client scenarios: partial backend failures, and the calls that fail as a result.

mod backend;
mod catalogue;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use http::Method;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep_until, timeout};
use tower::util::BoxCloneService;
use tower::{BoxError, ServiceExt, service_fn};
use tower_keel::breaker::BreakerState;
use tower_keel::telemetry::Event;
use tower_keel::{Keel, Verdict};

pub use self::backend::Backend;
pub use self::catalogue::{SCENARIO_NAMES, Shape};
use crate::generate_poisson_times;

pub type Request = http::Request<()>;
pub type Response = http::Response<String>;
pub type Client = BoxCloneService<Request, Response, BoxError>;

/// Faults affect only the first replica.
pub const REPLICAS: [&str; 3] = ["http://one.test", "http://two.test", "http://three.test"];

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    pub shape: Shape,
    pub fault: Fault,
    pub fault_window: Range<Duration>,
    pub duration: Duration,
    /// A caller cancels its call after this time.
    pub caller_timeout: Duration,
    /// The clients split the traffic, and share no state.
    pub clients: usize,
    pub has_replicas: bool,
    pub method: Method,
    /// The secondary kind of call, and its ratio of all calls.
    pub secondary: (Kind, f64),
    pub ride_out: Duration,
    pub goal: Goal,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// This ratio of attempts gets this status immediately.
    Fail(f64, u16),
    /// This ratio of attempts gets no response.
    Hang(f64),
    /// Latency is multiplied by this factor.
    Slow(u32),
    /// The workers pause, and queued calls remain.
    Stall,
    /// Like `Stall`, and a long queue multiplies the service time by up to 3.
    Thrash,
    /// Connections are refused.
    Refuse,
    /// The main route responds with 500.
    BadRoute,
    /// The main route's latency is multiplied by this factor. The other route has its own workers.
    SlowRoute(u32),
    /// This ratio of the rate is admitted, and the rest gets 429.
    Quota(f64),
    HotKey,
    /// 503 for 2 s in every 15.
    Restarts,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Main,
    /// On another route.
    Other,
    /// On a route that takes 8 s, which is within `caller_timeout`.
    Long,
    /// On the main route, for a user who is always throttled.
    Hot,
}

#[derive(Clone, Copy, Debug)]
pub struct Goal {
    /// The maximum count of failed calls, as a multiple of the count without middleware.
    pub max_failure_factor: f64,
    /// The maximum count of collateral failures, as a ratio of all calls.
    pub max_collateral_ratio: f64,
    pub max_load: f64,
    pub max_warnings: u32,
}

#[derive(Clone, Debug)]
pub struct Outcome {
    /// In order: when each call arrived, its kind, and whether it succeeded.
    pub calls: Vec<(Duration, Kind, bool)>,
    /// When each attempt reached the backend, and the index of its call.
    pub attempts: Vec<(Duration, usize)>,
    /// The count of breaker transitions from or to `Closed`.
    pub warnings: u32,
}

/// Whether the preset's `deadline` is set to `caller_timeout`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Deadline {
    Set,
    Unset,
}

impl Scenario {
    /// Sends the scenario's traffic through the clients that `connect` creates.
    pub async fn run(&self, connect: impl Fn(Backend) -> Client) -> Outcome {
        tower_keel::seed_thread_rng(self.shape.seed);

        let start = Instant::now();
        let backend = Backend::new(self, start);
        let clients: Vec<_> = (0..self.clients).map(|_| connect(backend.clone())).collect();
        let mut rng = StdRng::seed_from_u64(self.shape.seed);
        let mut tasks = Vec::new();
        for at in generate_poisson_times(self.shape.rate, Duration::ZERO..self.duration, &mut rng) {
            sleep_until(start + at).await;
            let kind =
                if rng.random_bool(self.secondary.1) { self.secondary.0 } else { Kind::Main };
            let path = self.shape.paths[usize::from(matches!(kind, Kind::Other | Kind::Long))];
            let path = path.replace("{id}", &rng.random::<u32>().to_string());
            let request = http::Request::builder().method(&self.method);
            let request = request.uri(format!("http://backend.test{path}"));
            let request = request.extension((tasks.len(), kind)).body(()).unwrap();
            let call = clients[rng.random_range(0..self.clients)].clone().oneshot(request);
            tasks.push((at, kind, tokio::spawn(timeout(self.caller_timeout, call))));
        }
        let mut calls = Vec::new();
        for (at, kind, task) in tasks {
            let response = task.await.unwrap().ok().and_then(Result::ok);
            calls.push((at, kind, response.is_some_and(|response| response.status().is_success())));
        }
        Outcome { calls, attempts: backend.get_attempts(), warnings: 0 }
    }

    /// Runs without middleware, with round robin over the replicas.
    pub async fn run_bare(&self) -> Outcome {
        let has_replicas = self.has_replicas;
        let next_replica = Arc::new(AtomicU32::new(0));
        let connect = |backend: Backend| {
            let next_replica = next_replica.clone();
            Client::new(service_fn(move |mut request: Request| {
                if has_replicas {
                    set_replica(
                        &mut request,
                        next_replica.fetch_add(1, Relaxed) as usize % REPLICAS.len(),
                    );
                }
                let response = backend.clone().respond(request);
                async { Ok(response.await?) }
            }))
        };
        self.run(connect).await
    }

    /// Runs with the preset, and only the settings that the scenario requires.
    pub async fn run_keel(&self, deadline: Deadline) -> Outcome {
        let warnings = Arc::new(AtomicU32::new(0));
        let connect = |backend: Backend| {
            let warnings = warnings.clone();
            let mut keel = Keel::http().ride_out(self.ride_out).listen(move |_, event| {
                if let Event::BreakerChanged { from, to, .. } = event {
                    warnings
                        .fetch_add([*from, *to].contains(&BreakerState::Closed).into(), Relaxed);
                }
            });
            if deadline == Deadline::Set {
                keel = keel.deadline(self.caller_timeout);
            }
            if self.has_replicas {
                // A real transport's connect error proves that the request was not sent.
                let unsent = Verdict::TRANSIENT.not_run();
                keel = keel
                    .endpoints(REPLICAS)
                    .judge(move |attempt, default| attempt.error.map_or(default, |_| unsent));
            }
            let transport = service_fn(move |request| backend.clone().respond(request));
            let client = keel.build().unwrap().layer(transport);
            Client::new(client.map_response(|r| r.map(|_| String::new())).map_err(BoxError::from))
        };
        let outcome = self.run(connect).await;
        Outcome { warnings: warnings.load(Relaxed), ..outcome }
    }

    /// The goals that `keel_outcome` misses. Without a deadline, only [`Goal::NO_WORSE`] applies.
    pub fn find_missed_goals(
        &self,
        keel_outcome: &Outcome,
        bare_outcome: &Outcome,
        deadline: Deadline,
    ) -> Vec<&'static str> {
        let goal = if deadline == Deadline::Set { self.goal } else { Goal::NO_WORSE };
        // The 5 extra calls allow for random variation in a low-rate scenario.
        let max_failures = goal.max_failure_factor * bare_outcome.count_failures() as f64
            + if goal.max_failure_factor > 1.0 { 5.0 } else { 0.0 };
        let mut call_indices: Vec<_> =
            keel_outcome.attempts.iter().map(|&(_, call)| call).collect();
        call_indices.sort();
        let checks = [
            ("failed calls", keel_outcome.count_failures() as f64 <= max_failures),
            (
                "collateral failures",
                keel_outcome.count_collateral_failures(self) as f64
                    <= goal.max_collateral_ratio * keel_outcome.calls.len() as f64,
            ),
            (
                "load",
                deadline == Deadline::Unset || keel_outcome.compute_load(self) <= goal.max_load,
            ),
            ("warnings", keel_outcome.warnings <= goal.max_warnings),
            (
                "duplicate write",
                self.method.is_safe()
                    || call_indices.is_sorted_by(|previous, next| previous < next),
            ),
        ];
        checks.into_iter().filter(|(_, is_met)| !is_met).map(|(name, _)| name).collect()
    }
}

/// Sets the origin of `request` to `REPLICAS[replica]`.
pub fn set_replica(request: &mut Request, replica: usize) {
    *request.uri_mut() = format!("{}{}", REPLICAS[replica], request.uri().path()).parse().unwrap();
}

impl Outcome {
    pub fn count_failures(&self) -> usize {
        self.calls.iter().filter(|(.., succeeded)| !succeeded).count()
    }

    /// Counts failed calls that the fault does not affect: those of another route or user, or those
    /// that arrived after the recovery period.
    pub fn count_collateral_failures(&self, scenario: &Scenario) -> usize {
        let Range { start, end } = scenario.fault_window;
        let recovered = end + ((end - start) / 10).max(Duration::from_secs(1));
        let is_collateral = |at, kind| match scenario.fault {
            Fault::BadRoute | Fault::SlowRoute(_) => kind == Kind::Other,
            Fault::HotKey => kind != Kind::Hot,
            _ => at > recovered,
        };
        self.calls
            .iter()
            .filter(|&&(at, kind, succeeded)| !succeeded && is_collateral(at, kind))
            .count()
    }

    /// Attempts per call in the fault window.
    pub fn compute_load(&self, scenario: &Scenario) -> f64 {
        let attempts =
            self.attempts.iter().filter(|(at, _)| scenario.fault_window.contains(at)).count();
        attempts as f64
            / self.calls.iter().filter(|(at, ..)| scenario.fault_window.contains(at)).count() as f64
    }
}
