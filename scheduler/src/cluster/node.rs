//! One node: what an operator sets on it, and who has which of its GPUs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use tightknit_topology::{Fabric, LinkType, Topology};

use super::names::check_text;
use super::placing::Lack;
use super::{AllocationId, Health, NodeName, Owner, Refusal};
use crate::{GpuSet, Solver};

const MAX_LABELS: usize = 64;

/// What an operator sets on a node. It outlasts a new topology.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSettings {
    /// For demands to select it by.
    pub labels: BTreeMap<String, String>,
    /// Whether it takes jobs.
    pub admission: NodeAdmission,
    /// Why it does not, for people.
    pub note: Option<String>,
}

/// Whether a node takes jobs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NodeAdmission {
    /// It does.
    #[default]
    Open,
    /// It takes no new ones.
    Cordoned,
    /// It takes no new ones, and those on it have notice of this many seconds.
    Draining(u32),
}

impl NodeSettings {
    pub(super) fn check(&self) -> Result<(), Refusal> {
        self.note.iter().try_for_each(|note| check_text("`note`", note))?;
        check_labels(&self.labels)
    }
}

pub(super) fn check_labels(labels: &BTreeMap<String, String>) -> Result<(), Refusal> {
    if labels.len() > MAX_LABELS {
        return Err(Refusal::Invalid(format!("there are over {MAX_LABELS} labels, the limit")));
    }
    labels.iter().try_for_each(|(name, value)| {
        if name.is_empty() || name.contains(['=', ',', ' ']) {
            let problem = "a label needs a name, without `=`, `,` or spaces";
            return Err(Refusal::Invalid(problem.into()));
        }
        check_text("a label's name", name).and(check_text("a label's value", value))
    })
}

/// A node as it stands.
#[derive(Debug, Clone)]
pub struct NodeStatus<'a> {
    /// Its name.
    pub name: &'a NodeName,
    /// Its GPUs and links, as registered.
    pub topology: &'a Topology,
    /// Its solver, which knows the weights that count.
    pub solver: &'a Solver,
    /// What an operator set.
    pub settings: &'a NodeSettings,
    /// What its agent reports.
    pub health: &'a Health,
    /// The GPUs that a job could have: not allocated, with a tenant, withheld, faulty, busy or held back.
    pub free: GpuSet,
    /// Those of them that are kept for a waiting allocation.
    pub reserved: GpuSet,
    /// The allocations on it, with their GPUs.
    pub holders: Vec<(&'a AllocationId, GpuSet)>,
    /// The domains that it counts in, innermost first.
    pub domains: Vec<Arc<str>>,
}

pub(crate) type Model = Option<Arc<str>>;

#[derive(Debug)]
pub(crate) struct Node {
    pub name: NodeName,
    pub topology: Arc<Topology>,
    pub solver: Arc<Solver>,
    pub settings: NodeSettings,
    pub models: SmallVec<[(Model, GpuSet); 1]>,
    pub near_nic: GpuSet,
    pub simulated: bool,
    pub held: GpuSet,
    pub health: Box<Health>,
    /// These five follow from `health`. They lie here so that a pass over all nodes need not visit it.
    pub out_of_pool: GpuSet,
    pub held_back: GpuSet,
    pub absence: Option<Lack>,
    pub owner: Owner,
    pub occupied: GpuSet,
    /// What preemption is clearing for waiting allocations.
    pub promised: GpuSet,
    /// What is kept for the head of the line.
    pub reserved: GpuSet,
    pub holders: Vec<Holder>,
}

/// An allocation's part of one node.
#[derive(Debug)]
pub(crate) struct Holder {
    pub id: AllocationId,
    pub gpus: GpuSet,
    /// When it must have left, if that is known.
    pub end: Option<Duration>,
    /// Its lease ran out, so it may never leave by itself.
    pub is_silent: bool,
}

impl Node {
    pub fn new(name: NodeName, topology: Arc<Topology>, solver: Arc<Solver>) -> Self {
        let mut models = SmallVec::<[(Model, GpuSet); 1]>::new();
        for (index, gpu) in topology.gpus().enumerate() {
            match models.iter_mut().find(|(model, _)| model.as_deref() == gpu.model.as_deref()) {
                Some((_, gpus)) => *gpus = gpus.with(index),
                None => models.push((gpu.model.as_deref().map(Arc::from), GpuSet::one(index))),
            }
        }
        // Farther than this, NCCL by default does not use GPUDirect RDMA.
        let is_near = |gpu| topology.nearest_nic(gpu).is_some_and(|to| to <= LinkType::MultiSwitch);
        Self {
            name,
            models,
            near_nic: solver.gpus().filter(is_near),
            simulated: topology.is_simulated(),
            settings: NodeSettings::default(),
            held: GpuSet::EMPTY,
            health: Box::default(),
            out_of_pool: GpuSet::EMPTY,
            held_back: GpuSet::EMPTY,
            absence: None,
            owner: Owner::Service,
            occupied: GpuSet::EMPTY,
            promised: GpuSet::EMPTY,
            reserved: GpuSet::EMPTY,
            holders: Vec::new(),
            topology,
            solver,
        }
    }

    pub fn set_health(&mut self, health: Health) {
        (self.out_of_pool, self.held_back) = (health.out_of_pool(), health.held_back_gpus());
        self.absence = health
            .unconfirmed
            .then_some(Lack::Confirmation)
            .or(health.silent.then_some(Lack::Agent));
        (self.owner, self.occupied) = (health.owner, health.occupied());
        *self.health = health;
    }

    /// Whether it takes new jobs.
    pub fn admits(&self) -> Result<(), Lack> {
        let cordon = (self.settings.admission != NodeAdmission::Open).then_some(Lack::Admission);
        cordon.or(self.absence).map_or(Ok(()), Err)
    }

    /// The GPUs that are in use, or may still be.
    pub fn taken(&self) -> GpuSet {
        self.held | self.held_back | self.occupied
    }

    /// What it adds to the queues' shares. No allocation lands on a NodeManager's node.
    pub fn shared_gpus(&self) -> usize {
        if self.owner == Owner::NodeManager { 0 } else { self.solver.usable_gpus().len() }
    }

    pub fn free(&self) -> GpuSet {
        self.solver.usable_gpus() - self.taken() - self.out_of_pool
    }

    /// The multi-node NVLink fabric that all its GPUs are on.
    pub fn fabric(&self) -> Option<&Fabric> {
        let mut fabrics = self.topology.gpus().map(|gpu| gpu.fabric.as_ref());
        fabrics.next().flatten().filter(|&first| fabrics.all(|other| other == Some(first)))
    }

    /// The known UUIDs of its GPUs, in lower case.
    pub fn uuids(&self) -> impl Iterator<Item = String> {
        self.topology.gpus().filter_map(|gpu| Some(gpu.uuid.as_ref()?.to_ascii_lowercase()))
    }
}
