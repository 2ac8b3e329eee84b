//! What agents report of their nodes, and the GPUs that this keeps from new jobs.
//!
//! Silence is not release. On a node with an agent, the GPUs of an ended allocation are *held back*
//! until a report shows them idle. Each holding back raises the node's *release epoch*. A report
//! names the epoch that its agent knew before it looked at the GPUs, so an older look frees
//! nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::NodeName;
use super::owner::{Owner, Tenant};
use super::refusal::Refusal;
use super::text::{check_tenant_name, check_text};
use super::utilization::GpuUtilization;
use crate::GpuSet;
use crate::resources::NodeGpus;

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
}

/// One process of a node's agent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agent {
    /// Differs each time that the agent starts.
    pub instance: String,
    /// If the agent starts ranks: the address at which other nodes reach them.
    pub launch_address: Option<String>,
    /// What the agent says it can do. Agents of release 0.1.0 say nothing, which is `None`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<BTreeSet<String>>,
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

    pub(in crate::cluster) fn held_back_gpus(&self) -> GpuSet {
        keys_of(&self.held_back)
    }

    /// Keeps GPUs from new jobs until a later report shows them idle.
    pub(in crate::cluster) fn hold_back(&mut self, gpus: GpuSet) {
        self.release_epoch += 1;
        for gpu in gpus.iter() {
            self.held_back.insert(gpu, self.release_epoch);
        }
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
}

impl Report {
    /// Checks a report on a node with this many GPUs.
    pub(in crate::cluster) fn check(&self, node: &NodeName, gpus: usize) -> Result<(), Refusal> {
        for name in self.tenants.keys() {
            check_tenant_name(name)?;
        }
        if !self.owner.pool().owner_binds_gpus && !self.tenants.is_empty() {
            let problem = "only another `owner` than the service has tenants";
            return Err(Refusal::Invalid(problem.into()));
        }

        let Agent { instance, launch_address, .. } = &self.agent;
        for text in self.faults.values().chain([instance]).chain(launch_address) {
            check_text("each text of a report", text)?;
        }

        if self.utilization.values().any(|gpu| gpu.percent > 100) {
            return Err(Refusal::Invalid("a GPU's `percent` is at most 100".into()));
        }

        let in_use = self.tenants.values().fold(self.busy, |all, &of_tenant| all | of_tenant);
        let mut named =
            self.faults.keys().chain(self.utilization.keys()).copied().chain(in_use.iter());
        if let Some(gpu) = named.find(|&gpu| gpu >= gpus) {
            let problem = format!("node {node} has no GPU {gpu}; register its topology first");
            return Err(Refusal::Invalid(problem));
        }
        Ok(())
    }
}
