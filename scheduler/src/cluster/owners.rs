//! Nodes whose GPUs a kubelet or a NodeManager hands out. There the ledger follows the owner.
//!
//! What the owner has handed out are the node's *tenants*. An allocation for pods only keeps seats
//! on such a node: the kubelet chooses the GPUs, and the seats then move to where the pods really are.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::grant::container_at;
use super::node::Node;
use super::{Allocation, AllocationId, Cluster, Event, Health, NodeName, Refusal, State};
use crate::{GpuSet, Request};

/// A namespace, a slash and a pod's name.
const MAX_TENANT_NAME_BYTES: usize = 63 + 1 + 253;

/// Who hands out a node's GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Owner {
    /// The scheduler itself.
    #[default]
    Service,
    /// Its kubelet.
    Kubelet,
    /// Its YARN NodeManager.
    NodeManager,
}

impl Owner {
    pub(super) fn is_service(&self) -> bool {
        *self == Self::Service
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Service => "the service",
            Self::Kubelet => "its kubelet",
            Self::NodeManager => "its NodeManager",
        })
    }
}

/// A pod or YARN container that a node's owner has given GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenant {
    /// Its GPUs.
    pub gpus: GpuSet,
    /// When it was first reported with them, in milliseconds.
    pub since_ms: u64,
}

/// The pods that a demand is for. It lands only on nodes that their kubelet owns.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExternalGang {
    /// For each container, its pod's name as a tenant, and its UID.
    pub members: Vec<(String, String)>,
    /// While it waits: the nodes that its pods' selectors and tolerations allow.
    pub rooms: Arc<NodeFilter>,
}

/// The tenant that one container of an [`ExternalGang`] is for.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(from = "(String, String)", into = "(String, String)")]
pub struct Member {
    /// The name under which the node's owner reports it.
    pub name: String,
    /// Tells it from an earlier tenant of the same name.
    pub uid: String,
}

impl From<(String, String)> for Member {
    fn from((name, uid): (String, String)) -> Self {
        Self { name, uid }
    }
}

impl From<Member> for (String, String) {
    fn from(member: Member) -> Self {
        (member.name, member.uid)
    }
}

/// By node.
pub type NodeFilter = BTreeMap<NodeName, NodeCapacity>;

/// How many pods of a gang a node holds by all that they request but GPUs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeCapacity {
    pub(super) now: u16,
    pub(super) ever: u16,
}

impl NodeCapacity {
    pub(super) const ANY: Self = Self::new(u16::MAX, u16::MAX);

    /// It holds this many `now`, and `ever` once the pods that have GPUs there have left.
    pub const fn new(now: u16, ever: u16) -> Self {
        Self { now, ever: if ever > now { ever } else { now } }
    }
}

pub(super) fn check_tenant_name(name: &str) -> Result<(), Refusal> {
    if (1..=MAX_TENANT_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control) {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "a pod's or container's name must be one line of 1 to {MAX_TENANT_NAME_BYTES} bytes"
    )))
}

impl Health {
    pub(super) fn occupied(&self) -> GpuSet {
        self.tenants.values().fold(GpuSet::EMPTY, |all, tenant| all | tenant.gpus)
    }
}

/// One container of an allocation for pods, while its GPUs are being found.
struct Seat<'a> {
    allocation: &'a Allocation,
    index: usize,
    gpus: GpuSet,
}

impl Cluster {
    /// A node changes hands only when its old owner is gone and has left nothing on it.
    pub(super) fn check_handover(node: &Node, to: Owner) -> Result<(), Refusal> {
        let Health { owner, agent, silent, tenants, .. } = &*node.health;
        let obstacle = if *owner == to {
            return Ok(());
        } else if agent.is_some() && !silent {
            "stop what reports for it, and it changes hands 30 s later"
        } else if !node.holders.is_empty() {
            "release the allocations on it first"
        } else if !tenants.is_empty() {
            "it was last seen with GPUs in use; once they are idle, run `tightknit nodes confirm --forget-agent`"
        } else {
            return Ok(());
        };
        Err(Refusal::OtherOwner { node: node.name.clone(), owner: *owner, obstacle })
    }

