//! Finds the tasks that use more of a GPU's memory than their fractions of it.
//!
//! The driver tells how much each process uses. A process belongs to the task whose supervisor is
//! its ancestor; it cannot get out of that, since the supervisor adopts orphans.

use std::collections::BTreeMap;

use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tightknit_client::{Task, TaskOveruse};

use super::tracked::TrackedTask;
use crate::gpu_monitor::GpuProcess;
use crate::launch::ancestors;

/// What a container may use beyond its share. CUDA's context takes hundreds of megabytes, which the
/// limits of JAX and PyTorch do not count.
const CONTEXT_ALLOWANCE_MIB: u64 = 1024;
/// A known overuse is replaced only by one that is a tenth larger, since the service stores each.
const GROWTH_PERCENT: u64 = 110;

/// What a task has booked of one GPU's memory.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct MemoryShare {
    booked_mib: u64,
    containers: u64,
}

/// A task's shares by GPU. It has none unless it has fractions of GPUs whose memory is known.
pub(super) fn memory_shares(task: &Task) -> BTreeMap<usize, MemoryShare> {
    let mut shares = BTreeMap::<usize, MemoryShare>::new();
    for container in task.containers.iter().filter(|each| each.gpu_fraction.is_some()) {
        if let Some((&gpu, mib)) = container.gpus.first().zip(container.gpu_memory_mib) {
            let share = shares.entry(gpu).or_default();
            share.booked_mib += u64::from(mib);
            share.containers += 1;
        }
    }
    shares
}

/// Compares each running task's processes with its shares, and keeps its largest overuse.
pub(super) fn note_overuses(tasks: &mut BTreeMap<String, TrackedTask>, processes: &[GpuProcess]) {
    // The ancestors are looked up only for processes on GPUs that have fractions.
    let mut lineages = BTreeMap::<u32, Vec<Pid>>::new();
    for (allocation, task) in tasks {
        if task.assignment.memory_shares.is_empty() {
            continue;
        }
        let Some(supervisor) = task.supervisor() else { continue };
        for (&gpu, share) in &task.assignment.memory_shares {
            let mut used_mib = 0;
            for process in processes.iter().filter(|process| process.gpu == gpu) {
                let pid = Pid::from_raw(process.pid as i32);
                let lineage = lineages.entry(process.pid).or_insert_with(|| ancestors(pid));
                if lineage.contains(&supervisor) {
                    used_mib += process.memory_mib;
                }
            }
            let allowed_mib = share.booked_mib + share.containers * CONTEXT_ALLOWANCE_MIB;
            let known_mib = task.overuse.as_ref().map_or(0, |known| known.used_mib);
            if used_mib > allowed_mib && used_mib * 100 > known_mib * GROWTH_PERCENT {
                let booked_mib = share.booked_mib;
                tracing::warn!(allocation, gpu, used_mib, booked_mib, "it overuses GPU memory");
                task.overuse = Some(TaskOveruse::new(allocation, gpu, used_mib, booked_mib));
            }
        }
    }
}
