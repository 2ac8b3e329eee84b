//! The commands that change a node's health: its agent's reports, and an operator's word.

use std::collections::BTreeMap;
use std::time::Duration;

use super::rebind::rebind;
use crate::GpuSet;
use crate::cluster::event::Event;
use crate::cluster::model::{
    Allocation, HandoverObstacle, Health, Node, NodeName, NodeUtilization, Owner, Refusal, Report,
    State, Tenant, millis,
};
use crate::cluster::state::Cluster;

impl Cluster {
    pub(super) fn take_report(
        &self,
        name: NodeName,
        report: Report,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(&name).ok_or(Refusal::UnknownNode)?;
        check_handover(node, report.owner)?;
        report.check(&name, node.topology.gpu_count())?;

        let mut health = Health {
            agent: Some(report.agent),
            silent: false,
            unconfirmed: false,
            faults: report.faults,
            owner: report.owner,
            ..Health::clone(&node.health)
        };
        let mut moved = Vec::new();
        if report.owner.pool().owner_binds_gpus {
            // The tenants tell which GPUs are in use, so processes do not count.
            health.tenants = dated_tenants(report.tenants, &node.health, now);
            health.busy = GpuSet::EMPTY;
            health.held_back.clear();
            if health.tenants != node.health.tenants {
                moved = rebind(node, &health, &self.allocations);
            }
        } else {
            self.follow_processes(node, report.busy, report.release_epoch, &mut health);
        }

        let mut events = self.change_health(node, health, now);
        let measured = NodeUtilization { reported_at: now, gpus: report.utilization };
        // A notice would undo a move of the same allocation, so it waits for the next report.
        if moved.is_empty() && !measured.gpus.is_empty() {
            events.extend(self.idle_notices(node, &measured));
        }
        events.extend(moved.into_iter().map(Event::Allocation));
        if !measured.gpus.is_empty() || self.utilization.contains_key(&name) {
            events.push(Event::Utilization(name.clone(), measured));
        }
        events.push(Event::heartbeat(name, now));
        Ok(events)
    }

    /// Updates which GPUs are held back and which are busy. The agent has seen a process on the
    /// GPUs `with_process`, and knew of `seen_epoch` before it looked.
    fn follow_processes(
        &self,
        node: &Node,
        with_process: GpuSet,
        seen_epoch: u64,
        health: &mut Health,
    ) {
        // 1. Hold back the GPUs of an ended allocation if the agent is new, or a process is back.
        let is_first_report = node.health.agent.is_none();
        for holder in &node.holders {
            let has_ended = self.allocations[&holder.id].state != State::Granted;
            let is_back = with_process.intersects(holder.gpus - node.gpus.held_back);
            if has_ended && (is_first_report || is_back) {
                health.hold_back(holder.gpus);
            }
        }

        // 2. Free the held-back GPUs that the agent has seen idle since. An agent that is ahead of
        //    the node's epoch knew a store that has since been restored, and frees nothing.
        if seen_epoch <= node.health.release_epoch {
            health
                .held_back
                .retain(|&gpu, epoch| *epoch > seen_epoch || with_process.contains(gpu));
        }

        // 3. Any other process belongs to no allocation.
        health.busy = with_process - node.gpus.allocated - health.held_back_gpus();
    }

    /// An operator vouches that nothing runs on a node but what is granted.
    pub(super) fn confirm(&self, name: &NodeName, now: Duration) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(name).ok_or(Refusal::UnknownNode)?;
        let mut health = Health::clone(&node.health);
        health.unconfirmed = false;
        health.held_back.clear();
        Ok(self.change_health(node, health, now))
    }

    /// An operator vouches for a node as in [`Self::confirm`], and hands it back to the service.
    pub(super) fn forget_agent(
        &self,
        name: &NodeName,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(name).ok_or(Refusal::UnknownNode)?;
        // That a silent owner's tenants are gone is just what the operator vouches for.
        let only_tenants_remain =
            !node.health.tenants.is_empty() && node.health.silent && node.holders.is_empty();
        if !only_tenants_remain {
            check_handover(node, Owner::default())?;
        }
        let health = Health { release_epoch: node.health.release_epoch, ..Health::default() };
        Ok(self.change_health(node, health, now))
    }

    /// The events that give a node a new health. They also release each expired or preempted
    /// allocation of the node that has then been seen idle on all its nodes.
    fn change_health(&self, node: &Node, health: Health, now: Duration) -> Vec<Event> {
        if *node.health == health {
            return Vec::new();
        }
        let mut finished = Vec::new();
        for holder in &node.holders {
            let allocation = &self.allocations[&holder.id];
            if allocation.state != State::Granted && self.is_seen_idle(allocation, node, &health) {
                finished.push(allocation);
            }
        }
        let mut events = vec![Event::Health(node.name.clone(), health)];
        self.push_releases(&finished, now, &mut events);
        events
    }

    /// Whether agents have seen all GPUs of an ended allocation idle, once the node `changed` has
    /// its `new_health`.
    fn is_seen_idle(&self, allocation: &Allocation, changed: &Node, new_health: &Health) -> bool {
        allocation.held_gpus().all(|(name, gpus)| {
            let Some(node) = self.inventory.get(name) else { return false };
            let health = if node.name == changed.name { new_health } else { &node.health };
            health.reports_idle_gpus() && !health.held_back_gpus().intersects(gpus)
        })
    }
}

/// A node passes to another owner only when its old owner is gone and has left nothing on it.
fn check_handover(node: &Node, new_owner: Owner) -> Result<(), Refusal> {
    if node.owner == new_owner {
        return Ok(());
    }
    let obstacle = if node.health.is_reporting() {
        HandoverObstacle::StillReporting
    } else if !node.holders.is_empty() {
        HandoverObstacle::HasAllocations
    } else if !node.health.tenants.is_empty() {
        HandoverObstacle::HasTenants
    } else {
        return Ok(());
    };
    Err(Refusal::OtherOwner { node: node.name.clone(), owner: node.owner, obstacle })
}

/// The reported tenants that have GPUs. One that had the same GPUs `before` keeps its date.
fn dated_tenants(
    reported: BTreeMap<String, GpuSet>,
    before: &Health,
    now: Duration,
) -> BTreeMap<String, Tenant> {
    let mut tenants = BTreeMap::new();
    for (name, gpus) in reported {
        if gpus.is_empty() {
            continue;
        }
        let tenant = match before.tenants.get(&name) {
            Some(&known) if known.gpus == gpus => known,
            _ => Tenant { gpus, since_ms: millis(now) },
        };
        tenants.insert(name, tenant);
    }
    tenants
}
