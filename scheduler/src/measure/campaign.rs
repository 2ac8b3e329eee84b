//! The nodes of one measurement, and the results so far.

use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use tightknit_topology::Topology;

use super::panel::{Norm, Series, Standard};

/// Nodes of one kind should be equally fast.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kind {
    /// Whether the GPUs are simulated.
    pub is_simulated: bool,
    /// How many GPUs a test within the node uses.
    pub gpus: usize,
    /// The GPUs' models.
    pub models: String,
}

impl Kind {
    /// The kind of a node. Links and NICs play no part: a node that has lost one is still compared
    /// with those that have not.
    pub fn of(topology: &Topology) -> Self {
        let usable = || topology.gpus().filter(|gpu| gpu.withheld.is_none());
        let models = usable().filter_map(|gpu| gpu.model.as_deref());
        Self {
            is_simulated: topology.is_simulated(),
            gpus: usable().count(),
            models: models.sorted_unstable().dedup().join(", "),
        }
    }
}

/// A node that takes part.
#[derive(Debug, Clone, Default)]
pub struct Entrant {
    /// The node's kind.
    pub kind: Kind,
    /// The node's rack, if it is known.
    pub rack: Option<Arc<str>>,
    /// Whether the node is only there for others to be tested with. It is not judged.
    pub is_only_partner: bool,
    /// For such a node: its stored figure between nodes, in KB/s.
    pub stored_network: Option<u32>,
    /// Whether the node's rack has nodes of its kind that do not take part.
    pub has_absent_rack_mates: bool,
}

/// The stored figures of the nodes of one kind that do not take part, in KB/s.
#[derive(Debug, Clone, Default)]
pub struct StoredFigures {
    /// Within each node.
    pub gpus: Vec<u32>,
    /// Between nodes.
    pub network: Vec<u32>,
    /// Between racks, one for each rack.
    pub uplinks: Vec<u32>,
}

/// One allreduce. Nodes go by their positions among the entrants.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Test {
    /// Over the GPUs of one node.
    Within(usize),
    /// Over two nodes, to test the nodes.
    Pair(usize, usize),
    /// Over two good nodes, to test the path between their racks.
    Uplink(usize, usize),
}

impl Test {
    /// The test's one or two nodes.
    pub fn nodes(self) -> Vec<usize> {
        match self {
            Self::Within(node) => vec![node],
            Self::Pair(a, b) | Self::Uplink(a, b) => vec![a, b],
        }
    }
}

/// One measurement of some nodes.
#[derive(Debug)]
pub struct Campaign {
    pub(super) nodes: Vec<Node>,
    pub(super) racks: Vec<Rack>,
    pub(super) groups: Vec<Group>,
    pub(super) round: usize,
}

#[derive(Debug)]
pub(super) struct Node {
    pub group: usize,
    pub rack: usize,
    pub is_judged: bool,
    /// Whether the node can take no more tests.
    pub has_left: bool,
    pub has_absent_rack_mates: bool,
    pub has_failed_uplink_test: bool,
    pub gpus: Series,
    pub network: Series,
}

/// The nodes of one kind in one rack. Those in no known rack form one without a name.
#[derive(Debug)]
pub(super) struct Rack {
    pub name: Option<Arc<str>>,
    pub nodes: Vec<usize>,
    pub uplink: Series,
}

/// The nodes of one kind.
#[derive(Debug)]
pub(super) struct Group {
    pub kind: Kind,
    pub standard: Standard,
    /// Rack by rack.
    pub nodes: Vec<usize>,
    pub racks: Vec<usize>,
    stored: StoredFigures,
}

/// The norms of one group at one time.
#[derive(Debug, Clone, Copy)]
pub(super) struct Norms {
    pub gpus: Norm,
    pub network: Norm,
    pub uplink: Norm,
}

