//! How large the cluster is, and which sizes its nodes, GPUs and MIG instances have.

use std::sync::Arc;

use super::index::step_of;
use crate::cluster::model::Node;
use crate::cluster::multiset::Multiset;
use crate::resources::{Amounts, GpuShare, Slice};

/// What the queues share, or one node's part of that.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct ClusterSize {
    pub gpus: usize,
    pub amounts: Amounts,
}

impl ClusterSize {
    pub(super) fn of_node(node: &Node) -> Self {
        // Where the owner binds the GPUs, it also books the cores and the memory.
        let books_amounts = !node.owner.pool().owner_binds_gpus;
        let amounts = if books_amounts { node.parts.total } else { Amounts::NONE };
        Self { gpus: node.quota_gpus(), amounts }
    }
}

#[derive(Debug, Default)]
pub(super) struct Sizes {
    pub shared: ClusterSize,
    /// Each node's number of GPUs.
    pub gpu_counts: Multiset<usize>,
    millicpus: Multiset<u64>,
    host_memories_mib: Multiset<u64>,
    gpu_memories_mib: Multiset<u32>,
    /// Each MIG instance's profile, and the part of its GPU that it leaves to others.
    instances: Multiset<(Arc<str>, GpuShare)>,
}

impl Sizes {
    pub fn add_node(&mut self, node: &Node) {
        self.add(ClusterSize::of_node(node));
        self.gpu_counts.insert(node.topology.gpu_count());
        for memory_mib in node.topology.gpus().filter_map(|gpu| gpu.memory_mib) {
            self.gpu_memories_mib.insert(memory_mib);
        }
        for instance in &node.parts.mig {
            self.instances
                .insert((Arc::clone(&instance.profile), GpuShare::WHOLE - instance.share));
        }
    }

    pub fn remove_node(&mut self, node: &Node) {
        self.remove(ClusterSize::of_node(node));
        self.gpu_counts.remove(node.topology.gpu_count());
        for memory_mib in node.topology.gpus().filter_map(|gpu| gpu.memory_mib) {
            self.gpu_memories_mib.remove(memory_mib);
        }
        for instance in &node.parts.mig {
            self.instances
                .remove((Arc::clone(&instance.profile), GpuShare::WHOLE - instance.share));
        }
    }

    /// Counts the part of a node's size that its health and settings can change.
    pub fn add(&mut self, node: ClusterSize) {
        self.shared.gpus += node.gpus;
        self.shared.amounts += node.amounts;
        self.millicpus.insert(node.amounts.millicpus);
        self.host_memories_mib.insert(node.amounts.host_memory_mib);
    }

    pub fn remove(&mut self, node: ClusterSize) {
        self.shared.gpus -= node.gpus;
        self.shared.amounts -= node.amounts;
        self.millicpus.remove(node.amounts.millicpus);
        self.host_memories_mib.remove(node.amounts.host_memory_mib);
    }

    pub fn largest_share(&self, slice: &Slice) -> Option<GpuShare> {
        match slice {
            Slice::Thousandths(_) => slice.share_of(None),
            Slice::MemoryMib(wanted) => {
                slice.share_of(self.gpu_memories_mib.lowest_from(*wanted).copied())
            }
            Slice::Mig(wanted) => {
                let first = (Arc::clone(wanted), GpuShare::NONE);
                let (profile, left) = self.instances.lowest_from(first)?;
                (profile == wanted).then(|| GpuShare::WHOLE - *left)
            }
        }
    }

    /// For cores and for memory, the [`step_of`] the largest node that has less than the amount.
    pub fn largest_too_small_for(&self, amounts: Amounts) -> [Option<u16>; 2] {
        let cores = self.millicpus.highest_below(amounts.millicpus);
        let memory = self.host_memories_mib.highest_below(amounts.host_memory_mib);
        [cores, memory].map(|total| total.copied().map(step_of))
    }

    /// The largest amounts of which every empty node holds as many as of the given ones, counted
    /// up to `containers`.
    pub fn rounded(&self, amounts: Amounts, containers: usize) -> Amounts {
        let round = |amount: u64, totals: &Multiset<u64>| {
            let counts = (1..=containers as u64).take_while(|_| amount > 0);
            let limits =
                counts.map_while(|count| Some(totals.lowest_from(amount * count)? / count));
            limits.min().unwrap_or(amount)
        };
        Amounts {
            millicpus: round(amounts.millicpus, &self.millicpus),
            host_memory_mib: round(amounts.host_memory_mib, &self.host_memories_mib),
        }
    }
}
