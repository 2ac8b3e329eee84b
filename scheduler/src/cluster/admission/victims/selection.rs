//! The victims of one preemption: those on its nodes, and those for room under its limits.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::Work;
use super::index::{Holding, Holdings};
use super::node::{room_among, vacancy_of};
use super::rules::{Harm, Stage, Taken, Victim, VictimRules};
use crate::cluster::admission::limits::Limit;
use crate::cluster::admission::quotas::QueueId;
use crate::cluster::model::NodeId;
use crate::cluster::placement::{Access, NodeQuery, NodeShare, cost_key};
use crate::resources::Vacancy;

const WORK_PER_VICTIM: Work = 4;

/// Some victims, as far as they are chosen.
#[derive(Default)]
pub(super) struct Selection<'a> {
    /// In the order in which they were chosen.
    pub victims: Vec<Victim<'a>>,
    sequences: BTreeSet<u64>,
    pub taken: Taken,
}

/// What a selection must still take, for the preemptor to be within a limit or a guarantee.
enum Shortage<'a> {
    Limit(Limit<'a>),
    /// The preemptor takes from a lender, but is not within its own guarantee.
    Claim,
}

/// The nodes on which a selection frees room.
pub(super) struct ClearedNodes<'b> {
    pub query: &'b NodeQuery,
    pub access: Access<'b>,
    pub containers: usize,
    /// Each node, with its vacancy once the victims have left.
    pub freed: BTreeMap<NodeId, Vacancy>,
}

impl<'a> Selection<'a> {
    pub fn contains(&self, sequence: u64) -> bool {
        self.sequences.contains(&sequence)
    }

    pub fn add(&mut self, victim: Victim<'a>, rules: &VictimRules) {
        if self.sequences.insert(victim.allocation.sequence) {
            rules.take(&victim, &mut self.taken);
            self.victims.push(victim);
        }
    }

    pub fn into_sequences(self) -> BTreeSet<u64> {
        self.sequences
    }

    pub fn harm(&self, rules: &VictimRules) -> Harm {
        let mut taken = Taken::default();
        let mut harm = Harm::default();
        for victim in &self.victims {
            harm = harm.plus(rules.harm_beside(victim, &taken).unwrap_or(victim.harm));
            rules.take(victim, &mut taken);
        }
        harm
    }
}

/// Room under limits.
impl<'a> Selection<'a> {
    /// Adds victims until the preemptor is within its limits; `None` if there are too few.
    pub fn make_room(
        &mut self,
        rules: &VictimRules<'a>,
        limits: &[Limit<'a>],
        work: &mut Work,
    ) -> Option<()> {
        while let Some(shortage) = self.shortage(rules, limits) {
            let mut holdings: Box<dyn Iterator<Item = &Holding>> = match &shortage {
                Shortage::Claim => Box::new(rules.own_holdings(None)),
                Shortage::Limit(Limit { user: Some(user), .. }) => {
                    Box::new(rules.own_holdings(Some(user)))
                }
                Shortage::Limit(limit) => {
                    let is_under =
                        |leaf: QueueId| rules.view.quotas[leaf].path.contains(&limit.queue);
                    Box::new(
                        Stage::ALL
                            .map(|stage| rules.holdings(stage, is_under))
                            .into_iter()
                            .flatten(),
                    )
                }
            };
            while self.has(&shortage, rules) {
                *work += WORK_PER_VICTIM;
                let allocation = rules.view.allocations.live(holdings.next()?.sequence);
                if let Some(victim) = rules.victim(allocation)
                    && rules.harm_beside(&victim, &self.taken).is_some()
                {
                    self.add(victim, rules);
                }
            }
        }
        Some(())
    }

    fn shortage(&self, rules: &VictimRules, limits: &[Limit<'a>]) -> Option<Shortage<'a>> {
        let mut shortages = limits.iter().copied().map(Shortage::Limit).chain([Shortage::Claim]);
        shortages.find(|shortage| self.has(shortage, rules))
    }

    fn has(&self, shortage: &Shortage, rules: &VictimRules) -> bool {
        let wanted = rules.preemptor.charge;
        let view = &rules.view;
        match shortage {
            Shortage::Limit(limit) => {
                if limit.used + wanted <= limit.maximum {
                    return false;
                }
                let taken = match limit.user {
                    Some(_) => self.taken.of_user,
                    None => self.taken.within(limit.queue, view),
                };
                let leaving: usize =
                    holdings_under(limit, rules).map(|under| under.leaving_charge).sum();
                limit.used + wanted > limit.maximum + taken + leaving
            }
            Shortage::Claim => {
                let lenders = self.taken.queues().filter_map(|queue| rules.lender(queue));
                lenders.flat_map(|lender| &lender.claims).any(|claim| {
                    let given_up = self.taken.within(claim.queue, view);
                    !view.quotas[claim.queue].stays_within(claim.charge + given_up, wanted)
                })
            }
        }
    }

    /// Adds allocations that have notice already, until the preemptor is within its limits once the
    /// selection's own victims have left. So the preemptor does not wait for all that leave.
    pub fn add_leaving(&mut self, rules: &VictimRules<'a>, limits: &[Limit<'a>]) -> Option<()> {
        let view = &rules.view;
        for limit in limits {
            let counts = |victim: &&Victim| {
                view.quotas[victim.queue].path.contains(&limit.queue)
                    && limit.user.is_none_or(|user| *user == victim.allocation.spec.user)
            };
            let charge_of = |victim: &Victim| victim.allocation.spec.charge();
            let freed: usize = self.victims.iter().filter(counts).map(charge_of).sum();
            let mut excess =
                (limit.held() + rules.preemptor.charge).saturating_sub(limit.maximum + freed);

            // A needless notice would otherwise be withdrawn, so those come first.
            let leaving = holdings_under(limit, rules).flat_map(|holdings| &holdings.leaving);
            let mut sequences = view.plan.needless_notices.iter().chain(leaving);
            while excess > 0 {
                let sequence = *sequences.next()?;
                let victim = rules.victim(view.allocations.live(sequence));
                if let Some(victim) =
                    victim.filter(|victim| counts(&victim) && !self.contains(sequence))
                {
                    excess = excess.saturating_sub(charge_of(&victim));
                    self.add(victim, rules);
                }
            }
        }
        Some(())
    }
}

/// The holdings of each leaf queue under a limit, or of the limit's user.
fn holdings_under<'a>(
    limit: &Limit,
    rules: &VictimRules<'a>,
) -> impl Iterator<Item = &'a Holdings> {
    let view = rules.view;
    let queues = view.quotas.iter().enumerate().skip(limit.queue);
    let inside = queues.take_while(|(_, queue)| queue.path.contains(&limit.queue));
    inside.map(move |(queue, _)| view.victims.of(queue, limit.user))
}

