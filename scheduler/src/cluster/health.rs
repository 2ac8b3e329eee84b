//! What agents report of their nodes, and the GPUs that this keeps out of the pool.
//!
//! Silence is not release. On a node with an agent, the GPUs of an ended allocation are *held back*
//! until a report shows them idle. Each ending has a number, and a report names the last one that
//! its agent knew of when it looked, so an older look frees nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::allocation::millis;
use super::apply::by_node;
use super::names::check_text;
use super::node::Node;
use super::owners::check_tenant_name;
use super::{Allocation, Cluster, Event, NodeName, Owner, Refusal, State, Tenant};
use crate::GpuSet;

/// A node whose agent has not reported for this long takes no new jobs.
pub(super) const AGENT_TIMEOUT: Duration = Duration::from_secs(30);

/// What is known of a node beyond its topology.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// Its agent, if it has one.
    pub agent: Option<Agent>,
    /// Whether that agent has stopped reporting.
    pub silent: bool,
    /// Whether it comes from a backup, and may run jobs that the backup does not know.
    pub unconfirmed: bool,
    /// Why each faulty GPU is.
    pub faults: BTreeMap<usize, String>,
    /// GPUs with a process that belongs to no allocation.
    pub busy: GpuSet,
    /// GPUs of ended allocations, each with the number of that ending.
    pub held_back: BTreeMap<usize, u64>,
    /// The number of the latest ending.
    pub endings: u64,
    /// Who hands out its GPUs.
    #[serde(skip_serializing_if = "Owner::is_service")]
    pub owner: Owner,
    /// Whom another owner than the service has given GPUs, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub tenants: BTreeMap<String, Tenant>,
}

/// One process of a node's agent.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Agent {
    /// Differs each time that it starts.
    pub instance: String,
    /// If it starts ranks: the address at which other nodes reach them.
    pub launch_address: Option<String>,
    /// What the agent says it can do. Agents of release 0.1.0 say nothing, which is `None`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capabilities: Option<BTreeSet<String>>,
}

/// What an agent has seen.
#[derive(Debug, Clone, Default)]
pub struct Report {
    /// Who has seen it.
    pub agent: Agent,
    /// Why each faulty GPU is.
    pub faults: BTreeMap<usize, String>,
    /// The GPUs that have a process.
    pub busy: GpuSet,
    /// [`Health::endings`] as the agent knew it before it looked.
    pub release_epoch: u64,
    /// TEMPORARY-ALIAS
    pub endings: u64,
    /// Who hands out the node's GPUs.
    pub owner: Owner,
    /// If that is not the service: the GPUs that it has handed out, by the name of their holder.
    pub tenants: BTreeMap<String, GpuSet>,
}

impl Health {
    pub(super) fn unheard() -> Self {
        Self { agent: Some(Agent::default()), silent: true, ..Self::default() }
    }

    /// Whether an agent tells when an ended job's GPUs are idle. Another owner's tenants tell that instead.
    pub(super) fn is_watched(&self) -> bool {
        self.agent.is_some() && self.owner.is_service()
    }

    /// The GPUs that will not come free by themselves.
    pub(super) fn out_of_pool(&self) -> GpuSet {
        self.busy | set_of(&self.faults)
    }

    pub(super) fn held_back_gpus(&self) -> GpuSet {
        set_of(&self.held_back)
    }
}

fn set_of<T>(by_gpu: &BTreeMap<usize, T>) -> GpuSet {
    GpuSet::from_indices(by_gpu.keys().copied()).unwrap_or_default()
}

impl Cluster {
    pub(super) fn take_report(
        &self,
        name: NodeName,
        report: Report,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(&name).ok_or(Refusal::UnknownNode)?;
        let Report { agent, faults, busy, release_epoch, endings, owner, tenants } = report;
        let endings = endings.max(release_epoch);
        Self::check_handover(node, owner)?;
        tenants.keys().try_for_each(|name| check_tenant_name(name))?;
        if owner.is_service() && !tenants.is_empty() {
            return Err(Refusal::Invalid(
                "only another `owner` than the service has tenants".into(),
            ));
        }
        (faults.values().chain([&agent.instance]).chain(&agent.launch_address))
            .try_for_each(|text| check_text("each text of a report", text))?;
        let count = node.topology.gpu_count();
        let in_use = tenants.values().fold(busy, |all, &gpus| all | gpus);
        if let Some(gpu) = faults.keys().copied().chain(in_use.iter()).find(|&gpu| gpu >= count) {
            return Err(Refusal::Invalid(format!(
                "node {name} has no GPU {gpu}; register its topology first"
            )));
        }
        let mut health = Health {
            agent: Some(agent),
            silent: false,
            unconfirmed: false,
            faults,
            owner,
            ..Health::clone(&node.health)
        };
        let heard = Event::Heartbeat(name, now.saturating_add(AGENT_TIMEOUT));
        if !owner.is_service() {
            let dated = |(name, gpus)| {
                let known = node.health.tenants.get(&name).filter(|known| known.gpus == gpus);
                (name, known.copied().unwrap_or(Tenant { gpus, since_ms: millis(now) }))
            };
            health.tenants =
                tenants.into_iter().filter(|(_, gpus)| !gpus.is_empty()).map(dated).collect();
            (health.busy, health.held_back) = Default::default();
            let moves = if health.tenants == node.health.tenants {
                Vec::new()
            } else {
                self.reseat(node, &health)
            };
            return Ok(self
                .change_health(node, health, now)
                .into_iter()
                .chain(moves)
                .chain([heard])
                .collect());
        }
        for holder in node
            .holders
            .iter()
            .filter(|holder| self.allocations[&holder.id].state != State::Granted)
        {
            // What ended before the agent came is now its to watch, and so is a process that is back.
            let is_back = (busy & holder.gpus) - node.held_back != GpuSet::EMPTY;
            if node.health.agent.is_none() || is_back {
                hold_back(&mut health, holder.gpus);
            }
        }
        // An agent that is ahead knew a store that has since been restored.
        let is_current = endings <= node.health.endings;
        health
            .held_back
            .retain(|&gpu, &mut ending| !is_current || ending > endings || busy.contains(gpu));
        health.busy = busy - node.held - health.held_back_gpus();
        let mut events = self.change_health(node, health, now);
        events.push(heard);
        Ok(events)
    }

