//! The allocations that preemption could take, by queue and by user, least harmful first. The index
//! stays empty while preemption is off.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use crate::cluster::admission::quotas::{QueueId, Quotas, User};
use crate::cluster::model::{Allocation, NodeId, State};
use crate::cluster::placement::Inventory;

/// An allocation's GPUs on one node. Holdings compare by their fields, in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Holding {
    pub priority: i32,
    /// The charge of the allocation on all its nodes.
    pub charge: u32,
    granted_ms: Reverse<u64>,
    pub sequence: u64,
    pub node: NodeId,
    pub gpus: u8,
}

/// The allocations of one queue, or of one user in it, that hold GPUs.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    /// Of the allocations that can be given notice.
    pub running: BTreeSet<Holding>,
    /// The sequence numbers of the allocations that have notice.
    pub leaving: BTreeSet<u64>,
    pub leaving_charge: usize,
}

/// A leaf queue, and where it limits its users, one of those.
type Scope = (QueueId, Option<User>);

#[derive(Debug, Default)]
pub(crate) struct VictimIndex {
    by_scope: FxHashMap<Scope, Holdings>,
}

static NO_HOLDINGS: Holdings =
    Holdings { running: BTreeSet::new(), leaving: BTreeSet::new(), leaving_charge: 0 };

impl VictimIndex {
    /// The holdings of a leaf queue, or of a user in one that limits its users.
    pub(super) fn of(&self, queue: QueueId, user: Option<&User>) -> &Holdings {
        self.by_scope.get(&(queue, user.cloned())).unwrap_or(&NO_HOLDINGS)
    }

    pub fn insert(&mut self, allocation: &Allocation, quotas: &Quotas, inventory: &Inventory) {
        for scope in scopes_of(allocation, quotas) {
            let is_preemptible = quotas[scope.0].status.preemptible;
            let holdings = self.by_scope.entry(scope).or_default();
            if allocation.is_leaving() {
                holdings.leaving.insert(allocation.sequence);
                holdings.leaving_charge += allocation.spec.charge();
            } else if is_preemptible && allocation.state == State::Granted {
                holdings.running.extend(holdings_of(allocation, inventory));
            }
        }
    }

    pub fn remove(&mut self, allocation: &Allocation, quotas: &Quotas, inventory: &Inventory) {
        for scope in scopes_of(allocation, quotas) {
            let Some(holdings) = self.by_scope.get_mut(&scope) else { continue };
            if holdings.leaving.remove(&allocation.sequence) {
                holdings.leaving_charge -= allocation.spec.charge();
            }
            for holding in holdings_of(allocation, inventory) {
                holdings.running.remove(&holding);
            }
            if holdings.running.is_empty() && holdings.leaving.is_empty() {
                self.by_scope.remove(&scope);
            }
        }
    }
}

fn scopes_of(allocation: &Allocation, quotas: &Quotas) -> Vec<Scope> {
    if quotas.settings.grace_seconds().is_none() || allocation.held_containers().is_empty() {
        return Vec::new();
    }
    let queue = quotas.queue_of(&allocation.spec);
    let mut scopes = vec![(queue, None)];
    if quotas[queue].quota.user_limit.is_some() {
        scopes.push((queue, Some(allocation.spec.user.clone())));
    }
    scopes
}

fn holdings_of(allocation: &Allocation, inventory: &Inventory) -> impl Iterator<Item = Holding> {
    allocation.held_gpus().filter_map(|(name, gpus)| {
        Some(Holding {
            priority: allocation.spec.priority,
            charge: allocation.spec.charge() as u32,
            granted_ms: Reverse(allocation.granted_ms.unwrap_or(0)),
            sequence: allocation.sequence,
            node: inventory.id(name)?,
            gpus: gpus.len() as u8,
        })
    })
}
