//! Turns frequent samples of each GPU's utilization into what a report says of it.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tightknit_client::GpuUtilization;

/// A report gives the mean over this time, which is that between two heartbeats.
const WINDOW: Duration = Duration::from_secs(10);

/// The recent samples of a node's GPUs. The monitor writes to it, and a reporter reads a clone.
#[derive(Debug, Clone, Default)]
pub struct UtilizationMeter {
    /// By index.
    gpus: Arc<Mutex<BTreeMap<usize, Samples>>>,
}

#[derive(Debug)]
struct Samples {
    /// Those of the last [`WINDOW`], oldest first, each in per cent.
    recent: VecDeque<(Instant, u8)>,
    /// When the GPU was last seen working, or else when its unbroken run of samples began.
    last_active: Instant,
}

impl UtilizationMeter {
    /// Takes one sample of each GPU that could be measured, and forgets the other GPUs.
    pub(super) fn record(&self, percents: &BTreeMap<usize, u8>, now: Instant) {
        let mut gpus = self.gpus.lock().unwrap_or_else(PoisonError::into_inner);
        gpus.retain(|gpu, _| percents.contains_key(gpu));
        for (&gpu, &percent) in percents {
            let new = || Samples { recent: VecDeque::new(), last_active: now };
            let samples = gpus.entry(gpu).or_insert_with(new);
            while samples.recent.front().is_some_and(|&(time, _)| now - time > WINDOW) {
                samples.recent.pop_front();
            }
            // After a gap in the samples, the GPU may have worked unseen.
            if percent > 0 || samples.recent.is_empty() {
                samples.last_active = now;
            }
            samples.recent.push_back((now, percent));
        }
    }

    /// The GPUs that have been sampled lately.
    pub(crate) fn read(&self, now: Instant) -> Vec<GpuUtilization> {
        let gpus = self.gpus.lock().unwrap_or_else(PoisonError::into_inner);
        let mut readings = Vec::new();
        for (&gpu, samples) in gpus.iter() {
            let Some(&(last_time, _)) = samples.recent.back() else { continue };
            if now - last_time > WINDOW {
                continue;
            }
            let sum: usize = samples.recent.iter().map(|&(_, percent)| usize::from(percent)).sum();
            let mut reading = GpuUtilization::default();
            reading.gpu = gpu;
            reading.percent = sum.div_ceil(samples.recent.len()) as u8;
            reading.idle_seconds = (last_time - samples.last_active).as_secs();
            readings.push(reading);
        }
        readings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_counts_only_unbroken_samples_without_work() {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let meter = UtilizationMeter::default();
        let record = |seconds: std::ops::Range<u64>, percent| {
            for second in seconds {
                meter.record(&[(3, percent)].into(), at(second));
            }
        };
        let read = |second| meter.read(at(second)).pop().map(|gpu| (gpu.percent, gpu.idle_seconds));

        record(0..5, 80);
        record(5..10, 0);
        assert_eq!(read(9), Some((40, 5)));
        record(10..65, 0);
        assert_eq!(read(64), Some((0, 60)));

        assert_eq!(read(100), None);
        record(100..103, 0);
        assert_eq!(read(102), Some((0, 2)));
        meter.record(&BTreeMap::new(), at(103));
        assert_eq!(read(103), None);
    }
}
