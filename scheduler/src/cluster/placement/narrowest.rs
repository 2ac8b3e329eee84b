//! The narrowest point first: splits a gang in one domain over the fewest nodes, then so that the
//! worst node reaches the most NICs, and only then at the lowest cost.
//!
//! A collective runs at the pace of the node with the least network bandwidth, which a sum over
//! pairs cannot see. The fewest nodes follow from the nodes' rooms. For each number of NICs, from
//! the most down, `gang` then looks for the cheapest split in which every node reaches that many.

use std::cmp::Reverse;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::domain_tree::DomainId;
use super::gang::{GangSearch, MAX_STEPS, Share, ShareRule, Split};
use super::gang_bound::lower_bound;
use super::node_costs::NodeCosts;
use super::rooms::{FittingNode, Rooms};

/// How a placement on several nodes lies in the network. Breadths compare by their fields, in
/// order, and the lowest is best. The default is that of a placement for which neither counts.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Breadth {
    pub nodes: usize,
    /// The NICs that the worst node reaches.
    pub nics: Reverse<usize>,
}

/// The nodes of a domain that have room, in groups of alike ones.
pub(super) struct Census {
    /// A node of each group, and the group's size. The roomiest are first.
    groups: Vec<(FittingNode, usize)>,
}

/// The roomiest nodes of a census, as many as hold a gang.
#[derive(Clone, Copy)]
pub(super) struct Cover {
    pub nodes: usize,
    /// The room of the last of them.
    last_room: usize,
    /// How much of their room the gang leaves.
    slack: usize,
}

impl Census {
    pub fn of(rooms: &Rooms, domain: DomainId) -> Self {
        let mut groups = rooms.groups_in(domain);
        groups.sort_by_key(|(node, _)| Reverse(node.room));
        Self { groups }
    }

    /// `None` if all the nodes together have too little room.
    pub fn cover(&self, containers: usize) -> Option<Cover> {
        let mut nodes = 0;
        let mut room = 0;
        for &(node, count) in &self.groups {
            let taken = count.min((containers - room).div_ceil(node.room));
            nodes += taken;
            room += taken * node.room;
            if room >= containers {
                return Some(Cover { nodes, last_room: node.room, slack: room - containers });
            }
        }
        None
    }
}

/// Splits one gang in one domain after another.
pub(super) struct DomainSplitter<'a> {
    rooms: &'a Rooms<'a>,
    costs: NodeCosts<'a>,
    steps_left: usize,
    /// The rooms of only some groups, by their positions in the survey.
    restricted: FxHashMap<Vec<usize>, Rc<Rooms<'a>>>,
}

impl<'a> DomainSplitter<'a> {
    pub fn new(rooms: &'a Rooms<'a>, costs: NodeCosts<'a>) -> Self {
        Self { rooms, costs, steps_left: MAX_STEPS, restricted: FxHashMap::default() }
    }

    /// The cheapest split in a domain that has room, whatever its nodes and NICs.
    pub fn cheapest(&mut self, domain: DomainId) -> Split {
        let containers = self.costs.containers;
        let mut search =
            GangSearch::new(self.rooms, &mut self.costs, ShareRule::ANY, &mut self.steps_left);
        let (shares, is_exact) = search.shares_in(domain, containers);
        self.split_of(self.rooms, domain, &shares, ShareRule::ANY, is_exact)
    }

    /// The best split in a domain that has room; `None` if its breadth is worse than `worst`.
    pub fn narrowest_first(&mut self, domain: DomainId, worst: Option<Breadth>) -> Option<Split> {
        let census = Census::of(self.rooms, domain);
        let cover = census.cover(self.costs.containers)?;
        // With fewer containers than this on one node, the others could not hold the rest.
        let least_containers = cover.last_room - cover.slack;
        let usable = census.groups.iter().take_while(|(node, _)| node.room >= least_containers);
        let most_nics = usable.map(|&(node, _)| self.costs.on(node).most_nics()).max()?;

        let mut is_proven = true;
        for least_nics in (1..=most_nics).rev() {
            let breadth = Breadth { nodes: cover.nodes, nics: Reverse(least_nics) };
            if worst.is_some_and(|worst| breadth > worst) {
                return None;
            }
            let rule = ShareRule { least_containers, least_nics, counts_nodes: true };
            let Some(eligible) = self.eligible(&census, cover, rule) else { continue };
            match self.split_among(domain, &eligible, rule) {
                Ok(split) if is_proven => return Some(Split { breadth, ..split }),
                Ok(split) => return Some(Split { breadth, lower_bound: 0, ..split }),
                Err(NoSplit { is_certain }) => is_proven &= is_certain,
            }
        }
        None
    }

