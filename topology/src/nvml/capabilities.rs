//! The device files in `/dev/nvidia-caps`, by which the driver lets a process use a MIG instance.
//! NVML does not give their numbers; `/proc` does.

use std::fs;
use std::path::PathBuf;

/// For a container that has the host's `/proc` mounted elsewhere.
const PROC_VARIABLE: &str = "TIGHTKNIT_PROCFS";

/// The driver's table of minor numbers. It has lines such as `gpu0/gi1/ci0/access 13`, where a GPU
/// goes by its own minor number.
pub(super) struct MinorTable(String);

impl MinorTable {
    /// The table is empty if the driver has none.
    pub fn read() -> Self {
        Self(read_proc("driver/nvidia-caps/mig-minors"))
    }

    pub fn of_gpu_instance(&self, gpu_minor: u32, id: u32) -> Option<u32> {
        self.find(&format!("gpu{gpu_minor}/gi{id}/access "))
    }

    pub fn of_compute_instance(&self, gpu_minor: u32, gpu_instance: u32, id: u32) -> Option<u32> {
        self.find(&format!("gpu{gpu_minor}/gi{gpu_instance}/ci{id}/access "))
    }

    fn find(&self, line_start: &str) -> Option<u32> {
        self.0.lines().find_map(|line| line.strip_prefix(line_start)?.trim().parse().ok())
    }
}

/// The major number of the files in `/dev/nvidia-caps`. The kernel picks it when the driver loads.
pub fn capability_major() -> Option<u32> {
    let devices = read_proc("devices");
    devices.lines().find_map(|line| line.strip_suffix(" nvidia-caps")?.trim().parse().ok())
}

fn read_proc(path: &str) -> String {
    let root = std::env::var_os(PROC_VARIABLE).map_or_else(|| "/proc".into(), PathBuf::from);
    fs::read_to_string(root.join(path)).unwrap_or_default()
}
