//! One node as a complete graph: GPUs are its vertices, and weighted links its edges.

use std::fmt;

use petgraph::graph::{NodeIndex, UnGraph};
use petgraph::visit::EdgeRef;

use crate::device::{Gpu, Nic, check_gpus, check_nics};
use crate::error::Error;
use crate::link::{Label, LinkType};
use crate::warning::{Asymmetry, Warning};
use crate::weights::{Weights, microseconds_per_gigabyte};

/// The most GPUs in one node.
pub const MAX_GPUS: usize = 128;

/// The connection between two GPUs. It prints as its `nvidia-smi` label.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    label: Label,
    path: LinkType,
    p2p: Option<bool>,
    megabytes_per_second: Option<u32>,
    weight: u32,
}

impl Link {
    /// The type of the link.
    pub fn kind(self) -> LinkType {
        self.label.kind
    }

    /// The way that data takes: the link itself, or through host memory if its P2P is off.
    pub fn path(self) -> LinkType {
        self.path
    }

    /// Whether the GPUs can reach each other's memory directly, if that is known.
    pub fn p2p(self) -> Option<bool> {
        self.p2p
    }

    /// The bandwidth in its slower direction, if it was measured.
    pub fn megabytes_per_second(self) -> Option<u32> {
        self.megabytes_per_second
    }

    /// What the pair adds to the cost of a set.
    pub fn weight(self) -> u32 {
        self.weight
    }

    /// Sets the weight from the measured bandwidth, or without one from the profile.
    fn weigh(&mut self, weights: &Weights) {
        self.weight = match self.megabytes_per_second {
            Some(measured) => microseconds_per_gigabyte(measured),
            None => weights.weight(self.kind()).max(weights.weight(self.path)),
        };
    }
}

/// What a test or the driver found out about one link.
pub(crate) struct LinkTest {
    /// Whether the GPUs can reach each other's memory directly.
    pub p2p: Option<bool>,
    pub megabytes_per_second: Option<u32>,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.label.fmt(f)
    }
}

/// One node: a complete graph of 1 to [`MAX_GPUS`] GPUs with weighted links, and its NICs.
#[derive(Debug, Clone)]
pub struct Topology {
    graph: UnGraph<Gpu, Link>,
    nics: Vec<Nic>,
    simulated: bool,
}

impl Topology {
    /// Builds a node of `count` GPUs under the default weights. `link` is asked once for each
    /// pair, the lower index first.
    pub fn from_links(
        count: usize,
        mut link: impl FnMut(usize, usize) -> LinkType,
    ) -> Result<Self, Error> {
        check_gpu_count(count)?;
        Self::build(vec![Gpu::default(); count], Vec::new(), |a, b| link(a, b).into())
    }

    /// Builds a node from a square matrix. Where a pair's two cells differ, the worse one stands.
    pub(crate) fn from_matrix(
        gpus: Vec<Gpu>,
        nics: Vec<Nic>,
        cell: impl Fn(usize, usize) -> Label,
        warnings: &mut Vec<Warning>,
    ) -> Result<Self, Error> {
        Self::build(gpus, nics, |a, b| {
            let there = cell(a, b);
            let back = cell(b, a);
            if there.kind != back.kind {
                warnings.push(Warning::asymmetry(Asymmetry {
                    gpus: [a, b],
                    cells: [there.kind, back.kind],
                }));
            }
            if back.kind > there.kind { back } else { there }
        })
    }

    fn build(
        gpus: Vec<Gpu>,
        nics: Vec<Nic>,
        mut label: impl FnMut(usize, usize) -> Label,
    ) -> Result<Self, Error> {
        let count = gpus.len();
        check_gpu_count(count)?;
        check_gpus(&gpus)?;
        check_nics(&nics)?;
        let weights = Weights::default();
        let mut graph = UnGraph::with_capacity(count, count * (count - 1) / 2);
        for gpu in gpus {
            graph.add_node(gpu);
        }
        for a in 0..count {
            for b in a + 1..count {
                let label = label(a, b);
                let weight = weights.weight(label.kind);
                let link =
                    Link { label, path: label.kind, p2p: None, megabytes_per_second: None, weight };
                graph.add_edge(NodeIndex::new(a), NodeIndex::new(b), link);
            }
        }
        Ok(Self { graph, nics, simulated: false })
    }

    /// The same node with its links weighed by `weights`. A measured bandwidth still sets its own.
    #[must_use]
    pub fn with_weights(mut self, weights: &Weights) -> Self {
        for link in self.graph.edge_weights_mut() {
            link.weigh(weights);
        }
        self
    }

