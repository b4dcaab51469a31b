//! When calls arrive. The seeds are fixed, so every subject gets the same calls.

use std::iter;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use super::Scenario;

/// Calls that arrive simultaneously, in addition to the steady rate.
#[derive(Clone, Copy, Debug)]
pub struct Bursts {
    pub calls: usize,
    pub interval: Duration,
}

pub(super) struct Arrival {
    pub at: Duration,
    pub client: usize,
    pub path: &'static str,
}

/// Poisson arrival times, at a mean of `rate` per second.
fn generate_poisson_times(rate: f64, duration: Duration) -> impl Iterator<Item = Duration> {
    let mut rng = StdRng::seed_from_u64(1);
    let mut now = Duration::ZERO;
    iter::from_fn(move || {
        now += Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / rate);
        (now < duration).then_some(now)
    })
}

pub(super) fn generate_arrivals(scenario: &Scenario) -> Vec<Arrival> {
    let mut times: Vec<_> =
        generate_poisson_times(scenario.rate.into(), scenario.duration).collect();
    if let Some(Bursts { calls, interval }) = scenario.bursts {
        let starts = (1..).map(|burst| burst * interval).take_while(|&at| at < scenario.duration);
        times.extend(starts.flat_map(|at| iter::repeat_n(at, calls)));
        times.sort();
    }
    let mut rng = StdRng::seed_from_u64(2);
    let arrive = |at| {
        let route = scenario.routes.choose_weighted(&mut rng, |route| route.ratio);
        let path = route.expect("a scenario has routes").path;
        Arrival { at, path, client: rng.random_range(0..scenario.clients) }
    };
    times.into_iter().map(arrive).collect()
}
