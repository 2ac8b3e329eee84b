//! A node as callers see it.

use std::sync::Arc;

use tightknit_topology::Topology;

use super::conditions::Level;
use super::health::Health;
use super::measurement::Measurement;
use super::names::{AllocationId, NodeName};
use super::node::Node;
use super::node_settings::NodeSettings;
use super::utilization::IdleGpus;
use crate::resources::{Amounts, GpuShare, GpuUsage};
use crate::{GpuSet, Solver};

impl Node {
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
            holders: self.holders.iter().map(|holder| (&holder.id, holder.booking.gpus)).collect(),
            idle: Vec::new(),
            domains,
            domain_levels,
            node: self,
        }
    }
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
    /// The allocations on the node, with the GPUs that they have all or a slice of.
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
    /// What measuring has found of the node.
    pub fn measurement(&self) -> Option<&Arc<Measurement>> {
        self.node.measured.record.as_ref()
    }

    /// How many faults `doctor` finds in the node's topology, with its measured pairs.
    pub fn doctor_faults(&self) -> usize {
        self.node.measured.doctor_faults(self.topology)
    }

    /// What each GPU is doing.
    pub fn usage(&self) -> GpuUsage {
        GpuUsage::of(&self.node.gpus, self.node.closure().is_none())
    }

    /// The cores and memory that jobs may book, as far as they are known.
    pub fn amounts(&self) -> Amounts {
        self.node.parts.total
    }

    /// The cores and memory that the node's allocations have booked.
    pub fn booked_amounts(&self) -> Amounts {
        self.node.parts.booked.amounts
    }

    /// Each GPU with fractions, and their sum.
    pub fn fractions(&self) -> impl Iterator<Item = (usize, GpuShare)> {
        self.node.parts.booked.fractions.iter().map(|&(gpu, booked)| (gpu.into(), booked))
    }

    /// The MIG instances, in the order of their GPUs.
    pub fn mig_instances(&self) -> impl Iterator<Item = InstanceStatus<'_>> {
        let Node { parts, holders, .. } = self.node;
        let faults = &self.health.mig.faults;
        parts.mig.iter().enumerate().map(move |(position, instance)| {
            let holder = holders.iter().find(|holder| holder.booking.instances.contains(position));
            let fault = faults.get(&instance.uuid).or(self.health.faults.get(&instance.gpu));
            InstanceStatus {
                gpu: instance.gpu,
                profile: &instance.profile,
                uuid: &instance.uuid,
                memory_mib: instance.memory_mib,
                holder: holder.map(|holder| &holder.id),
                fault: fault.map(String::as_str),
                is_busy: parts.instances.busy.contains(position),
                is_held_back: parts.instances.held_back.contains(position),
            }
        })
    }
}

/// A MIG instance as it stands.
#[derive(Debug, Clone, Copy)]
pub struct InstanceStatus<'a> {
    /// The index of the instance's GPU.
    pub gpu: usize,
    /// The instance's profile.
    pub profile: &'a str,
    /// The instance's UUID.
    pub uuid: &'a str,
    /// The instance's memory.
    pub memory_mib: u32,
    /// The allocation that has the instance.
    pub holder: Option<&'a AllocationId>,
    /// What is wrong with the instance, or with its GPU.
    pub fault: Option<&'a str>,
    /// Whether the instance has a process that belongs to no allocation.
    pub is_busy: bool,
    /// Whether the instance's allocation has ended, and no report has shown it idle since.
    pub is_held_back: bool,
}
