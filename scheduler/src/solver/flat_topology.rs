//! What the solver needs of a node's topology, in flat arrays.

use smallvec::SmallVec;
use tightknit_topology::{LinkType, MAX_GPUS, Topology};

use super::nics::NicMap;
use crate::GpuSet;

/// A node without its names, models and addresses. Nodes that are equal in this get equal answers.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) struct FlatTopology {
    /// A square matrix, row by row. Its diagonal weighs 0.
    edges: Vec<Edge>,
    /// By GPU index.
    vertices: Vec<Vertex>,
    /// The GPUs that no job may have.
    pub withheld: GpuSet,
    pub nics: NicMap,
}

/// The link between two GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Edge {
    pub weight: u32,
    pub nvlinks: u8,
    pub crosses_sockets: bool,
}

/// One GPU and what is near it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Vertex {
    pub nvlink_peers: GpuSet,
    /// A number that GPUs share if their NUMA affinity is the same.
    pub numa: u8,
    /// How far the nearest NIC is; 0 is nearest.
    pub nic_distance: u8,
}

/// How far a set's GPUs are from each other's memory and from NICs. The lowest is the best.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct HostDistance {
    cross_numa_pairs: usize,
    total_nic_distance: usize,
}

impl FlatTopology {
    pub fn new(topology: &Topology) -> Self {
        let count = topology.gpu_count();
        let mut edges = vec![Edge::default(); count * count];
        let mut vertices = vec![Vertex::default(); count];
        for (a, b, link) in topology.links() {
            let edge = Edge {
                weight: link.weight(),
                nvlinks: link.path().nvlinks(),
                crosses_sockets: link.path() == LinkType::CrossSocket,
            };
            edges[a * count + b] = edge;
            edges[b * count + a] = edge;
            if edge.nvlinks > 0 {
                vertices[a].nvlink_peers.insert(b);
                vertices[b].nvlink_peers.insert(a);
            }
        }

        let mut withheld = GpuSet::EMPTY;
        let mut affinities = SmallVec::<[&Option<String>; 8]>::new();
        for (index, gpu) in topology.gpus().enumerate() {
            let numa = match affinities.iter().position(|&known| *known == gpu.numa) {
                Some(position) => position,
                None => {
                    affinities.push(&gpu.numa);
                    affinities.len() - 1
                }
            };
            vertices[index].numa = numa as u8;
            vertices[index].nic_distance = topology.nearest_nic(index).map_or(0, nic_distance);
            if gpu.withheld.is_some() {
                withheld.insert(index);
            }
        }
        Self { edges, vertices, withheld, nics: NicMap::new(topology) }
    }

    pub fn gpus(&self) -> GpuSet {
        GpuSet::first(self.vertices.len())
    }

    #[inline]
    pub fn edge(&self, a: usize, b: usize) -> Edge {
        self.edges[a * self.vertices.len() + b]
    }

    #[inline]
    pub fn vertex(&self, gpu: usize) -> &Vertex {
        &self.vertices[gpu]
    }

    /// The weights of a set's pairs.
    #[inline]
    pub fn weights(&self, set: GpuSet) -> impl Iterator<Item = u32> {
        set.pairs().map(|(a, b)| self.edge(a, b).weight)
    }

    pub fn cost(&self, set: GpuSet) -> u64 {
        self.weights(set).map(u64::from).sum()
    }

    pub fn host_distance(&self, set: GpuSet) -> HostDistance {
        let mut distance = HostDistance::default();
        let mut earlier_by_numa = [0u8; MAX_GPUS];
        for (earlier_gpus, gpu) in set.iter().enumerate() {
            let vertex = self.vertex(gpu);
            let earlier_on_same_numa = &mut earlier_by_numa[usize::from(vertex.numa)];
            distance.cross_numa_pairs += earlier_gpus - usize::from(*earlier_on_same_numa);
            *earlier_on_same_numa += 1;
            distance.total_nic_distance += usize::from(vertex.nic_distance);
        }
        distance
    }
}

fn nic_distance(path: LinkType) -> u8 {
    match path {
        LinkType::NvLink(_) | LinkType::SingleSwitch => 0,
        LinkType::MultiSwitch => 1,
        LinkType::HostBridge => 2,
        LinkType::SameSocket => 3,
        _ => 4,
    }
}