    /// An operator vouches that nothing runs on the node but what is granted.
    pub(super) fn confirm(
        &self,
        name: &NodeName,
        keep_agent: bool,
        now: Duration,
    ) -> Result<Vec<Event>, Refusal> {
        let node = self.inventory.get(name).ok_or(Refusal::UnknownNode)?;
        let health = match keep_agent {
            true => Health {
                unconfirmed: false,
                held_back: BTreeMap::new(),
                ..Health::clone(&node.health)
            },
            false => {
                // The tenants are what the operator vouches for.
                if node.health.tenants.is_empty() || !node.health.silent || !node.holders.is_empty()
                {
                    Self::check_handover(node, Owner::Service)?;
                }
                Health { endings: node.health.endings, ..Health::default() }
            }
        };
        Ok(self.change_health(node, health, now))
    }

    pub(super) fn fall_silent(&self, name: &NodeName) -> Option<Event> {
        let health = Health { silent: true, ..Health::clone(&self.inventory.get(name)?.health) };
        Some(Event::Health(name.clone(), health))
    }

    /// Holds back the GPUs that some allocations have on nodes with an agent.
    pub(super) fn hold_back_gpus_of<'a>(
        &self,
        ended: impl IntoIterator<Item = &'a Allocation>,
    ) -> impl Iterator<Item = Event> {
        let mut changed = BTreeMap::new();
        for (name, gpus) in ended.into_iter().flat_map(|allocation| by_node(allocation.held())) {
            if let Some(node) = self.inventory.get(name).filter(|node| node.health.is_watched()) {
                hold_back(
                    changed.entry(name.clone()).or_insert_with(|| Health::clone(&node.health)),
                    gpus,
                );
            }
        }
        changed.into_iter().map(|(name, health)| Event::Health(name, health))
    }

    /// Also releases each expired or preempted allocation that has now been seen idle on all its nodes.
    fn change_health(&self, node: &Node, health: Health, now: Duration) -> Vec<Event> {
        if *node.health == health {
            return Vec::new();
        }
        let is_idle = |(name, gpus): (&NodeName, GpuSet)| {
            let own = if *name == node.name {
                Some(&health)
            } else {
                self.inventory.get(name).map(|other| &*other.health)
            };
            own.is_some_and(|own| own.is_watched() && !own.held_back_gpus().intersects(gpus))
        };
        let holders = node.holders.iter().map(|holder| &*self.allocations[&holder.id]);
        let over = holders.filter(|allocation| {
            allocation.state != State::Granted && by_node(allocation.held()).all(is_idle)
        });
        let released = self.released_and_forgotten(over, now);
        [Event::Health(node.name.clone(), health)].into_iter().chain(released).collect()
    }

    /// What is wrong with the GPUs and nodes that an allocation holds, for its holder to hear.
    pub fn explain_faults(&self, allocation: &Allocation) -> Vec<String> {
        let mut faults = Vec::new();
        for (name, gpus) in by_node(allocation.held()) {
            let Some(health) = self.inventory.get(name).map(|node| &node.health) else { continue };
            faults.extend(health.silent.then(|| format!("the agent of node {name} is silent")));
            let own = health.faults.iter().filter(|&(&gpu, _)| gpus.contains(gpu));
            faults.extend(
                own.map(|(gpu, reason)| format!("GPU {gpu} of node {name} is faulty: {reason}")),
            );
        }
        faults
    }
}

fn hold_back(health: &mut Health, gpus: GpuSet) {
    health.endings += 1;
    health.held_back.extend(gpus.iter().map(|gpu| (gpu, health.endings)));
}