impl Campaign {
    /// A campaign before its first round.
    pub fn new(entrants: &[Entrant], mut stored: BTreeMap<Kind, StoredFigures>) -> Self {
        let mut sorted = BTreeMap::<&Kind, BTreeMap<&Option<Arc<str>>, Vec<usize>>>::new();
        let mut nodes = Vec::new();
        for (index, entrant) in entrants.iter().enumerate() {
            sorted.entry(&entrant.kind).or_default().entry(&entrant.rack).or_default().push(index);
            let mut network = Series::default();
            network.best = entrant.stored_network;
            nodes.push(Node {
                group: 0,
                rack: 0,
                is_judged: !entrant.is_only_partner,
                has_left: false,
                has_absent_rack_mates: entrant.has_absent_rack_mates,
                has_failed_uplink_test: false,
                gpus: Series::default(),
                network,
            });
        }

        let mut racks = Vec::new();
        let mut groups = Vec::new();
        for (kind, by_rack) in sorted {
            let mut group = Group {
                kind: kind.clone(),
                standard: Standard::of(kind.is_simulated),
                nodes: Vec::new(),
                racks: Vec::new(),
                stored: stored.remove(kind).unwrap_or_default(),
            };
            for (name, members) in by_rack {
                for &member in &members {
                    nodes[member].group = groups.len();
                    nodes[member].rack = racks.len();
                }
                group.nodes.extend(&members);
                group.racks.push(racks.len());
                racks.push(Rack { name: name.clone(), nodes: members, uplink: Series::default() });
            }
            groups.push(group);
        }
        Self { nodes, racks, groups, round: 0 }
    }

    /// How many rounds have been planned.
    pub fn rounds(&self) -> usize {
        self.round
    }

    /// Takes a test's bus bandwidth in KB/s, or why it has none. A test that was cut short through
    /// no fault of its nodes is not recorded, and is planned again.
    pub fn record(&mut self, test: Test, outcome: Result<u32, &str>) {
        let round = self.round;
        match test {
            Test::Within(node) => self.nodes[node].gpus.add(round, node, outcome),
            Test::Pair(a, b) => {
                self.nodes[a].network.add(round, b, outcome);
                self.nodes[b].network.add(round, a, outcome);
            }
            Test::Uplink(a, b) => {
                for node in [a, b] {
                    self.nodes[node].has_failed_uplink_test |= outcome.is_err();
                }
                let [a, b] = [a, b].map(|node| self.nodes[node].rack);
                self.racks[a].uplink.add(round, b, outcome);
                self.racks[b].uplink.add(round, a, outcome);
            }
        }
    }

    /// Plans no more tests for a node, since it is busy or lost.
    pub fn withdraw(&mut self, node: usize) {
        self.nodes[node].has_left = true;
    }

    pub(super) fn norms(&self, group: &Group) -> Norms {
        let nodes = || group.nodes.iter().map(|&node| &self.nodes[node]);
        let uplinks = group.racks.iter().filter_map(|&rack| self.racks[rack].uplink.best);
        let norm = |stored: &[u32], new: Vec<u32>| Norm::of([stored, &new].concat());
        let stored = &group.stored;
        Norms {
            gpus: norm(&stored.gpus, nodes().filter_map(|node| node.gpus.best).collect()),
            network: norm(&stored.network, nodes().filter_map(|node| node.network.best).collect()),
            uplink: norm(&stored.uplinks, uplinks.collect()),
        }
    }

    /// Whether a node's low figure between nodes can be the fault of neither its partners nor its
    /// rack's uplink. `is_good` tells the nodes that are known to be fast.
    pub(super) fn is_own_fault(&self, node: usize, is_good: impl Fn(usize) -> bool) -> bool {
        let partners = self.nodes[node].network.partners.iter().copied();
        let good_partners = Vec::from_iter(partners.filter(|&other| is_good(other)).unique());
        // One that is good only by its stored figure may have gone bad since, so it takes two.
        let are_partners_ruled_out = good_partners.len() >= 2
            || good_partners.iter().any(|&other| self.nodes[other].is_judged);
        are_partners_ruled_out && !self.lacks_rack_mate(node, is_good)
    }

    /// Whether a node has yet to meet a good node of its rack, which alone rules the uplink out.
    /// A node does without if its rack cannot have one.
    pub(super) fn lacks_rack_mate(&self, index: usize, is_good: impl Fn(usize) -> bool) -> bool {
        let node = &self.nodes[index];
        let is_good_mate = |&other: &usize| self.nodes[other].rack == node.rack && is_good(other);
        if node.network.partners.iter().any(is_good_mate) {
            return false;
        }
        let mut mates = self.racks[node.rack].nodes.iter().filter(|&&other| other != index);
        node.has_absent_rack_mates
            || mates.any(|&other| is_good(other) || self.nodes[other].has_left)
    }
}
