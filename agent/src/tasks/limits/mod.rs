//! Holds a task to what it has booked: its cores, its memory, and the device files of its own GPUs
//! and MIG instances.
//!
//! The agent makes a cgroup for the task, and the task's supervisor joins it before it starts any
//! rank. A task that has nothing to be held to gets no cgroup, since joining one takes the kernel
//! milliseconds.

mod cgroup;
mod cores;
mod device_filter;

use tightknit_client::{Container, Task};
use tightknit_topology::{MigInstance, Topology};

pub(super) use cgroup::TaskCgroup;
pub(crate) use cores::allowed_cores;
pub(super) use cores::{CoreShare, choose_cores};

const MAX_REASON_CHARS: usize = 120;

/// What a task is held to.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Limits {
    /// `None` if the task has booked no cores, and may use any.
    pub cores: Option<CoreShare>,
    pub memory_mib: Option<u64>,
    /// The minor numbers of the GPUs that are not the task's.
    pub other_gpus: Vec<u32>,
    /// The minor numbers of the files in `/dev/nvidia-caps` that only other MIG instances need.
    pub other_instances: Vec<u32>,
}

impl Limits {
    /// `others` are the cores of the tasks that are running.
    pub fn of<'a>(
        task: &Task,
        topology: &Topology,
        others: impl Iterator<Item = &'a CoreShare>,
    ) -> Self {
        let own_gpus = Vec::from_iter(task.containers.iter().flat_map(|each| each.gpus.clone()));
        let thousandths_of = |each: &Container| Some((each.cpus?.get() * 1000.0).round() as u64);
        let thousandths: u64 = task.containers.iter().filter_map(thousandths_of).sum();
        let is_near = |core| {
            own_gpus.iter().filter_map(|&gpu| topology.gpu(gpu)).any(|gpu| gpu.is_near_cpu(core))
        };
        let cores =
            (thousandths > 0).then(|| choose_cores(thousandths, allowed_cores(), is_near, others));

        let memory_mib: u64 = task.containers.iter().filter_map(|each| each.host_memory_mib).sum();
        let others = topology.gpus().enumerate().filter(|(index, _)| !own_gpus.contains(index));
        Self {
            cores,
            memory_mib: (memory_mib > 0).then_some(memory_mib),
            other_gpus: others.filter_map(|(_, gpu)| gpu.minor).collect(),
            other_instances: other_instances(task, topology),
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

fn other_instances(task: &Task, topology: &Topology) -> Vec<u32> {
    let is_own = |instance: &&MigInstance| {
        task.containers.iter().any(|each| each.mig_uuid.as_ref() == Some(&instance.uuid))
    };
    let minors_of = MigInstance::capability_minors;
    let own = Vec::from_iter(topology.mig_instances().filter(is_own).flat_map(minors_of));
    // Instances within one GPU instance share its file.
    topology.mig_instances().flat_map(minors_of).filter(|minor| !own.contains(minor)).collect()
}

/// Why this agent cannot set limits, if so. It finds out by making a cgroup with each kind of limit.
pub(super) fn why_unavailable() -> Option<String> {
    // Only a part of a core needs a quota.
    let cores = choose_cores(500, allowed_cores(), |_| true, std::iter::empty());
    let limits = Limits {
        cores: Some(cores),
        memory_mib: Some(64),
        other_gpus: vec![0],
        other_instances: Vec::new(),
    };
    let name = format!("probe-{}", std::process::id());
    match TaskCgroup::create(&name, &limits) {
        Ok(cgroup) => {
            cgroup.remove();
            None
        }
        // A report's texts are one short line each.
        Err(problem) => {
            Some(problem.chars().filter(|c| !c.is_control()).take(MAX_REASON_CHARS).collect())
        }
    }
}
