//! What the passing of time does: timers fire, or move on after a pause of the service.
//!
//! A pause counts against no lease, notice or agent, since renewals, releases and reports could not
//! be taken. It does count against run limits and hold-outs, since jobs went on running or waiting.

use std::collections::BTreeSet;
use std::time::Duration;

use itertools::Itertools;

use crate::cluster::admission::PlanChange;
use crate::cluster::command::TimeLeft;
use crate::cluster::event::Event;
use crate::cluster::model::{Health, Interruption, NodeName, Notice, State, millis};
use crate::cluster::state::Cluster;
use crate::cluster::timers::{Timer, TimerKind};

/// The most allocations' timers, and the most agents' deadlines, that one bounded tick fires.
pub(super) const MAX_TIMERS_PER_TICK: usize = 64;

impl Cluster {
    /// Whether any allocation's notice is running.
    pub fn has_running_notices(&self) -> bool {
        self.timers.under_notice().next().is_some()
    }

    /// What is left of each lease and of each agent's deadline.
    pub fn time_left(&self, now: Duration) -> TimeLeft {
        let mut left = TimeLeft::default();
        for (end, &sequence) in self.timers.lease_ends() {
            let id = self.allocations.live(sequence).id.clone();
            left.leases.push((id, end.saturating_sub(now)));
        }
        for (deadline, name) in self.timers.agent_deadlines() {
            left.agents.push((name.clone(), deadline.saturating_sub(now)));
        }
        left
    }

    /// Fires up to `limit` allocations' timers, and as many agents' deadlines, due by `due_by`.
    pub(super) fn tick(&self, due_by: Duration, limit: usize, now: Duration) -> Vec<Event> {
        let due = self.timers.due(due_by, limit);
        let overdue_agents = self.timers.overdue_agents(due_by).take(limit);
        let mut overdue_agents: BTreeSet<&NodeName> = overdue_agents.collect();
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
            TimerKind::RunLimit => Event::Allocation(allocation.expired(Interruption::RunLimit)),
            TimerKind::Lease => Event::Allocation(allocation.expired(Interruption::Lease)),
        });
        // The user of an expired lease may never come back to release it, so the holder of a
        // reservation had better wait for other nodes.
        if timer.kind == TimerKind::Lease {
            let nodes = allocation.held_gpus().filter_map(|(name, _)| self.inventory.get(name));
            for holder in nodes.filter_map(|node| node.reserved_for).dedup() {
                events.push(Event::plan(PlanChange::DropReservation(holder)));
            }
        }
    }

    /// Moves every lease, notice and agent's deadline on by the length of a pause that ends `now`.
    pub(super) fn postpone(&self, pause: Duration, now: Duration) -> Vec<Event> {
        let mut events = vec![Event::Postponed(pause)];
        for sequence in self.timers.under_notice() {
            let allocation = self.allocations.live(sequence);
            let Some(old) = allocation.notice.as_deref() else { continue };
            // After a restart the pause can be overestimated, but no notice has more than its grace.
            let mut notice = Notice::new(old.cause.clone(), old.grace_seconds, now);
            notice.due_ms = notice.due_ms.min(old.due_ms.saturating_add(millis(pause)));
            if notice != *old {
                events.push(Event::Allocation(allocation.with_notice(Some(notice))));
            }
        }
        events
    }

    /// Starts every lease and agent's deadline at its full length. Renewals and reports are not
    /// stored, so after recovery the last one may have come just before the service went down.
    pub(super) fn resume(&self, now: Duration) -> Vec<Event> {
        let mut events = Vec::new();
        for allocation in self.live_from(0) {
            if allocation.state == State::Granted {
                events.extend(Event::lease(allocation, now));
            }
        }
        for node in self.inventory.nodes() {
            if node.health.is_reporting() {
                events.push(Event::heartbeat(node.name.clone(), now));
            }
        }
        events
    }

    /// Sets what is left of leases and agents' deadlines. Those that no longer run are skipped.
    pub(super) fn set_time_left(&self, left: TimeLeft, now: Duration) -> Vec<Event> {
        let mut events = Vec::new();
        for (id, left) in left.leases {
            if self.allocation(&id).is_some_and(|allocation| allocation.state == State::Granted) {
                events.push(Event::Lease(id, now.saturating_add(left)));
            }
        }
        for (name, left) in left.agents {
            if self.inventory.get(&name).is_some_and(|node| node.health.is_reporting()) {
                events.push(Event::Heartbeat(name, now.saturating_add(left)));
            }
        }
        events
    }
}
