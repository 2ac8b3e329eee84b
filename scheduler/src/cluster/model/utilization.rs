//! How hard GPUs work, as their agents report it. None of this is stored.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::GpuSet;

/// A held GPU counts as idle once it has done no work for this long. Agents report as often.
const MIN_IDLE_TIME: Duration = Duration::from_secs(10);

/// What an agent has measured on one GPU.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuUtilization {
    /// The part of the last seconds in which the GPU ran a kernel.
    pub percent: u8,
    /// For how long the GPU has run none.
    pub idle_time: Duration,
}

/// The measurements of one report.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct NodeUtilization {
    pub(in crate::cluster) reported_at: Duration,
    /// By index. A GPU that cannot be measured has no entry.
    pub(in crate::cluster) gpus: BTreeMap<usize, GpuUtilization>,
}

impl NodeUtilization {
    /// A GPU's measurement as it concerns one who has held the GPU since `since_ms`.
    pub(in crate::cluster) fn of_holder(
        &self,
        gpu: usize,
        since_ms: u64,
    ) -> Option<GpuUtilization> {
        let time_held = self.reported_at.checked_sub(Duration::from_millis(since_ms))?;
        let measured = self.gpus.get(&gpu)?;
        Some(GpuUtilization { idle_time: measured.idle_time.min(time_held), ..*measured })
    }

    /// The idle ones among some GPUs that have been held since `since_ms`.
    pub(in crate::cluster) fn idle_among(&self, gpus: GpuSet, since_ms: u64) -> GpuSet {
        let is_idle = |&gpu: &usize| self.of_holder(gpu, since_ms).is_some_and(|gpu| gpu.is_idle());
        GpuSet::from_indices(gpus.iter().filter(is_idle)).unwrap_or_default()
    }
}

impl GpuUtilization {
    pub(in crate::cluster) fn is_idle(self) -> bool {
        self.idle_time >= MIN_IDLE_TIME
    }
}

/// How hard the GPUs of one allocation work.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AllocationUtilization {
    /// The mean over the GPUs, rounded up.
    pub percent: u8,
    /// For how long none of the GPUs has worked.
    pub idle_time: Duration,
    /// How many of the GPUs are idle.
    pub idle_gpus: usize,
}

/// The idle GPUs that one allocation or tenant holds on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct IdleGpus<'a> {
    /// The allocation's queue; `None` for a tenant.
    pub queue: Option<&'a str>,
    /// The GPUs.
    pub gpus: GpuSet,
}
