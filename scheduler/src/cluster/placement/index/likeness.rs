//! What makes nodes alike: the key of a group.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::layer::Horizon;
use crate::GpuSet;
use crate::cluster::model::{Closure, Launcher, Model, Node, NodeCapacity, Owner, SlowLinks};
use crate::resources::{Availability, Headroom, NodeGpus};

/// What the nodes of one group have in common. Keys sort by their fields, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::cluster::placement) struct GroupKey {
    pub shape: Shape,
    /// The most GPUs that any search could count on. It follows from the state, and is here so
    /// that a search can skip the groups that have too few.
    pub open_gpus: u8,
    pub state: StateId,
    pub parts: PartsState,
    /// The allocation that some free GPUs or parts of the node are reserved for.
    pub reserved_for: Option<u64>,
    /// What a node filter allows. It is unlimited outside a selection.
    pub capacity: NodeCapacity,
}

/// What a node's cores, memory and slices are doing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::cluster::placement) enum PartsState {
    /// Some are booked, or some MIG instance is not free.
    InUse,
    /// A pending allocation has a claim on some, so a node's headroom is only a bound.
    Claimed,
    /// The state of the GPUs tells all about the slices.
    Idle,
}

impl PartsState {
    fn of(node: &Node, horizon: Horizon) -> Self {
        let parts = &node.parts;
        match horizon {
            Horizon::Now if parts.has_claims(&node.gpus) => Self::Claimed,
            Horizon::Now if parts.are_in_use() => Self::InUse,
            Horizon::Lasting if !parts.instances.out_of_service().is_empty() => Self::InUse,
            Horizon::Now | Horizon::Lasting => Self::Idle,
        }
    }
}

/// A node's headroom if no hindrance applied; `None` if its group's key tells all about it.
pub(super) fn headroom_of(node: &Node, horizon: Horizon, state: PartsState) -> Option<Headroom> {
    if state == PartsState::Idle && node.parts.total.is_none() {
        return None;
    }
    let availability = match horizon {
        Horizon::Now => Availability::IncludingReserved,
        Horizon::Lasting => Availability::EmptyCluster,
    };
    Some(node.headroom_of(&node.parts.unhindered(&node.gpus, availability)))
}

/// A size in steps of about 6 %, or 0 if it is unknown. Alike machines report slightly different
/// amounts of memory.
pub(in crate::cluster::placement) fn step_of(size: u64) -> u16 {
    let Some(doublings) = size.checked_ilog2() else { return 0 };
    let sixteenths = (size << 4 >> doublings) as u16;
    16 * doublings as u16 + sixteenths
}

/// All of a node that decides whether a request may use it, but for its name and labels.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::cluster::placement) struct Shape {
    hardware: HardwareId,
    owner: Owner,
    /// The node's cores and its memory, each as a [`step_of`].
    size: [u16; 2],
    launcher: Launcher,
    closure: Option<Closure>,
    slow_links: SlowLinks,
}

impl GroupKey {
    pub(super) fn of(
        node: &Node,
        hardware: HardwareId,
        horizon: Horizon,
        state_ids: &mut StateIds,
    ) -> Self {
        let shape = Shape {
            hardware,
            owner: node.owner,
            size: [node.parts.total.millicpus, node.parts.total.host_memory_mib].map(step_of),
            launcher: node.launcher,
            closure: node.closure(),
            slow_links: node.measured.slow_links,
        };
        let (gpus, widest) = match horizon {
            Horizon::Now => (node.gpus.simplified(), Availability::IncludingReserved),
            Horizon::Lasting => (node.gpus.without_jobs(), Availability::EmptyCluster),
        };
        let parts = PartsState::of(node, horizon);
        let may_be_reserved = !gpus.reserved.is_empty() || parts == PartsState::Claimed;
        Self {
            shape,
            open_gpus: gpus.available(widest).len() as u8,
            state: state_ids.of(hardware, gpus),
            parts,
            reserved_for: node.reserved_for.filter(|_| may_be_reserved),
            capacity: NodeCapacity::UNLIMITED,
        }
    }
}

/// Stands for one [`Hardware`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct HardwareId(u64);

/// All that a question reads of a node's topology.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Hardware {
    /// Nodes with the same links and weights share their solver.
    solver_address: usize,
    models: Vec<(Model, GpuSet)>,
    memory_mib: Vec<Option<u32>>,
    /// The GPU and the profile of each MIG instance.
    mig: Vec<(usize, Arc<str>)>,
    near_nic: GpuSet,
    simulated: bool,
}

impl Hardware {
    fn of(node: &Node) -> Self {
        Self {
            solver_address: Arc::as_ptr(&node.solver).addr(),
            models: node.models.to_vec(),
            memory_mib: node.topology.gpus().map(|gpu| gpu.memory_mib).collect(),
            mig: node.parts.mig.iter().map(|each| (each.gpu, Arc::clone(&each.profile))).collect(),
            near_nic: node.near_nic,
            simulated: node.simulated,
        }
    }
}

/// The id of each hardware that some node has.
#[derive(Debug, Default)]
pub(super) struct HardwareIds {
    in_use: FxHashMap<Hardware, HardwareInUse>,
    last_id: u64,
}

#[derive(Debug)]
struct HardwareInUse {
    id: HardwareId,
    nodes: usize,
}

impl HardwareIds {
    pub fn add(&mut self, node: &Node) -> HardwareId {
        let in_use = self.in_use.entry(Hardware::of(node)).or_insert_with(|| {
            self.last_id += 1;
            HardwareInUse { id: HardwareId(self.last_id), nodes: 0 }
        });
        in_use.nodes += 1;
        in_use.id
    }

    pub fn remove(&mut self, node: &Node) {
        if let Entry::Occupied(mut in_use) = self.in_use.entry(Hardware::of(node)) {
            in_use.get_mut().nodes -= 1;
            if in_use.get().nodes == 0 {
                in_use.remove();
            }
        }
    }
}

/// Stands for one hardware with its GPUs in one state. No id is given out twice, so what is known
/// of one never becomes wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(in crate::cluster::placement) struct StateId(u64);

/// The ids of the states seen so far. This is a cache: a state that it has forgotten gets a new
/// id, and its nodes are then in two groups for a while.
#[derive(Debug, Default)]
pub(in crate::cluster::placement) struct StateIds {
    known: FxHashMap<(HardwareId, NodeGpus), StateId>,
    last_id: u64,
}

impl StateIds {
    fn of(&mut self, hardware: HardwareId, gpus: NodeGpus) -> StateId {
        *self.known.entry((hardware, gpus)).or_insert_with(|| {
            self.last_id += 1;
            StateId(self.last_id)
        })
    }

    pub fn bytes(&self) -> usize {
        self.known.capacity() * size_of::<((HardwareId, NodeGpus), StateId)>()
    }

    pub fn clear(&mut self) {
        self.known = FxHashMap::default();
    }
}
