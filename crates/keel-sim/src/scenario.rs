//! The parameters of a scenario. Times are in seconds, and rates in calls per second.

use std::fmt;
use std::ops::Range;

/// Callers, a backend, and the events that affect it.
#[derive(Clone, Debug)]
pub struct Scenario {
    /// Seeds the arrivals, the service times and the random failures.
    pub seed: u64,
    /// Where the middleware is.
    pub topology: Topology,
    /// The sources of calls.
    pub traffic: Vec<Traffic>,
    /// The number of clients, each with its own middleware state.
    pub client_count: usize,
    /// How long a caller waits for a response.
    pub timeout: f64,
    /// Whether the middleware is told `timeout`. Otherwise the caller only cancels the call.
    pub sends_deadline: bool,
    /// How often a caller repeats a failed call by itself, each time with a new `timeout`.
    pub caller_retry_count: u32,
    /// The delay before each of those retries.
    pub caller_retry_delay: f64,
    /// Whether calls are reads (GET), or writes that must not run twice (POST).
    pub is_read: bool,
    /// Whether clients know that 429 and 503 mean that the request did not run.
    pub has_unprocessed_statuses: bool,
    /// Whether the middleware is given each call's tenant.
    pub has_fair_by: bool,
    /// The clients' `ride_out` setting, if any.
    pub ride_out: Option<f64>,
    /// The backend's replicas.
    pub replicas: Vec<Replica>,
    /// Which calls share a replica's capacity.
    pub partition: Partition,
    /// Faults and changes of the backend.
    pub events: Vec<Event>,
    /// Whether the load exceeds the capacity for several times `timeout`.
    pub is_lasting_overload: bool,
}

/// The presets that a call passes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topology {
    /// `Keel::http`, with `endpoints` if there are several replicas.
    Client,
    /// `Keel::call`, in front of a round-robin balancer.
    Call,
    /// `Keel::server` on each replica, behind a round-robin balancer.
    Server,
    /// `Client` in front of `Server`.
    ClientAndServer,
    /// A client and three servers, of which the first two call the next through a client.
    Chain,
}

/// One source of calls.
#[derive(Clone, Debug)]
pub struct Traffic {
    /// When calls start.
    pub arrivals: Arrivals,
    /// The time of the first arrival.
    pub start: f64,
    /// The work of each call on an idle replica.
    pub service_time: ServiceTime,
    /// Each call's route.
    pub routes: Keys,
    /// Each call's tenant.
    pub tenants: Keys,
    /// Each call's resource, which is the last segment of its path.
    pub resources: Keys,
}

/// An arrival process.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Arrivals {
    /// A Poisson process of `rate`, for `duration`.
    Poisson { rate: f64, duration: f64 },
    /// A Poisson process whose rate rises linearly from zero to `peak_rate` over `duration`.
    Ramp { peak_rate: f64, duration: f64 },
    /// `burst_size` calls at once every `interval`, until there have been `call_count`.
    Periodic { burst_size: usize, interval: f64, call_count: usize },
    /// Each of `worker_count` workers starts the next of `call_count` calls when its last one ends.
    ClosedLoop { worker_count: usize, call_count: usize },
}

/// A distribution of service times.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum ServiceTime {
    /// Always this time.
    Fixed(f64),
    /// Uniform from `min` to `max`.
    Uniform { min: f64, max: f64 },
    /// Log-normal, where `sigma` is the standard deviation of the logarithm.
    LogNormal { mean: f64, sigma: f64 },
    /// Pareto, with tail index `shape`.
    Pareto { mean: f64, shape: f64 },
    /// 70% of calls take 0.05 of `mean`, 25% take 0.8 of it, and 5% take 15 times as long.
    Mixed { mean: f64 },
    /// `hit_ratio` of calls use no capacity, and take a twentieth of `miss_time`.
    Cached { miss_time: f64, hit_ratio: f64 },
    /// All waiting calls end together, at random intervals of up to `max_interval`.
    LongPoll { max_interval: f64 },
    /// Each call ends with the first commit that begins after it. A commit takes `interval`.
    GroupCommit { interval: f64 },
}

/// A distribution over the indexes of routes, tenants or resources.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    /// The first index.
    pub first: usize,
    /// The number of indexes.
    pub count: usize,
    /// The share of calls that go to `first`. The rest are uniform over all indexes.
    pub hot_ratio: f64,
}

/// One instance of the backend.
#[derive(Clone, Copy, Debug)]
pub struct Replica {
    /// How it responds to load.
    pub capacity: Capacity,
    /// Multiplies each service time.
    pub latency_factor: f64,
    /// Answers this status if more than this many calls are in flight when a call ends.
    pub error_threshold: Option<(u16, usize)>,
    /// When it is added to the set of replicas.
    pub start: f64,
}

/// How a replica responds to load. `n` is the number of calls in flight when a call starts.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Capacity {
    /// Load has no effect.
    Unlimited,
    /// `size` calls run, and the rest wait in an unbounded FIFO queue.
    Pool { size: usize, finishes_cancelled: bool },
    /// Latency is multiplied by `(1 + n / size)^0.7`, so throughput always rises with `n`.
    Sublinear { size: usize },
    /// Latency is multiplied by `(n / size)^1.5` above `size`, so throughput falls.
    Thrashing { size: usize },
    /// Latency is multiplied by `1 + n / size` up to `size`, and by 5 above it.
    Linear { size: usize },
    /// Answers `status` at once while `size` calls are in flight.
    ConcurrencyQuota { size: usize, status: u16 },
    /// Answers 429 at once when a bucket of `burst` tokens, refilled at `rate`, is empty.
    TokenBucket { rate: f64, burst: f64 },
    /// Answers 429 with `Retry-After` after `quota` calls in each `window`.
    FixedWindow { quota: f64, window: f64 },
}

