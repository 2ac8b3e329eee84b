//! A set of GPUs in words.

use std::collections::BTreeMap;

use tightknit_scheduler::GpuSet;
use tightknit_scheduler::shared::links_inside;
use tightknit_topology::{Link, Topology};

/// How one cost compares with another, as the end of a sentence.
pub fn ratio(cost: u64, to: u64) -> String {
    if to == 0 || cost == to {
        String::new()
    } else {
        format!(", {:.2} times as much", cost as f64 / to as f64)
    }
}

/// The links of a set in a few words, such as "2 NV2, 4 NV1".
pub fn link_summary(topology: &Topology, gpus: GpuSet) -> String {
    let counts: Vec<String> = pairs_by_kind(topology, gpus)
        .map(|pairs| format!("{} {}", pairs.len(), pairs[0].2))
        .collect();
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}

pub fn pairs_by_kind(
    topology: &Topology,
    gpus: GpuSet,
) -> impl Iterator<Item = Vec<(usize, usize, Link)>> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    links_inside(topology, gpus)
        .for_each(|pair| by_kind.entry(pair.2.kind()).or_default().push(pair));
    by_kind.into_values()
}
