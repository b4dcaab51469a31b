//! One subject in one scenario, and the resulting measurements.

use std::ops::Range;
use std::time::Duration;

use http::Uri;
use keel_scenarios::client::Request;
use tokio::runtime;
use tokio::time::{Instant, sleep_until, timeout};
use tower::ServiceExt;

use super::backend::Backend;
use super::traffic::{Arrival, generate_arrivals};
use super::{Scenario, Subject};
use crate::chart::Panel;
use crate::failure::Failure;

const SECOND: Duration = Duration::from_secs(1);

pub struct Trial {
    pub scenario: Scenario,
    pub subject: &'static str,
    /// In order of arrival.
    calls: Vec<Call>,
    /// When each attempt reached the backend, in order.
    attempts: Vec<Duration>,
}

struct Call {
    at: Duration,
    /// The delay between `at` and the actual start.
    lag: Duration,
    failure: Option<Failure>,
}

impl Trial {
    /// Runs on the current runtime's clock. Each call has a task of its own.
    pub async fn run(scenario: Scenario, subject: Subject) -> Self {
        let arrivals = generate_arrivals(&scenario);
        let caller_timeout = scenario.caller_timeout();
        let start = Instant::now();
        let backend = Backend::new(&scenario, start);
        let connect = |_| (subject.connect)(backend.transport(), scenario.attempt_timeout);
        let clients: Vec<_> = (0..scenario.clients).map(connect).collect();
        let origin = Uri::from_static("http://backend.test");

        let mut tasks = Vec::with_capacity(arrivals.len());
        for Arrival { at, client, path } in arrivals {
            if start.elapsed() < at {
                sleep_until(start + at).await;
            }
            let call = clients[client].clone().oneshot(create_request(&origin, path));
            tasks.push(tokio::spawn(async move {
                let lag = start.elapsed().saturating_sub(at);
                let outcome = timeout(caller_timeout, Box::pin(call)).await;
                Call { at, lag, failure: outcome.unwrap_or(Err(Failure::Timeout)).err() }
            }));
        }
        // Sequentially: `join_all` takes quadratic time over this many finished tasks.
        let mut calls = Vec::with_capacity(tasks.len());
        for task in tasks {
            calls.push(task.await.expect("no call panics"));
        }
        let mut attempts = backend.get_attempts();
        attempts.sort();
        Self { scenario, subject: subject.name, calls, attempts }
    }

    pub fn run_paused(scenario: Scenario, subject: Subject) -> Self {
        create_paused_runtime().block_on(Self::run(scenario, subject))
    }

    pub fn count_calls(&self) -> usize {
        self.calls.len()
    }

    pub fn count_failures(&self) -> usize {
        count_failed(&self.calls)
    }

    pub fn count_rejections(&self) -> usize {
        self.calls.iter().filter(|call| call.failure == Some(Failure::Refused)).count()
    }

    /// Attempts per call in the fault window.
    pub fn compute_load(&self) -> f64 {
        let fault_window = &self.scenario.fault_window;
        self.count_attempts_in(fault_window.clone()) as f64
            / self.select_calls_in(fault_window.clone()).len() as f64
    }

    /// The time from the end of the fault until 99% of the calls in every later second succeed, to
    /// a tenth of a second. `None` if the run ends first.
    pub fn compute_recovery_time(&self) -> Option<Duration> {
        const STEP: Duration = Duration::from_millis(100);
        let end = self.scenario.fault_window.end;
        let duration = self.scenario.duration;
        let starts = (0..).map(|step| end + step * STEP).take_while(|&at| at < duration);
        let unhealthy_windows = starts.filter(|&at| {
            let calls = self.select_calls_in(at..at + SECOND);
            count_failed(calls) * 100 > calls.len()
        });
        match unhealthy_windows.last() {
            Some(at) => (at + SECOND < duration).then(|| at + STEP - end),
            None => Some(Duration::ZERO),
        }
    }

    pub fn max_recovery_time<'a>(trials: impl IntoIterator<Item = &'a Self>) -> Option<Duration> {
        trials.into_iter().try_fold(Duration::ZERO, |max_time, trial| {
            Some(max_time.max(trial.compute_recovery_time()?))
        })
    }

    pub fn to_panel(&self) -> Panel {
        let successes = self.calls.iter().filter(|call| call.failure.is_none()).map(|call| call.at);
        Panel {
            subject: self.subject,
            failed: self.count_failures(),
            successes: successes.collect(),
            attempts: self.attempts.clone(),
        }
    }

    fn count_attempts_in(&self, time: Range<Duration>) -> usize {
        select_range(&self.attempts, time, |&at| at).len()
    }

    /// The start delay of each call. Long delays indicate an overloaded machine.
    pub fn lags(&self) -> impl Iterator<Item = Duration> {
        self.calls.iter().map(|call| call.lag)
    }

    fn select_calls_in(&self, time: Range<Duration>) -> &[Call] {
        select_range(&self.calls, time, |call| call.at)
    }
}

/// A runtime whose clock jumps ahead whenever every task is waiting.
pub fn create_paused_runtime() -> runtime::Runtime {
    let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime with no I/O")
}

/// A recovery time, for a table.
pub fn describe_recovery(recovery: Option<Duration>) -> String {
    recovery.map_or("never".into(), |time| format!("{:.1} s", time.as_secs_f64()))
}

fn create_request(origin: &Uri, path: &'static str) -> Request {
    let mut uri = origin.clone().into_parts();
    uri.path_and_query = Some(http::uri::PathAndQuery::from_static(path));
    http::Request::get(uri).body(()).expect("an absolute URI")
}

fn count_failed(calls: &[Call]) -> usize {
    calls.iter().filter(|call| call.failure.is_some()).count()
}

fn select_range<T>(sorted: &[T], time: Range<Duration>, at: impl Fn(&T) -> Duration) -> &[T] {
    let index = |bound| sorted.partition_point(|item| at(item) < bound);
    &sorted[index(time.start)..index(time.end)]
}
