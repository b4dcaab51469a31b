//! The calls of a scenario. They are drawn before a run, so every subject gets the same ones.

use http::Uri;
use rand::rngs::Xoshiro256PlusPlus;
use rand::{Rng, RngExt, SeedableRng};
use rand_distr::{Exp1, LogNormal, Pareto};

use crate::scenario::{Arrivals, Keys, Scenario, ServiceTime};

/// The host of a request that names no replica.
pub(crate) const SERVICE_HOST: &str = "service";

#[derive(Debug)]
pub(crate) struct Call {
    pub traffic_index: usize,
    /// In seconds. A closed loop ignores it.
    pub arrival_time: f64,
    pub client_index: usize,
    pub route: usize,
    pub tenant: usize,
    pub resource: usize,
    /// In seconds.
    pub service_time: f64,
    pub is_cache_hit: bool,
    pub uri: Uri,
}

/// Returns the calls in order of arrival.
pub(crate) fn generate_calls(scenario: &Scenario) -> Vec<Call> {
    // The complement keeps this stream independent of the one that drew the scenario.
    let rng = &mut Xoshiro256PlusPlus::seed_from_u64(!scenario.seed);
    let mut calls = Vec::new();
    for (traffic_index, traffic) in scenario.traffic.iter().enumerate() {
        for offset in sample_arrival_times(traffic.arrivals, rng) {
            let route = sample_key(traffic.routes, rng);
            let resource = sample_key(traffic.resources, rng);
            let (service_time, is_cache_hit) = sample_service_time(traffic.service_time, rng);
            let uri = format!("http://{SERVICE_HOST}/{}/{resource}", format_slug(route));
            calls.push(Call {
                traffic_index,
                arrival_time: traffic.start + offset,
                client_index: rng.random_range(0..scenario.client_count),
                route,
                tenant: sample_key(traffic.tenants, rng),
                resource,
                service_time,
                is_cache_hit,
                uri: uri.parse().expect("letters and digits form a valid path"),
            });
        }
    }
    calls.sort_by(|a, b| a.arrival_time.total_cmp(&b.arrival_time));
    calls
}

/// Letters only, because the presets merge paths that differ in a numeric segment.
fn format_slug(route: usize) -> String {
    let digits = [route / 676, route / 26, route];
    digits.iter().map(|digit| char::from(b'a' + (digit % 26) as u8)).collect()
}

fn sample_key(keys: Keys, rng: &mut impl Rng) -> usize {
    if rng.random_bool(keys.hot_ratio) {
        return keys.first;
    }
    keys.first + rng.random_range(0..keys.count)
}

fn sample_arrival_times(arrivals: Arrivals, rng: &mut impl Rng) -> Vec<f64> {
    match arrivals {
        Arrivals::Poisson { rate, duration } => sample_poisson_process(rate, duration, rng),
        Arrivals::Ramp { peak_rate, duration } => {
            let mut times = sample_poisson_process(peak_rate, duration, rng);
            times.retain(|time| rng.random_bool(time / duration));
            times
        }
        Arrivals::Periodic { burst_size, interval, call_count } => {
            (0..call_count).map(|index| (index / burst_size) as f64 * interval).collect()
        }
        Arrivals::ClosedLoop { call_count, .. } => vec![0.0; call_count],
    }
}

fn sample_poisson_process(rate: f64, duration: f64, rng: &mut impl Rng) -> Vec<f64> {
    let mut times = Vec::new();
    let mut time = 0.0;
    loop {
        time += rng.sample::<f64, _>(Exp1) / rate;
        if time >= duration {
            return times;
        }
        times.push(time);
    }
}

/// Returns the service time, and whether the call is a cache hit.
fn sample_service_time(distribution: ServiceTime, rng: &mut impl Rng) -> (f64, bool) {
    let time = match distribution {
        ServiceTime::Fixed(time) => time,
        ServiceTime::Uniform { min, max } => rng.random_range(min..max),
        ServiceTime::LogNormal { mean, sigma } => {
            let mu = mean.ln() - sigma * sigma / 2.0;
            rng.sample(LogNormal::new(mu, sigma).expect("`sigma` is finite"))
        }
        ServiceTime::Pareto { mean, shape } => {
            let scale = mean * (shape - 1.0) / shape;
            rng.sample(Pareto::new(scale, shape).expect("`shape` is above 1"))
        }
        ServiceTime::Mixed { mean } => match rng.random_range(0..100) {
            0..70 => 0.05 * mean,
            70..95 => 0.8 * mean,
            _ => 15.0 * mean,
        },
        ServiceTime::Cached { miss_time, hit_ratio } => {
            if rng.random_bool(hit_ratio) {
                return (miss_time / 20.0, true);
            }
            miss_time
        }
        // The backend computes these from the time at which the work starts. These are the means.
        ServiceTime::LongPoll { max_interval } => max_interval / 3.0,
        ServiceTime::GroupCommit { interval } => 1.5 * interval,
    };
    (time, false)
}
