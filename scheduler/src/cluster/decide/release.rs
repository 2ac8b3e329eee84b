//! Releases allocations, holds their GPUs back, and in time forgets them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::GpuSet;
use crate::cluster::event::Event;
use crate::cluster::model::{
    Allocation, AllocationId, Health, Holder, Interruption, Node, NodeName, Refusal, State, millis,
};
use crate::cluster::state::Cluster;

/// How many released allocations are remembered, for repeated requests.
const MAX_REMEMBERED: usize = 100_000;
/// For how long a released allocation is remembered.
const REMEMBERED_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// More than one, so that the stale allocations dwindle without a timer of their own.
const MAX_FORGOTTEN_PER_RELEASE: usize = 2;

impl Cluster {
    pub(super) fn release(&self, id: &AllocationId, now: Duration) -> Result<Vec<Event>, Refusal> {
        let allocation = self.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        let mut events = Vec::new();
        if allocation.state == State::Released {
            return Ok(events);
        }
        for (name, mut health) in self.health_with_gpus_held_back([allocation]) {
            // Nothing waits for a released allocation to stop.
            health.stopping.remove(id);
            events.push(Event::Health(name, health));
        }
        self.push_releases(&[allocation], now, &mut events);
        Ok(events)
    }

    pub(super) fn release_idle(
        &self,
        id: &AllocationId,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        let allocation = self.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        let mut events = Vec::new();
        if allocation.state != State::Released {
            self.push_releases(&[allocation], now, &mut events);
        }
        Ok(events)
    }

    /// The new health of the nodes on which some allocations end, with the allocations' GPUs held
    /// back. Only nodes whose agent will report those GPUs idle are in it.
    pub(super) fn health_with_gpus_held_back<'a>(
        &self,
        ending: impl IntoIterator<Item = &'a Allocation>,
    ) -> BTreeMap<NodeName, Health> {
        let ending: Vec<&Allocation> = ending.into_iter().collect();
        let sequences: BTreeSet<u64> = ending.iter().map(|ending| ending.sequence).collect();
        let has_ended = |holder: &Holder| {
            sequences.contains(&holder.sequence)
                || self.allocations[&holder.id].state != State::Granted
        };
        let mut changed = BTreeMap::new();
        for allocation in ending {
            for (name, _) in allocation.held_gpus() {
                let Some(node) = self.inventory.get(name) else { continue };
                if node.health.reports_idle_gpus()
                    && let Some(holder) = node.holder(allocation.sequence)
                {
                    let health = changed.entry(name.clone());
                    let health = health.or_insert_with(|| Health::clone(&node.health));
                    hold_back(holder, gpus_left_idle_by(holder, node, has_ended), health);
                }
            }
        }
        changed
    }

    /// What has cut short an allocation that is released now, if anything has.
    fn interruption_of(&self, allocation: &Allocation) -> Option<Interruption> {
        if allocation.state == State::Expired {
            return allocation.interruption.as_deref().cloned();
        }
        if let Some(notice) = &allocation.notice {
            return Some(Interruption::Notice(notice.cause.clone()));
        }
        allocation.held_by_node().find_map(|(name, containers)| {
            let health = &self.inventory.get(name)?.health;
            if health.silent {
                return Some(Interruption::SilentAgent(name.clone()));
            }
            let (faulty, _) = containers.iter().find_map(|container| health.fault_of(container))?;
            Some(Interruption::Fault(name.clone(), faulty))
        })
    }

    /// Adds to `events` the release of some live allocations, and the forgetting of old ones.
    pub(super) fn push_releases(
        &self,
        allocations: &[&Allocation],
        now: Duration,
        events: &mut Vec<Event>,
    ) {
        let release_sequences = self.allocations.last_release_sequence() + 1..;
        for (allocation, release_sequence) in allocations.iter().zip(release_sequences) {
            let interruption = self.interruption_of(allocation);
            events.push(Event::Allocation(allocation.released(
                release_sequence,
                interruption,
                now,
            )));
        }

        let remembered = self.allocations.released();
        let mut excess = (remembered.len() + allocations.len()).saturating_sub(MAX_REMEMBERED);
        let stale_before_ms = millis(now.saturating_sub(REMEMBERED_FOR));
        // The newest allocation stays, so that recovery finds the last sequence number.
        let oldest = remembered.filter(|old| old.sequence != self.allocations.last_sequence());
        for old in oldest.take(MAX_FORGOTTEN_PER_RELEASE * allocations.len()) {
            let is_stale = old.released_ms.is_none_or(|released_ms| released_ms < stale_before_ms);
            if excess == 0 && !is_stale {
                break;
            }
            events.push(Event::Forgotten(old.id.clone()));
            excess = excess.saturating_sub(1);
        }
    }
}

/// The GPUs that should be idle once a holder has stopped. They are not those of its MIG instances,
/// nor those on which a fraction still runs.
pub(super) fn gpus_left_idle_by(
    holder: &Holder,
    node: &Node,
    has_ended: impl Fn(&Holder) -> bool,
) -> GpuSet {
    if !holder.mig_uuids.is_empty() {
        return GpuSet::EMPTY;
    }
    let mut gpus = holder.booking.gpus;
    if !holder.booking.fractions.is_empty() {
        for other in node.holders.iter().filter(|other| !has_ended(other)) {
            gpus -= other.booking.gpus;
        }
    }
    gpus
}

/// Holds back some `gpus` of an ended holder, and its MIG instances. If those do not tell when it
/// has stopped, the holder counts as stopping.
pub(super) fn hold_back(holder: &Holder, gpus: GpuSet, health: &mut Health) {
    health.hold_back(gpus, &holder.mig_uuids);
    if holder.booking.gpus.is_empty() || !holder.booking.fractions.is_empty() {
        health.stopping.insert(holder.id.clone(), health.release_epoch);
    }
}
