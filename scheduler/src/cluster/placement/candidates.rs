//! The ways in which the cluster could hold a query, in the order in which they are tried.

use smallvec::{SmallVec, smallvec};

use super::inventory::Inventory;
use super::node_query::{GpuFamily, NodeQuery};
use super::query::PlacementQuery;
use crate::cluster::model::Level;

/// One way to hold a query.
pub(crate) struct Candidate {
    /// What each node is asked.
    pub node_query: NodeQuery,
    /// The tier of which one domain must hold all containers; `None` if one node must.
    pub tier: Option<usize>,
}

/// Candidates that are equally tight, so that only their cost decides among them.
pub(crate) type CandidateGroup = SmallVec<[Candidate; 1]>;

impl Inventory {
    /// The ways to hold a query, best first: real GPUs before simulated, then tighter before wider.
    pub fn candidates(&self, query: &PlacementQuery) -> SmallVec<[CandidateGroup; 1]> {
        if query.containers == 1 {
            let only = Candidate { node_query: query.least_on_one_node(), tier: None };
            return smallvec![smallvec![only]];
        }

        let widest = query.widest_level();
        let may_span_nodes = query.node.is_none() && widest != Level::Node;
        let mut nvlink_tiers = Vec::new();
        let mut wider_tiers = Vec::new();
        for (tier, level) in self.domain_tree().tiers(query.span_zones) {
            if !may_span_nodes || level > widest {
                continue;
            }
            if level == Level::Nvlink {
                nvlink_tiers.push(tier);
            } else {
                wider_tiers.push(tier);
            }
        }

        let mut groups = SmallVec::new();
        for families in self.families_for(query).chunk_by(|a, b| a.simulated == b.simulated) {
            let has_links = query.whole_gpus() > 0;
            let mut over_nvlink = CandidateGroup::new();
            if has_links {
                // NVLinks are as tight between the nodes of an NVLink domain as within one node.
                over_nvlink = self.on_one_node(query, families, true);
            } else if widest >= Level::Node {
                groups.push(self.on_one_node(query, families, false));
            }
            for &tier in &nvlink_tiers {
                over_nvlink.extend(in_one_domain(query, families, tier));
            }
            groups.push(over_nvlink);
            if has_links && widest >= Level::Node {
                groups.push(self.on_one_node(query, families, false));
            }
            for &tier in &wider_tiers {
                groups.push(in_one_domain(query, families, tier));
            }
        }
        groups
    }

    /// The families of GPUs that a gang may use, one at a time. Real ones come first.
    pub fn families_for(&self, query: &PlacementQuery) -> Vec<GpuFamily> {
        let is_wanted = |family: &&GpuFamily| {
            let model = family.model.as_ref().and_then(Option::as_deref);
            query.conditions.iter().all(|conditions| conditions.admits_model(model))
        };
        let mut families: Vec<GpuFamily> = self.families().filter(is_wanted).cloned().collect();
        if query.mix_models || query.gpus == 0 {
            for family in &mut families {
                family.model = None;
            }
            families.dedup();
        }
        families
    }

    fn on_one_node(
        &self,
        query: &PlacementQuery,
        families: &[GpuFamily],
        linked: bool,
    ) -> CandidateGroup {
        if query.total_gpus() > self.largest_node_gpus() {
            return CandidateGroup::new();
        }
        let candidate = |family| Candidate {
            node_query: query.all_on_one_node(Some(family), linked),
            tier: None,
        };
        families.iter().cloned().map(candidate).collect()
    }
}

fn in_one_domain(query: &PlacementQuery, families: &[GpuFamily], tier: usize) -> CandidateGroup {
    let candidate =
        |family| Candidate { node_query: query.count_on_one_node(Some(family)), tier: Some(tier) };
    families.iter().cloned().map(candidate).collect()
}
