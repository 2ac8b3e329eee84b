//! From a command to its events.

use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::{MAX_GPUS, Topology};

use super::state::{Node, uuids};
use super::{
    Allocation, AllocationId, Cluster, Command, Container, Demand, Event, Misfits, NodeName,
    Refusal, State,
};
use crate::{GpuSet, PlaceError, Placement, Policy, Solver};

pub(super) const MAX_NODES: usize = 200_000;
pub(super) const MAX_WAITING: usize = 100_000;
/// How many released allocations are remembered, for repeated requests.
const MAX_RELEASED: usize = 100_000;

impl Cluster {
    /// What a command leads to at time `now`. No events means that there was nothing to do.
    pub fn decide(&self, command: Command, now: Duration) -> Result<Vec<Event>, Refusal> {
        match command {
            Command::Register(name, topology) => self.register(name, topology, now),
            Command::Remove(node) => {
                match self.nodes.get(&node).ok_or(Refusal::UnknownNode)?.held.lowest() {
                    Some(gpu) => Err(Refusal::GpuInUse { node, gpu }),
                    None => Ok(vec![Event::NodeRemoved(node)]),
                }
            }
            Command::Allocate(id, demand) => self.allocate(id, demand, now),
            Command::Renew(id) => match self.allocation(&id).ok_or(Refusal::UnknownAllocation)? {
                allocation if allocation.state == State::Granted => {
                    Ok(Vec::from_iter(lease(allocation, now)))
                }
                allocation => Err(Refusal::NotGranted(id, allocation.state)),
            },
            Command::Release(id) => {
                Ok(self.release(self.allocation(&id).ok_or(Refusal::UnknownAllocation)?, now))
            }
            Command::Tick => {
                let due = self.leases.iter().take_while(|&&(end, _)| end <= now);
                let expire = |(_, id): &(_, _)| Allocation {
                    state: State::Expired,
                    ..self.indexed(id).clone()
                };
                Ok(due.map(expire).map(Event::Allocation).collect())
            }
            Command::Resume => {
                let granted =
                    self.live_from(0).filter(|allocation| allocation.state == State::Granted);
                Ok(granted.filter_map(|allocation| lease(allocation, now)).collect())
            }
        }
    }

    /// Why a demand does not fit now; `None` if it does.
    pub fn misfits(&self, demand: &Demand) -> Option<Misfits> {
        self.best_node(demand, Node::free).err()
    }

    fn register(
        &self,
        name: NodeName,
        topology: Arc<Topology>,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        let old = self.nodes.get(&name);
        match old {
            Some(old) if old.topology == topology => return Ok(Vec::new()),
            None if self.nodes.len() >= MAX_NODES => return Err(Refusal::TooManyNodes),
            _ => {}
        }
        for (_, uuid) in uuids(&topology) {
            if let Some(node) =
                self.uuids.get(&uuid.to_ascii_lowercase()).filter(|&node| *node != name)
            {
                return Err(Refusal::UuidTaken { uuid: uuid.into(), node: node.clone() });
            }
        }
        let held = old.map_or(GpuSet::EMPTY, |old| old.held);
        let stays =
            |&gpu: &usize| match (old.and_then(|old| old.topology.gpu(gpu)), topology.gpu(gpu)) {
                (Some(before), Some(after)) => before.uuid.is_none() || before.uuid == after.uuid,
                _ => false,
            };
        if let Some(gpu) = held.iter().find(|gpu| !stays(gpu)) {
            return Err(Refusal::GpuInUse { node: name, gpu });
        }
        let mut events = vec![Event::Node(name.clone(), Arc::clone(&topology))];
        if !self.waiting.is_empty() {
            let solver = Arc::new(Solver::new(&self.weighed(&topology)));
            self.serve_waiting(&name, Node { topology, solver, held }, now, &mut events);
        }
        Ok(events)
    }

