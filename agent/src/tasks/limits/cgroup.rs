//! A task's cgroup, under version 1 or 2.
//!
//! Under version 1 it lies within the agent's own, in each hierarchy. Under version 2 a cgroup with
//! processes can have no children with limits, and systemd could not restart an agent in one that
//! had such children. So there it is `/tightknit/NAME`, as a container runtime's would be.

use std::error::Error;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use cgroups_rs::cgroup::get_cgroups_relative_paths;
use cgroups_rs::cpu::CpuController;
use cgroups_rs::cpuset::CpuSetController;
use cgroups_rs::devices::{DevicePermissions, DeviceType, DevicesController};
use cgroups_rs::memory::MemController;
use cgroups_rs::{Cgroup, Controller, hierarchies};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use serde::{Deserialize, Serialize};
use tightknit_topology::probe::capability_major;

use super::{Limits, device_filter};

/// The major number of `/dev/nvidia0` and its like.
const NVIDIA_MAJOR: u32 = 195;
const CONTROLLERS_OF_VERSION_2: [&str; 3] = ["cpu", "cpuset", "memory"];
/// The kernel's default period, of which a task may use its share.
const PERIOD_MICROSECONDS: u64 = 100_000;
/// The least quota that the kernel takes.
const MIN_QUOTA_MICROSECONDS: u64 = 1000;

/// It is stored with the task, so that a later agent finds it wherever that agent runs.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(in crate::tasks) struct TaskCgroup {
    /// Its folder in each hierarchy.
    folders: Vec<PathBuf>,
    /// The file that counts the processes that were killed for want of memory.
    memory_events: Option<PathBuf>,
}

impl TaskCgroup {
    /// Makes a cgroup with these limits. The error says why that cannot be done.
    pub fn create(name: &str, limits: &Limits) -> Result<Self, String> {
        if !Uid::effective().is_root() {
            return Err("the agent does not run as root".into());
        }
        let mut made = Self::default();
        let Err(error) = made.set_up(name, limits) else { return Ok(made) };
        made.remove();
        Err(format!("no cgroup can be made: {error}"))
    }

    fn set_up(&mut self, name: &str, limits: &Limits) -> Result<(), Box<dyn Error>> {
        let hierarchy = hierarchies::auto();
        let cgroup = if hierarchy.v2() {
            let controllers = CONTROLLERS_OF_VERSION_2.map(String::from).into();
            let path = format!("tightknit/{name}");
            Cgroup::new_with_specified_controllers(hierarchy, path, Some(controllers))?
        } else {
            let own = get_cgroups_relative_paths()?;
            Cgroup::load_with_relative_paths(hierarchy, format!("tightknit-{name}"), own)
        };

        // Every task joins this one, so that all its processes can be found there.
        let memory: &MemController = self.enter(cgroup.controller_of(), "memory")?;
        if let Some(mib) = limits.memory_mib {
            memory.set_limit(i64::try_from(mib.saturating_mul(1 << 20))?)?;
            // The task must not grow into swap. A kernel without swap lacks the setting.
            let _ = memory.set_swappiness(0);
            let events = if cgroup.v2() { "memory.events" } else { "memory.oom_control" };
            self.memory_events = Some(memory.path().join(events));
        }
        if let Some(share) = &limits.cores {
            let cores = Vec::from_iter(share.cores.iter().map(ToString::to_string));
            let cpuset: &CpuSetController = self.enter(cgroup.controller_of(), "cpuset")?;
            cpuset.set_cpus(&cores.join(","))?;
            // Whole cores need no quota, which would only add pauses.
            if share.thousandths < 1000 * cores.len() as u64 {
                let quota =
                    (share.thousandths * PERIOD_MICROSECONDS / 1000).max(MIN_QUOTA_MICROSECONDS);
                let cpu: &CpuController = self.enter(cgroup.controller_of(), "cpu")?;
                cpu.set_cfs_quota_and_period(Some(quota as i64), Some(PERIOD_MICROSECONDS))?;
            }
        }
        self.deny_devices(&cgroup, memory.path(), NVIDIA_MAJOR, &limits.other_gpus)?;
        if !limits.other_instances.is_empty()
            && let Some(major) = capability_major()
        {
            self.deny_devices(&cgroup, memory.path(), major, &limits.other_instances)?;
        }
        Ok(())
    }

    /// Keeps the cgroup from some character devices. Under version 2 it has just one `folder`.
    fn deny_devices(
        &mut self,
        cgroup: &Cgroup,
        folder: &Path,
        major: u32,
        minors: &[u32],
    ) -> Result<(), Box<dyn Error>> {
        if minors.is_empty() {
            return Ok(());
        }
        if cgroup.v2() {
            return Ok(device_filter::deny(folder, major, minors)?);
        }
        let devices: &DevicesController = self.enter(cgroup.controller_of(), "devices")?;
        for &minor in minors {
            let all = DevicePermissions::all();
            devices.deny_device(DeviceType::Char, major.into(), minor.into(), &all)?;
        }
        Ok(())
    }

    /// Makes the cgroup in a controller's hierarchy.
    fn enter<'a, C: Controller>(
        &mut self,
        controller: Option<&'a C>,
        name: &str,
    ) -> Result<&'a C, String> {
        let controller =
            controller.ok_or_else(|| format!("the {name} controller is not mounted"))?;
        controller.create();
        let folder = controller.path().to_owned();
        if !folder.is_dir() {
            return Err(format!("the {name} hierarchy is not writable"));
        }
        if !self.folders.contains(&folder) {
            self.folders.push(folder);
        }
        Ok(controller)
    }

    /// Moves this process into the cgroup.
    pub fn join(&self) -> io::Result<()> {
        for folder in &self.folders {
            fs::write(folder.join("cgroup.procs"), std::process::id().to_string())?;
        }
        Ok(())
    }

    /// Whether the kernel has killed any process of the task for passing its memory.
    pub fn has_run_out_of_memory(&self) -> bool {
        let events = self.memory_events.as_ref().and_then(|path| fs::read_to_string(path).ok());
        let events = events.unwrap_or_default();
        events.lines().filter_map(|line| line.strip_prefix("oom_kill ")).any(|count| count != "0")
    }

    /// Sends SIGKILL to every process in the cgroup. Returns whether there was any.
    pub fn kill_all(&self) -> bool {
        let Some(folder) = self.folders.first() else { return false };
        let processes = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        // A process of another namespace shows as 0, which would name our own group.
        for pid in processes.lines().filter_map(|line| line.parse().ok()).filter(|&pid| pid > 0) {
            let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
        }
        !processes.is_empty()
    }

    /// Removes the cgroup, unless a process is still in it.
    pub fn remove(&self) {
        for folder in &self.folders {
            let _ = fs::remove_dir(folder);
        }
    }
}
