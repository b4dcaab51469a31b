//! A backend's offered load and injected fault.

use std::ops::Range;
use std::time::Duration;

use super::Bursts;

const SECOND: Duration = Duration::from_secs(1);

/// The size and speed of a backend. Everything else about a scenario follows from these.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// The latency of a healthy call.
    pub latency: Duration,
    /// Calls offered each second.
    pub rate: u32,
}

impl Scale {
    /// 20 workers, a 1 s attempt timeout, a 2 s caller timeout and a 60 s run.
    pub const STANDARD: Self = Self { latency: Duration::from_millis(20), rate: 500 };

    /// The worker count for 50% utilization, rounded up.
    fn worker_count(self) -> u32 {
        (2 * self.rate * self.latency).as_millis().div_ceil(1000) as u32
    }

    /// The latency at which capacity is half of the offered rate.
    fn overloaded_latency(self) -> Duration {
        2 * self.worker_count() * SECOND / self.rate
    }

    /// 50 times `latency`, more where one worker is mostly idle, and at most 5 s.
    pub fn attempt_timeout(self) -> Duration {
        (self.overloaded_latency() * 25 / 2).min(5 * SECOND)
    }

    /// Scales a time of the standard run, so that a fault lasts at least five attempt timeouts.
    fn scale_time(self, seconds: u32) -> Duration {
        seconds * SECOND.max(self.attempt_timeout() / 2)
    }

    pub fn healthy(self, name: &'static str) -> Scenario {
        Scenario {
            name,
            rate: self.rate,
            bursts: None,
            clients: 1,
            duration: self.scale_time(60),
            attempt_timeout: self.attempt_timeout(),
            workers: self.worker_count(),
            routes: vec![Route { path: "/", ratio: 1.0, latency: self.latency }],
            fault: Fault::Fail(0.0),
            fault_window: Duration::ZERO..self.scale_time(60),
        }
    }

    pub fn faults(self) -> [Scenario; 5] {
        let faulty = |name, fault, from, to| Scenario {
            fault,
            fault_window: self.scale_time(from)..self.scale_time(to),
            ..self.healthy(name)
        };
        [
            faulty("blips", Fault::Fail(0.05), 0, 60),
            faulty("flaky", Fault::Fail(0.4), 10, 30),
            faulty("outage", Fault::Fail(1.0), 10, 20),
            faulty("stall", Fault::Stall, 10, 20),
            faulty("overload", Fault::Slow(self.overloaded_latency()), 10, 30),
        ]
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub name: &'static str,
    /// Poisson arrivals each second, over all clients.
    pub rate: u32,
    pub bursts: Option<Bursts>,
    /// Each client has its own copy of the subject, and they share no state.
    pub clients: usize,
    pub duration: Duration,
    pub attempt_timeout: Duration,
    pub workers: u32,
    pub routes: Vec<Route>,
    pub fault: Fault,
    pub fault_window: Range<Duration>,
}

impl Scenario {
    /// A caller cancels its call after this time.
    pub fn caller_timeout(&self) -> Duration {
        2 * self.attempt_timeout
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub path: &'static str,
    /// Its ratio of all calls.
    pub ratio: f64,
    pub latency: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// This ratio of attempts gets a 503 immediately.
    Fail(f64),
    /// The workers pause, and queued calls remain.
    Stall,
    /// Each call takes this long.
    Slow(Duration),
}
