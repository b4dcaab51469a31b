//! Workers behind one first-in-first-out queue.
//!
//! A call reserves its worker on arrival and sleeps until its completion time. So cancelled work
//! still uses capacity, and machine load does not lower the backend's capacity.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use keel_scenarios::client::{Request, Response};
use parking_lot::Mutex;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep_until};

use super::subjects::Transport;
use super::{Fault, Scenario};

#[derive(Clone)]
pub struct Backend {
    start: Instant,
    schedule: Arc<Mutex<Schedule>>,
}

impl Backend {
    pub(super) fn new(scenario: &Scenario, start: Instant) -> Self {
        let schedule = Schedule {
            scenario: scenario.clone(),
            workers_free_at: vec![Reverse(Duration::ZERO); scenario.workers as usize].into(),
            attempts: Vec::new(),
            rng: StdRng::seed_from_u64(3),
        };
        Self { start, schedule: Arc::new(Mutex::new(schedule)) }
    }

    pub(super) fn transport(&self) -> Transport {
        let backend = self.clone();
        Transport::new(tower::service_fn(move |request| {
            let response = backend.clone().respond(request);
            async { Ok(response.await) }
        }))
    }

    async fn respond(self, request: Request) -> Response {
        let completion_time =
            self.schedule.lock().schedule_work(self.start.elapsed(), request.uri().path());
        let mut response = Response::default();
        match completion_time {
            Some(end) => sleep_until(self.start + end).await,
            None => *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE,
        }
        response
    }

    /// When each attempt reached the backend.
    pub(super) fn get_attempts(&self) -> Vec<Duration> {
        self.schedule.lock().attempts.clone()
    }
}

struct Schedule {
    scenario: Scenario,
    workers_free_at: BinaryHeap<Reverse<Duration>>,
    attempts: Vec<Duration>,
    rng: StdRng,
}

impl Schedule {
    /// Returns the attempt's completion time, or `None` if it fails immediately.
    fn schedule_work(&mut self, now: Duration, path: &str) -> Option<Duration> {
        self.attempts.push(now);
        let Scenario { fault, fault_window, routes, .. } = &self.scenario;
        if let Fault::Fail(ratio) = *fault
            && fault_window.contains(&now)
            && self.rng.random_bool(ratio)
        {
            return None;
        }

        let latency = routes.iter().find(|route| route.path == path)?.latency;
        let mut worker = self.workers_free_at.peek_mut()?;
        let begin = worker.0.max(now);
        worker.0 = match *fault {
            Fault::Slow(slow) if fault_window.contains(&begin) => begin + slow,
            Fault::Stall if begin < fault_window.end && begin + latency > fault_window.start => {
                fault_window.end + latency - fault_window.start.saturating_sub(begin)
            }
            _ => begin + latency,
        };
        Some(worker.0)
    }
}