/// The key by which a replica's capacity is separate. Each key has the whole capacity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Partition {
    /// All calls share it.
    Shared,
    /// Each route has its own.
    Route,
    /// Each tenant has its own.
    Tenant,
    /// Each resource has its own.
    Resource,
}

/// A change of the backend's behaviour.
#[derive(Clone, Debug)]
pub struct Event {
    /// When it applies.
    pub period: Range<f64>,
    /// The only replica that it affects, or `None` for all.
    pub replica: Option<usize>,
    /// The calls that it affects.
    pub scope: Scope,
    /// What changes.
    pub effect: Effect,
}

/// The calls that an event affects.
#[derive(Clone, Debug)]
pub enum Scope {
    /// Every call.
    All,
    /// The calls of one route.
    Route(usize),
    /// The calls of one tenant.
    Tenant(usize),
    /// The calls with these indexes.
    Items(Range<usize>),
}

/// What an event changes.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the variants describe their fields")]
pub enum Effect {
    /// `ratio` of requests get `status`, after `latency_factor` times their service time.
    Fail { status: u16, ratio: f64, latency_factor: f64 },
    /// Work that starts during the event makes no progress until the event ends.
    Stall,
    /// Multiplies the service time.
    Latency(f64),
    /// Multiplies the size or the rate of the capacity, whatever the scope.
    Capacity(f64),
}

impl Scenario {
    /// One client that reads from one replica, with a deadline of 30 s and no events.
    pub fn new(traffic: Traffic, capacity: Capacity) -> Self {
        Self {
            seed: 0,
            topology: Topology::Client,
            traffic: vec![traffic],
            client_count: 1,
            timeout: 30.0,
            sends_deadline: true,
            caller_retry_count: 0,
            caller_retry_delay: 0.0,
            is_read: true,
            has_unprocessed_statuses: false,
            has_fair_by: false,
            ride_out: None,
            replicas: vec![Replica::new(capacity)],
            partition: Partition::Shared,
            events: Vec::new(),
            is_lasting_overload: false,
        }
    }

    /// Whether any traffic is a closed loop.
    pub fn is_closed_loop(&self) -> bool {
        self.traffic.iter().any(|traffic| matches!(traffic.arrivals, Arrivals::ClosedLoop { .. }))
    }
}

impl Traffic {
    /// Traffic from time zero, with one route, one tenant and one resource.
    pub fn new(arrivals: Arrivals, service_time: ServiceTime) -> Self {
        let key = Keys::single(0);
        Self { arrivals, start: 0.0, service_time, routes: key, tenants: key, resources: key }
    }
}

impl Keys {
    /// Always `index`.
    pub fn single(index: usize) -> Self {
        Self { first: index, count: 1, hot_ratio: 0.0 }
    }

    /// Uniform over `0..count`.
    pub fn uniform(count: usize) -> Self {
        Self { first: 0, count, hot_ratio: 0.0 }
    }
}

impl Replica {
    /// A replica that is present from time zero.
    pub fn new(capacity: Capacity) -> Self {
        Self { capacity, latency_factor: 1.0, error_threshold: None, start: 0.0 }
    }
}

impl Event {
    /// An event that affects every call on every replica.
    pub fn new(period: Range<f64>, effect: Effect) -> Self {
        Self { period, replica: None, scope: Scope::All, effect }
    }
}

/// One line that omits the parameters that have their default value.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let timeout_kind = if self.sends_deadline { "deadline" } else { "cancelled after" };
        let method = if self.is_read { "GET" } else { "POST" };
        write!(f, "{:?}, {method}, {timeout_kind} {:.3} s", self.topology, self.timeout)?;
        if self.client_count > 1 {
            write!(f, ", {} clients", self.client_count)?;
        }
        if self.caller_retry_count > 0 {
            write!(f, ", {} caller retries", self.caller_retry_count)?;
        }
        if self.has_fair_by {
            write!(f, ", fair_by")?;
        }
        for traffic in &self.traffic {
            write!(f, "; {traffic}")?;
        }
        write!(f, "; {:.2?}", self.replicas[0].capacity)?;
        if self.replicas.len() > 1 {
            write!(f, " on the first of {} replicas", self.replicas.len())?;
        }
        if self.partition != Partition::Shared {
            write!(f, " per {:?}", self.partition)?;
        }
        for event in &self.events {
            write!(f, "; {:.2?} for {:?} at {:.2?} s", event.effect, event.scope, event.period)?;
            if let Some(index) = event.replica {
                write!(f, " on replica {index}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Traffic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.2?} of {:.3?}", self.arrivals, self.service_time)?;
        if self.start > 0.0 {
            write!(f, " from {:.2} s", self.start)?;
        }
        for (name, keys) in [("routes", self.routes), ("tenants", self.tenants)] {
            if keys.count > 1 {
                write!(f, ", {} {name} ({:.0}% hot)", keys.count, 100.0 * keys.hot_ratio)?;
            }
        }
        Ok(())
    }
}
