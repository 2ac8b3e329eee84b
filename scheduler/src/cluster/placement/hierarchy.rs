//! Turns the operator's domains, which may overlap, into a strict hierarchy.
//!
//! Each node and each domain gets one parent: the tightest domain that lists it, then the largest,
//! then the first.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use tightknit_topology::{self as topology, Domains};

use crate::cluster::model::{Level, MAX_DOMAIN_DEPTH};

/// The number of the branch that stands for the whole cluster.
const CLUSTER: usize = 0;

pub(super) struct Hierarchy<'a> {
    /// By number: the whole cluster, then the operator's domains in order.
    pub branches: Vec<Branch>,
    /// The branch of each node that a domain lists.
    pub parents_of_nodes: HashMap<&'a str, usize>,
}

/// A domain, or the whole cluster.
pub(super) struct Branch {
    pub name: Option<Arc<str>>,
    pub level: Level,
    pub parent: usize,
}

impl<'a> Hierarchy<'a> {
    pub fn of(domains: Option<&'a Domains>) -> Self {
        let domains: Vec<&topology::Domain> = domains.into_iter().flat_map(Domains::iter).collect();
        let mut branches = vec![Branch { name: None, level: Level::Anywhere, parent: CLUSTER }];
        for domain in &domains {
            let name = Some(domain.name.as_str().into());
            branches.push(Branch { name, level: level_of(domain), parent: CLUSTER });
        }
        let parents_of_nodes = choose_parents(&domains, &mut branches);
        Self { branches, parents_of_nodes }
    }
}

fn level_of(domain: &topology::Domain) -> Level {
    match domain.level {
        topology::Level::Nvlink => Level::Nvlink,
        topology::Level::Rack => Level::Rack,
        _ => Level::Spine,
    }
}

/// The number of the branch of the domain at some position.
fn branch_of(position: usize) -> usize {
    position + 1
}

/// Sets the parent of each domain's branch, and returns the parent of each listed node.
fn choose_parents<'a>(
    domains: &[&'a topology::Domain],
    branches: &mut [Branch],
) -> HashMap<&'a str, usize> {
    let mut by_precedence: Vec<usize> = (0..domains.len()).collect();
    by_precedence.sort_by_key(|&position| {
        let domain = domains[position];
        (domain.level, Reverse(domain.nodes.len() + domain.domains.len()))
    });

    // In reverse, so that the domain with the highest precedence writes last.
    let inner = inner_domains(domains);
    for &outer in by_precedence.iter().rev() {
        for &position in &inner[outer] {
            branches[branch_of(position)].parent = branch_of(outer);
        }
    }

    let mut parents_of_nodes = HashMap::new();
    for &position in &by_precedence {
        let branch = branch_of(position);
        for node in &domains[position].nodes {
            let parent = *parents_of_nodes.entry(node.as_str()).or_insert(branch);
            adopt_tighter_branch(branches, branch, parent);
        }
    }
    parents_of_nodes
}

/// A rack may list the nodes of its NVLink domain instead of the domain itself. So `outer` adopts
/// the widest tighter branch around `inner`, if that branch has no parent yet.
fn adopt_tighter_branch(branches: &mut [Branch], outer: usize, mut inner: usize) {
    let outer_level = branches[outer].level;
    loop {
        let parent = branches[inner].parent;
        if parent == CLUSTER || branches[parent].level >= outer_level {
            break;
        }
        inner = parent;
    }
    if branches[inner].parent == CLUSTER && branches[inner].level < outer_level {
        branches[inner].parent = outer;
    }
}

/// For each domain, the positions of the domains that it lists.
fn inner_domains(domains: &[&topology::Domain]) -> Vec<Vec<usize>> {
    let mut positions = HashMap::new();
    for (position, domain) in domains.iter().enumerate() {
        positions.insert(domain.name.as_str(), position);
    }
    let positions_of = |names: &[String]| names.iter().map(|name| positions[&**name]).collect();
    domains.iter().map(|domain| positions_of(&domain.domains)).collect()
}

/// Whether some domains nest deeper than the limit.
pub(crate) fn nests_too_deep(domains: &Domains) -> bool {
    let domains: Vec<&topology::Domain> = domains.iter().collect();
    let inner = inner_domains(&domains);
    let mut layer: Vec<usize> = (0..inner.len()).collect();
    for _ in 0..MAX_DOMAIN_DEPTH {
        layer = layer.iter().flat_map(|&position| &inner[position]).copied().collect();
        layer.sort_unstable();
        layer.dedup();
    }
    !layer.is_empty()
}
