//! Which GPUs and MIG instances have a compute process, and how much memory those use.

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::UsedGpuMemory;
use tightknit_scheduler::GpuSet;
use tightknit_topology::probe::{self, Processes};
use tightknit_topology::{MigInstance, Topology};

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

/// What NVML says of the processes on the MIG instances.
#[derive(Debug, Default)]
pub(super) struct InstanceScan {
    /// The UUIDs of the instances that have a process, or could not be asked.
    pub busy: Vec<String>,
    /// Whether the topology has an instance that NVML no longer lists.
    pub is_topology_stale: bool,
    /// A warning for each instance whose processes are not known.
    pub warnings: Vec<String>,
}

impl InstanceScan {
    pub fn of(nvml: &Nvml, topology: &Topology) -> Self {
        let mut scan = Self::default();
        for (index, gpu) in topology.gpus().enumerate() {
            if !gpu.mig_instances.is_empty() {
                scan.add_gpu(nvml, index, &gpu.mig_instances);
            }
        }
        scan
    }

    fn add_gpu(&mut self, nvml: &Nvml, index: usize, instances: &[MigInstance]) {
        let listed = nvml.device_by_index(index as u32).and_then(|gpu| probe::mig_devices(&gpu));
        let listed = listed.unwrap_or_default();
        for MigInstance { uuid, .. } in instances {
            let found = listed.iter().find(|device| device.uuid == *uuid);
            self.is_topology_stale |= found.is_none();
            match found.map(|found| probe::processes(&found.device)) {
                Some(Processes::None) => {}
                Some(Processes::Some) | None => self.busy.push(uuid.clone()),
                Some(Processes::Unsupported) => self.warnings.push(format!(
                    "the driver does not list the processes of {uuid}, so it counts as idle unless \
                     Tightknit started a job on it"
                )),
                Some(Processes::Failed(error)) => {
                    self.busy.push(uuid.clone());
                    self.warnings.push(format!(
                        "the processes of {uuid} cannot be listed ({error}), so it counts as busy"
                    ));
                }
            }
        }
    }
}

/// One process on one GPU.
#[derive(Debug, Clone, Copy)]
pub(crate) struct GpuProcess {
    pub gpu: usize,
    pub pid: u32,
    pub memory_mib: u64,
}

/// The processes on some GPUs. One whose memory the driver does not tell is left out.
pub(super) fn processes_on(nvml: &Nvml, gpus: GpuSet) -> Vec<GpuProcess> {
    let mut processes = Vec::new();
    for gpu in gpus.iter() {
        let Ok(device) = nvml.device_by_index(gpu as u32) else { continue };
        for process in device.running_compute_processes().unwrap_or_default() {
            if let UsedGpuMemory::Used(bytes) = process.used_gpu_memory {
                processes.push(GpuProcess { gpu, pid: process.pid, memory_mib: bytes >> 20 });
            }
        }
    }
    processes
}
