//! Says which domains a node is in, by the operator's file, the node's labels and its GPUs.
//!
//! The file's domains may overlap, so each node and each domain there gets one parent: the tightest
//! domain that lists it, then the largest, then the first.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;

use tightknit_topology::shared::DomainLabels;
use tightknit_topology::{self as topology, Domains};

use crate::cluster::model::{Level, MAX_DOMAIN_DEPTH, Node};

/// The number of the branch that stands for the whole cluster.
const CLUSTER: usize = 0;

#[derive(Debug, Default)]
pub(super) struct Hierarchy {
    /// By number: the whole cluster, then the file's domains in order.
    branches: Vec<Branch>,
    /// The branch of each node that the file lists.
    parents_of_nodes: HashMap<Box<str>, usize>,
    labels: DomainLabels,
}

/// A domain of the file, or the whole cluster.
#[derive(Debug)]
struct Branch {
    name: Option<Arc<str>>,
    level: Level,
    parent: usize,
}

/// What tells a domain from the others in its parent, and orders them.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct DomainKey {
    /// The file's domains keep their order, and come first.
    pub order: usize,
    pub name: Option<Arc<str>>,
    pub level: Level,
}

impl DomainKey {
    /// The key of a domain that is not in the file.
    pub fn unlisted(level: Level, name: Option<&str>) -> Self {
        Self { order: usize::MAX, name: name.map(Arc::from), level }
    }
}

impl Hierarchy {
    pub fn new(domains: Option<&Domains>, labels: DomainLabels) -> Self {
        let domains: Vec<&topology::Domain> = domains.into_iter().flat_map(Domains::iter).collect();
        let mut branches = vec![Branch { name: None, level: Level::Anywhere, parent: CLUSTER }];
        for domain in &domains {
            let name = Some(domain.name.as_str().into());
            branches.push(Branch { name, level: level_of(domain.level), parent: CLUSTER });
        }
        let parents = choose_parents(&domains, &mut branches).into_iter();
        let parents_of_nodes = parents.map(|(node, branch)| (node.into(), branch)).collect();
        Self { branches, parents_of_nodes, labels }
    }

    /// The domains around a node, from the innermost to its zone. The file overrides the GPUs, and
    /// those override the labels.
    pub fn path_of(&self, node: &Node) -> Vec<DomainKey> {
        let labelled = self.labels.domains_of(&node.settings.labels);
        let mut path = self.listed_path(node);
        if path.first().is_none_or(|innermost| innermost.level != Level::Nvlink) {
            let fabric = node.fabric().map(|it| format!("{}.{}", it.cluster_uuid, it.clique_id));
            if let Some(name) = fabric.as_deref().or(labelled.nvlink) {
                path.insert(0, DomainKey::unlisted(Level::Nvlink, Some(name)));
            }
        }
        if path.iter().all(|domain| domain.level == Level::Nvlink) {
            for (level, name) in labelled.switches {
                path.push(DomainKey::unlisted(level_of(level), Some(name)));
            }
        }
        path.push(DomainKey::unlisted(Level::Anywhere, labelled.zone));
        path
    }

    /// The file's domains around a node, innermost first.
    fn listed_path(&self, node: &Node) -> Vec<DomainKey> {
        let mut path = Vec::new();
        let mut branch = self.parents_of_nodes.get(&*node.name.0).copied().unwrap_or(CLUSTER);
        while branch != CLUSTER {
            let Branch { name, level, parent } = &self.branches[branch];
            path.push(DomainKey { order: branch, name: name.clone(), level: *level });
            branch = *parent;
        }
        path
    }
}

fn level_of(level: topology::Level) -> Level {
    match level {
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
