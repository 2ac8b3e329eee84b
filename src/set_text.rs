//! Describes the links of a set of GPUs in words.

use std::collections::BTreeMap;

use tightknit_scheduler::GpuSet;
use tightknit_scheduler::shared::links_inside;
use tightknit_topology::{Link, Topology};

/// The pairs of a set that have one type of link.
pub struct LinkGroup {
    /// The link of the first pair.
    pub link: Link,
    pub pairs: Vec<(usize, usize)>,
}

/// The pairs of `gpus`, grouped by their type of link, in the order of the types.
pub fn link_groups(topology: &Topology, gpus: GpuSet) -> Vec<LinkGroup> {
    let mut groups = BTreeMap::new();
    for (a, b, link) in links_inside(topology, gpus) {
        let group = groups.entry(link.kind()).or_insert(LinkGroup { link, pairs: Vec::new() });
        group.pairs.push((a, b));
    }
    groups.into_values().collect()
}

/// The links of a set in a few words, such as "2 NV2, 4 NV1".
pub fn link_summary(topology: &Topology, gpus: GpuSet) -> String {
    let mut counts = Vec::new();
    for group in link_groups(topology, gpus) {
        counts.push(format!("{} {}", group.pairs.len(), group.link));
    }
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}
