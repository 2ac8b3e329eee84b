//! The GPU time that measuring may take when nobody has asked for it.

use std::time::Duration;

/// Unused time is saved up for at most this long.
const LONGEST_SAVING: Duration = Duration::from_secs(3600);
/// What a campaign is taken to cost on each GPU, until its true cost is known.
const EXPECTED_SECONDS_PER_GPU: f64 = 60.0;

/// An account of GPU-seconds that fills at a share of the cluster's.
///
/// A campaign may overdraw it, and the next then waits until the debt is paid. So over time,
/// measuring is never more than one campaign ahead of its share.
#[derive(Debug, Clone)]
pub struct Budget {
    share: f64,
    gpu_seconds: f64,
    as_of: Duration,
}

impl Budget {
    /// An empty account. `share` is between 0 and 1.
    pub fn new(share: f64, now: Duration) -> Self {
        Self { share, gpu_seconds: 0.0, as_of: now }
    }

    /// Adds the share of a cluster of `gpus` GPUs for the time since the last call.
    pub fn accrue(&mut self, gpus: usize, now: Duration) {
        let rate = self.share * gpus as f64;
        let earned = rate * now.saturating_sub(self.as_of).as_secs_f64();
        self.gpu_seconds = (self.gpu_seconds + earned).min(rate * LONGEST_SAVING.as_secs_f64());
        self.as_of = now;
    }

    /// How many GPUs the savings would let a campaign test; `None` while the account is in debt.
    pub fn affordable_gpus(&self) -> Option<usize> {
        (self.gpu_seconds >= 0.0).then_some((self.gpu_seconds / EXPECTED_SECONDS_PER_GPU) as usize)
    }

    /// Takes off what a campaign has used.
    pub fn spend(&mut self, gpu_time: Duration) {
        self.gpu_seconds -= gpu_time.as_secs_f64();
    }
}
