//! The tests of the next round.

use std::collections::VecDeque;

use super::campaign::{Campaign, Group, Node, Norms, Test};
use super::panel::Series;

/// A campaign ends after this many rounds, whatever is still in doubt.
const MAX_ROUNDS: usize = 12;
/// How many free partners are looked at for one that a node has not met.
const PARTNERS_CONSIDERED: usize = 16;

impl Campaign {
    /// The tests of the next round, no two of which share a node. None means that the campaign is
    /// over.
    pub fn next_round(&mut self) -> Vec<Test> {
        if self.round == MAX_ROUNDS {
            return Vec::new();
        }
        let mut round = Round {
            is_taken: self.nodes.iter().map(|node| node.has_left).collect(),
            tests: Vec::new(),
        };
        for group in &self.groups {
            let planner = Planner { campaign: self, group, norms: self.norms(group) };
            planner.plan(&mut round);
        }
        if !round.tests.is_empty() {
            self.round += 1;
        }
        round.tests
    }
}

struct Round {
    is_taken: Vec<bool>,
    tests: Vec<Test>,
}

impl Round {
    fn add(&mut self, test: Test) {
        for node in test.nodes() {
            self.is_taken[node] = true;
        }
        self.tests.push(test);
    }

    fn is_free(&self, node: usize) -> bool {
        !self.is_taken[node]
    }
}

/// Plans for the nodes of one kind.
struct Planner<'a> {
    campaign: &'a Campaign,
    group: &'a Group,
    norms: Norms,
}

