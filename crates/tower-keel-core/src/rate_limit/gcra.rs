//! The generic cell rate algorithm (ITU-T I.371), in its virtual scheduling form.

use std::collections::VecDeque;
use std::time::Duration;

use super::RateLimitSettings;
use crate::time::{Timestamp, scale};

/// Slots are stored in at most this many batches per period, which bounds a key's memory. A slot
/// can expire one batch late, and never early.
const BATCHES_PER_PERIOD: u32 = 256;

/// Reserves time slots in advance, so that waiters are admitted in order. GCRA spaces the calls
/// beyond `burst`, and a sliding window keeps each period within `calls`.
#[derive(Debug)]
pub struct Gcra {
    pub max_wait: Duration,
    per: Duration,
    /// The maximum slots in any period. `None` if `burst` exceeds `calls`.
    max_slots: Option<u32>,
    /// The slots of the last period and the future ones, oldest first.
    batches: VecDeque<Batch>,
    slot_count: u32,
    emission_interval: Duration,
    /// How far before `theoretical_arrival_time` a call conforms.
    burst_tolerance: Duration,
    /// When the next call would be admitted if all calls were `emission_interval` apart.
    theoretical_arrival_time: Timestamp,
}

#[derive(Debug)]
struct Batch {
    first: Timestamp,
    last: Timestamp,
    slot_count: u32,
}

impl Gcra {
    pub fn new(settings: &RateLimitSettings) -> Self {
        let burst = settings.burst.unwrap_or(settings.calls);
        let nanos = settings.per.as_nanos().div_ceil(settings.calls.into());
        let emission_interval = Duration::from_nanos_u128(nanos);
        Self {
            max_wait: settings.max_wait,
            per: settings.per,
            max_slots: (burst <= settings.calls).then_some(settings.calls),
            batches: VecDeque::new(),
            slot_count: 0,
            emission_interval,
            burst_tolerance: emission_interval.saturating_mul(burst - 1),
            theoretical_arrival_time: Timestamp::PAST,
        }
    }

    /// Applies `settings`, and rescales the backlog to the new `emission_interval`.
    pub fn update(&mut self, settings: &RateLimitSettings, now: impl Into<Timestamp>) {
        let now = now.into();
        let old = std::mem::replace(self, Self::new(settings));
        let interval_ratio = self.emission_interval.div_duration_f64(old.emission_interval);
        self.theoretical_arrival_time =
            now + scale(old.theoretical_arrival_time - now, interval_ratio);
        self.batches = old.batches;
        self.slot_count = old.slot_count;
    }

    /// The earliest slot that a call could reserve.
    #[inline]
    pub fn get_next_slot(&self, now: impl Into<Timestamp>) -> Timestamp {
        let now = now.into();
        let conforming_at = now.max(self.theoretical_arrival_time - self.burst_tolerance);
        let Some(max_slots) = self.max_slots else { return conforming_at };
        let mut slot = conforming_at.max(self.batches.back().map_or(now, |newest| newest.last));
        let mut slots_in_period = self.slot_count;
        for batch in &self.batches {
            if slots_in_period < max_slots {
                break;
            }
            slot = slot.max(batch.last + self.per);
            slots_in_period -= batch.slot_count;
        }
        slot
    }

    /// Reserves the slot that [`get_next_slot`](Self::get_next_slot) returned.
    #[inline]
    pub fn reserve_slot(&mut self, slot: impl Into<Timestamp>) {
        let slot = slot.into();
        self.theoretical_arrival_time =
            self.theoretical_arrival_time.max(slot) + self.emission_interval;
        while let Some(expired) = self.batches.pop_front_if(|batch| batch.last + self.per <= slot) {
            self.slot_count -= expired.slot_count;
        }
        if self.max_slots.is_none() {
            return;
        }
        self.slot_count += 1;
        match self.batches.back_mut() {
            Some(batch) if slot < batch.first + self.per / BATCHES_PER_PERIOD => {
                batch.last = slot;
                batch.slot_count += 1;
            }
            _ => self.batches.push_back(Batch { first: slot, last: slot, slot_count: 1 }),
        }
    }

    /// Whether over half of a burst is used up.
    pub fn is_holding_back(&self, now: impl Into<Timestamp>) -> bool {
        let now = now.into();
        self.theoretical_arrival_time - now > self.burst_tolerance / 2
            || self.get_next_slot(now) > now
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MILLI: Duration = Duration::from_millis(1);

    /// The milliseconds at which calls are admitted, when one arrives every `interval_millis` for 3
    /// s.
    fn collect_admission_times(settings: RateLimitSettings, interval_millis: usize) -> Vec<u32> {
        let mut gcra = Gcra::new(&settings);
        let mut times = Vec::new();
        for millis in (0..3000).step_by(interval_millis) {
            let now = Timestamp(0) + MILLI * millis;
            if gcra.get_next_slot(now) == now {
                gcra.reserve_slot(now);
                times.push(millis);
            }
        }
        times
    }

    #[test]
    fn calls_per_period() {
        for (calls, burst) in [(10, 10), (10, 3), (10, 1), (500, 500)] {
            let times =
                collect_admission_times(RateLimitSettings::default().calls(calls).burst(burst), 1);
            let spans = times.windows(calls as usize + 1).map(|run| run[calls as usize] - run[0]);
            assert!(spans.min() >= Some(1000), "{calls} with a burst of {burst}");
            assert!(times.len() as u32 >= calls * 3 * 99 / 100);
        }
    }

    #[test]
    fn burst_size() {
        for burst in [3, 10, 25] {
            let times =
                collect_admission_times(RateLimitSettings::default().calls(10).burst(burst), 1);
            assert_eq!(times.iter().filter(|&&millis| millis < 50).count(), burst as usize);
        }
    }

    #[test]
    fn exact_rate_admitted() {
        assert_eq!(collect_admission_times(RateLimitSettings::default().calls(100), 10).len(), 300);
    }
}