/// Sparing victims.
impl<'a> Selection<'a> {
    /// Drops each victim without which the preemptor still fits, the most harmful first. A large
    /// victim that was chosen late can make earlier ones needless.
    pub fn spare_needless(
        &mut self,
        rules: &VictimRules<'a>,
        limits: &[Limit<'a>],
        cleared: &mut ClearedNodes,
    ) {
        let inventory = rules.view.inventory;
        let query = cleared.query;
        let room_on = |id: NodeId, vacancy: &Vacancy| room_among(&inventory[id], query, vacancy);
        let mut room: usize = cleared.freed.iter().map(|(&id, freed)| room_on(id, freed)).sum();

        let mut by_harm = self.victims.clone();
        by_harm.sort_by_key(|victim| Reverse(victim.harm));
        for victim in by_harm {
            let mut room_left = room;
            let mut remaining = Vec::new();
            for (name, _) in victim.allocation.held_gpus() {
                let Some(id) = inventory.id(name) else { continue };
                let Some(freed) = cleared.freed.get(&id) else { continue };
                let Some(holder) = inventory[id].holder(victim.allocation.sequence) else {
                    continue;
                };
                let mut without = freed.clone();
                without.book(&holder.booking);
                room_left = room_left + room_on(id, &without) - room_on(id, freed);
                remaining.push((id, without));
            }
            if room_left < cleared.containers {
                continue;
            }
            rules.give_back(&victim, &mut self.taken);
            if self.shortage(rules, limits).is_some() {
                rules.take(&victim, &mut self.taken);
                continue;
            }
            self.sequences.remove(&victim.allocation.sequence);
            cleared.freed.extend(remaining);
            room = room_left;
        }
        self.victims.retain(|victim| self.sequences.contains(&victim.allocation.sequence));
    }
}

impl ClearedNodes<'_> {
    /// Counts a node among the cleared ones.
    pub fn add(&mut self, id: NodeId, selection: &Selection, rules: &VictimRules) {
        let node = &rules.view.inventory[id];
        let mut freed = vacancy_of(node, self.query, self.access);
        for holder in node.holders.iter().filter(|holder| selection.contains(holder.sequence)) {
            freed.release(&holder.booking);
        }
        self.freed.insert(id, freed);
    }

    /// The containers, on as few nodes as hold them, and the sum of their cost keys.
    pub fn place(&self, rules: &VictimRules) -> Option<(Vec<NodeShare>, u128)> {
        let inventory = rules.view.inventory;
        let mut rooms = Vec::new();
        for (&id, freed) in &self.freed {
            rooms.push((room_among(&inventory[id], self.query, freed), id, freed));
        }
        rooms.sort_by_key(|&(room, id, _)| (Reverse(room), &inventory[id].name));

        let mut wanted = self.containers;
        let mut shares = Vec::new();
        let mut set_costs = 0;
        for (room, id, freed) in rooms {
            let containers = room.min(wanted).max(1);
            let node = &inventory[id];
            self.query.cost_in(node, freed, containers)?;
            let (share, cost) = self.query.place_in((id, node), freed, containers)?;
            shares.push(share);
            set_costs += u128::from(cost_key(self.query.policy, cost));
            wanted -= room.min(wanted);
            if wanted == 0 {
                return Some((shares, set_costs));
            }
        }
        None
    }
}
