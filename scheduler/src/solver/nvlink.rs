//! Questions about a set's NVLinks alone: is it connected, and how narrow is it at its narrowest.

use smallvec::SmallVec;

use super::flat_topology::FlatTopology;
use crate::GpuSet;

/// The GPUs with an NVLink to some GPU of `set`.
pub(super) fn peers(node: &FlatTopology, set: GpuSet) -> GpuSet {
    let mut peers = GpuSet::EMPTY;
    for gpu in set.iter() {
        peers |= node.vertex(gpu).nvlink_peers;
    }
    peers
}

/// The connected components of `set` under the NVLinks within it, by lowest index.
pub(super) fn components(node: &FlatTopology, set: GpuSet) -> impl Iterator<Item = GpuSet> {
    let mut rest = set;
    std::iter::from_fn(move || {
        let mut frontier = GpuSet::one(rest.pop()?);
        let mut component = frontier;
        while !frontier.is_empty() {
            frontier = peers(node, frontier) & rest;
            rest -= frontier;
            component |= frontier;
        }
        Some(component)
    })
}

pub(super) fn is_connected(node: &FlatTopology, set: GpuSet) -> bool {
    components(node, set).next() == Some(set)
}

/// The GPUs on a shortest NVLink path from `sources` to `targets` through the `allowed` GPUs.
pub(super) fn shortest_path(
    node: &FlatTopology,
    sources: GpuSet,
    targets: GpuSet,
    allowed: GpuSet,
) -> Option<GpuSet> {
    // Search breadth first, and keep the GPUs at each distance.
    let mut layers = Vec::new();
    let mut frontier = sources;
    let mut seen = sources;
    while !frontier.intersects(targets) {
        layers.push(frontier);
        frontier = (peers(node, frontier) & allowed) - seen;
        if frontier.is_empty() {
            return None;
        }
        seen |= frontier;
    }

    // Walk back through the layers.
    let mut gpu = (frontier & targets).lowest()?;
    let mut path = GpuSet::one(gpu);
    for &layer in layers.iter().rev() {
        gpu = (node.vertex(gpu).nvlink_peers & layer).lowest()?;
        path.insert(gpu);
    }
    Some(path)
}

/// The fewest NVLinks whose loss would split the set.
pub(super) fn narrowest_cut(node: &FlatTopology, set: GpuSet) -> u32 {
    let count = set.len();
    if count < 2 || !is_connected(node, set) {
        return 0;
    }
    // Where all pairs are alike, as behind an NVSwitch, the narrowest cut takes off one GPU.
    let mut pair_nvlinks = set.pairs().map(|(a, b)| node.edge(a, b).nvlinks);
    if let Some(first) = pair_nvlinks.next()
        && pair_nvlinks.all(|other| other == first)
    {
        return u32::from(first) * (count as u32 - 1);
    }

    let mut matrix = SmallVec::<[u32; 64]>::with_capacity(count * count);
    for a in set.iter() {
        matrix.extend(set.iter().map(|b| u32::from(node.edge(a, b).nvlinks)));
    }
    minimum_cut(&mut matrix, count)
}

/// A vertex in Stoer and Wagner's order.
#[derive(Clone, Copy)]
struct OrderedVertex {
    index: usize,
    /// The vertex's links to the vertices ordered before it.
    links_to_earlier: u32,
}

/// Stoer and Wagner's algorithm on a square matrix of link counts, which it overwrites.
fn minimum_cut(matrix: &mut [u32], count: usize) -> u32 {
    let mut order: SmallVec<[OrderedVertex; 8]> =
        (0..count).map(|index| OrderedVertex { index, links_to_earlier: 0 }).collect();
    let mut narrowest = u32::MAX;
    while order.len() > 1 {
        order_by_adjacency(&mut order, matrix, count);
        let last = order.remove(order.len() - 1);
        narrowest = narrowest.min(last.links_to_earlier);

        // Merge the last vertex into the one before it.
        let merged = order[order.len() - 1].index;
        for other in 0..count {
            matrix[merged * count + other] += matrix[last.index * count + other];
            matrix[other * count + merged] = matrix[merged * count + other];
        }
    }
    narrowest
}

/// Orders the vertices so that each has the most links, of those left, to the ones before it.
fn order_by_adjacency(order: &mut [OrderedVertex], matrix: &[u32], count: usize) {
    for vertex in order.iter_mut() {
        vertex.links_to_earlier = 0;
    }
    for position in 1..order.len() {
        let previous = order[position - 1].index;
        let mut tightest = position;
        for next in position..order.len() {
            order[next].links_to_earlier += matrix[previous * count + order[next].index];
            if order[next].links_to_earlier > order[tightest].links_to_earlier {
                tightest = next;
            }
        }
        order.swap(position, tightest);
    }
}
