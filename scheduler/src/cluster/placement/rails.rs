//! Moves the GPUs of a gang on several nodes to more NICs, and to the same rails on each node, as
//! far as that costs nothing else.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::inventory::Inventory;
use super::search::NodePart;
use crate::solver::{JointRequest, Rail};
use crate::{GpuSet, Request};

impl Inventory {
    pub(super) fn align_rails(&self, parts: &mut [NodePart]) {
        let has_choice = |part: &NodePart| part.request.each.free != part.answer.gpus;
        if !parts.iter().any(has_choice) {
            return;
        }
        for part in parts.iter_mut().filter(|part| has_choice(part)) {
            self.reach_more_nics(part);
        }
        let rails = self.rails_by_preference(parts);
        for part in parts.iter_mut().filter(|part| has_choice(part)) {
            self.move_to_rails(part, &rails);
        }
    }

    fn reach_more_nics(&self, part: &mut NodePart) {
        loop {
            let request = JointRequest { least_nics: part.answer.nics + 1, ..part.request };
            match self[part.node].solver.place_joint(&request) {
                Ok(answer) if answer.cost == part.answer.cost => {
                    *part = NodePart { node: part.node, request, answer };
                }
                _ => return,
            }
        }
    }

    /// The rails that the most nodes could use come first, and then those that the most do use.
    fn rails_by_preference(&self, parts: &[NodePart]) -> Vec<Rail> {
        let mut counts = BTreeMap::<Rail, (usize, usize)>::new();
        for part in parts {
            let nics = self[part.node].solver.nics();
            for (gpu, rail) in nics.rails(part.request.each.free) {
                let (could_use, does_use) = counts.entry(rail).or_default();
                *could_use += 1;
                *does_use += usize::from(part.answer.gpus.contains(gpu));
            }
        }
        let mut rails: Vec<Rail> = counts.keys().copied().collect();
        rails.sort_by_key(|rail| Reverse(counts[rail]));
        rails
    }

    /// Gives a part the GPUs on the fewest of the preferred `rails` that are as good as its own.
    fn move_to_rails(&self, part: &mut NodePart, rails: &[Rail]) {
        let node = &self[part.node];
        let free = part.request.each.free;
        let on_rails: Vec<(usize, Rail)> = node.solver.nics().rails(free).collect();
        let fragmentation_of = |gpus| node.solver.ideal_gpus_lost(free & node.gpus.usable, gpus);

        let mut allowed = GpuSet::EMPTY;
        for &rail in rails {
            for &(gpu, _) in on_rails.iter().filter(|&&(_, own)| own == rail) {
                allowed.insert(gpu);
            }
            if part.answer.gpus.is_subset(allowed) {
                return;
            }
            let each = Request { free: allowed, ..part.request.each };
            let request = JointRequest { each, least_nics: part.answer.nics, ..part.request };
            if let Ok(answer) = node.solver.place_joint(&request)
                && answer.cost == part.answer.cost
                && fragmentation_of(answer.gpus) <= fragmentation_of(part.answer.gpus)
            {
                *part = NodePart { node: part.node, request, answer };
                return;
            }
        }
    }
}
