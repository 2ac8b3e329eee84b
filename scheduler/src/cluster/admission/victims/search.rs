//! The search for one preemptor's victims.
//!
//! It goes through the possible victims from the least harmful on, and makes an *attempt* whenever
//! enough nodes have come into reach. An attempt may take no victim of a higher class than the
//! search has come to, so the first that succeeds does the least harm. Harm decides first. A
//! tighter level and a cheaper set decide only between equal harms.

use super::attempt::Outcome;
use super::rules::{Stage, VictimClass, VictimRules};
use super::selection::Selection;
use super::shortlist::{Counted, Shortlist};
use super::{Preemption, Work};

use crate::cluster::admission::limits::{Limit, Limits};
use crate::cluster::admission::view::AdmissionView;
use crate::cluster::model::Allocation;
use crate::cluster::placement::{Access, NodeShare, PlacementQuery};

/// How many nodes the first attempt compares, beyond those that the containers need.
pub(super) const SPARE_NODES: usize = 16;
/// How many nodes an attempt compares at most for each stage, beyond two for each container.
const MAX_SPARE_NODES: usize = 128;
/// After how many priorities of one stage an attempt is made before the next priority counts.
const MAX_PRIORITY_ATTEMPTS: usize = 4;
const WORK_PER_SEARCH: Work = 100;
pub(super) const WORK_PER_NEW_NODE: Work = 4;

/// The least harmful preemption for a queued allocation; `None` if there is none, or no need.
pub(in crate::cluster::admission) fn find_victims<'a>(
    view: &AdmissionView<'a>,
    limits: &Limits<'a>,
    allocation: &'a Allocation,
    work: &mut Work,
) -> Option<Preemption> {
    let preemptor = view.entry_of(allocation);
    if limits.always_passed(&preemptor).is_some() {
        return None;
    }
    let limits: Vec<Limit> = limits.on(&preemptor).collect();
    let mut query = PlacementQuery::of(&allocation.spec);
    query.barred_models = view.quotas.barred_models(preemptor.queue, preemptor.milligpus);
    let mut search = |rules, access: Access| {
        VictimSearch { rules, limits: &limits, query: &query, access, work: &mut *work }.run()
    };

    // 1. Search with the claims that the preemptor has, or else with those that it would have after
    //    preempting in its own queue.
    let may_use = |holder| view.may_use_reservation(&preemptor, holder);
    let plain = VictimRules::new(view, preemptor, false);
    let lender_count = plain.lenders().len();
    let has_own_victims = plain.own_holdings(None).next().is_some();
    let mut best = search(plain, Access::Now(&may_use));
    if best.is_none() && has_own_victims {
        let trading = VictimRules::new(view, preemptor, true);
        if trading.lenders().len() > lender_count {
            best = search(trading, Access::Now(&may_use));
        }
    }

    // 2. A reservation of the queue's own does not shield borrowers from its guarantee.
    let is_of_own_queue = |holder| view.holder(holder).queue == preemptor.queue;
    let is_shield = |holder| is_of_own_queue(holder) && !may_use(holder);
    if best.is_none() && lender_count > 0 && view.plan.reservations.keys().copied().any(is_shield) {
        let may_use = |holder| is_of_own_queue(holder) || may_use(holder);
        let outcome = search(VictimRules::new(view, preemptor, false), Access::Now(&may_use));
        best = outcome.filter(|outcome| outcome.takes_borrowers);
    }

    let Preemption { shares, victims } = best?.preemption;
    let is_held_back = |share: &NodeShare| view.inventory[share.node].holds_back(share.claim);
    (!victims.is_empty() || shares.iter().any(is_held_back))
        .then_some(Preemption { shares, victims })
}

pub(super) struct VictimSearch<'a, 'b> {
    pub rules: VictimRules<'a>,
    pub limits: &'b [Limit<'a>],
    pub query: &'b PlacementQuery,
    pub access: Access<'b>,
    pub work: &'b mut Work,
}

impl<'a> VictimSearch<'a, '_> {
    fn run(&mut self) -> Option<Outcome> {
        let inventory = self.rules.view.inventory;
        let count_query = self.query.count_on_one_node(None);
        *self.work += WORK_PER_SEARCH;

        // 1. A limit that no victims make room under spares the search among nodes.
        let mut for_limits = Selection::default();
        for_limits.make_room(&self.rules, self.limits, self.work)?;
        if let Some(placement) = inventory.find(self.query, self.access) {
            let shares = placement.into_shares(self.query.amounts);
            let mut nowhere = self.cleared_nodes(&count_query, 0, &[], &for_limits);
            for_limits.spare_needless(&self.rules, self.limits, &mut nowhere);
            return self.outcome(for_limits, shares, 0, 0);
        }

        // 2. Start with the nodes whose GPUs are leaving anyway.
        let usable = inventory.survey(self.query, &count_query, Access::Eventually);
        let mut shortlist = Shortlist::new(inventory, &count_query, self.access, &usable);
        if let Some(name) = &self.query.node {
            shortlist.count(inventory.id(name)?, Counted::All);
            return self.attempt(&shortlist, 0);
        }
        for id in inventory.nodes_coming_free() {
            *self.work += WORK_PER_NEW_NODE;
            shortlist.count(id, Counted::Nothing);
        }

        // 3. Go on stage by stage.
        let free_room = inventory.survey(self.query, &count_query, self.access).room();
        Stage::ALL.into_iter().find_map(|stage| self.search_stage(stage, &mut shortlist, free_room))
    }

    fn search_stage(
        &mut self,
        stage: Stage,
        shortlist: &mut Shortlist,
        free_room: usize,
    ) -> Option<Outcome> {
        let containers = self.query.containers;
        let start = shortlist.nodes.len();
        let mut goal = containers + SPARE_NODES;
        let mut priority_attempts = 0;
        let mut holdings = self.rules.holdings(stage, |_| true).peekable();
        // The last stage is worth an attempt in any case, since small victims add up.
        if holdings.peek().is_none() {
            self.rules.ceiling = None;
            let is_last = stage == Stage::BelowGuarantee;
            return if is_last { self.attempt(shortlist, start) } else { None };
        }

        while let Some(holding) = holdings.next() {
            let is_new_node = shortlist.count_holding(holding);
            *self.work += if is_new_node { WORK_PER_NEW_NODE } else { 1 };
            if shortlist.room + free_room < containers {
                continue;
            }

            let listed = shortlist.nodes.len() - start;
            let has_reached_goal = listed >= goal && goal <= self.max_compared_nodes();
            let ends_priority =
                holdings.peek().is_none_or(|next| next.priority != holding.priority);
            if has_reached_goal {
                goal *= 4;
            } else if ends_priority && priority_attempts < MAX_PRIORITY_ATTEMPTS {
                priority_attempts += 1;
            } else if holdings.peek().is_some() {
                continue;
            }

            let is_in_same_queue = stage == Stage::OwnQueue;
            let class = VictimClass { is_in_same_queue, priority: holding.priority };
            self.rules.ceiling = (stage != Stage::BelowGuarantee).then_some(class);
            if let Some(outcome) = self.attempt(shortlist, start) {
                return Some(outcome);
            }
        }
        None
    }

    pub fn max_compared_nodes(&self) -> usize {
        2 * self.query.containers + MAX_SPARE_NODES
    }
}
