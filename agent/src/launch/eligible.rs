//! Which of this machine's GPUs a command may take, apart from those that other runs hold.

use tightknit_scheduler::GpuSet;
use tightknit_topology::{Reading, Topology};

use super::visible::VisibleGpus;

/// What keeps a command off some GPUs, besides an inherited `CUDA_VISIBLE_DEVICES`.
#[derive(Debug, Clone, Copy, Default)]
pub struct Eligibility {
    /// The GPUs that the driver says cannot run CUDA or need a reset.
    pub faulty: GpuSet,
    /// Whether GPUs with other programs' processes are taken when the idle ones do not suffice.
    pub allow_busy: bool,
}

/// Some GPUs that are not to be taken, and why.
#[derive(Debug, Clone, Copy)]
pub struct Exclusion {
    /// The GPUs.
    pub gpus: GpuSet,
    /// Goes before `GPU 0,1` in a sentence, as `other runs hold` does.
    pub cause: &'static str,
}

impl Eligibility {
    /// Leaves out the GPUs that the driver called faulty when the machine was read.
    pub fn of(reading: &Reading) -> Self {
        let faulty = GpuSet::from_indices(reading.faulty_gpus()).unwrap_or_default();
        Self { faulty, allow_busy: false }
    }

    /// The GPUs that are hidden from this process or faulty. No GPU is listed twice.
    pub fn exclusions(&self, topology: &Topology) -> Vec<Exclusion> {
        let hidden = GpuSet::first(topology.gpu_count()) - VisibleGpus::inherited(topology).gpus;
        let mut exclusions = vec![
            Exclusion { gpus: hidden, cause: "CUDA_VISIBLE_DEVICES hides" },
            Exclusion { gpus: self.faulty - hidden, cause: "the driver reports a fault on" },
        ];
        exclusions.retain(|exclusion| !exclusion.gpus.is_empty());
        exclusions
    }

    /// The GPUs that are left.
    pub fn eligible(&self, topology: &Topology) -> GpuSet {
        VisibleGpus::inherited(topology).gpus - self.faulty
    }
}

impl Exclusion {
    /// The end of a refusal, as in `; other runs hold GPU 0,1; other processes use GPU 2`.
    pub fn explain(exclusions: &[Self]) -> String {
        let mut text = String::new();
        for Self { gpus, cause } in exclusions {
            if !gpus.is_empty() {
                text += &format!("; {cause} GPU {gpus}");
            }
        }
        text
    }
}
