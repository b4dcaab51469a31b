//! Summaries of samples.

/// The nearest sample to the quantile `ratio`, which is in `0.0..=1.0`.
pub fn quantile(samples: &[f64], ratio: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * ratio).round() as usize]
}

pub fn median(samples: &[f64]) -> f64 {
    quantile(samples, 0.5)
}

/// The maximum of non-negative `values`.
pub fn find_max(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}
