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
    /// The first node that the last reply had no room for. The next reply begins with it.
    next_in_turn: Option<NodeName>,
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
        let first = self.next_in_turn.take();
        let is_before_first = |node: &NodeName| first.as_ref().is_some_and(|first| node < first);
        let from_first = self.offered.iter().filter(|(node, _)| !is_before_first(node));
        let before_first = self.offered.iter().filter(|(node, _)| is_before_first(node));
        for (node, output) in from_first.chain(before_first) {
            // A bare exit takes no room, and must not wait behind other nodes' output.
            if bytes >= MAX_REPLY_BYTES && !output.chunks.is_empty() {
                self.next_in_turn.get_or_insert_with(|| node.clone());
                continue;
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

#[cfg(test)]
mod tests {
    use tightknit_client::{Chunk, Exit};

    use super::*;

    #[test]
    fn nodes_take_turns_in_full_replies_and_an_exit_is_in_the_first() {
        let mut relay = OutputRelay::default();
        for name in ["a", "b", "c"] {
            let mut chunk = Chunk::default();
            chunk.base64 = "A".repeat(MAX_REPLY_BYTES);
            let mut output = Output::default();
            output.chunks.push(chunk);
            relay.offer(&NodeName::new(name).unwrap(), output);
        }
        let mut exited = Output::default();
        exited.exit = Some(Exit::default());
        relay.offer(&NodeName::new("z").unwrap(), exited);

        let replies = [(); 4].map(|()| Vec::from_iter(relay.unread().nodes.into_keys()).concat());
        assert_eq!(replies, ["az", "bz", "cz", "az"]);
    }
}
