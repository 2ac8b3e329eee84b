//! A survey, added up along the tree of domains. A domain's *room* is how many containers its
//! nodes hold.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::domain_tree::{DomainId, DomainTree};
use super::gang::Share;
use super::survey::Survey;
use crate::cluster::model::NodeId;

pub(crate) struct Rooms<'a> {
    survey: &'a Survey<'a>,
    pub(super) tree: &'a DomainTree,
    /// The containers of the gang.
    containers: usize,
    /// By domain id.
    domains: Vec<DomainRoom>,
    cells: Vec<FittingCell<'a>>,
}

#[derive(Clone, Default)]
struct DomainRoom {
    room: usize,
    /// The start of a list through [`Rooms::cells`], of those that lie directly in the domain.
    first_cell: Option<u32>,
    members: OnceCell<Vec<Member>>,
}

struct FittingCell<'a> {
    /// The position of the cell's group in the survey.
    fit: usize,
    nodes: &'a [NodeId],
    next: Option<u32>,
}

/// A domain or a node that has room.
#[derive(Debug, Clone, Copy)]
pub(super) enum Member {
    Domain(DomainId),
    Node(FittingNode),
}

#[derive(Debug, Clone, Copy)]
pub(super) struct FittingNode {
    pub id: NodeId,
    pub room: usize,
    /// The position of the node's group in the survey. The nodes of a group have the same costs.
    pub fit: usize,
}

impl<'a> Rooms<'a> {
    /// The rooms for a gang of some `containers`. Of the nodes that are alike in one domain, only
    /// as many count as the gang could use. So a room is exact if it is too small for the gang.
    pub fn new(survey: &'a Survey<'a>, containers: usize) -> Self {
        Self::of_groups(survey, containers, 0..survey.fits.len())
    }

    /// The rooms of only some groups, by their positions in the survey.
    pub(super) fn restricted_to(&self, fits: &[usize]) -> Self {
        Self::of_groups(self.survey, self.containers, fits.iter().copied())
    }

    fn of_groups(
        survey: &'a Survey<'a>,
        containers: usize,
        fits: impl Iterator<Item = usize>,
    ) -> Self {
        let tree = survey.inventory.domain_tree();
        let mut domains = vec![DomainRoom::default(); tree.id_count()];
        let mut cells = Vec::new();
        for position in fits {
            let fit = &survey.fits[position];
            for cell in survey.cells(fit) {
                let nodes = &cell.nodes[..cell.nodes.len().min(containers)];
                let domain = &mut domains[cell.domain.index()];
                domain.room += nodes.len() * fit.score.containers.min(containers);
                let next = domain.first_cell.replace(cells.len() as u32);
                cells.push(FittingCell { fit: position, nodes, next });
            }
        }
        for &id in tree.in_order().iter().rev() {
            if let Some(parent) = tree[id].parent {
                domains[parent.index()].room += domains[id.index()].room;
            }
        }
        survey.inventory.count_steps(cells.len());
        Self { survey, tree, containers, domains, cells }
    }

    pub fn in_domain(&self, domain: DomainId) -> usize {
        self.domains[domain.index()].room
    }

    pub(super) fn of(&self, member: Member) -> usize {
        match member {
            Member::Domain(domain) => self.in_domain(domain),
            Member::Node(node) => node.room,
        }
    }

    /// The domains of a tier that have room for the gang.
    pub fn domains_with_room(&self, tier: usize) -> impl Iterator<Item = DomainId> {
        let domains = self.tree.in_tier(tier).iter().copied();
        domains.filter(|&domain| self.in_domain(domain) >= self.containers)
    }

    /// What lies directly in a domain and has room: the domains in order, then the nodes by name.
    pub(super) fn members(&self, domain: DomainId) -> &[Member] {
        self.domains[domain.index()].members.get_or_init(|| {
            let mut nodes = Vec::new();
            for cell in self.cells_in(domain) {
                nodes.extend(cell.nodes.iter().map(|&id| self.fitting_node(id, cell.fit)));
            }
            nodes.sort_by_key(|node| self.survey.inventory.index.name(node.id));
            let inner = self.inner_with_room(domain).map(Member::Domain);
            inner.chain(nodes.into_iter().map(Member::Node)).collect()
        })
    }

    fn fitting_node(&self, id: NodeId, fit: usize) -> FittingNode {
        FittingNode { id, room: self.survey.fits[fit].score.containers.min(self.containers), fit }
    }

    /// A node of each group that has any in a domain, with how many the group has there.
    pub(super) fn groups_in(&self, domain: DomainId) -> Vec<(FittingNode, usize)> {
        let mut groups = BTreeMap::<usize, (FittingNode, usize)>::new();
        let mut unvisited = vec![domain];
        while let Some(domain) = unvisited.pop() {
            unvisited.extend(self.inner_with_room(domain));
            for cell in self.cells_in(domain) {
                let group = groups.entry(cell.fit);
                group.or_insert((self.fitting_node(cell.nodes[0], cell.fit), 0)).1 +=
                    cell.nodes.len();
            }
        }
        groups.into_values().collect()
    }

    /// All the room of a domain, node by node.
    pub(super) fn whole_shares_in(&self, domain: DomainId) -> Vec<Share> {
        let mut shares = Vec::new();
        self.add_whole_shares(Member::Domain(domain), &mut shares);
        shares
    }

    pub(super) fn add_whole_shares(&self, member: Member, shares: &mut Vec<Share>) {
        match member {
            Member::Node(node) => shares.push(Share { node, containers: node.room }),
            Member::Domain(domain) => {
                for &inner in self.members(domain) {
                    self.add_whole_shares(inner, shares);
                }
            }
        }
    }

    /// A hash of all in a domain that has room. Domains with the same one offer the same costs.
    pub(super) fn fingerprint(&self, domain: DomainId) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.tree.weight(domain).hash(&mut hasher);
        for cell in self.cells_in(domain) {
            (cell.fit, cell.nodes.len()).hash(&mut hasher);
        }
        for inner in self.inner_with_room(domain) {
            self.fingerprint(inner).hash(&mut hasher);
        }
        hasher.finish()
    }

    fn inner_with_room(&self, domain: DomainId) -> impl Iterator<Item = DomainId> {
        self.tree.inner(domain).iter().copied().filter(|&inner| self.in_domain(inner) > 0)
    }

    fn cells_in(&self, domain: DomainId) -> impl Iterator<Item = &FittingCell<'a>> {
        let cell_at = |position: Option<u32>| Some(&self.cells[position? as usize]);
        let first = cell_at(self.domains[domain.index()].first_cell);
        std::iter::successors(first, move |cell| cell_at(cell.next))
    }
}
