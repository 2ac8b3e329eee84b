//! What a grant consists of, and how it compared with the alternatives.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::conditions::Level;
use super::measurement::SlowNodes;
use super::names::NodeName;
use crate::GpuSet;
use crate::resources::GpuShare;
use crate::solver::JointPlacement;

/// The cost of some GPUs, and how near to the best it is known to be.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// The sum of the weights of all pairs of the GPUs.
    #[serde(rename = "cost")]
    pub value: u64,
    /// Whether no better choice was possible, and that is proven.
    pub optimal: bool,
    /// The best choice costs at least this.
    pub lower_bound: u64,
}

impl Cost {
    /// The cost of GPUs whose links do not count.
    pub(in crate::cluster) const NONE: Self = Self { value: 0, optimal: true, lower_bound: 0 };
    /// The cost of a solver's answer.
    pub(in crate::cluster) fn of(answer: &JointPlacement) -> Self {
        Self { value: answer.cost, optimal: answer.optimal, lower_bound: answer.lower_bound }
    }
}

/// The GPUs of one container, as they were when granted.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    /// The container's node.
    pub node: NodeName,
    /// The indices of the GPUs.
    pub gpus: GpuSet,
    /// The UUIDs of the GPUs in the same order, if all are known.
    pub uuids: Option<Vec<String>>,
    /// Whether the node's GPUs are simulated.
    pub simulated: bool,
    /// The cost of the GPUs. Where an allocation has several containers on the node, `optimal`
    /// speaks of all their GPUs together, and `lower_bound` is the container's own cost.
    #[serde(flatten)]
    pub cost: Cost,
    /// The GPUs in the order of their ranks; empty if that is the order of their indices.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ring: Vec<usize>,
    /// The NICs of the GPUs, if the allocation spans nodes and the node's NICs are known.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nics: Vec<String>,
    /// The part of its one GPU that the container has; `None` for whole GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slice: Option<Box<BookedSlice>>,
}

/// The part of a GPU that a container has.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct BookedSlice {
    /// The slice's share of the GPU.
    pub share: GpuShare,
    /// The slice's memory, if that of the GPU is known.
    pub memory_mib: Option<u32>,
    /// The UUID of the MIG instance; `None` for a fraction.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mig_uuid: Option<Arc<str>>,
}

/// The GPUs of some containers, by node. The containers of one node must come together, as they
/// do in an allocation.
pub(crate) fn gpus_by_node(containers: &[Container]) -> impl Iterator<Item = (&NodeName, GpuSet)> {
    containers.chunk_by(|a, b| a.node == b.node).map(|on_one_node| {
        let gpus = on_one_node.iter().fold(GpuSet::EMPTY, |all, container| all | container.gpus);
        (&on_one_node[0].node, gpus)
    })
}

/// How a grant compared with the alternatives when it was made.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlacementInfo {
    /// The cost of all GPUs, with the pairs between containers, against the best at this level.
    #[serde(flatten)]
    pub cost: Cost,
    /// What holds the grant.
    pub level: Level,
    /// The name of that node or domain; `None` for the whole cluster.
    pub place: Option<Arc<str>>,
    /// What the grant would cost in an empty cluster.
    pub ideal_cost: u64,
    /// What would hold the grant in an empty cluster.
    pub ideal_level: Level,
    /// What limits a grant whose nodes talk over the network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bottleneck: Option<Bottleneck>,
    /// How many NICs the bottleneck would reach in an empty cluster, if there would be one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ideal_nics: Option<usize>,
    /// The next best node or domain at the grant's level.
    pub runner_up: Option<RunnerUp>,
    /// For a grant of one container: the GPUs of its node that it could choose from.
    #[serde(rename = "choice")]
    pub chosen_from: Option<GpuSet>,
    /// The fields of the spec's `prefers` that could not be had.
    pub unmet: Vec<String>,
    /// Set if the best placement would have used a link that was measured slow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slow_nodes: Option<SlowNodes>,
}

/// The node of a grant that reaches the fewest NICs, and so sets the pace of its collectives.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bottleneck {
    /// The node's name.
    pub node: NodeName,
    /// How many NICs the grant's GPUs reach there.
    pub nics: usize,
    /// Whether the node's NICs are unknown, so that one for each GPU is counted.
    pub is_assumed: bool,
}

/// A placement that was not chosen.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunnerUp {
    /// The placement's node or domain; `None` for the whole cluster.
    pub place: Option<Arc<str>>,
    /// The placement's cost.
    pub cost: u64,
    /// What decided against the placement.
    pub lost_on: LostOn,
}

/// Why one placement loses to another, in the order in which the criteria are tried.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LostOn {
    /// Its GPUs are simulated.
    Simulated,
    /// It takes more nodes.
    Nodes,
    /// Its worst node reaches fewer NICs.
    Nics,
    /// Its cost suits the policy less.
    Cost,
    /// It would leave less room in one piece for later jobs.
    #[serde(rename = "room")]
    Fragmentation,
    /// It is as good, and comes later.
    Order,
}
