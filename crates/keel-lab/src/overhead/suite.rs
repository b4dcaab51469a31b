//! Times benchmarks in interleaved rounds, so that a change in the machine's speed hits them all.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Barrier};
use std::task::Poll;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::runtime::{self, Runtime};
use tokio::task::coop::unconstrained;
use tokio::time::Instant;

use super::work::Work;
use crate::{allocator, report, stats};

const ROUNDS: usize = 61;
const BATCH_TIME: Duration = Duration::from_millis(5);
const COUNTED_CALLS: u32 = 1_000;

#[derive(Serialize)]
pub struct Measurement {
    pub case: String,
    pub subject: &'static str,
    pub ns: f64,
    pub allocations: f64,
    /// The heap that each origin, call in flight or window slot holds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes: Option<usize>,
}

pub struct Suite {
    only: String,
    benches: Vec<Bench>,
}

/// What a benchmark runs.
pub struct Setup<W> {
    /// Each runs at the same time, on a thread of its own.
    pub threads: Vec<W>,
    pub bytes: Option<usize>,
}

impl Suite {
    pub fn new(only: &str) -> Self {
        Self { only: only.into(), benches: Vec::new() }
    }

    /// Adds work for one thread.
    pub fn add<W: Work>(&mut self, case: &str, subject: &'static str, work: impl FnOnce() -> W) {
        self.add_setup(case, subject, || Setup { threads: vec![work()], bytes: None });
    }

    /// `setup` runs only if the case is selected, in the context of the benchmark's own runtime, so
    /// that one subject's timers and tasks do not burden another.
    pub fn add_setup<W: Work>(
        &mut self,
        case: &str,
        subject: &'static str,
        setup: impl FnOnce() -> Setup<W>,
    ) {
        if !case.starts_with(&self.only) {
            return;
        }
        let runtime = new_runtime();
        let Setup { mut threads, bytes } = {
            let _context = runtime.enter();
            setup()
        };
        let thread_count = threads.len();
        let batch = Box::new(move |calls| runtime.block_on(run_batch(&mut threads, calls)));
        self.benches.push(Bench { case: case.into(), subject, thread_count, bytes, batch });
    }

    /// The results, grouped by case.
    pub fn measure(mut self) -> Vec<Measurement> {
        let cases: Vec<_> = self.benches.iter().map(|bench| bench.case.clone()).collect();
        self.benches.sort_by_key(|bench| cases.iter().position(|case| *case == bench.case));

        let mut timings: Vec<_> =
            self.benches.iter_mut().map(|bench| (bench.calibrate(), Vec::new())).collect();
        for round in 1..=ROUNDS {
            for (bench, (calls, samples)) in self.benches.iter_mut().zip(&mut timings) {
                samples.push((bench.batch)(*calls).as_nanos() as f64 / f64::from(*calls));
            }
            report::progress("rounds", round, ROUNDS);
        }
        let summarize = |(mut bench, (_, samples)): (Bench, (u32, Vec<f64>))| Measurement {
            ns: stats::median(&samples),
            allocations: bench.allocations(),
            case: bench.case,
            subject: bench.subject,
            bytes: bench.bytes,
        };
        self.benches.into_iter().zip(timings).map(summarize).collect()
    }
}

struct Bench {
    case: String,
    subject: &'static str,
    thread_count: usize,
    bytes: Option<usize>,
    /// Makes the given number of calls on each thread, and returns the mean time that a thread
    /// took.
    batch: Box<dyn FnMut(u32) -> Duration>,
}

impl Bench {
    /// Warms up, and finds how many calls fill a batch.
    fn calibrate(&mut self) -> u32 {
        let fastest = (0..5).map(|_| (self.batch)(COUNTED_CALLS)).min().unwrap_or(BATCH_TIME);
        (f64::from(COUNTED_CALLS) * BATCH_TIME.div_duration_f64(fastest)).ceil() as u32
    }

    /// Allocations for each call. Starting a batch allocates too, so an empty one is subtracted.
    fn allocations(&mut self) -> f64 {
        let mut count = |calls| {
            let counts = (0..5).map(|_| allocator::count(|| (self.batch)(calls)).1.allocations);
            stats::median(&counts.map(|count| count as f64).collect::<Vec<_>>())
        };
        let allocations = (count(COUNTED_CALLS) - count(0)).max(0.0);
        allocations / (f64::from(COUNTED_CALLS) * self.thread_count as f64)
    }
}

fn new_runtime() -> Runtime {
    let runtime = runtime::Builder::new_multi_thread().worker_threads(2).enable_time().build();
    runtime.expect("two threads can be started")
}

async fn run_batch<W: Work>(threads: &mut Vec<W>, calls: u32) -> Duration {
    let count = threads.len();
    // A task that blocks here holds its thread, which forces the next task onto another.
    let start_barrier = Arc::new(Barrier::new(count));
    let tasks = threads.drain(..).map(|mut work| {
        let start_barrier = start_barrier.clone();
        tokio::spawn(unconstrained(async move {
            start_barrier.wait();
            let start = Instant::now();
            for _ in 0..calls {
                poll_eagerly(work.run_once()).await;
            }
            (work, start.elapsed())
        }))
    });
    let finished = try_join_all(tasks).await.expect("each call ends as its benchmark expects");
    let (returned_work, times): (Vec<_>, Vec<_>) = finished.into_iter().unzip();
    *threads = returned_work;
    times.iter().sum::<Duration>() / count as u32
}

/// Polls a pending future again at once, which keeps the scheduler's time out of the figures.
async fn poll_eagerly(future: impl Future<Output = ()>) {
    let mut future = pin!(future);
    poll_fn(|cx| match future.as_mut().poll(cx) {
        Poll::Pending => future.as_mut().poll(cx),
        ready => ready,
    })
    .await;
}
