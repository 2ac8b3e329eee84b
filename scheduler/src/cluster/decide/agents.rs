//! The commands that change a node's health: its agent's reports, and an operator's word.

use std::collections::BTreeMap;
use std::time::Duration;

use super::rebind::rebind;
use super::release::{gpus_left_idle_by, hold_back};
use crate::GpuSet;
use crate::cluster::event::Event;
use crate::cluster::model::{
    Allocation, HandoverObstacle, Health, Holder, Node, NodeName, NodeUtilization, Owner, Refusal,
    Report, State, Tenant, millis,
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
        report.check(node)?;

        let mut health = Health {
            agent: Some(report.agent.clone()),
            silent: false,
            unconfirmed: false,
            faults: report.faults.clone(),
            amounts: report.amounts,
            owner: report.owner,
            ..Health::clone(&node.health)
        };
        health.mig.faults.clone_from(&report.mig.faults);
        let mut moved = Vec::new();
        if report.owner.pool().owner_binds_gpus {
            // The tenants tell which GPUs are in use, so processes do not count.
            health.tenants = dated_tenants(report.tenants, &node.health, now);
            health.busy = GpuSet::EMPTY;
            health.mig.busy.clear();
            health.clear_held_back();
            if health.tenants != node.health.tenants {
                moved = rebind(node, &health, &self.allocations);
            }
        } else {
            self.follow_processes(node, &report, &mut health);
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

    /// Updates which GPUs and MIG instances are held back and which are busy, and which allocations
    /// are stopping.
    fn follow_processes(&self, node: &Node, report: &Report, health: &mut Health) {
        // A process on a GPU in MIG mode counts for its instance alone.
        let with_process = report.busy - node.parts.gpus_of(node.parts.instances.all);
        let seen_epoch = report.release_epoch;

        // 1. Hold back what an ended allocation has if the agent is new, or a process is back.
        let is_first_report = node.health.agent.is_none();
        let has_ended = |holder: &Holder| self.allocations[&holder.id].state != State::Granted;
        for holder in node.holders.iter().filter(|holder| has_ended(holder)) {
            let gpus = gpus_left_idle_by(holder, node, has_ended);
            let is_back_on = |uuid| {
                report.mig.busy.contains(uuid) && !node.health.mig.held_back.contains_key(uuid)
            };
            let is_back = with_process.intersects(gpus - node.gpus.held_back)
                || holder.mig_uuids.iter().any(is_back_on);
            if is_first_report || is_back {
                hold_back(holder, gpus, health);
            }
        }

        // 2. Free what the agent has seen idle since. An agent that is ahead of the node's epoch
        //    knew a store that has since been restored, and frees nothing.
        if seen_epoch <= node.health.release_epoch {
            let Health { held_back, mig, stopping, .. } = health;
            held_back.retain(|&gpu, epoch| *epoch > seen_epoch || with_process.contains(gpu));
            mig.held_back
                .retain(|uuid, epoch| *epoch > seen_epoch || report.mig.busy.contains(uuid));
            stopping.retain(|id, epoch| *epoch > seen_epoch || report.running.contains(id));
        }

        // 3. Any other process belongs to no allocation.
        health.busy = with_process - node.gpus.allocated - health.held_back_gpus();
        health.mig.busy.clone_from(&report.mig.busy);
        let allocated = node.holders.iter().flat_map(|holder| &holder.mig_uuids);
        for uuid in allocated.chain(health.mig.held_back.keys()) {
            health.mig.busy.remove(uuid);
        }
    }

    /// An operator vouches that nothing runs on a node but what is granted.
    pub(super) fn confirm(&self, name: &NodeName, now: Duration) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(name).ok_or(Refusal::UnknownNode)?;
        let mut health = Health::clone(&node.health);
        health.unconfirmed = false;
        health.clear_held_back();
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
            let mut mig_uuids =
                node.holder(allocation.sequence).into_iter().flat_map(|it| &it.mig_uuids);
            health.reports_idle_gpus()
                && !health.held_back_gpus().intersects(gpus)
                && !health.stopping.contains_key(&allocation.id)
                && !mig_uuids.any(|uuid| health.mig.held_back.contains_key(uuid))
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
