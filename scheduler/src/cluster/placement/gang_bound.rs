//! A cost below which no split of a gang in one domain can lie.
//!
//! The bound starts with every pair of GPUs at the domain's weight. It takes off the most that the
//! inner domains of each depth could save on that, and the most that the nodes could. All sums are
//! over ordered pairs, so they are twice the cost.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use super::domain_tree::DomainId;
use super::gang::ShareRule;
use super::node_costs::NodeCosts;
use super::rooms::{FittingNode, Member, Rooms};

pub(super) fn lower_bound(
    rooms: &Rooms,
    costs: &mut NodeCosts,
    rule: ShareRule,
    domain: DomainId,
) -> u64 {
    let mut savings = Savings::default();
    savings.add_members(rooms, costs, rule, domain, 0);
    let containers = costs.containers as i128;
    let gpus_each = costs.query.gpus as i128;
    let mut doubled = i128::from(rooms.tree.weight(domain)) * (containers * gpus_each).pow(2);

    // Domains save most if those with the most room are filled first.
    for mut layer in savings.by_depth.into_values() {
        layer.rooms.sort_unstable_by_key(|&room| Reverse(room));
        let mut left = containers;
        for room in layer.rooms {
            let taken = left.min(room as i128);
            left -= taken;
            doubled -= layer.per_pair * (taken * gpus_each).pow(2);
        }
    }

    // Nodes save most if those with the best rate are filled first.
    savings.nodes.sort_unstable_by(|a, b| b.rate.compare(&a.rate));
    let mut left = containers;
    for node in savings.nodes {
        let taken = left.min(node.room as i128);
        left -= taken;
        doubled -= node.rate.most_for(taken);
    }
    (doubled / 2).try_into().unwrap_or(0)
}

#[derive(Default)]
struct Savings {
    nodes: Vec<NodeSaving>,
    by_depth: BTreeMap<usize, LayerSaving>,
}

struct NodeSaving {
    rate: Rate,
    room: usize,
}

/// The inner domains of one depth.
#[derive(Default)]
struct LayerSaving {
    /// The most that a pair weighs less in one of the domains than in the domain around it.
    per_pair: i128,
    rooms: Vec<usize>,
}

impl Savings {
    /// Adds the nodes and domains in a domain, which lies at some depth.
    fn add_members(
        &mut self,
        rooms: &Rooms,
        costs: &mut NodeCosts,
        rule: ShareRule,
        domain: DomainId,
        depth: usize,
    ) {
        let weight_of = |domain| i128::from(rooms.tree.weight(domain));
        for &member in rooms.members(domain) {
            match member {
                Member::Node(node) => {
                    if let Some(rate) = best_rate(costs, rule, node, weight_of(domain)) {
                        self.nodes.push(NodeSaving { rate, room: node.room });
                    }
                }
                Member::Domain(inner) => {
                    let layer = self.by_depth.entry(depth).or_default();
                    layer.per_pair = layer.per_pair.max(weight_of(domain) - weight_of(inner));
                    layer.rooms.push(rooms.in_domain(inner));
                    self.add_members(rooms, costs, rule, inner, depth + 1);
                }
            }
        }
    }
}

/// The most that a node saves for each container, against pairs of this weight.
fn best_rate(
    costs: &mut NodeCosts,
    rule: ShareRule,
    node: FittingNode,
    pair_weight: i128,
) -> Option<Rate> {
    let on_node = costs.on(node);
    let rates = on_node.shares(rule).map(|(containers, cost)| {
        let pairs = (containers * costs.query.gpus).pow(2) as i128;
        let saving = pair_weight * pairs - 2 * i128::from(cost.lower_bound);
        Rate { saving, containers: containers as i128 }
    });
    rates.max_by(Rate::compare)
}

/// A saving for each container, as a fraction.
struct Rate {
    saving: i128,
    containers: i128,
}

impl Rate {
    fn compare(&self, other: &Self) -> Ordering {
        (self.saving * other.containers).cmp(&(other.saving * self.containers))
    }

    /// The saving of some containers at this rate, rounded up.
    fn most_for(&self, containers: i128) -> i128 {
        -(-self.saving * containers).div_euclid(self.containers)
    }
}
