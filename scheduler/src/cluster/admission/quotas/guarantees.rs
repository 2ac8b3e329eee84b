//! What one queue can claim from another by preemption.
//!
//! A queue's *spare* is the part of its guarantee that it has given to none of its children. A
//! child *contends* for the spare while it holds and asks for more than its own guarantee.
//!
//! - Against queues outside the parent, a child can claim its own guarantee and all of the spare.
//! - Against its siblings, it can claim its *share*: its own guarantee and an equal part of the
//!   spare for each contender, rounded down.
//!
//! A parent's part of the spare above it is spare for its children in turn. The cluster itself has
//! no spare, so a queue at the top of the tree has only its own guarantee.
//!
//! Preemption cannot go round in a circle. Where the paths of two queues part, one side must stay
//! within its share and the other be beyond its own, so the first is never open to a claim in
//! return. And no claim is left without a lender: shares add up to at most the parent's, so a queue
//! beyond its share always has a child beyond its own.

use smallvec::SmallVec;

use super::{Queue, QueueId, Quotas};
use crate::cluster::model::MAX_QUEUE_DEPTH;
use crate::resources::MILLI;

/// What counts as a queue's guarantee, for one claim.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Guarantee {
    pub queue: QueueId,
    pub charge: usize,
}

/// The guarantees of some queues on one path, outermost first.
pub(crate) type Guarantees = SmallVec<[Guarantee; MAX_QUEUE_DEPTH]>;

/// What a queue must know of its children to share out its spare.
#[derive(Debug, Default)]
pub(super) struct Spare {
    children: usize,
    /// The sum of the children's own guarantees.
    given: usize,
    /// How many children contend.
    contenders: usize,
}

impl Spare {
    /// The spare, where the queue's guarantee counts as this much.
    fn of(&self, guarantee: usize) -> usize {
        guarantee.saturating_sub(self.given)
    }
}

impl Queue {
    /// The queue's own guarantee with a part of its parent's spare, as far as it may hold that.
    fn guarantee_with(&self, spare: usize) -> usize {
        (self.quota.guaranteed + spare).min(self.quota.maximum)
    }
}

/// Claims.
impl Quotas {
    /// The queues on a preemptor's side that must each stay within a guarantee, for it to take a
    /// victim of another leaf. The path is empty if the two leaves are one.
    pub fn claim_path(&self, preemptor: QueueId, victim: QueueId) -> Guarantees {
        let parting = self.common_depth(preemptor, victim);
        self.claim_below(&self.shares(preemptor, preemptor)[parting..])
    }

    /// The queues on a victim's side that must each be beyond a guarantee, for a preemptor of
    /// another leaf to take it. The path is empty if the two leaves are one.
    pub fn lender_path(&self, preemptor: QueueId, victim: QueueId) -> Guarantees {
        let parting = self.common_depth(preemptor, victim);
        Guarantees::from_slice(&self.shares(victim, preemptor)[parting..])
    }

    /// The most that a leaf can claim from anyone.
    pub fn guarantee_of(&self, leaf: QueueId) -> usize {
        self[leaf].quota.claimable
    }

    /// Whether a leaf has a claim to a further charge against any other queue, once its
    /// allocations with notice have left.
    pub fn is_within_guarantee(&self, leaf: QueueId, more: usize) -> bool {
        let queue = &self[leaf];
        if queue.stays_within(queue.quota.guaranteed, more) {
            return true;
        }
        if !queue.stays_within(self.guarantee_of(leaf), more) {
            return false;
        }
        let is_owed = |claim: &Guarantee| self[claim.queue].stays_within(claim.charge, more);
        let shares = self.shares(leaf, leaf);
        (0..shares.len()).any(|parting| self.claim_below(&shares[parting..]).iter().all(is_owed))
    }