impl Planner<'_> {
    /// Each step takes the nodes that the steps before it have left free.
    fn plan(&self, round: &mut Round) {
        self.test_within(round, |series| series.best.is_none() && !series.has_failed());
        self.pair_newcomers(round);
        self.pair_with_good_nodes(round);
        self.test_within(round, |series| self.needs_repeat_within(series));
        self.test_uplinks(round);
    }

    fn node(&self, index: usize) -> &Node {
        &self.campaign.nodes[index]
    }

    fn is_good(&self, node: usize) -> bool {
        self.passes(&self.node(node).network, self.norms.network.upper_quartile)
    }

    fn passes(&self, series: &Series, mark: u32) -> bool {
        series.best.is_some_and(|best| !self.group.standard.falls_short(best, mark))
    }

    fn test_within(&self, round: &mut Round, is_needed: impl Fn(&Series) -> bool) {
        if self.group.kind.gpus < 2 {
            return;
        }
        for &index in &self.group.nodes {
            let node = self.node(index);
            if node.is_judged && round.is_free(index) && is_needed(&node.gpus) {
                round.add(Test::Within(index));
            }
        }
    }

    fn needs_repeat_within(&self, series: &Series) -> bool {
        !self.passes(series, self.norms.gpus.upper_quartile)
            && !self.group.standard.is_repeated(series)
            && !series.is_given_up()
    }

    /// Pairs the nodes that have had no partner yet, within their racks.
    fn pair_newcomers(&self, round: &mut Round) {
        let mut alone_in_rack = Vec::new();
        for &rack in &self.group.racks {
            let members = &self.campaign.racks[rack].nodes;
            let mut newcomers = members.clone();
            newcomers.retain(|&index| {
                let node = self.node(index);
                let is_new = node.network.best.is_none() && !node.network.has_failed();
                node.is_judged && round.is_free(index) && is_new
            });
            for pair in newcomers.chunks_exact(2) {
                round.add(Test::Pair(pair[0], pair[1]));
            }
            if members.len() == 1 {
                alone_in_rack.extend(newcomers);
            }
        }
        for pair in alone_in_rack.chunks_exact(2) {
            round.add(Test::Pair(pair[0], pair[1]));
        }
    }

    fn needs_partner(&self, index: usize) -> bool {
        let node = self.node(index);
        let series = &node.network;
        if !node.is_judged || series.is_given_up() {
            return false;
        }
        if self.is_good(index) {
            // Among three nodes, two pairs that share the slow node would look like the norm.
            return self.group.nodes.len() == 3 && series.partners.len() < 2;
        }
        let is_confirmed = self.group.standard.is_repeated(series)
            && self.campaign.is_own_fault(index, |other| self.is_good(other));
        !is_confirmed
    }

    /// Gives each suspect, and each node that is left over, a good partner.
    fn pair_with_good_nodes(&self, round: &mut Round) {
        let free_and_good = |nodes: &[usize], round: &Round| -> VecDeque<usize> {
            let nodes = nodes.iter().copied();
            nodes.filter(|&node| round.is_free(node) && self.is_good(node)).collect()
        };

        // 1. Within the node's rack. If its good nodes are all taken, the node waits for one.
        let mut without_good_neighbour = Vec::new();
        for &rack in &self.group.racks {
            let members = &self.campaign.racks[rack].nodes;
            let may_become_partner = |&node: &usize| {
                let is_untested = self.node(node).network.best.is_none() && !round.is_free(node);
                !self.node(node).has_left && (self.is_good(node) || is_untested)
            };
            let is_worth_waiting = members.iter().any(may_become_partner);
            let mut partners = free_and_good(members, round);
            let mut good_mates = members.clone();
            good_mates.retain(|&mate| self.is_good(mate) && !self.node(mate).has_left);
            for &node in members {
                if !round.is_free(node) || !self.needs_partner(node) {
                    continue;
                }
                let looks_elsewhere = self.has_used_up(node, &good_mates)
                    || (!self.pair(node, &mut partners, round) && !is_worth_waiting);
                if looks_elsewhere {
                    without_good_neighbour.push(node);
                }
            }
        }

        // 2. With a good node of another rack.
        let mut partners = free_and_good(&self.group.nodes, round);
        for &node in &without_good_neighbour {
            let is_in_vain = self.group.standard.is_repeated(&self.node(node).network)
                && self.campaign.lacks_rack_mate(node, |other| self.is_good(other));
            if round.is_free(node) && !is_in_vain {
                self.pair(node, &mut partners, round);
            }
        }

        // 3. If no node is known to be good, one without any result takes whoever it has not met.
        if !self.group.nodes.iter().any(|&node| self.is_good(node) && !self.node(node).has_left) {
            let others = self.group.nodes.iter().copied();
            let mut others: VecDeque<usize> = others.filter(|&node| round.is_free(node)).collect();
            for node in without_good_neighbour {
                if round.is_free(node) && self.node(node).network.best.is_none() {
                    self.pair(node, &mut others, round);
                }
            }
        }
    }

    /// Whether a node has met all its `good_mates`, which are good only by their stored figures.
    fn has_used_up(&self, node: usize, good_mates: &[usize]) -> bool {
        let series = &self.node(node).network;
        let is_used_up = |&mate: &usize| !self.node(mate).is_judged && series.has_met(mate);
        !good_mates.is_empty() && good_mates.iter().all(is_used_up)
    }

    /// Pairs a node with one of the `partners`, and returns whether there was one. A partner from a
    /// rack that the node has not met is best, and then one that it has not met itself.
    fn pair(&self, node: usize, partners: &mut VecDeque<usize>, round: &mut Round) -> bool {
        while partners.front().is_some_and(|&first| !round.is_free(first)) {
            partners.pop_front();
        }
        let series = &self.node(node).network;
        let familiarity = |&other: &usize| {
            let rack = self.node(other).rack;
            let has_met_rack = series.partners.iter().any(|&met| self.node(met).rack == rack);
            (series.has_met(other), has_met_rack)
        };
        // Both ends are looked at, since neighbours in the list share their rack.
        let ends = partners.iter().take(PARTNERS_CONSIDERED).chain(partners.back()).copied();
        let usable = ends.filter(|&other| other != node && round.is_free(other));
        let Some(partner) = usable.min_by_key(familiarity) else { return false };
        // Only a suspect gains from meeting the same node again, and only until it has its repeats.
        let has_repeats =
            self.group.standard.is_repeated(series) && series.partners.contains(&partner);
        if has_repeats || (series.has_met(partner) && self.is_good(node)) {
            return false;
        }
        if partners.back() == Some(&partner) {
            partners.pop_back();
        }
        round.add(Test::Pair(node, partner));
        true
    }

    /// Tests each rack with the next in a ring, and then each suspect rack with a good one.
    fn test_uplinks(&self, round: &mut Round) {
        let racks = &self.campaign.racks;
        let can_take_part = |&rack: &usize| {
            let is_at_hand = |&node: &usize| self.is_good(node) && !self.node(node).has_left;
            racks[rack].name.is_some() && racks[rack].nodes.iter().any(is_at_hand)
        };
        let ring: Vec<usize> = self.group.racks.iter().copied().filter(can_take_part).collect();
        if ring.len() < 2 {
            return;
        }

        let edges = if ring.len() == 2 { 1 } else { ring.len() };
        for position in 0..edges {
            let [rack, next] = [ring[position], ring[(position + 1) % ring.len()]];
            let ends = [&racks[rack].uplink, &racks[next].uplink];
            let needs_repeat = ends.iter().any(|end| end.best.is_none())
                && !ends.iter().any(|end| end.is_given_up());
            if !racks[rack].uplink.has_met(next) || needs_repeat {
                self.pair_racks(rack, next, round);
            }
        }

        let is_good =
            |rack: usize| self.passes(&racks[rack].uplink, self.norms.uplink.upper_quartile);
        let mut good_racks: VecDeque<usize> =
            ring.iter().copied().filter(|&it| is_good(it)).collect();
        for &rack in &ring {
            let series = &racks[rack].uplink;
            let is_confirmed = self.group.standard.is_repeated(series)
                && series.partners.iter().any(|&other| is_good(other));
            let is_suspect = series.best.is_some() && !is_good(rack);
            if is_suspect && !is_confirmed && !series.is_given_up() {
                let unmet = good_racks.iter().position(|&other| !series.has_met(other));
                if let Some(other) = good_racks.remove(unmet.unwrap_or(0)) {
                    self.pair_racks(rack, other, round);
                }
            }
        }
    }

    /// Tests two racks with one good node of each, if both have one free. A node that has failed
    /// such a test is taken last.
    fn pair_racks(&self, one: usize, other: usize, round: &mut Round) {
        let free_node = |rack: usize| {
            let members = self.campaign.racks[rack].nodes.iter().copied();
            let usable = members.filter(|&node| round.is_free(node) && self.is_good(node));
            usable.min_by_key(|&node| self.node(node).has_failed_uplink_test)
        };
        if let (Some(a), Some(b)) = (free_node(one), free_node(other)) {
            round.add(Test::Uplink(a, b));
        }
    }
}
