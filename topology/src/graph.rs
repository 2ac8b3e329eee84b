//! One node as a complete graph: GPUs are its vertices, and weighted links its edges.

use std::fmt;

use petgraph::graph::{NodeIndex, UnGraph};
use petgraph::visit::EdgeRef;

use crate::device::{Gpu, MigInstance, Nic, Withheld, check_gpus, check_nics};
use crate::error::Error;
use crate::link::{Label, LinkType};
use crate::measured::Benchmarks;
use crate::warning::{Asymmetry, Warning};
use crate::weights::{MAX_WEIGHT, Weights};

/// The most GPUs in one node.
pub const MAX_GPUS: usize = 128;

/// The connection between two GPUs. It prints as its `nvidia-smi` label.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Link {
    label: Label,
    path: LinkType,
    p2p: Option<bool>,
    is_through_host: bool,
    megabytes_per_second: Option<u32>,
    weight: u32,
}

impl Link {
    /// The type of the link.
    pub fn kind(self) -> LinkType {
        self.label.kind
    }

    /// The way that data takes: the link itself, or through host memory if it has no P2P.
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

    /// Whether the pair's data goes through host memory, by its P2P status or its GPUs' model.
    pub(crate) fn is_through_host(self) -> bool {
        self.is_through_host
    }

    /// A link of which only the label is known, and which has yet to be weighed.
    fn new(label: Label) -> Self {
        Self {
            label,
            path: label.kind,
            p2p: None,
            is_through_host: false,
            megabytes_per_second: None,
            weight: 0,
        }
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
        let mut graph = UnGraph::with_capacity(count, count * (count - 1) / 2);
        for gpu in gpus {
            graph.add_node(gpu);
        }
        for a in 0..count {
            for b in a + 1..count {
                graph.add_edge(NodeIndex::new(a), NodeIndex::new(b), Link::new(label(a, b)));
            }
        }
        let mut node = Self { graph, nics, simulated: false };
        node.trace_paths();
        Ok(node.with_weights(&Weights::default()))
    }

    /// The same node with its links weighed by `weights`. A link that measured slow weighs more.
    #[must_use]
    pub fn with_weights(mut self, weights: &Weights) -> Self {
        self.weigh(weights);
        self
    }

    fn weigh(&mut self, weights: &Weights) {
        let weights = self.link_weights(weights);
        for (link, weight) in self.graph.edge_weights_mut().zip(weights) {
            link.weight = weight;
        }
    }

    /// What each link weighs under a profile, in the order of [`links`](Self::links).
    pub(crate) fn link_weights(&self, weights: &Weights) -> Vec<u32> {
        let benchmarks = Benchmarks::of(self);
        self.links().map(|(a, b, link)| benchmarks.weight(a, b, link, weights)).collect()
    }

    /// Takes in each pair's P2P status and measured bandwidth.
    pub(crate) fn apply_link_tests(&mut self, test_of: impl Fn(usize, usize) -> LinkTest) {
        let tests: Vec<LinkTest> = self.links().map(|(a, b, _)| test_of(a, b)).collect();
        self.change_facts(|node| {
            for (link, test) in node.graph.edge_weights_mut().zip(tests) {
                // P2P that any source found off stays off.
                if test.p2p.is_some() && link.p2p != Some(false) {
                    link.p2p = test.p2p;
                }
                link.megabytes_per_second = test.megabytes_per_second.or(link.megabytes_per_second);
            }
        });
    }

    /// Changes facts that paths and weights depend on, and keeps the weights' unit.
    ///
    /// The node does not know its profile. Hadoop's is recognised. Any other weight changes in the
    /// ratio that the link's default weight does.
    fn change_facts(&mut self, change: impl FnOnce(&mut Self)) {
        let weights = self.links().map(|(_, _, link)| link.weight);
        let has_hadoop_weights = weights.eq(self.link_weights(&Weights::hadoop()));
        let before = self.link_weights(&Weights::default());
        change(self);
        self.trace_paths();
        if has_hadoop_weights {
            self.weigh(&Weights::hadoop());
            return;
        }
        let after = self.link_weights(&Weights::default());
        for (index, link) in self.graph.edge_weights_mut().enumerate() {
            let scaled =
                u64::from(link.weight) * u64::from(after[index]) / u64::from(before[index]);
            link.weight = scaled.min(MAX_WEIGHT.into()) as u32;
        }
    }

    /// Works out which way each pair's data takes.
    fn trace_paths(&mut self) {
        let host_path = |(a, b, link): (usize, usize, Link)| {
            self.lacks_p2p(a, b, link).then(|| self.path_through_host(a, b, link.kind()))
        };
        let host_paths: Vec<Option<LinkType>> = self.links().map(host_path).collect();
        for (link, host_path) in self.graph.edge_weights_mut().zip(host_paths) {
            link.is_through_host = host_path.is_some();
            link.path = host_path.unwrap_or(link.kind());
        }
    }

    pub(crate) fn set_weights(&mut self, weight: impl Fn(usize, usize) -> u32) {
        let weights: Vec<u32> = self.links().map(|(a, b, _)| weight(a, b)).collect();
        for (link, weight) in self.graph.edge_weights_mut().zip(weights) {
            link.weight = weight;
        }
    }

    /// The same node if its pairs of unknown P2P status turned out to have none.
    #[doc(hidden)]
    #[must_use]
    pub fn assuming_no_p2p(mut self) -> Self {
        self.change_facts(|node| {
            for link in node.graph.edge_weights_mut() {
                link.p2p.get_or_insert(false);
            }
        });
        self
    }

    /// The same node, marked as standing in for GPUs that are not there.
    #[must_use]
    pub fn into_simulated(mut self) -> Self {
        self.simulated = true;
        self
    }

    /// The same node without its MIG instances. Their GPUs stay withheld.
    #[doc(hidden)]
    #[must_use]
    pub fn without_mig_instances(mut self) -> Self {
        for gpu in self.graph.node_weights_mut() {
            gpu.mig_instances.clear();
        }
        self
    }

    /// The same node with every GPU withheld. One that is withheld already keeps its reason.
    #[doc(hidden)]
    #[must_use]
    pub fn with_all_withheld(mut self, reason: Withheld) -> Self {
        for gpu in self.graph.node_weights_mut() {
            gpu.withheld.get_or_insert(reason);
        }
        self
    }

    /// The MIG instances of all GPUs.
    #[doc(hidden)]
    pub fn mig_instances(&self) -> impl Iterator<Item = &MigInstance> {
        self.gpus().flat_map(|gpu| &gpu.mig_instances)
    }

    /// The same node with every GPU of this model, or of none that is known.
    #[doc(hidden)]
    pub fn with_model(mut self, model: Option<&str>) -> Result<Self, Error> {
        self.change_facts(|node| {
            for gpu in node.graph.node_weights_mut() {
                gpu.model = model.map(str::to_owned);
            }
        });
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
