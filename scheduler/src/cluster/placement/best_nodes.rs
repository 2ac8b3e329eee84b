//! The best two of the nodes that fit a question.

use smallvec::SmallVec;

use super::domain_tree::FreeGpusAround;
use super::index::Cell;
use super::node_query::Rank;
use super::survey::{Fit, Survey};
use crate::cluster::model::{NodeId, NodeName};

/// A look for a group's cell in one domain costs about as much as comparing this many cells.
const CELLS_PER_LOOK: usize = 4;

/// A node that fits. Nodes compare by their fields, in order, and the lowest is best.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct RankedNode<'a> {
    pub rank: Rank,
    pub free_gpus_around: FreeGpusAround,
    domain_position: usize,
    pub name: &'a NodeName,
    pub id: NodeId,
}

type BestTwo<'a> = [Option<RankedNode<'a>>; 2];

impl<'a> Survey<'a> {
    /// The best node and the second best. With `packs_domains`, of two nodes of equal rank the one
    /// in fuller domains is better.
    pub(super) fn best_two(&self, packs_domains: bool) -> BestTwo<'a> {
        let Some(worst_rank) = self.second_best_rank() else { return [None, None] };
        let mut best = [None, None];
        let mut tied = SmallVec::<[&Fit; 8]>::new();
        for fit in &self.fits {
            if fit.score.rank == worst_rank {
                tied.push(fit);
            } else if fit.score.rank < worst_rank {
                self.compare(fit, &self.cells(fit)[0], packs_domains, &mut best);
            }
        }

        if packs_domains && let Some(best) = self.walk_from_fullest_domain(&tied, best) {
            return best;
        }
        for fit in tied {
            for cell in self.cells(fit) {
                self.compare(fit, cell, packs_domains, &mut best);
            }
        }
        best
    }

    /// Finds the best of some `tied` groups without comparing all their cells, which pays if they
    /// have nodes in most domains. `None` if the walk gives up.
    fn walk_from_fullest_domain(
        &self,
        tied: &[&Fit],
        mut best: BestTwo<'a>,
    ) -> Option<BestTwo<'a>> {
        let cells: usize = tied.iter().map(|fit| self.cells(fit).len()).sum();
        let mut looks_left = cells / CELLS_PER_LOOK;
        for (least, domain) in self.inventory.domain_tree().fullest_first() {
            if best[1].is_some_and(|second| second.free_gpus_around < least) {
                break;
            }
            looks_left = looks_left.checked_sub(tied.len())?;
            for fit in tied {
                if let Some(cell) = self.cell_in(fit, domain) {
                    self.compare(fit, cell, true, &mut best);
                }
            }
        }
        Some(best)
    }

    fn compare(&self, fit: &Fit, cell: &Cell, packs_domains: bool, best: &mut BestTwo<'a>) {
        let tree = self.inventory.domain_tree();
        let rank = fit.score.rank;
        let mut free_gpus_around = FreeGpusAround::default();
        if packs_domains {
            free_gpus_around = tree.free_gpus_around(cell.domain);
        }
        let is_better =
            |other: RankedNode| (other.rank, other.free_gpus_around) < (rank, free_gpus_around);
        if best[1].is_some_and(is_better) {
            return;
        }
        let domain_position = tree.position(cell.domain);
        for &id in cell.nodes.iter().take(2) {
            let name = self.inventory.index.name(id);
            keep_lowest_two(best, RankedNode { rank, free_gpus_around, domain_position, name, id });
        }
    }

    /// The rank of the second best node, or of the only one.
    fn second_best_rank(&self) -> Option<Rank> {
        let mut ranks = [None, None];
        for fit in &self.fits {
            keep_lowest_two(&mut ranks, fit.score.rank);
            if fit.node_count > 1 {
                keep_lowest_two(&mut ranks, fit.score.rank);
            }
        }
        ranks[1].or(ranks[0])
    }
}

fn keep_lowest_two<T: Ord + Copy>(lowest: &mut [Option<T>; 2], value: T) {
    if lowest[1].is_some_and(|second| second <= value) {
        return;
    }
    if lowest[0].is_none_or(|first| value < first) {
        *lowest = [Some(value), lowest[0]];
    } else {
        lowest[1] = Some(value);
    }
}
