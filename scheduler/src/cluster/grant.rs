//! From a place for a waiting allocation to the events of its grant.

use std::sync::Arc;
use std::time::Duration;

use super::allocation::millis;
use super::node::Node;
use super::placing::{Ask, Basis, Found};
use super::serving::{Job, Wish};
use super::{Allocation, Cluster, Container, Event, PlacementInfo, State};
use crate::GpuSet;
use crate::solver::Packing;

impl Cluster {
    /// What will do for a waiting allocation now.
    pub(super) fn ask_of(&self, allocation: &Allocation) -> Ask {
        let holds_out = self.line.holds_out(allocation, &Job::of(allocation, &self.shares));
        Wish::of(allocation, holds_out).ask(&self.inventory)
    }

    /// `None` if it does not fit.
    pub(super) fn grant(
        &self,
        queued: &Allocation,
        basis: Basis,
        now: Duration,
    ) -> Option<Vec<Event>> {
        let (inventory, prefers) = (&self.inventory, queued.demand.prefers.as_deref());
        let (ask, unmet) = inventory.with_preferences(self.ask_of(queued), prefers, basis);
        let found = match &self.chooser {
            Some(chooser) => inventory.find_by(&**chooser, &ask, basis),
            None => inventory.find(&ask, basis),
        }?;
        let mut containers = Vec::with_capacity(ask.containers);
        for share in &found.shares {
            let node = &inventory[share.node];
            match share.load.containers {
                1 => containers.push(container(node, share.packing.gpus, &share.packing)),
                _ => containers.extend(
                    node.solver
                        .containers(&share.load)
                        .into_iter()
                        .map(|gpus| container(node, gpus, &share.packing)),
                ),
            }
        }
        let ideal = inventory
            .ideal(&inventory.with_preferences(Ask::of(&queued.demand), prefers, Basis::Empty).0)?;
        let choice = (ask.containers == 1).then(|| found.shares[0].load.each.free);
        let Found { cost, optimal, lower_bound, level, place, runner_up, .. } = found;
        let (ideal_cost, ideal_level) = (ideal.cost, ideal.level);
        let grounds = PlacementInfo {
            cost,
            optimal,
            lower_bound,
            level,
            place,
            ideal_cost,
            ideal_level,
            runner_up,
            choice,
            unmet,
        };
        let mut granted = Allocation {
            state: State::Granted,
            containers,
            granted_ms: Some(millis(now)),
            grounds: Some(Arc::new(grounds)),
            ..queued.clone()
        };
        granted.demand.drop_rooms();
        let lease = lease(&granted, now);
        Some(std::iter::once(Event::Allocation(granted)).chain(lease).collect())
    }
}

fn container(node: &Node, gpus: GpuSet, all_on_node: &Packing) -> Container {
    let Packing { cost, optimal, lower_bound, .. } = *all_on_node;
    match gpus == all_on_node.gpus {
        true => Container { optimal, lower_bound, ..container_at(node, gpus, cost) },
        false => Container { optimal, ..container_at(node, gpus, node.solver.cost(gpus)) },
    }
}

pub(super) fn container_at(node: &Node, gpus: GpuSet, cost: u64) -> Container {
    Container {
        node: node.name.clone(),
        gpus,
        uuids: gpus.iter().map(|gpu| node.topology.gpu(gpu)?.uuid.clone()).collect(),
        simulated: node.simulated,
        cost,
        optimal: false,
        lower_bound: cost,
        ring: Some(node.solver.ring(gpus)).filter(|ring| !ring.is_sorted()).unwrap_or_default(),
    }
}

pub(super) fn lease(allocation: &Allocation, now: Duration) -> Option<Event> {
    let ttl = Duration::from_secs(allocation.demand.ttl_seconds?.into());
    Some(Event::Lease(allocation.id.clone(), now.saturating_add(ttl)))
}
