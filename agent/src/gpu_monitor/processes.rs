//! Which GPUs have a compute process.

use nvml_wrapper::Nvml;
use tightknit_scheduler::GpuSet;
use tightknit_topology::Topology;
use tightknit_topology::probe::{self, Processes};

/// What NVML says of the processes on the GPUs that are not withheld.
#[derive(Debug, Default)]
pub(crate) struct ProcessScan {
    /// The GPUs with a process.
    pub busy: GpuSet,
    /// The GPUs that could not be asked. They count as busy.
    pub unanswered: GpuSet,
    /// A warning for each GPU whose processes are not known, whichever way it counts.
    pub warnings: Vec<String>,
}

impl ProcessScan {
    pub fn of(nvml: &Nvml, topology: &Topology) -> Self {
        let mut scan = Self::default();
        for (index, gpu) in topology.gpus().enumerate() {
            if gpu.withheld.is_some() {
                continue;
            }
            let this_gpu = GpuSet::from_indices([index]).unwrap_or_default();
            let processes = match nvml.device_by_index(index as u32) {
                Ok(device) => probe::processes(&device),
                Err(error) => Processes::Failed(error.to_string()),
            };
            match processes {
                Processes::None => {}
                Processes::Some => scan.busy |= this_gpu,
                // Counting such a GPU as busy would keep it from every job for good.
                Processes::Unsupported => scan.warnings.push(format!(
                    "the driver does not list the processes of GPU{index}, so it counts as idle \
                     unless Tightknit started a job on it"
                )),
                Processes::Failed(error) => {
                    scan.unanswered |= this_gpu;
                    scan.warnings.push(format!(
                        "the processes of GPU{index} cannot be listed ({error}), so it counts as \
                         busy"
                    ));
                }
            }
        }
        scan
    }
}
