//! A worker pool behind a queue, with fault injection.
//!
//! A call reserves its worker on arrival, so cancelled work still uses capacity.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::StatusCode;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::time::{Instant, sleep_until};

use super::{Fault, Kind, REPLICAS, Request, Response, Scenario};
use crate::ms;

/// The capacity of the quota's token bucket.
const QUOTA_BURST: f64 = 30.0;
/// The tokens that a throttled call consumes.
const THROTTLED_COST: f64 = 0.25;

#[derive(Clone, Debug)]
pub struct Backend {
    start: Instant,
    schedule: Arc<Mutex<Schedule>>,
}

#[derive(Debug)]
struct Schedule {
    scenario: Scenario,
    /// When each worker is next idle. Each replica has a pool, and so has an isolated route.
    pools: [BinaryHeap<Reverse<Duration>>; 3],
    quota_tokens: f64,
    quota_updated_at: Duration,
    attempts: Vec<(Duration, usize)>,
    rng: StdRng,
}

enum Reply {
    At(Duration),
    Status(u16),
    RetryAfterOneHour,
    Refused,
    Never,
}

impl Backend {
    pub(super) fn new(scenario: &Scenario, start: Instant) -> Self {
        let workers =
            || vec![Reverse(Duration::ZERO); scenario.shape.worker_count() as usize].into();
        let schedule = Schedule {
            scenario: scenario.clone(),
            pools: [workers(), workers(), workers()],
            quota_tokens: QUOTA_BURST,
            quota_updated_at: Duration::ZERO,
            attempts: Vec::new(),
            rng: StdRng::seed_from_u64(!scenario.shape.seed),
        };
        Self { start, schedule: Arc::new(Mutex::new(schedule)) }
    }

    /// The only error is `ConnectionRefused`.
    pub async fn respond(self, request: Request) -> io::Result<Response> {
        let reply = self.schedule.lock().unwrap().schedule_reply(self.start.elapsed(), &request);
        let mut response = Response::default();
        match reply {
            Reply::At(end) => sleep_until(self.start + end).await,
            Reply::Status(status) => *response.status_mut() = status.try_into().unwrap(),
            Reply::RetryAfterOneHour => {
                *response.status_mut() = StatusCode::TOO_MANY_REQUESTS;
                response.headers_mut().insert("retry-after", 3600.into());
            }
            Reply::Refused => return Err(io::ErrorKind::ConnectionRefused.into()),
            Reply::Never => std::future::pending().await,
        }
        Ok(response)
    }

    /// The arrival time and call index of each attempt.
    pub(super) fn get_attempts(&self) -> Vec<(Duration, usize)> {
        self.schedule.lock().unwrap().attempts.clone()
    }
}

impl Schedule {
    fn schedule_reply(&mut self, now: Duration, request: &Request) -> Reply {
        let &(call_index, kind) = request.extensions().get::<(usize, Kind)>().unwrap();
        let Scenario { fault, ref fault_window, shape, .. } = self.scenario;
        let host = request.uri().authority().unwrap().as_str();
        let replica = REPLICAS.iter().position(|origin| origin.ends_with(host));
        let is_affected = fault_window.contains(&now) && replica.is_none_or(|replica| replica == 0);
        if is_affected && matches!(fault, Fault::Refuse) {
            return Reply::Refused;
        }
        self.attempts.push((now, call_index));

        let mut pool = replica.unwrap_or(0);
        let mut service_time = shape.latency;
        match fault {
            Fault::SlowRoute(_) if kind != Kind::Main => pool = 1,
            _ if kind == Kind::Long && !is_affected => return Reply::At(now + ms(8000)),
            Fault::Restarts if now.as_secs() % 15 >= 13 => return Reply::Status(503),
            Fault::HotKey if kind == Kind::Hot => return Reply::RetryAfterOneHour,
            Fault::Thrash => {
                let backlog = self.pools[0].peek().unwrap().0.saturating_sub(now);
                let queue_length =
                    backlog.div_duration_f64(service_time) * f64::from(shape.worker_count());
                service_time =
                    service_time.mul_f64(1.0 + 2.0 * (queue_length / (1.2 * shape.rate)).min(1.0));
            }
            _ if !is_affected => {}
            Fault::Fail(ratio, status) if self.rng.random_bool(ratio) => {
                return Reply::Status(status);
            }
            Fault::BadRoute if kind == Kind::Main => return Reply::Status(500),
            Fault::Hang(ratio) if self.rng.random_bool(ratio) => return Reply::Never,
            Fault::Quota(ratio) => {
                let refill = (now - self.quota_updated_at).as_secs_f64() * ratio * shape.rate;
                let tokens = (self.quota_tokens + refill).min(QUOTA_BURST);
                self.quota_tokens = tokens - if tokens >= 1.0 { 1.0 } else { THROTTLED_COST };
                self.quota_updated_at = now;
                if tokens < 1.0 {
                    return Reply::Status(429);
                }
            }
            _ => {}
        }
        let mut worker = self.pools[pool].peek_mut().unwrap();
        let mut start_time = worker.0.max(now);
        match fault {
            _ if pool > 0 || !self.scenario.fault_window.contains(&start_time) => {}
            Fault::Stall | Fault::Thrash => start_time = self.scenario.fault_window.end,
            Fault::Slow(factor) | Fault::SlowRoute(factor) => service_time *= factor,
            _ => {}
        }
        worker.0 = start_time + service_time;
        Reply::At(worker.0)
    }
}