    /// The largest charge for which [`Self::is_within_guarantee`] holds.
    pub fn headroom(&self, leaf: QueueId) -> usize {
        let queue = &self[leaf];
        let own = queue.room_within(queue.quota.guaranteed);
        let most = queue.room_within(self.guarantee_of(leaf));
        if own == most {
            return own;
        }
        let shares = self.shares(leaf, leaf);
        let room = |claim: &Guarantee| self[claim.queue].room_within(claim.charge);
        let claims = (0..shares.len()).map(|parting| self.claim_below(&shares[parting..]));
        claims.filter_map(|claim| claim.iter().map(room).min()).fold(own, usize::max).min(most)
    }

    /// How many queues the paths of two queues have in common.
    fn common_depth(&self, one: QueueId, other: QueueId) -> usize {
        self[one].path.iter().zip(&self[other].path).take_while(|(a, b)| a == b).count()
    }

    /// The share of each queue on the path of a leaf. The queues of the `claimant` count as
    /// contenders, so that the answer is the same before its request has joined the queue.
    fn shares(&self, leaf: QueueId, claimant: QueueId) -> Guarantees {
        let claimants_path = &self[claimant].path;
        let mut shares = Guarantees::new();
        for (depth, &id) in self[leaf].path.iter().enumerate() {
            let part = shares.last().map_or(0, |parent| {
                let spare = &self[parent.queue].spare;
                let claimant_joins = claimants_path.get(depth - 1) == Some(&parent.queue)
                    && claimants_path.get(depth).is_some_and(|&own| !self[own].contends);
                let contenders = spare.contenders + usize::from(claimant_joins);
                spare.of(parent.charge) / MILLI / contenders.max(1) * MILLI
            });
            shares.push(Guarantee { queue: id, charge: self[id].guarantee_with(part) });
        }
        shares
    }

    /// The claim of the queues at the end of a path: the first has its share, and each other has
    /// all of its parent's spare.
    fn claim_below(&self, shares: &[Guarantee]) -> Guarantees {
        let mut claim = Guarantees::from_slice(shares);
        for depth in 1..claim.len() {
            let parent = claim[depth - 1];
            let spare = self[parent.queue].spare.of(parent.charge);
            claim[depth].charge = self[claim[depth].queue].guarantee_with(spare);
        }
        claim
    }
}

/// Keeping the spares up to date.
impl Quotas {
    /// Works out all that follows from the queues' own guarantees, after those have changed.
    pub(super) fn share_spare_guarantees(&mut self) {
        for id in 0..self.queues.len() {
            // A queue comes before its children, so its sums start before they add to them.
            let queue = &mut self.queues[id];
            queue.spare.children = 0;
            queue.spare.given = 0;
            let guaranteed = queue.quota.guaranteed;
            if let Some(parent) = queue.parent() {
                let spare = &mut self.queues[parent].spare;
                spare.children += 1;
                spare.given += guaranteed;
            }
        }

        for id in 0..self.queues.len() {
            let mut spare = 0;
            let mut equal_part = 0.0;
            if let Some(parent) = self[id].parent() {
                let parent = &self[parent];
                spare = parent.spare.of(parent.quota.claimable);
                let spare_weight = (parent.weight - parent.spare.given as f64).max(0.0);
                equal_part = spare_weight / parent.spare.children as f64;
            }
            let queue = &mut self.queues[id];
            queue.quota.claimable = queue.guarantee_with(spare);
            queue.weight = queue.quota.guaranteed as f64 + equal_part;
        }
    }

    /// Counts a queue among its parent's contenders, or no longer, after a change to its counts.
    pub(super) fn review_contender(&mut self, id: QueueId) {
        let queue = &mut self.queues[id];
        let contends = queue.held + queue.waiting > queue.quota.guaranteed;
        let contended = std::mem::replace(&mut queue.contends, contends);
        if let Some(parent) = queue.parent() {
            let contenders = &mut self.queues[parent].spare.contenders;
            *contenders = *contenders + usize::from(contends) - usize::from(contended);
        }
    }
}
