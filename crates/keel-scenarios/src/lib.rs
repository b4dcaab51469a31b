//! Scenarios that the default settings must handle. The tests run short versions on the paused clock.
//! The lab runs them in full, on many shapes and against the peer libraries.
#![expect(missing_docs, reason = "the crate is unpublished")]

pub mod client;
pub mod server;

use std::ops::Range;
use std::time::Duration;

use rand::RngExt;
use rand::rngs::StdRng;

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Poisson arrival times in `window`, at a mean of `rate` per second.
fn generate_poisson_times(rate: f64, window: Range<Duration>, rng: &mut StdRng) -> Vec<Duration> {
    let mut times = Vec::new();
    let mut seconds = window.start.as_secs_f64();
    loop {
        seconds -= (1.0 - rng.random::<f64>()).ln() / rate;
        if seconds >= window.end.as_secs_f64() {
            return times;
        }
        times.push(Duration::from_secs_f64(seconds));
    }
}
