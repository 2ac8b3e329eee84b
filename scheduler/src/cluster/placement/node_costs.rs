//! What each number of a gang's containers costs on a node, worked out once for each group.

use std::rc::Rc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::access::Access;
use super::gang::{Share, ShareRule, SplitScore};
use super::inventory::Inventory;
use super::node_query::NodeQuery;
use super::rooms::FittingNode;
use crate::cluster::model::Cost;
use crate::solver::{JointPlacement, JointRequest};

pub(super) struct NodeCosts<'a> {
    inventory: &'a Inventory,
    pub query: &'a NodeQuery,
    access: Access<'a>,
    /// The containers of the whole gang.
    pub containers: usize,
    /// Whether a dearer set that reaches more NICs is of any interest.
    counts_nics: bool,
    /// By the group's position in the survey.
    known: FxHashMap<usize, Rc<GroupCosts>>,
    /// Whether every cost so far is proven the best.
    pub all_optimal: bool,
}

/// What is the same for all nodes of a group.
pub(super) struct GroupCosts {
    /// For 1, 2, 3… containers, up to a node's room: the cheapest set, and then each cheapest that
    /// reaches more NICs than the one before.
    sets: Vec<SmallVec<[JointPlacement; 1]>>,
    free_gpus: usize,
}

impl GroupCosts {
    /// The lowest cost of some containers; `None` if a rule allows no such share.
    pub fn cost_of(&self, containers: usize, rule: ShareRule) -> Option<Cost> {
        if containers < rule.least_containers {
            return None;
        }
        let sets = self.sets.get(containers - 1)?;
        sets.iter().find(|set| usize::from(set.nics) >= rule.least_nics).map(Cost::of)
    }

    /// Each share that a rule allows, with its lowest cost, smallest first.
    pub fn shares(&self, rule: ShareRule) -> impl Iterator<Item = (usize, Cost)> {
        let counts = rule.least_containers..=self.sets.len();
        counts.filter_map(move |containers| Some((containers, self.cost_of(containers, rule)?)))
    }

    pub fn least_share(&self, rule: ShareRule) -> Option<usize> {
        self.shares(rule).next().map(|(containers, _)| containers)
    }

    pub fn most_nics(&self) -> usize {
        self.sets.iter().flatten().map(|set| set.nics.into()).max().unwrap_or(0)
    }

    pub fn score_of(&self, containers: usize, rule: ShareRule) -> SplitScore {
        match self.cost_of(containers, rule) {
            Some(cost) => SplitScore::of_node(rule, cost.value, self.free_gpus),
            None => SplitScore::IMPOSSIBLE,
        }
    }
}

impl<'a> NodeCosts<'a> {
    pub fn new(
        inventory: &'a Inventory,
        (query, access): (&'a NodeQuery, Access<'a>),
        containers: usize,
        counts_nics: bool,
    ) -> Self {
        let known = FxHashMap::default();
        Self { inventory, query, access, containers, counts_nics, known, all_optimal: true }
    }

    pub fn on(&mut self, fitting: FittingNode) -> Rc<GroupCosts> {
        if let Some(costs) = self.known.get(&fitting.fit) {
            return Rc::clone(costs);
        }

        let node = &self.inventory[fitting.id];
        let available = self.query.available_gpus(node, self.access.on(node));
        let reachable_nics = node.solver.nics().count(available & node.gpus.usable);
        let mut sets = Vec::new();
        for containers in 1..=fitting.room {
            let most_nics = reachable_nics.min(containers * self.query.gpus);
            let mut request = self.query.solver_request(available, containers);
            let mut of_count = SmallVec::new();
            while let Ok(set) = node.solver.place_joint(&request) {
                self.all_optimal &= set.optimal;
                of_count.push(set);
                if !self.counts_nics || usize::from(set.nics) >= most_nics {
                    break;
                }
                request = JointRequest { least_nics: set.nics + 1, ..request };
            }
            sets.push(of_count);
        }
        let free = if self.access.is_immediate() { node.free() } else { available };
        let costs = Rc::new(GroupCosts { sets, free_gpus: free.len() });
        self.known.insert(fitting.fit, Rc::clone(&costs));
        costs
    }

    /// The score of a whole split.
    pub fn score_of(&mut self, shares: &[Share], rule: ShareRule) -> SplitScore {
        let gpus_each = self.query.gpus;
        let gpus_by_node = shares.iter().map(|share| (share.node.id, share.containers * gpus_each));
        let mut score = SplitScore::of_cost(self.inventory.domain_tree().span(gpus_by_node).cost);
        for share in shares {
            score += self.on(share.node).score_of(share.containers, rule);
        }
        score
    }
}
