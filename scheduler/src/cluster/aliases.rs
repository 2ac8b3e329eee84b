//! TEMPORARY-ALIAS: old and new names side by side, until the callers have switched.
#![allow(missing_docs, non_snake_case, unused_imports)]

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::Topology;

pub(crate) use super::names::{counted, listed};
pub(crate) use super::node::Node;
pub(crate) use super::placing::{
    Basis as Availability, Chooser, Inventory, Need as NodeQuery, NodeId,
};
use super::*;
pub use super::{
    AllocationSpec as Demand, ExternalGang as Pods, NodeAdmission as Admission,
    NodeCapacity as Room, NodeFilter as Rooms, PlacementInfo as Grounds,
};
use crate::GpuSet;
use crate::resources::{GpuUsage, NodeGpus};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Cost {
    pub value: u64,
    pub optimal: bool,
    pub lower_bound: u64,
}

impl Command {
    pub fn Enlist(name: NodeName, topology: Arc<Topology>) -> Self {
        Self::RegisterByAgent(name, topology)
    }

    pub fn SetRooms(id: AllocationId, filter: Arc<NodeFilter>) -> Self {
        Self::SetNodeFilter(id, filter)
    }
}

impl Cluster {
    pub fn account_of(&self, allocation: &Allocation) -> Option<PlacementExplanation> {
        self.explain_placement(allocation)
    }

    pub fn wait_of(&self, allocation: &Allocation, now: Duration) -> Option<WaitExplanation> {
        self.explain_wait(allocation, now)
    }

    pub fn ending_of(&self, allocation: &Allocation, now: Duration) -> Option<String> {
        self.explain_ending(allocation, now)
    }

    pub fn faults_of(&self, allocation: &Allocation) -> Vec<String> {
        self.explain_faults(allocation)
    }
}

impl Allocation {
    pub fn spec(&self) -> &AllocationSpec {
        &self.demand
    }

    pub fn placement(&self) -> Option<&PlacementInfo> {
        self.grounds.as_deref()
    }

    pub fn cost(&self) -> Option<Cost> {
        self.placement().map(PlacementInfo::cost).or(self.containers.first().map(Container::cost))
    }
}

impl PlacementInfo {
    pub fn cost(&self) -> Cost {
        Cost { value: self.cost, optimal: self.optimal, lower_bound: self.lower_bound }
    }
}

impl Container {
    pub fn cost(&self) -> Cost {
        Cost { value: self.cost, optimal: self.optimal, lower_bound: self.lower_bound }
    }
}

impl Health {
    pub fn release_epoch(&self) -> u64 {
        self.endings
    }
}

impl ExternalGang {
    pub fn new(members: Vec<Member>, rooms: Arc<NodeFilter>) -> Self {
        Self { members: members.into_iter().map(Into::into).collect(), rooms }
    }
}

impl AllocationSpec {
    pub fn set_external_gang(&mut self, gang: ExternalGang) {
        self.pods = Some(Box::new(gang));
    }

    pub fn members(&self) -> Vec<Member> {
        self.pods.iter().flat_map(|gang| &gang.members).cloned().map(Into::into).collect()
    }
}

impl NodeQuery {
    #[allow(dead_code)]
    pub fn available_gpus(&self, node: &Node, availability: Availability) -> GpuSet {
        self.choice(node, availability)
    }
}

impl NodeStatus<'_> {
    pub fn usage(&self) -> GpuUsage {
        let health = self.health;
        let gpus = NodeGpus {
            allocated: self.holders.iter().fold(GpuSet::EMPTY, |all, &(_, gpus)| all | gpus),
            with_tenant: health.occupied(),
            held_back: health.held_back_gpus(),
            busy: health.busy,
            faulty: GpuSet::from_indices(health.faults.keys().copied()).unwrap_or_default(),
            ..NodeGpus::new(self.solver.gpus(), self.solver.usable_gpus())
        };
        let is_open = self.settings.admission == NodeAdmission::Open;
        GpuUsage::of(&gpus, is_open && !health.silent && !health.unconfirmed)
    }
}
