//! What the passing of time does: timers fire, or after downtime start afresh.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::cluster::admission::PlanChange;
use crate::cluster::event::Event;
use crate::cluster::model::{Allocation, Health, NodeName, Notice, State};
use crate::cluster::state::Cluster;
use crate::cluster::timers::{Timer, TimerKind};

impl Cluster {
    pub(super) fn tick(&self, now: Duration) -> Vec<Event> {
        let due = self.timers.due(now);
        let mut overdue_agents: BTreeSet<&NodeName> = self.timers.overdue_agents(now).collect();
        let mut events = Vec::new();

        // 1. Hold back the GPUs of the allocations that end. An event replaces a node's whole
        //    health, so the same event must say if the node's agent is overdue.
        let ending = due.iter().filter(|timer| timer.kind != TimerKind::HoldOut);
        let ending = ending.map(|timer| self.allocations.live(timer.sequence));
        for (name, mut health) in self.health_with_gpus_held_back(ending) {
            if overdue_agents.remove(&name) {
                health.silent = true;
            }
            events.push(Event::Health(name, health));
        }

        // 2. Mark the other overdue agents as silent.
        for node in overdue_agents.into_iter().filter_map(|name| self.inventory.get(name)) {
            let health = Health { silent: true, ..Health::clone(&node.health) };
            events.push(Event::Health(node.name.clone(), health));
        }

        // 3. Fire the allocations' timers.
        for timer in due {
            self.fire(timer, &mut events);
        }

        // 4. Bring the queues' recent usage up to date.
        events.extend(self.quotas.due_usage_records(now).into_iter().map(Event::recent_usage));
        events
    }

    fn fire(&self, timer: Timer, events: &mut Vec<Event>) {
        let allocation = self.allocations.live(timer.sequence);
        events.push(match timer.kind {
            TimerKind::HoldOut => Event::plan(PlanChange::StopHoldingOut(timer.sequence)),
            TimerKind::Notice => Event::Allocation(allocation.with_state(State::Preempted)),
            TimerKind::RunLimit | TimerKind::Lease => {
                Event::Allocation(allocation.with_state(State::Expired))
            }
        });
        // The user of an expired lease may never come back to release it, so the head of the
        // pending queue had better wait for other nodes.
        if timer.kind == TimerKind::Lease && self.is_on_reserved_node(allocation) {
            events.push(Event::plan(PlanChange::DropReservation));
        }
    }

    fn is_on_reserved_node(&self, allocation: &Allocation) -> bool {
        let mut nodes = allocation.held_gpus().filter_map(|(name, _)| self.inventory.get(name));
        nodes.any(|node| !node.gpus.reserved.is_empty())
    }

    /// Starts every notice, lease and agent's deadline afresh, so that downtime counts against
    /// none.
    pub(super) fn resume(&self, now: Duration) -> Vec<Event> {
        let mut events = Vec::new();
        for allocation in self.live_from(0) {
            if allocation.state != State::Granted {
                continue;
            }
            if let Some(old) = &allocation.notice {
                let notice = Notice::new(old.cause.clone(), old.grace_seconds, now);
                events.push(Event::Allocation(allocation.with_notice(Some(notice))));
            }
            if let Some(lease) = Event::lease(allocation, now) {
                events.push(lease);
            }
        }
        for node in self.inventory.nodes() {
            if node.health.is_reporting() {
                events.push(Event::heartbeat(node.name.clone(), now));
            }
        }
        events
    }
}
