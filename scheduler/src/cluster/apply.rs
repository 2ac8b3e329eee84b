//! How an event changes the state.

use std::sync::Arc;
use std::time::Duration;

use super::node::{Holder, Node};
use super::placing::Inventory;
use super::queues::Shares;
use super::serving::{Job, Line};
use super::{
    Allocation, AllocationId, Cluster, Container, Event, Health, NodeName, Plan, Queues, State,
};
use crate::GpuSet;

impl Cluster {
    /// Changes the state by one event.
    pub fn apply(&mut self, event: Event) {
        self.claims.pass.is_needed |=
            !matches!(event, Event::Plan(_) | Event::Lease(..) | Event::Heartbeat(..));
        match event {
            Event::Node(name, topology) => {
                self.drop_claims_on_node(&name);
                self.inventory.register(name, topology);
                self.shares.resize(self.inventory.usable_gpus());
            }
            Event::NodeSettings(name, settings) => {
                self.drop_claims_on_node(&name);
                self.inventory
                    .id(&name)
                    .inspect(|&id| self.inventory.configure(id, |node| node.settings = settings));
            }
            Event::Health(name, health) => self.set_health(&name, health),
            Event::Heartbeat(name, deadline) => self.timers.set_agent(&name, Some(deadline)),
            Event::NodeRemoved(name) => {
                self.timers.set_agent(&name, None);
                self.drop_claims_on_node(&name);
                self.inventory.remove(&name);
                self.shares.resize(self.inventory.usable_gpus());
            }
            Event::Domains(domains) => {
                self.drop_claims_on(None);
                self.inventory.set_domains(domains);
            }
            Event::Queues(queues) => self.set_queues(queues),
            Event::Allocation(allocation) => {
                let concerns_notices = allocation.notice.is_some() || self.claims.has_victims();
                let (sequence, mut slot) = (allocation.sequence, self.take_out(&allocation.id));
                match &mut slot {
                    Some(old) => **old = allocation,
                    None => slot = Some(Box::new(allocation)),
                }
                slot.into_iter().for_each(|allocation| self.put_in(allocation));
                if concerns_notices {
                    self.review_notice(sequence);
                }
            }
            Event::Lease(id, end) => {
                self.allocations
                    .get(&id)
                    .inspect(|allocation| self.timers.set_lease(allocation.sequence, Some(end)));
            }
            Event::Forgotten(id) => drop(self.take_out(&id)),
            Event::Plan(Plan(step)) => self.take_step(step),
        }
    }

    fn drop_claims_on_node(&mut self, name: &NodeName) {
        self.inventory.id(name).inspect(|&id| self.drop_claims_on(Some(id)));
    }

    fn set_health(&mut self, name: &NodeName, health: Health) {
        let Some(id) = self.inventory.id(name) else { return };
        if health.silent || health.agent.is_none() {
            self.timers.set_agent(name, None);
        }
        let offers = |health: &Health| {
            (
                health.owner,
                health.agent.as_ref().is_some_and(|agent| agent.launch_address.is_some()),
            )
        };
        let pool = |health: &Health| (health.out_of_pool(), health.silent, health.unconfirmed);
        let old = &self.inventory[id].health;
        // Holding back comes with every release, so it must leave the plans and the indexes alone.
        let change = match (offers(old) == offers(&health), pool(old) == pool(&health)) {
            (true, true) => {
                self.inventory.change(id, |node| node.set_health(health));
                return self.refresh_reservation(id);
            }
            (true, false) => Inventory::review,
            (false, _) => Inventory::configure,
        };
        self.drop_claims_on(Some(id));
        let shared = self.inventory.usable_gpus();
        change(&mut self.inventory, id, |node: &mut Node| node.set_health(health));
        if self.inventory.usable_gpus() != shared {
            self.shares.resize(self.inventory.usable_gpus());
        }
    }

    fn set_queues(&mut self, queues: Arc<Queues>) {
        self.drop_claims_on(None);
        let (mut shares, mut line) =
            (Shares::new(queues, self.inventory.usable_gpus()), Line::default());
        for allocation in self.live_from(0) {
            shares.count(allocation, 1);
            if allocation.state == State::Queued {
                let holds_out = self.line.holds_out(allocation, &Job::of(allocation, &self.shares));
                line.join(allocation, &Job::of(allocation, &shares), holds_out);
            }
        }
        (self.shares, self.line) = (shares, line);
    }

    fn put_in(&mut self, allocation: Box<Allocation>) {
        let id = allocation.id.clone();
        let due = allocation.notice.as_ref().map(|notice| Duration::from_millis(notice.due_ms));
        let end = allocation.run_end().into_iter().chain(due).min();
        let is_silent = allocation.state == State::Expired && end.is_none();
        for (name, gpus) in by_node(allocation.held()) {
            let Some(node) = self.inventory.id(name) else { continue };
            self.inventory.change(node, |node| {
                node.held |= gpus;
                node.holders.push(Holder { id: id.clone(), gpus, end, is_silent });
            });
            self.refresh_reservation(node);
        }
        match allocation.release_sequence {
            Some(order) => self.released.insert(order, id.clone()),
            None => self.live.insert(allocation.sequence, id.clone()),
        };
        if allocation.state == State::Queued {
            self.line.join(
                &allocation,
                &Job::of(&allocation, &self.shares),
                allocation.hold_out_end().is_some(),
            );
        }
        self.shares.count(&allocation, 1);
        self.timers.start(&allocation);
        self.last_sequence = self.last_sequence.max(allocation.sequence);
        self.allocations.insert(id, allocation);
    }

    fn take_out(&mut self, id: &AllocationId) -> Option<Box<Allocation>> {
        if let Allocation { state: State::Queued, sequence, .. } = **self.allocations.get(id)? {
            self.drop_claims_of(sequence);
        }
        let allocation = self.allocations.remove(id)?;
        for (name, _) in by_node(allocation.held()) {
            let Some(node) = self.inventory.id(name) else { continue };
            self.inventory.change(node, |node| {
                node.holders.retain(|holder| holder.id != *id);
                // Two allocations that swap seats overlap between their two events.
                node.held =
                    node.holders.iter().fold(GpuSet::EMPTY, |all, holder| all | holder.gpus);
            });
            self.refresh_reservation(node);
        }
        match allocation.release_sequence {
            Some(order) => self.released.remove(&order),
            None => self.live.remove(&allocation.sequence),
        };
        if allocation.state == State::Queued {
            self.line.leave(&allocation, &Job::of(&allocation, &self.shares));
        }
        self.shares.count(&allocation, -1);
        self.timers.stop(&allocation);
        Some(allocation)
    }
}

/// The containers of one node come together.
pub(crate) fn by_node(containers: &[Container]) -> impl Iterator<Item = (&NodeName, GpuSet)> {
    let nodes = containers.chunk_by(|a, b| a.node == b.node);
    nodes.map(|same| {
        (&same[0].node, same.iter().fold(GpuSet::EMPTY, |all, container| all | container.gpus))
    })
}
