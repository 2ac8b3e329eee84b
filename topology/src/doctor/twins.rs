//! Which GPUs the checks look at, and which they compare.

use crate::device::Gpu;
use crate::graph::Topology;

/// The GPUs that are not withheld, with their indices.
pub(super) fn usable(node: &Topology) -> impl Iterator<Item = (usize, &Gpu)> {
    node.gpus().enumerate().filter(|(_, gpu)| gpu.withheld.is_none())
}

/// A GPU's *twins* are the usable GPUs of its model, itself among them.
pub(super) fn twins<'a>(node: &'a Topology, of: &'a Gpu) -> impl Iterator<Item = (usize, &'a Gpu)> {
    usable(node).filter(|(_, gpu)| gpu.model == of.model)
}
