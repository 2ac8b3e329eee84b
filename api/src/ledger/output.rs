//! The output of one launch, on its way from the agents to the reader. None of it is stored.
//!
//! An agent offers the same chunks again until the reader has taken them, so nothing is lost when
//! the service restarts.

use std::collections::BTreeMap;

use tightknit_client::{Output, Outputs};
use tightknit_scheduler::cluster::NodeName;

/// A reply takes no more nodes' output once it is past this size.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The count that a reader gives for a node once it has received the node's exit.
const TAKEN_TO_THE_END: u64 = u64::MAX;

#[derive(Default)]
pub(super) struct OutputRelay {
    /// The latest output that each node's agent has offered.
    offered: BTreeMap<NodeName, Output>,
    /// How many chunks of each node the reader has taken.
    taken: BTreeMap<NodeName, u64>,
}

impl OutputRelay {
    /// How many chunks of a node the reader has taken.
    pub fn taken(&self, node: &NodeName) -> u64 {
        self.taken.get(node).copied().unwrap_or(0)
    }

    /// Notes how many chunks of a node the reader has taken. Returns whether the count changed.
    pub fn set_taken(&mut self, node: NodeName, count: u64) -> bool {
        let previous = self.taken.insert(node, count);
        previous != Some(count)
    }

    /// Keeps a node's output if it has something for the reader. Returns whether it was kept.
    pub fn offer(&mut self, node: &NodeName, output: Output) -> bool {
        if !goes_beyond(&output, self.taken(node)) {
            return false;
        }
        self.offered.insert(node.clone(), output);
        true
    }

    /// Drops the output that the reader has taken, and returns the rest, up to a reply's size.
    pub fn unread(&mut self) -> Outputs {
        self.offered.retain(|node, output| {
            let taken = self.taken.get(node).copied().unwrap_or(0);
            taken != TAKEN_TO_THE_END && goes_beyond(output, taken)
        });
        let mut outputs = Outputs::default();
        let mut bytes = 0;
        for (node, output) in &self.offered {
            if bytes >= MAX_REPLY_BYTES {
                break;
            }
            bytes += output.chunks.iter().map(|chunk| chunk.base64.len()).sum::<usize>();
            outputs.nodes.insert(node.to_string(), output.clone());
        }
        outputs
    }
}

/// Whether `output` has more than the first `taken` chunks. An exit always counts as more, because
/// an agent that has restarted does not know how many chunks it had sent.
fn goes_beyond(output: &Output, taken: u64) -> bool {
    output.end() > taken || output.exit.is_some()
}
