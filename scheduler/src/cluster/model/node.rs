//! One node: its GPUs, and the allocations on them.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use smallvec::SmallVec;
use tightknit_topology::{Fabric, LinkType, Topology};

use super::conditions::Level;
use super::health::{Health, Launcher};
use super::names::{AllocationId, NodeName};
use super::node_settings::{NodeAdmission, NodeSettings};
use super::owner::Owner;
use super::placement_info::{Container, Cost};
use super::utilization::IdleGpus;
use crate::resources::{GpuUsage, NodeGpus};
use crate::{GpuSet, Solver};

/// The name of a GPU's model, if it is known.
pub(crate) type Model = Option<Arc<str>>;

/// A node's number in the core's indexes. It is not stored, and passes to another node once its
/// own is removed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

#[derive(Debug)]
pub(crate) struct Node {
    pub name: NodeName,
    pub topology: Arc<Topology>,
    pub solver: Arc<Solver>,
    pub settings: NodeSettings,
    /// The GPUs of each model.
    pub models: SmallVec<[(Model, GpuSet); 1]>,
    /// The GPUs that reach a NIC through PCIe switches alone.
    pub near_nic: GpuSet,
    pub simulated: bool,
    pub gpus: NodeGpus,
    /// The sequence number of the allocation that has a reservation here.
    pub reserved_for: Option<u64>,
    /// The GPUs that a nominee has waited for in vain. They count until they are idle.
    pub overdue: GpuSet,
    /// The allocations that hold GPUs here.
    pub holders: Vec<Holder>,
    /// Changes only through [`Self::set_health`].
    pub health: Box<Health>,
    // These three repeat `health`, so that a search need not follow its pointer.
    pub owner: Owner,
    pub launcher: Launcher,
    closed_by_health: Option<Closure>,
}

/// An allocation that holds GPUs of a node.
#[derive(Debug)]
pub(crate) struct Holder {
    pub id: AllocationId,
    /// The allocation's GPUs on this node.
    pub gpus: GpuSet,
    /// When the allocation must have left, if a run limit or a notice says so.
    pub end: Option<Duration>,
    /// Whether the lease ran out and there is no `end`, so that it may never leave by itself.
    pub is_abandoned: bool,
    /// Whether the allocation has notice.
    pub is_leaving: bool,
}

/// Why a node takes no new jobs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Closure {
    /// An operator has cordoned the node, or drains it.
    Cordoned,
    SilentAgent,
    /// The node comes from a backup, and nobody has vouched for it since.
    Unconfirmed,
}

impl Node {
    pub fn new(name: NodeName, topology: Arc<Topology>, solver: Arc<Solver>) -> Self {
        // Farther than this, NCCL by default does not use GPUDirect RDMA.
        let is_near_nic =
            |gpu| topology.nearest_nic(gpu).is_some_and(|link| link <= LinkType::MultiSwitch);
        Self {
            name,
            settings: NodeSettings::default(),
            models: gpus_by_model(&topology),
            near_nic: solver.gpus().filter(is_near_nic),
            simulated: topology.is_simulated(),
            gpus: NodeGpus::new(solver.gpus(), solver.usable_gpus()),
            reserved_for: None,
            overdue: GpuSet::EMPTY,
            holders: Vec::new(),
            health: Box::default(),
            owner: Owner::default(),
            launcher: Launcher::None,
            closed_by_health: None,
            topology,
            solver,
        }
    }

    /// Takes over all that outlasts a new topology: the settings, the holders and the health.
    pub fn inherit(&mut self, old: Self) {
        self.settings = old.settings;
        self.holders = old.holders;
        self.gpus.allocated = old.gpus.allocated;
        self.set_health(*old.health);
    }

    pub fn set_health(&mut self, health: Health) {
        self.gpus = health.applied_to(self.gpus);
        self.owner = health.owner;
        self.launcher = health.launcher();
        self.closed_by_health = if health.unconfirmed {
            Some(Closure::Unconfirmed)
        } else if health.silent {
            Some(Closure::SilentAgent)
        } else {
            None
        };
        *self.health = health;
    }

    pub fn add_holder(&mut self, holder: Holder) {
        self.gpus.allocated |= holder.gpus;
        self.holders.push(holder);
    }

    pub fn remove_holder(&mut self, id: &AllocationId) {
        self.holders.retain(|holder| holder.id != *id);
        // The holder's GPUs cannot simply be subtracted: two external gangs that swap GPUs overlap
        // between their two events.
        self.gpus.allocated =
            self.holders.iter().fold(GpuSet::EMPTY, |all, holder| all | holder.gpus);
    }

    /// Why the node takes no new jobs; `None` if it takes them.
    pub fn closure(&self) -> Option<Closure> {
        if self.settings.admission != NodeAdmission::Open {
            return Some(Closure::Cordoned);
        }
        self.closed_by_health
    }

    /// The GPUs that a job could have, if no pending allocation had a claim on them.
    pub fn free(&self) -> GpuSet {
        self.gpus.free()
    }

    /// The GPUs of the allocations that have notice.
    pub fn leaving_gpus(&self) -> GpuSet {
        let leaving = self.holders.iter().filter(|holder| holder.is_leaving);
        leaving.fold(GpuSet::EMPTY, |all, holder| all | holder.gpus)
    }