    /// Takes in each pair's P2P status and measured bandwidth, and gives the links that this
    /// changes their default weights.
    pub(crate) fn apply_link_tests(&mut self, test_of: impl Fn(usize, usize) -> LinkTest) {
        let tested: Vec<Link> =
            self.links().map(|(a, b, link)| self.tested_link(a, b, link, test_of(a, b))).collect();
        for (link, tested) in self.graph.edge_weights_mut().zip(tested) {
            *link = tested;
        }
    }

    fn tested_link(&self, a: usize, b: usize, old: Link, test: LinkTest) -> Link {
        let mut link = old;
        // P2P that any source found off stays off.
        if test.p2p.is_some() && old.p2p != Some(false) {
            link.p2p = test.p2p;
        }
        if link.p2p == Some(false) {
            link.path = self.path_through_host(a, b, old.kind());
        }
        link.megabytes_per_second = test.megabytes_per_second.or(old.megabytes_per_second);
        if test.megabytes_per_second.is_some() || link.path != old.path {
            link.weigh(&Weights::default());
        }
        link
    }

    /// The path of a pair without P2P. An NVLink hides which sockets it joins, so its pair counts
    /// as on one socket only if the NUMA affinities show that.
    fn path_through_host(&self, a: usize, b: usize, kind: LinkType) -> LinkType {
        let numa = |index| self.gpu(index).and_then(|gpu| gpu.numa.as_ref());
        let shares_numa = numa(a).is_some() && numa(a) == numa(b);
        match kind {
            LinkType::NvLink(_) if !shares_numa => LinkType::CrossSocket,
            _ => kind.max(LinkType::SameSocket),
        }
    }

    pub(crate) fn set_weights(&mut self, weight: impl Fn(usize, usize) -> u32) {
        let weights: Vec<u32> = self.links().map(|(a, b, _)| weight(a, b)).collect();
        for (link, weight) in self.graph.edge_weights_mut().zip(weights) {
            link.weight = weight;
        }
    }

    /// The same node, marked as standing in for GPUs that are not there.
    #[must_use]
    pub fn into_simulated(mut self) -> Self {
        self.simulated = true;
        self
    }

    /// The same node with every GPU of this model, or of none that is known.
    #[doc(hidden)]
    pub fn with_model(mut self, model: Option<&str>) -> Result<Self, Error> {
        for gpu in self.graph.node_weights_mut() {
            gpu.model = model.map(str::to_owned);
        }
        check_gpus(self.gpus())?;
        Ok(self)
    }

    /// Whether the GPUs are simulated.
    pub fn is_simulated(&self) -> bool {
        self.simulated
    }

    /// The number of GPUs.
    pub fn gpu_count(&self) -> usize {
        self.graph.node_count()
    }

    /// The GPUs, in order of index.
    pub fn gpus(&self) -> impl Iterator<Item = &Gpu> {
        self.graph.node_weights()
    }

    /// The GPU with this index.
    pub fn gpu(&self, index: usize) -> Option<&Gpu> {
        self.graph.raw_nodes().get(index).map(|node| &node.weight)
    }

    /// The network cards.
    pub fn nics(&self) -> &[Nic] {
        &self.nics
    }

    /// The best path from a GPU to any NIC, if one is known.
    pub fn nearest_nic(&self, gpu: usize) -> Option<LinkType> {
        self.nics.iter().filter_map(|nic| nic.links.get(gpu).copied()).min()
    }

    /// The link between two GPUs; `None` if they are the same or one does not exist.
    pub fn link(&self, a: usize, b: usize) -> Option<Link> {
        let low = a.min(b);
        let high = a.max(b);
        let count = self.gpu_count();
        if low == high || high >= count {
            return None;
        }
        // Edges are added row by row, so a pair's edge is found without a search.
        let row_start = low * (2 * count - low - 1) / 2;
        let edge = &self.graph.raw_edges()[row_start + (high - low - 1)];
        Some(edge.weight)
    }

    /// Every pair once, the lower index first.
    pub fn links(&self) -> impl Iterator<Item = (usize, usize, Link)> {
        self.graph
            .edge_references()
            .map(|edge| (edge.source().index(), edge.target().index(), *edge.weight()))
    }

    /// The text of one cell of the link matrix.
    pub(crate) fn cell(&self, a: usize, b: usize) -> String {
        self.link(a, b).map_or_else(|| "X".into(), |link| link.to_string())
    }
}

impl PartialEq for Topology {
    fn eq(&self, other: &Self) -> bool {
        self.simulated == other.simulated
            && self.nics == other.nics
            && self.gpus().eq(other.gpus())
            && self.links().eq(other.links())
    }
}

impl Eq for Topology {}

pub(crate) fn check_gpu_count(count: usize) -> Result<(), Error> {
    if (1..=MAX_GPUS).contains(&count) {
        return Ok(());
    }
    Err(Error::invalid("gpus", format!("the node has {count} GPUs; it needs 1 to {MAX_GPUS}")))
}
