//! The limit on a search's work. Counting steps, not time, keeps answers reproducible.

/// The steps that a search has left.
#[derive(Debug)]
pub(super) struct Budget {
    steps_left: usize,
}

impl Budget {
    /// Enough for any matrix of 20 GPUs even if nothing is pruned: a search of one size has at
    /// most 2·C(21, 10) branches of at most 21 steps, and `require` may add one more search.
    pub fn for_proof() -> Self {
        Self { steps_left: 30_000_000 }
    }

    /// For each stage of choosing among sets of equal cost.
    pub fn for_ties() -> Self {
        Self { steps_left: 10_000_000 }
    }

    #[inline]
    pub fn spend(&mut self, steps: usize) {
        self.steps_left = self.steps_left.saturating_sub(steps);
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.steps_left == 0
    }
}
