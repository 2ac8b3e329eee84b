//! What agents report of their nodes, and the GPUs that this keeps from new jobs.
//!
//! Silence is not release. On a node with an agent, the GPUs of an ended allocation are *held back*
//! until a report shows them idle. Each holding back raises the node's *release epoch*. A report
//! names the epoch that its agent knew before it looked at the GPUs, so an older look frees
//! nothing.
//!
//! A GPU with fractions is held back only when its last one ends. So the GPUs do not tell whether
//! a fraction, or a container without a GPU, has stopped. Such an allocation is *stopping* until
//! the agent has heard of its end and runs nothing of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::mig_health::{MigHealth, MigReport};
use super::names::AllocationId;
use super::node::Node;
use super::owner::{Owner, Tenant};
use super::placement_info::Container;
use super::refusal::Refusal;
use super::text::{check_tenant_name, check_text};
use super::utilization::GpuUtilization;
use crate::GpuSet;
use crate::resources::{Amounts, NodeGpus};

/// A node whose agent has not reported for this long takes no new jobs.
pub(in crate::cluster) const AGENT_TIMEOUT: Duration = Duration::from_secs(30);

/// The name under which an agent states that it runs jobs.
const JOBS_CAPABILITY: &str = "jobs";

/// What a node's agent can start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Launcher {
    None,
    /// An agent of release 0.1.0 starts a command on an allocation, and knows nothing of jobs.
    OnlyLaunches,
    RunsJobs,
}

/// What is known of a node from its agent's reports.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// The node's agent, if it has one.
    pub agent: Option<Agent>,
    /// Whether the agent has stopped reporting.
    pub silent: bool,
    /// Whether the node comes from a backup, and may run jobs that the backup does not know.
    pub unconfirmed: bool,
    /// The faulty GPUs, each with its fault.
    pub faults: BTreeMap<usize, String>,
    /// The GPUs with a process that belongs to no allocation.
    pub busy: GpuSet,
    /// The GPUs of ended allocations, each with the release epoch at which it was held back.
    pub held_back: BTreeMap<usize, u64>,
    /// Rises each time that GPUs are held back.
    #[serde(rename = "endings")]
    pub release_epoch: u64,
    /// Who hands out the node's GPUs.
    #[serde(skip_serializing_if = "Owner::is_default")]
    pub owner: Owner,
    /// The tenants of an external owner, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tenants: BTreeMap<String, Tenant>,
    /// The cores and memory that the agent offers to jobs.
    #[serde(skip_serializing_if = "Amounts::is_none")]
    pub amounts: Amounts,
    /// The health of the MIG instances.
    #[serde(skip_serializing_if = "MigHealth::is_default")]
    pub mig: MigHealth,
    /// The allocations that are stopping, each with the release epoch of its end.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub stopping: BTreeMap<AllocationId, u64>,
}

/// One process of a node's agent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agent {
    /// Changes when the agent can no longer know what it has started.
    pub instance: String,
    /// If the agent starts ranks: the address at which other nodes reach them.
    pub launch_address: Option<String>,
    /// What the agent says it can do. Agents of release 0.1.0 say nothing, which is `None`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<BTreeSet<String>>,
    /// Why the agent cannot hold jobs to what they have booked, if it cannot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub no_limits: Option<String>,
}

impl Health {
    /// The health of a node whose agent has registered it, and has not reported yet.
    pub(in crate::cluster) fn awaiting_report() -> Self {
        Self { agent: Some(Agent::default()), silent: true, ..Self::default() }
    }

    pub(in crate::cluster) fn is_reporting(&self) -> bool {
        self.agent.is_some() && !self.silent
    }

    pub(in crate::cluster) fn launcher(&self) -> Launcher {
        let Some(agent) = self.agent.as_ref().filter(|agent| agent.launch_address.is_some()) else {
            return Launcher::None;
        };
        if agent.capabilities.as_ref().is_some_and(|names| names.contains(JOBS_CAPABILITY)) {
            Launcher::RunsJobs
        } else {
            Launcher::OnlyLaunches
        }
    }

    /// Whether an agent tells when the GPUs of an ended job are idle. Where the owner binds the
    /// GPUs, its list of tenants tells that instead.
    pub(in crate::cluster) fn reports_idle_gpus(&self) -> bool {
        self.agent.is_some() && !self.owner.pool().owner_binds_gpus
    }

