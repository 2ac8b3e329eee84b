//! The state of a node's GPUs at one time.

use std::collections::BTreeMap;
use std::time::Instant;

use tightknit_topology::Topology;

use super::processes::GpuProcess;

/// The outcome of one check of all GPUs.
#[derive(Clone)]
pub(super) struct GpuSnapshot {
    /// When the check began.
    pub started_at: Instant,
    pub topology: Topology,
    /// The reason for each faulty GPU, by index.
    pub faults: BTreeMap<usize, String>,
    pub busy: Vec<usize>,
    /// The reason for each faulty MIG instance, by UUID.
    pub mig_faults: BTreeMap<String, String>,
    /// The UUIDs of the MIG instances that have a process.
    pub mig_busy: Vec<String>,
    /// The processes on whole GPUs whose memory is known.
    pub processes: Vec<GpuProcess>,
    /// In per cent, for each GPU that can be measured.
    pub utilization: BTreeMap<usize, u8>,
}

impl GpuSnapshot {
    /// A snapshot in which no GPU is faulty or busy.
    pub fn new(topology: Topology) -> Self {
        Self {
            started_at: Instant::now(),
            topology,
            faults: BTreeMap::new(),
            busy: Vec::new(),
            mig_faults: BTreeMap::new(),
            mig_busy: Vec::new(),
            processes: Vec::new(),
            utilization: BTreeMap::new(),
        }
    }

    pub fn mark_all_faulty(&mut self, reason: &str) {
        self.faults = (0..self.topology.gpu_count()).map(|gpu| (gpu, reason.into())).collect();
    }

    pub fn mark_all_busy(&mut self) {
        self.busy = (0..self.topology.gpu_count()).collect();
        self.mig_busy = self.topology.mig_instances().map(|each| each.uuid.clone()).collect();
        self.processes.clear();
        self.utilization.clear();
    }
}