    fn allocate(
        &self,
        id: AllocationId,
        demand: Demand,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        if !(1..=MAX_GPUS).contains(&demand.gpus) {
            return Err(Refusal::BadGpuCount(demand.gpus));
        } else if demand.ttl_seconds == Some(0) {
            return Err(Refusal::ZeroTtl);
        } else if demand.node.as_ref().is_some_and(|node| !self.has_node(node)) {
            return Err(Refusal::UnknownNode);
        } else if self.allocation(&id).is_some() {
            return Err(Refusal::IdTaken(id));
        }
        let best = self.best_node(&demand, Node::free);
        let queued = Allocation {
            id,
            sequence: self.last_sequence + 1,
            demand,
            state: State::Queued,
            containers: Vec::new(),
            release_sequence: None,
        };
        match best {
            Ok((name, placement)) => {
                Ok(grant(queued, name, &self.nodes[name], placement, now).collect())
            }
            Err(misfits) if !queued.demand.wait => Err(Refusal::NoFit(misfits)),
            Err(_) if self.waiting.len() >= MAX_WAITING => Err(Refusal::TooManyWaiting),
            Err(_) => {
                self.best_node(&queued.demand, |node| node.solver.gpus())
                    .map_err(Refusal::NeverFits)?;
                Ok(vec![Event::Allocation(queued)])
            }
        }
    }

    /// The node with the best set, real before simulated; among equals the fullest, which keeps whole nodes free.
    fn best_node(
        &self,
        demand: &Demand,
        free: impl Fn(&Node) -> GpuSet,
    ) -> Result<(&NodeName, Placement), Misfits> {
        let mut misfits = Misfits::new(demand.gpus);
        let offers =
            self.nodes.iter().filter(|(name, _)| demand.admits(name)).filter_map(|(name, node)| {
                let free = free(node);
                match node.solver.place(&demand.among(free)) {
                    Ok(placement) => {
                        return Some((name, placement, node.topology.is_simulated(), free.len()));
                    }
                    Err(PlaceError::NoFit(reason)) => misfits.count(reason),
                    Err(PlaceError::BadRequest(_)) => {}
                }
                None
            });
        let best = offers.min_by_key(|&(_, placement, simulated, free)| match demand.policy {
            Policy::Pack => (simulated, placement.cost, free),
            Policy::Spread => (simulated, u64::MAX - placement.cost, free),
        });
        best.map(|(name, placement, ..)| (name, placement)).ok_or(misfits)
    }

    fn release(&self, allocation: &Allocation, now: Duration) -> Vec<Event> {
        if allocation.state == State::Released {
            return Vec::new();
        }
        let release_sequence = Some(self.released.last_key_value().map_or(1, |(last, _)| last + 1));
        let mut events = vec![Event::Allocation(Allocation {
            state: State::Released,
            release_sequence,
            ..allocation.clone()
        })];
        // The newest allocation stays, so that recovery finds the last sequence number.
        let mut oldest =
            self.released.values().filter(|id| self.indexed(id).sequence != self.last_sequence);
        if self.released.len() >= MAX_RELEASED {
            events.extend(oldest.next().cloned().map(Event::Forgotten));
        }
        for container in allocation.held() {
            let mut node = self.nodes[&container.node].clone();
            node.held -= container.gpus;
            self.serve_waiting(&container.node, node, now, &mut events);
        }
        events
    }

    /// Offers a node that has just gained room to the waiting allocations, in their order.
    /// They fit nowhere before, so no other node needs a look.
    fn serve_waiting(
        &self,
        name: &NodeName,
        mut node: Node,
        now: Duration,
        events: &mut Vec<Event>,
    ) {
        for allocation in self
            .waiting
            .values()
            .map(|id| self.indexed(id))
            .filter(|waiting| waiting.demand.admits(name))
        {
            if node.free().is_empty() {
                break;
            }
            if let Ok(placement) = node.solver.place(&allocation.demand.among(node.free())) {
                events.extend(grant(allocation.clone(), name, &node, placement, now));
                node.held |= placement.gpus;
            }
        }
    }
}

fn grant(
    queued: Allocation,
    name: &NodeName,
    node: &Node,
    placement: Placement,
    now: Duration,
) -> impl Iterator<Item = Event> + use<> {
    let Placement { gpus, cost, optimal, lower_bound, .. } = placement;
    let container = Container {
        node: name.clone(),
        gpus,
        uuids: gpus.iter().map(|gpu| node.topology.gpu(gpu)?.uuid.clone()).collect(),
        simulated: node.topology.is_simulated(),
        cost,
        optimal,
        lower_bound,
        ring: Some(node.solver.ring(gpus)).filter(|ring| !ring.is_sorted()).unwrap_or_default(),
    };
    let granted = Allocation { state: State::Granted, containers: vec![container], ..queued };
    let lease = lease(&granted, now);
    std::iter::once(Event::Allocation(granted)).chain(lease)
}

fn lease(allocation: &Allocation, now: Duration) -> Option<Event> {
    let ttl = Duration::from_secs(allocation.demand.ttl_seconds?.into());
    Some(Event::Lease(allocation.id.clone(), now.saturating_add(ttl)))
}