    /// How many GPUs the node adds to those that the queues share.
    pub fn quota_gpus(&self) -> usize {
        if self.owner.pool().takes_allocations { self.gpus.usable.len() } else { 0 }
    }

    /// The GPUs whose model passes a test.
    pub fn gpus_of_models(&self, is_wanted: impl Fn(&Model) -> bool) -> GpuSet {
        let wanted = self.models.iter().filter(|(model, _)| is_wanted(model));
        wanted.fold(GpuSet::EMPTY, |all, &(_, gpus)| all | gpus)
    }

    /// The multi-node NVLink fabric that all the node's GPUs are on.
    pub fn fabric(&self) -> Option<&Fabric> {
        let mut fabrics = self.topology.gpus().map(|gpu| gpu.fabric.as_ref());
        let first = fabrics.next()??;
        fabrics.all(|other| other == Some(first)).then_some(first)
    }

    /// The known UUIDs of the node's GPUs, in lower case.
    pub fn uuids(&self) -> impl Iterator<Item = String> {
        self.topology.gpus().filter_map(|gpu| Some(gpu.uuid.as_ref()?.to_ascii_lowercase()))
    }

    /// The record of a container on some of the node's GPUs.
    pub fn container(&self, gpus: GpuSet, cost: Cost) -> Container {
        let ring = self.solver.ring(gpus);
        Container {
            node: self.name.clone(),
            gpus,
            uuids: gpus.iter().map(|gpu| self.topology.gpu(gpu)?.uuid.clone()).collect(),
            simulated: self.simulated,
            cost,
            ring: if ring.is_sorted() { Vec::new() } else { ring },
            nics: Vec::new(),
        }
    }

    /// Names the NICs of the `containers` of one allocation that lie on this node.
    pub fn name_nics(&self, containers: &mut [Container]) {
        if self.solver.nics().is_assumed {
            return;
        }
        let is_here = |container: &&mut Container| container.node == self.name;
        let mut here: Vec<&mut Container> = containers.iter_mut().filter(is_here).collect();
        let gpus = here.iter().fold(GpuSet::EMPTY, |all, container| all | container.gpus);
        let rails: Vec<_> = self.solver.nics().rails(gpus).collect();
        for container in &mut here {
            let own = rails.iter().filter(|&&(gpu, _)| container.gpus.contains(gpu));
            let nics = own.map(|&(_, rail)| &self.topology.nics()[usize::from(rail)]);
            let names = nics.map(|nic| nic.device.as_ref().unwrap_or(&nic.name));
            container.nics = names.unique().cloned().collect();
        }
    }

    /// The node as callers see it, in the domains of these names and levels.
    pub fn status(&self, domains: Vec<Arc<str>>, domain_levels: Vec<Level>) -> NodeStatus<'_> {
        NodeStatus {
            name: &self.name,
            topology: &self.topology,
            solver: &self.solver,
            settings: &self.settings,
            health: &self.health,
            free: self.gpus.free(),
            reserved: self.gpus.free_but_claimed(),
            holders: self.holders.iter().map(|holder| (&holder.id, holder.gpus)).collect(),
            idle: Vec::new(),
            domains,
            domain_levels,
            node: self,
        }
    }
}

fn gpus_by_model(topology: &Topology) -> SmallVec<[(Model, GpuSet); 1]> {
    let mut models = SmallVec::<[(Model, GpuSet); 1]>::new();
    for (index, gpu) in topology.gpus().enumerate() {
        let name = gpu.model.as_deref();
        match models.iter_mut().find(|(model, _)| model.as_deref() == name) {
            Some((_, gpus)) => *gpus = gpus.with(index),
            None => models.push((name.map(Arc::from), GpuSet::one(index))),
        }
    }
    models
}

/// A node as it stands.
#[derive(Debug, Clone)]
pub struct NodeStatus<'a> {
    /// The node's name.
    pub name: &'a NodeName,
    /// The node's GPUs and links, as registered.
    pub topology: &'a Topology,
    /// The node's solver, which knows the weights that count.
    pub solver: &'a Solver,
    /// What an operator set.
    pub settings: &'a NodeSettings,
    /// What the node's agent reports.
    pub health: &'a Health,
    /// The GPUs that are not allocated, with a tenant, withheld, faulty, busy or held back.
    pub free: GpuSet,
    /// The free GPUs that are kept for a pending allocation.
    pub reserved: GpuSet,
    /// The allocations on the node, with their GPUs.
    pub holders: Vec<(&'a AllocationId, GpuSet)>,
    /// The GPUs that are held but do no work.
    pub idle: Vec<IdleGpus<'a>>,
    /// The domains that the node counts in, innermost first.
    pub domains: Vec<Arc<str>>,
    /// The level of each of those domains. A zone's is [`Level::Anywhere`].
    pub domain_levels: Vec<Level>,
    node: &'a Node,
}

impl NodeStatus<'_> {
    /// What each GPU is doing.
    pub fn usage(&self) -> GpuUsage {
        GpuUsage::of(&self.node.gpus, self.node.closure().is_none())
    }
}
