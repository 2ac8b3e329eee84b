//! Which of two queues is served first.

use std::cmp::Ordering;

use super::{Queue, QueueId, Quotas};
use crate::cluster::placement::ClusterSize;
use crate::resources::MILLI;

/// One, in the fixed point of [`FairShare::ratio`].
const RATIO_ONE: f64 = (1_u64 << 32) as f64;

/// How much of its guarantee a queue uses. A lower share is served first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FairShare {
    /// It comes first, so that past usage never keeps a queue from its guarantee.
    standing: Standing,
    /// The queue's load by its weight, with 32 bits of fraction. No weight counts as one GPU.
    ratio: u64,
}

/// How what a queue uses now compares with what it is owed.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    BelowOwnGuarantee,
    /// Below its own guarantee plus an equal part of its parent's spare.
    BelowWeight,
    #[default]
    Borrowing,
}

impl FairShare {
    pub fn of(queue: &Queue, cluster: ClusterSize) -> Self {
        let used = queue.used() as f64;
        let standing = if queue.used() < queue.quota.guaranteed {
            Standing::BelowOwnGuarantee
        } else if used < queue.weight {
            Standing::BelowWeight
        } else {
            Standing::Borrowing
        };
        // The present load goes by the queue's dominant resource: its share of the cluster's cores
        // or memory counts as the same share of the GPUs, if that is more.
        let share_of_amounts = queue.status.held_amounts.dominant_share_of(cluster.amounts);
        let of_gpus = queue.status.held_milligpus + queue.nominated;
        let present = (of_gpus as f64).max(share_of_amounts * (cluster.gpus * MILLI) as f64);
        // The mean of the present and the past is a charge too. So a queue that counts its past
        // compares with one that does not, and under steady use the two are level.
        let load = match &queue.accounts {
            Some(accounts) => f64::midpoint(present, accounts.average_gpus() * MILLI as f64),
            None => present,
        };
        Self { standing, ratio: (load * RATIO_ONE / queue.weight.max(MILLI as f64)) as u64 }
    }
}

impl Quotas {
    /// Which of two queues is served first: the one with the lower fair share, at the first depth
    /// at which the shares on their paths differ.
    pub fn compare(&self, one: QueueId, other: QueueId) -> Ordering {
        let one = self[one].path.as_slice();
        let other = self[other].path.as_slice();
        let share_at =
            |path: &[QueueId], depth: usize| self[path[depth.min(path.len() - 1)]].fair_share;
        for depth in 0..one.len().max(other.len()) {
            let order = share_at(one, depth).cmp(&share_at(other, depth));
            if order.is_ne() {
                return order;
            }
        }
        Ordering::Equal
    }
}
