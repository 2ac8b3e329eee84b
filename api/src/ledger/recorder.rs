//! Turns each event of the core into records for the store, events for the journal, and wake-ups.
//! It also ends the clique and stops the launch of an allocation that is no longer granted.
//!
//! A core event says what something is now, not what has changed. The recorder sees each event just
//! before the core applies it, and finds the change by comparing the event with the cluster.

use tightknit_client::shared::EventKind;
use tightknit_scheduler::cluster::{
    Allocation, AllocationId, Cluster, Event, Health, NodeAdmission, NodeName, NodeSettings,
    NodeStatus, State,
};
use tightknit_scheduler::shared::VersusIdeal;
use tightknit_topology::Topology;

use super::cliques::Cliques;
use super::job_commands::JobCommands;
use super::keys::KeyIndex;
use super::launches::Launches;
use super::outbox::{Outbox, Stamp};
use super::tails::Tails;
use super::watchers::Topic;
use crate::convert::tenure;
use crate::metrics::Metrics;
use crate::store::{AllocationRecord, Change};
use crate::usage::UsageBook;

/// Borrows the parts of the ledger other than the cluster, for the time of one command.
pub(super) struct Recorder<'a> {
    pub keys: &'a mut KeyIndex,
    pub cliques: &'a mut Cliques,
    pub launches: &'a mut Launches,
    pub job_commands: &'a mut JobCommands,
    pub tails: &'a mut Tails,
    pub outbox: &'a mut Outbox,
    pub usage: &'a mut UsageBook,
    pub metrics: &'a Metrics,
    pub stamp: Stamp<'a>,
}