    /// The nodes that can take a share under a rule; `None` if they plainly cannot hold the gang on
    /// as few nodes as the `cover` has.
    fn eligible(&mut self, census: &Census, cover: Cover, rule: ShareRule) -> Option<Census> {
        let mut groups = Vec::new();
        let mut least_shares = Vec::new();
        for &(node, count) in &census.groups {
            if node.room >= rule.least_containers
                && let Some(least) = self.costs.on(node).least_share(rule)
            {
                groups.push((node, count));
                least_shares.push((least, count));
            }
        }

        least_shares.sort_unstable();
        let each_node =
            least_shares.iter().flat_map(|&(least, count)| std::iter::repeat_n(least, count));
        let least_in_all: usize = each_node.take(cover.nodes).sum();
        let eligible = Census { groups };
        let needed_nodes = eligible.cover(self.costs.containers)?.nodes;
        (needed_nodes == cover.nodes && least_in_all <= self.costs.containers).then_some(eligible)
    }

    /// The cheapest split over the fewest of the `eligible` nodes.
    fn split_among(
        &mut self,
        domain: DomainId,
        eligible: &Census,
        rule: ShareRule,
    ) -> Result<Split, NoSplit> {
        let containers = self.costs.containers;
        let cover = eligible.cover(containers).ok_or(NoSplit { is_certain: true })?;
        let rooms = self.rooms_of(eligible, |_| true);
        let mut search = GangSearch::new(&rooms, &mut self.costs, rule, &mut self.steps_left);
        match search.exact_shares_in(domain, containers) {
            Some(shares) if shares.len() == cover.nodes => {
                Ok(self.split_of(&rooms, domain, &shares, rule, true))
            }
            Some(_) => Err(NoSplit { is_certain: self.costs.all_optimal }),
            None => {
                let shares = self.greedy_shares(domain, eligible, cover, rule);
                let shares = shares.ok_or(NoSplit { is_certain: false })?;
                Ok(self.split_of(&rooms, domain, &shares, rule, false))
            }
        }
    }

    /// For a gang that is too large for an exact search: takes the nodes of the cover whole, and
    /// then gives its slack back.
    fn greedy_shares(
        &mut self,
        domain: DomainId,
        eligible: &Census,
        cover: Cover,
        rule: ShareRule,
    ) -> Option<Vec<Share>> {
        // 1. Every node with more room than the cover's last is needed. Among those with just as
        //    much there is a choice, which goes by cost.
        let roomier = self.rooms_of(eligible, |room| room > cover.last_room);
        let mut shares = roomier.whole_shares_in(domain);
        let alike = self.rooms_of(eligible, |room| room == cover.last_room);
        let whole_nodes = ShareRule { least_containers: cover.last_room, ..rule };
        let wanted = (cover.nodes - shares.len()) * cover.last_room;
        let mut search =
            GangSearch::new(&alike, &mut self.costs, whole_nodes, &mut self.steps_left);
        shares.extend(search.shares_in(domain, wanted).0);

        // 2. The slack costs least if few nodes give it, and those that lie furthest out.
        let mut slack = cover.slack;
        for share in shares.iter_mut().rev() {
            let costs = self.costs.on(share.node);
            let given = slack.min(share.containers - costs.least_share(rule)?);
            share.containers -= given;
            slack -= given;
            costs.cost_of(share.containers, rule)?;
        }
        (slack == 0 && shares.len() == cover.nodes).then_some(shares)
    }

    /// The rooms of those groups of a census whose nodes' room `is_wanted`.
    fn rooms_of(&mut self, census: &Census, is_wanted: impl Fn(usize) -> bool) -> Rc<Rooms<'a>> {
        let wanted = census.groups.iter().filter(|(node, _)| is_wanted(node.room));
        let mut fits: Vec<usize> = wanted.map(|(node, _)| node.fit).collect();
        fits.sort_unstable();
        let rooms = self.restricted.entry(fits);
        Rc::clone(rooms.or_insert_with_key(|fits| Rc::new(self.rooms.restricted_to(fits))))
    }

    fn split_of(
        &mut self,
        rooms: &Rooms,
        domain: DomainId,
        shares: &[Share],
        rule: ShareRule,
        is_exact: bool,
    ) -> Split {
        let score = self.costs.score_of(shares, rule);
        let lower_bound = if is_exact && self.costs.all_optimal {
            score.cost()
        } else {
            lower_bound(rooms, &mut self.costs, rule, domain)
        };
        let counts = shares.iter().map(Share::count).collect();
        Split { counts, breadth: Breadth::default(), score, lower_bound }
    }
}

/// No split was found under a rule.
struct NoSplit {
    /// Whether there is none.
    is_certain: bool,
}