    pub(super) fn set_rooms(
        &self,
        id: &AllocationId,
        rooms: Arc<NodeFilter>,
    ) -> Result<Vec<Event>, Refusal> {
        let mut allocation = self.allocation(id).ok_or(Refusal::UnknownAllocation)?.clone();
        let pods = allocation.demand.pods.as_mut();
        let pods =
            pods.ok_or_else(|| Refusal::Invalid(format!("allocation {id} is not for pods")))?;
        let is_news = allocation.state == State::Queued && pods.rooms != rooms;
        pods.rooms = rooms;
        Ok(Vec::from_iter(is_news.then_some(Event::Allocation(allocation))))
    }

    /// Moves the seats of pods that have started to their GPUs, and the others out of the tenants' way.
    pub(super) fn reseat(&self, node: &Node, health: &Health) -> Vec<Event> {
        let mut seats = Vec::new();
        let mut unseated = node.solver.gpus();
        for allocation in node.holders.iter().map(|holder| &*self.allocations[&holder.id]) {
            let members = allocation.demand.pods.iter().flat_map(|pods| &pods.members);
            for (index, (container, (name, _))) in
                allocation.containers.iter().zip(members).enumerate()
            {
                if container.node == node.name {
                    let real =
                        health.tenants.get(name).map(|tenant| tenant.gpus).unwrap_or_default();
                    let gpus = lowest(real & unseated, allocation.demand.gpus);
                    unseated -= gpus;
                    seats.push(Seat { allocation, index, gpus });
                }
            }
        }
        let occupied = health.occupied();
        for seat in seats.iter_mut().filter(|seat| seat.gpus.is_empty()) {
            let old = seat.allocation.containers[seat.index].gpus;
            if (old - (unseated - occupied)).is_empty() {
                (seat.gpus, unseated) = (old, unseated - old);
            }
        }
        for seat in seats.iter_mut().filter(|seat| seat.gpus.len() < seat.allocation.demand.gpus) {
            let (count, free) =
                (seat.allocation.demand.gpus, unseated - occupied - health.out_of_pool());
            let request = Request { include: seat.gpus, ..Request::new(count, free | seat.gpus) };
            // Other pods have taken its room, so its gang will miss its deadline. Until then any seat will do.
            let any = |own: GpuSet, from: GpuSet| own | lowest(from - own, count - own.len());
            seat.gpus = (node.solver.place(&request))
                .map_or_else(|_| any(any(seat.gpus, free), unseated), |placement| placement.gpus);
            unseated -= seat.gpus;
        }
        seats
            .chunk_by(|a, b| a.allocation.id == b.allocation.id)
            .filter_map(|own| moved(node, own))
            .collect()
    }
}

fn lowest(gpus: GpuSet, count: usize) -> GpuSet {
    gpus.iter().take(count).fold(GpuSet::EMPTY, GpuSet::with)
}

/// The allocation of these seats, if they differ from its containers.
fn moved(node: &Node, seats: &[Seat]) -> Option<Event> {
    let old = |seat: &Seat| seat.allocation.containers[seat.index].gpus;
    seats.iter().find(|seat| seat.gpus != old(seat))?;
    let cost = |of: &dyn Fn(&Seat) -> GpuSet| {
        node.solver.cost(seats.iter().fold(GpuSet::EMPTY, |all, seat| all | of(seat)))
    };
    let (before, after) = (cost(&old), cost(&|seat| seat.gpus));
    let mut allocation = seats[0].allocation.clone();
    for seat in seats {
        let container = &mut allocation.containers[seat.index];
        let optimal = container.optimal && after <= before;
        *container = container_at(node, seat.gpus, node.solver.cost(seat.gpus));
        container.optimal = optimal;
    }
    if let Some(grounds) = allocation.grounds.as_mut().map(Arc::make_mut) {
        grounds.cost = grounds.cost.saturating_sub(before) + after;
        grounds.lower_bound = grounds.lower_bound.min(grounds.cost);
        grounds.optimal = grounds.cost == grounds.lower_bound;
    }
    Some(Event::Allocation(allocation))
}
