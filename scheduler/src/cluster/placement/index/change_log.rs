//! The nodes that changed lately, from which a selection catches up.

use std::collections::VecDeque;

use crate::cluster::model::NodeId;

/// A selection that has missed more changes than this is made again.
const MAX_LOGGED_CHANGES: usize = 16_384;

#[derive(Debug, Default)]
pub(super) struct ChangeLog {
    /// The last node is that of change number `last_change`.
    nodes: VecDeque<NodeId>,
    last_change: u64,
}

impl ChangeLog {
    pub fn push(&mut self, id: NodeId) {
        if self.nodes.len() == MAX_LOGGED_CHANGES {
            self.nodes.pop_front();
        }
        self.nodes.push_back(id);
        self.last_change += 1;
    }

    pub fn last_change(&self) -> u64 {
        self.last_change
    }

    /// The nodes that changed after change number `seen`; `None` if that is too long ago.
    pub fn since(&self, seen: u64) -> Option<impl ExactSizeIterator<Item = NodeId>> {
        let unseen = usize::try_from(self.last_change - seen).ok()?;
        let first = self.nodes.len().checked_sub(unseen)?;
        Some(self.nodes.range(first..).copied())
    }
}
