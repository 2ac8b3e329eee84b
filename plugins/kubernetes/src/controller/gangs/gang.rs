//! One allocation for pods, with the little that only we remember of it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashSet;
use tightknit_client::{Allocation, Room, State};

use super::verdict::Standing;
use crate::controller::cluster::{Cluster, Life, Pod};
use crate::controller::names;

/// For a node's plugin to report that an ended pod's GPUs are free.
const REPORT_TIME: Duration = Duration::from_secs(10);

pub struct Gang {
    pub allocation: Allocation,
    pub read_at: Instant,
    /// When we first saw it granted. Time in which we were down does not count against it.
    pub granted_at: Option<Instant>,
    /// Our watch shows it only a moment later.
    pub is_started: bool,
    pub is_steered: bool,
    pub is_stopped: bool,
    /// Those that the service has, and when we last compared.
    pub rooms: Option<(BTreeMap<String, Room>, Instant)>,
    /// A pod that has succeeded may be deleted at no harm.
    succeeded: FxHashSet<String>,
    ended_at: Option<Instant>,
}

impl Gang {
    pub fn new(allocation: Allocation) -> Self {
        let mut gang = Self {
            allocation: Allocation::default(),
            read_at: Instant::now(),
            granted_at: None,
            is_started: false,
            is_steered: false,
            is_stopped: false,
            rooms: None,
            succeeded: FxHashSet::default(),
            ended_at: None,
        };
        gang.update(allocation);
        gang
    }

    pub fn update(&mut self, mut allocation: Allocation) {
        // A released allocation shows no seats, and its pods may still be on them.
        if allocation.containers.is_empty() {
            allocation.containers = std::mem::take(&mut self.allocation.containers);
        }
        self.granted_at =
            self.granted_at.or((allocation.state == State::Granted).then(Instant::now));
        (self.allocation, self.read_at) = (allocation, Instant::now());
    }

    /// Those that exist, in order.
    pub fn pods(&self, cluster: &Cluster) -> Vec<Arc<Pod>> {
        self.allocation.pods.iter().filter_map(|pod| cluster.pods.get(&pod.uid).cloned()).collect()
    }

    pub fn standings(&mut self, cluster: &Cluster) -> Vec<Standing> {
        for pod in self.pods(cluster) {
            self.is_steered |= pod.note(names::GANG).is_some()
                && pod.note(names::ALLOCATION) == Some(&self.allocation.id);
            self.succeeded.extend((pod.life == Life::Succeeded).then(|| pod.uid.clone()));
        }
        (0..self.allocation.pods.len()).map(|index| self.standing(cluster, index)).collect()
    }

    fn standing(&self, cluster: &Cluster, index: usize) -> Standing {
        let uid = &self.allocation.pods[index].uid;
        let seat = self.allocation.containers.get(index).map(|container| &container.node);
        let machine = seat.and_then(|node| cluster.machines.get(node));
        let is_node_gone = seat.is_some() && machine.is_none_or(|machine| machine.host.is_none());
        let pod = match cluster.pods.get(uid) {
            _ if self.succeeded.contains(uid) => return Standing::Succeeded,
            None => return Standing::Gone("was deleted"),
            Some(pod) => pod,
        };
        match (pod.life, &pod.node) {
            (Life::Failed, _) => Standing::Gone("failed"),
            _ if is_node_gone => Standing::Gone("lost its node"),
            // On a lost node it would be terminating for ever.
            (Life::Terminating, Some(_))
                if machine.is_some_and(|machine| machine.is_reporting()) =>
            {
                Standing::Leaving("was deleted")
            }
            (Life::Terminating, _) => Standing::Gone("was deleted"),
            (_, Some(node)) if Some(node) == seat => Standing::Bound,
            (_, Some(_)) => Standing::Astray,
            _ if self.is_started => Standing::Unbound,
            _ if pod.is_gated() || pod.note(names::GANG).is_none() => Standing::Held,
            _ => Standing::Unbound,
        }
    }

    /// Whether the ledger still has its pods on their seats. Released then, it would preempt others for GPUs that are free.
    pub fn lingers(&mut self, cluster: &Cluster) -> bool {
        let is_tenant = |(pod, seat): (&tightknit_client::Pod, &tightknit_client::Container)| {
            let entry = cluster
                .machines
                .get(&seat.node)
                .filter(|machine| machine.is_reporting())
                .and_then(|machine| machine.entry.as_ref());
            entry.is_some_and(|entry| {
                entry.node.tenants.iter().any(|tenant| tenant.name == pod.name)
            })
        };
        self.allocation.pods.iter().zip(&self.allocation.containers).any(is_tenant)
            && self.ended_at.get_or_insert_with(Instant::now).elapsed() < REPORT_TIME
    }
}