impl Recorder<'_> {
    /// Records one event. `cluster` is the state before the event.
    // The match names every event, so that a new event that is not stored fails to compile.
    #[deny(clippy::wildcard_enum_match_arm, clippy::match_wildcard_for_single_variants)]
    pub fn record(&mut self, cluster: &Cluster, event: &Event) {
        self.note_repair(cluster, event);
        self.usage.follow(cluster, event, self.stamp.now);
        match event {
            Event::Node(name, topology) => self.record_topology(name, topology),
            Event::NodeSettings(name, settings) => self.record_node_settings(name, settings),
            Event::Health(name, health) => self.record_health(cluster, name, health),
            Event::Measurement(name, after) => self.record_measurement(cluster, name, after),
            Event::NodeRemoved(name) => self.record_node_removal(cluster, name),
            Event::Domains(domains) => {
                self.outbox.event(EventKind::DomainsReplaced, self.stamp);
                self.outbox.store(Change::domains(domains.as_deref()));
            }
            Event::Queues(queues) => {
                self.outbox.event(EventKind::QueuesReplaced, self.stamp);
                self.outbox.store(Change::queues(queues));
            }
            Event::RecentUsage(queue, usage) => {
                self.outbox.store(Change::queue_usage(queue, usage.as_deref()));
            }
            Event::Allocation(allocation) => self.record_allocation(cluster, allocation),
            Event::Forgotten(id) => {
                self.keys.remove(id);
                self.outbox.store(Change::allocation(id, None));
            }
            // Deadlines and plans are not stored. `Command::Resume` makes them again at recovery.
            Event::Heartbeat(..) | Event::Lease(..) | Event::Postponed(_) | Event::Plan(_) => {}
            // The next report repeats it.
            Event::Utilization(..) => {}
        }
    }

    fn record_allocation(&mut self, cluster: &Cluster, allocation: &Allocation) {
        let id = &allocation.id;
        let keys = self.keys.of(id);
        let record = AllocationRecord {
            allocation: allocation.clone(),
            secret: keys.secret.clone(),
            idempotency_key: keys.idempotency_key.clone(),
        };
        self.outbox.store(Change::allocation(id, Some(&record)));

        let before = cluster.allocation(id);
        let Some(kind) = allocation_change(before, allocation) else { return };
        if kind == EventKind::Granted {
            self.count_grant(allocation);
        }
        let event = self.outbox.allocation_event(kind, id, self.stamp);
        event.detail = cluster.explain_ending(allocation, self.stamp.now);
        event.tenure = match kind {
            EventKind::Granted | EventKind::Moved => tenure::of_allocation(allocation, None),
            EventKind::Released => before.and_then(|before| tenure::of_release(before, allocation)),
            _ => None,
        };

        // This is what makes agents kill the ranks of a preempted or expired allocation.
        if allocation.state != State::Granted {
            self.cliques.remove(id, &mut self.outbox.changes);
            self.launches.stop(id, self.outbox);
        }
        // The output of a stopped launch keeps flowing until the release.
        if allocation.state == State::Released {
            self.launches.remove(id, self.outbox);
        }
    }

    fn count_grant(&self, allocation: &Allocation) {
        let Some(granted_ms) = allocation.granted_ms else { return };
        let Some(placement) = &allocation.placement else { return };
        let waited_ms = granted_ms.saturating_sub(allocation.submitted_ms.unwrap_or(granted_ms));
        self.metrics.wait_seconds.observe(waited_ms as f64 / 1000.0);
        if placement.versus_ideal(allocation.spec.policy) != VersusIdeal::AsGood {
            self.metrics.worse_than_ideal.inc();
        }
    }

    fn record_topology(&mut self, name: &NodeName, topology: &Topology) {
        let noun = if topology.is_simulated() { "simulated GPUs" } else { "GPUs" };
        let event = self.outbox.node_event(EventKind::NodeRegistered, name, self.stamp);
        event.detail = Some(format!("{} {noun}", topology.gpu_count()));
        self.outbox.store(Change::node(name, Some(topology)));
    }

    fn record_node_settings(&mut self, name: &NodeName, settings: &NodeSettings) {
        let event = self.outbox.node_event(EventKind::NodeChanged, name, self.stamp);
        event.detail = Some(match settings.admission {
            NodeAdmission::Open => "open".into(),
            NodeAdmission::Cordoned => "cordoned".into(),
            NodeAdmission::Draining(grace_seconds) => format!("draining({grace_seconds})"),
        });
        self.outbox.store(Change::node_settings(name, Some(settings)));
    }

    fn record_node_removal(&mut self, cluster: &Cluster, name: &NodeName) {
        if let Some(node) = cluster.node(name) {
            self.record_ownership(&node, &Health::default());
        }
        self.outbox.node_event(EventKind::NodeRemoved, name, self.stamp);
        self.outbox.wake(Topic::Work(name.clone()));
        self.outbox.store(Change::node(name, None));
        self.outbox.store(Change::node_settings(name, None));
        self.outbox.store(Change::node_health(name, None));
        self.outbox.store(Change::node_measurement(name, None));
    }

    fn record_health(&mut self, cluster: &Cluster, name: &NodeName, health: &Health) {
        self.outbox.store(Change::node_health(name, Some(health)));
        self.outbox.wake(Topic::Work(name.clone()));
        if let Some(node) = cluster.node(name) {
            self.record_ownership(&node, health);
            self.record_new_faults(&node, health);
            self.record_cleared_faults(&node, health);
            self.record_instance_faults(&node, health);
            self.record_agent_state(&node, health);
        }
    }

    /// Adds events for a new owner, and for the tenants that left or came.
    fn record_ownership(&mut self, node: &NodeStatus, after: &Health) {
        let before = node.health;
        if before.owner != after.owner {
            let event = self.outbox.node_event(EventKind::NodeChanged, node.name, self.stamp);
            event.detail = Some(format!("owned by {}", after.owner));
        }
        let now_ms = self.stamp.now.as_millis() as u64;
        for (name, tenant) in &before.tenants {
            if after.tenants.get(name) != Some(tenant) {
                let event = self.outbox.node_event(EventKind::TenantLeft, node.name, self.stamp);
                event.detail = Some(name.clone());
                event.tenure = Some(tenure::of_tenant(node, name, tenant, Some(now_ms)));
            }
        }
        for (name, tenant) in &after.tenants {
            if before.tenants.get(name) != Some(tenant) {
                let event = self.outbox.node_event(EventKind::TenantCame, node.name, self.stamp);
                event.detail = Some(name.clone());
                event.tenure = Some(tenure::of_tenant(node, name, tenant, None));
            }
        }
    }

    fn record_new_faults(&mut self, node: &NodeStatus, after: &Health) {
        for (&gpu, reason) in &after.faults {
            if node.health.faults.contains_key(&gpu) {
                continue;
            }
            let detail = format!("GPU {gpu}: {reason}");
            for id in allocations_with_gpu(node, gpu) {
                let event = self.outbox.allocation_event(EventKind::Fault, id, self.stamp);
                event.node = Some(node.name.to_string());
                event.detail = Some(detail.clone());
            }
            let event = self.outbox.node_event(EventKind::GpuFaulty, node.name, self.stamp);
            event.detail = Some(detail);
        }
    }

    fn record_cleared_faults(&mut self, node: &NodeStatus, after: &Health) {
        for &gpu in node.health.faults.keys() {
            if after.faults.contains_key(&gpu) {
                continue;
            }
            for id in allocations_with_gpu(node, gpu) {
                self.outbox.wake(Topic::Allocation(id.clone()));
            }
            let event = self.outbox.node_event(EventKind::GpuHealthy, node.name, self.stamp);
            event.detail = Some(format!("GPU {gpu}"));
        }
    }

    fn record_instance_faults(&mut self, node: &NodeStatus, after: &Health) {
        let before = &node.health.mig.faults;
        for (uuid, reason) in
            after.mig.faults.iter().filter(|(uuid, _)| !before.contains_key(*uuid))
        {
            let event = self.outbox.node_event(EventKind::GpuFaulty, node.name, self.stamp);
            event.detail = Some(format!("{uuid}: {reason}"));
        }
        for uuid in before.keys().filter(|uuid| !after.mig.faults.contains_key(*uuid)) {
            let event = self.outbox.node_event(EventKind::GpuHealthy, node.name, self.stamp);
            event.detail = Some(uuid.to_string());
        }
    }

    fn record_agent_state(&mut self, node: &NodeStatus, after: &Health) {
        if is_reporting(node.health) == is_reporting(after) {
            return;
        }
        // A silent agent is among the `faults` of each allocation on its node.
        for &(id, _) in &node.holders {
            self.outbox.wake(Topic::Allocation(id.clone()));
        }
        let kind =
            if is_reporting(after) { EventKind::AgentReporting } else { EventKind::AgentSilent };
        self.outbox.node_event(kind, node.name, self.stamp);
    }
}