    /// A faulty GPU of a container on the node, with its fault or that of the container's instance.
    pub(crate) fn fault_of(&self, container: &Container) -> Option<(usize, &String)> {
        let mig_uuid = container.slice.as_ref().and_then(|slice| slice.mig_uuid.as_ref());
        let of_instance = mig_uuid.and_then(|uuid| self.mig.faults.get(uuid));
        container.gpus.iter().find_map(|gpu| Some((gpu, self.faults.get(&gpu).or(of_instance)?)))
    }

    pub(in crate::cluster) fn held_back_gpus(&self) -> GpuSet {
        keys_of(&self.held_back)
    }

    /// Keeps GPUs and MIG instances from new jobs until a later report shows them idle.
    pub(in crate::cluster) fn hold_back(&mut self, gpus: GpuSet, mig_uuids: &[Arc<str>]) {
        self.release_epoch += 1;
        for gpu in gpus.iter() {
            self.held_back.insert(gpu, self.release_epoch);
        }
        for uuid in mig_uuids {
            self.mig.held_back.insert(Arc::clone(uuid), self.release_epoch);
        }
    }

    /// Frees all that waits for a report.
    pub(in crate::cluster) fn clear_held_back(&mut self) {
        self.held_back.clear();
        self.mig.held_back.clear();
        self.stopping.clear();
    }

    /// A node's GPUs once it has this health.
    pub(in crate::cluster) fn applied_to(&self, gpus: NodeGpus) -> NodeGpus {
        NodeGpus {
            with_tenant: self.tenants.values().fold(GpuSet::EMPTY, |all, tenant| all | tenant.gpus),
            held_back: self.held_back_gpus(),
            busy: self.busy,
            faulty: keys_of(&self.faults),
            ..gpus
        }
    }
}

fn keys_of<T>(by_gpu: &BTreeMap<usize, T>) -> GpuSet {
    GpuSet::from_indices(by_gpu.keys().copied()).unwrap_or_default()
}

/// What an agent has seen on its node.
#[derive(Debug, Clone, Default)]
pub struct Report {
    /// The agent that reports.
    pub agent: Agent,
    /// The faulty GPUs, each with its fault.
    pub faults: BTreeMap<usize, String>,
    /// The GPUs that have a process.
    pub busy: GpuSet,
    /// The node's release epoch, as the agent knew it before it looked at the GPUs.
    pub release_epoch: u64,
    /// Who hands out the node's GPUs.
    pub owner: Owner,
    /// The GPUs that an external owner has handed out, by the name of their tenant.
    pub tenants: BTreeMap<String, GpuSet>,
    /// How hard each GPU works, as far as the agent can measure it.
    pub utilization: BTreeMap<usize, GpuUtilization>,
    /// The cores and memory that jobs may book.
    pub amounts: Amounts,
    /// The faulty and the busy MIG instances.
    pub mig: MigReport,
    /// The allocations of which the agent still runs a process.
    pub running: BTreeSet<AllocationId>,
}

impl Report {
    /// Checks a report on a node.
    pub(in crate::cluster) fn check(&self, node: &Node) -> Result<(), Refusal> {
        self.amounts.check().map_err(Refusal::Invalid)?;
        self.mig.check(node)?;
        for name in self.tenants.keys() {
            check_tenant_name(name)?;
        }
        if !self.owner.pool().owner_binds_gpus && !self.tenants.is_empty() {
            let problem = "only another `owner` than the service has tenants";
            return Err(Refusal::Invalid(problem.into()));
        }

        let Agent { instance, launch_address, no_limits, .. } = &self.agent;
        for text in self.faults.values().chain([instance]).chain(launch_address).chain(no_limits) {
            check_text("each text of a report", text)?;
        }

        if self.utilization.values().any(|gpu| gpu.percent > 100) {
            return Err(Refusal::Invalid("a GPU's `percent` is at most 100".into()));
        }

        let in_use = self.tenants.values().fold(self.busy, |all, &of_tenant| all | of_tenant);
        let mut named =
            self.faults.keys().chain(self.utilization.keys()).copied().chain(in_use.iter());
        if let Some(gpu) = named.find(|&gpu| gpu >= node.topology.gpu_count()) {
            let node = &node.name;
            let problem = format!("node {node} has no GPU {gpu}; register its topology first");
            return Err(Refusal::Invalid(problem));
        }
        Ok(())
    }
}
