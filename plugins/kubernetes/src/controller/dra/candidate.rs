//! What one node can offer a pod with a claim.

use std::fmt;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use tightknit_client::NodeState;
use tightknit_scheduler::shared::{Forecast, Fragmentation};
use tightknit_scheduler::{GpuSet, Request, Require, Solver};

use crate::controller::cache::dra::NodeDevices;
use crate::controller::cache::{KubeNode, ServiceNode};

/// A node with NVIDIA's driver.
pub struct Candidate {
    pub kube: Arc<KubeNode>,
    /// `None` if the node's links are unknown.
    pub service: Option<Arc<ServiceNode>>,
    /// Whether the driver has only just published the node, so that our pod there may yet report.
    pub is_new: bool,
    pub devices: Arc<NodeDevices>,
    /// The GPUs that are allocated, faulty, or pinned by a copy.
    pub taken: GpuSet,
    /// The GPUs that are booked for pods that have a grant and no copy yet.
    pub booked: GpuSet,
    /// The GPUs of all allocations, as the service last showed the node.
    pub granted: GpuSet,
}

/// Why a pod does not fit on a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unfit {
    TooFewFree,
    TooFewMatching,
    NoLinkedSet,
    NoRoom,
    Cordoned,
    Refused,
    UnknownLinks,
}

impl fmt::Display for Unfit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::TooFewFree => "with too few free GPUs",
            Self::TooFewMatching => "with too few GPUs that match the claim's selectors",
            Self::NoLinkedSet => "with no free set that meets tightknit/require",
            Self::NoRoom => "ruled out by the pod's requests, ports, node selector or tolerations",
            Self::Cordoned => "cordoned in `tightknit nodes`",
            Self::Refused => "refused by kube-scheduler",
            Self::UnknownLinks => "with unknown links",
        })
    }
}

/// Orders nodes, best first. Among those with known links it is the extender's order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    has_unknown_links: bool,
    is_simulated: bool,
    cost: u64,
    fragmentation: Fragmentation,
}

/// Finds the set that each node would give one pod without a grant.
pub struct SetChooser {
    pub count: usize,
    pub require: Option<Require>,
    /// The sets found so far. Nodes with the same solver and the same free GPUs share one.
    pub known: FxHashMap<(*const Solver, GpuSet), Option<Forecast>>,
}

impl SetChooser {
    /// `matching` are the node's GPUs that the claim's selectors match.
    pub fn offer_of(
        &mut self,
        node: &Candidate,
        matching: GpuSet,
    ) -> Result<(Rank, GpuSet), Unfit> {
        if matching.len() < self.count {
            return Err(Unfit::TooFewMatching);
        }
        let free = matching - node.taken - node.booked - node.granted;
        if free.len() < self.count {
            return Err(Unfit::TooFewFree);
        }
        let Some(ServiceNode { view, solver }) = node.service.as_deref() else {
            if self.require.is_some() || node.is_new {
                return Err(Unfit::UnknownLinks);
            }
            let first = GpuSet::from_indices(free.iter().take(self.count)).unwrap_or_default();
            return Ok((Rank { has_unknown_links: true, ..Rank::default() }, first));
        };
        if view.state != NodeState::Open {
            return Err(Unfit::Cordoned);
        }
        let solve = || best_set(solver, self.count, free, self.require);
        let set = self.known.entry((Arc::as_ptr(solver), free)).or_insert_with(solve);
        let Forecast { gpus, cost, fragmentation } = set.ok_or(Unfit::NoLinkedSet)?;
        let is_simulated = view.simulated;
        Ok((Rank { has_unknown_links: false, is_simulated, cost, fragmentation }, gpus))
    }
}

/// The cheapest set that meets `require`. Unlike a device plugin, we can steer by the requirement.
pub fn best_set(
    solver: &Solver,
    count: usize,
    free: GpuSet,
    require: Option<Require>,
) -> Option<Forecast> {
    let mut set = solver.forecast(&[count], free, None).ok()?;
    if require.is_some() {
        let mut request = Request::new(count, free & solver.gpus());
        request.require = require;
        let placement = solver.place(&request).ok()?;
        set.gpus = placement.gpus;
        set.cost = placement.cost;
    }
    Some(set)
}
