//! How an event changes the state.

use std::sync::Arc;

use super::admission::{PendingQueue, PlanChange, Quotas, VictimIndex};
use super::event::{Event, OpaquePlanChange};
use super::model::{Allocation, AllocationId, Health, Node, NodeName, NodeSettings, Queues, State};
use super::state::Cluster;

impl Cluster {
    /// Changes the state by one event.
    pub fn apply(&mut self, event: Event) {
        if !matches!(event, Event::Plan(_)) && !event.only_moves_deadlines() {
            self.plan.note_change();
        }
        match event {
            Event::Node(name, topology) => {
                self.drop_plans_on(&name);
                self.inventory.register(name.clone(), topology);
                self.quotas.recount_models_on(&name, &self.allocations, &self.inventory);
                self.quotas.resize(self.inventory.size());
            }
            Event::NodeSettings(name, settings) => self.set_node_settings(&name, settings),
            Event::Health(name, health) => self.set_health(&name, health),
            Event::Measurement(name, measurement) => self.set_measurement(name, measurement),
            Event::NodeRemoved(name) => {
                self.timers.set_agent_deadline(&name, None);
                self.utilization.remove(&name);
                self.drop_plans_on(&name);
                self.inventory.remove(&name);
                self.quotas.resize(self.inventory.size());
            }
            Event::Domains(domains) => {
                self.plan_editor().drop_all_plans();
                self.inventory.set_domains(domains);
            }
            Event::Queues(queues) => self.set_queues(queues),
            Event::RecentUsage(queue, Some(usage)) => self.quotas.set_recent_usage(&queue, &usage),
            // The queue's accounts went when the queues were replaced.
            Event::RecentUsage(_, None) => {}
            Event::Allocation(allocation) => self.replace_allocation(allocation),
            Event::Forgotten(id) => {
                self.remove_allocation(&id);
            }
            Event::Heartbeat(name, deadline) => {
                self.timers.set_agent_deadline(&name, Some(deadline));
            }
            Event::Utilization(name, measured) => {
                self.utilization.insert(name, measured);
            }
            Event::Lease(id, end) => {
                if let Some(allocation) = self.allocations.get(&id) {
                    self.timers.set_lease_end(allocation.sequence, Some(end));
                }
            }
            Event::Postponed(pause) => self.timers.postpone(pause),
            Event::Plan(OpaquePlanChange(change)) => {
                if let PlanChange::StopHoldingOut(sequence) = change {
                    self.timers.stop(self.allocations.live(sequence));
                }
                self.plan_editor().apply(change);
            }
        }
    }

    fn drop_plans_on(&mut self, name: &NodeName) {
        if let Some(id) = self.inventory.id(name) {
            self.plan_editor().drop_plans_on(id);
        }
    }

    fn set_node_settings(&mut self, name: &NodeName, settings: NodeSettings) {
        let Some(id) = self.inventory.id(name) else { return };
        let size_before = self.inventory.size();
        self.inventory.set_settings(id, settings);
        self.plan_editor().follow_node(id);
        if self.inventory.size() != size_before {
            self.quotas.resize(self.inventory.size());
        }
    }

    fn set_health(&mut self, name: &NodeName, health: Health) {
        let Some(id) = self.inventory.id(name) else { return };
        if !health.is_reporting() {
            self.timers.set_agent_deadline(name, None);
            self.utilization.remove(name);
        }

        let size_before = self.inventory.size();
        self.inventory.update(id, |node| node.set_health(health));
        self.plan_editor().follow_node(id);
        if self.inventory.size() != size_before {
            self.quotas.resize(self.inventory.size());
        }
    }

    /// Builds all that knows a queue anew, since the queues' ids change.
    fn set_queues(&mut self, queues: Arc<Queues>) {
        self.plan_editor().drop_all_plans();
        let mut quotas = Quotas::new(queues, self.inventory.size());
        let mut pending = PendingQueue::default();
        self.victims = VictimIndex::default();
        for allocation in self.allocations.live_from(0) {
            quotas.add_allocation(allocation, &self.inventory);
            if allocation.state == State::Queued {
                let standing = self.pending.standing(allocation);
                pending.insert(allocation, standing, &quotas, &self.inventory);
            }
            self.victims.insert(allocation, &quotas, &self.inventory);
        }
        self.quotas = quotas;
        self.pending = pending;
    }

    /// Takes an allocation's old record out of every index, and puts the new one in.
    fn replace_allocation(&mut self, mut allocation: Allocation) {
        if let Some(gang) = &mut allocation.spec.external_gang {
            self.filters.share(&mut gang.node_filter);
        }
        let sequence = allocation.sequence;
        let keeps_its_position = allocation.state == State::Queued
            && self.pending.contains(sequence)
            && self.allocations.live(sequence).spec.priority == allocation.spec.priority;
        if keeps_its_position {
            return self.replace_node_filter_of(allocation);
        }
        let may_concern_nominations = allocation.notice.is_some() || self.plan.has_victims();
        // The new record reuses the old one's box.
        let record = match self.remove_allocation(&allocation.id) {
            Some(mut record) => {
                *record = allocation;
                record
            }
            None => {
                self.inventory.demand.learn(&allocation.spec);
                Box::new(allocation)
            }
        };
        self.insert_allocation(record);
        if may_concern_nominations {
            self.plan_editor().review_victim(sequence);
        }
    }

    /// Replaces the record of a pending allocation, of which only the node filter has changed.
    fn replace_node_filter_of(&mut self, gang: Allocation) {
        let sequence = gang.sequence;
        self.allocations.remove(&gang.id);
        self.allocations.insert(Box::new(gang));
        self.plan_editor().follow_node_filter(sequence);
    }

    fn insert_allocation(&mut self, allocation: Box<Allocation>) {
        for (name, containers) in allocation.held_by_node() {
            let holder = allocation.holder_of(containers);
            self.update_holders(name, |node| node.add_holder(holder));
        }
        self.quotas.add_allocation(&allocation, &self.inventory);
        if allocation.state == State::Queued {
            let standing = self.pending.standing(&allocation);
            self.pending.insert(&allocation, standing, &self.quotas, &self.inventory);
        }
        self.pending.note_usage_of(&allocation, &self.quotas);
        self.victims.insert(&allocation, &self.quotas, &self.inventory);
        self.timers.start(&allocation);
        self.allocations.insert(allocation);
    }

    fn remove_allocation(&mut self, id: &AllocationId) -> Option<Box<Allocation>> {
        let Allocation { state, sequence, .. } = *self.allocations.get(id)?;
        if state == State::Queued {
            self.plan_editor().drop_plans_for(sequence);
        }
        let allocation = self.allocations.remove(id)?;
        for (name, _) in allocation.held_gpus() {
            self.update_holders(name, |node| node.remove_holder(id));
        }
        if state == State::Queued {
            self.pending.remove(sequence);
        }
        self.victims.remove(&allocation, &self.quotas, &self.inventory);
        self.quotas.remove_allocation(&allocation);
        self.timers.stop(&allocation);
        Some(allocation)
    }

    fn update_holders(&mut self, name: &NodeName, change: impl FnOnce(&mut Node)) {
        let Some(id) = self.inventory.id(name) else { return };
        self.inventory.update(id, change);
        self.plan_editor().follow_occupancy(id);
    }
}