/// What has happened to an allocation. `None` if the change is not worth an event: a waiting gang
/// got a new filter of nodes.
fn allocation_change(before: Option<&Allocation>, after: &Allocation) -> Option<EventKind> {
    let Some(before) = before else { return Some(entry_into(after.state)) };
    if before.state != after.state {
        Some(entry_into(after.state))
    } else if before.spec.priority != after.spec.priority {
        Some(EventKind::PriorityChanged)
    } else if after.state == State::Queued {
        None
    } else if before.containers != after.containers {
        Some(EventKind::Moved)
    } else if after.notice.is_some() {
        Some(EventKind::Notice)
    } else {
        Some(EventKind::NoticeWithdrawn)
    }
}

/// The kind of event for an allocation that enters a state.
fn entry_into(state: State) -> EventKind {
    match state {
        State::Queued => EventKind::Queued,
        State::Granted => EventKind::Granted,
        State::Expired => EventKind::Expired,
        State::Preempted => EventKind::Preempted,
        State::Released => EventKind::Released,
    }
}

fn allocations_with_gpu<'a>(
    node: &'a NodeStatus,
    gpu: usize,
) -> impl Iterator<Item = &'a AllocationId> {
    node.holders.iter().filter(move |(_, gpus)| gpus.contains(gpu)).map(|&(id, _)| id)
}

fn is_reporting(health: &Health) -> bool {
    health.agent.is_some() && !health.silent
}
