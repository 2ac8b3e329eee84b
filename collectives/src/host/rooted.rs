//! The collectives that have a root. Along a tree, each chunk moves on while the next is coming.

use super::channel::{Channel, Step, chunks};
use crate::Error;
use crate::reduce::{Counts, Reducer};
use crate::tree::TreeNode;

pub(super) fn broadcast(
    channel: &mut impl Channel,
    node: &TreeNode,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    for range in chunks(output.len()) {
        let chunk = &mut output[range.clone()];
        if let Some(parent) = node.parent {
            channel.step(Step::receive(parent, chunk))?;
        } else if let Some(input) = input {
            chunk.copy_from_slice(&input[range]);
        }
        for child in &node.children {
            channel.step(Step::send(child.rank, chunk))?;
        }
    }
    Ok(())
}

/// The root combines in `output`. The other ranks combine in `scratch`, so their data stays intact.
pub(super) fn reduce(
    channel: &mut impl Channel,
    node: &TreeNode,
    reducer: Reducer,
    scratch: &mut [u8],
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    for range in chunks(channel.call().block_bytes()) {
        // This rank's values, until the first merge has put them into `combined`.
        let mut own;
        let combined;
        if node.parent.is_none() {
            own = input.map(|input| &input[range.clone()]);
            combined = &mut output[range];
        } else {
            combined = &mut scratch[..range.len()];
            own = Some(&input.unwrap_or(output)[range]);
        }
        let mut ranks_combined = 1;
        // The last child has the smallest subtree, and so is ready first.
        for child in node.children.iter().rev() {
            let counts = Counts { own: ranks_combined, theirs: child.subtree_size };
            let receive = Step::receive(child.rank, combined);
            channel.step(receive.merging(reducer, own.take(), counts))?;
            ranks_combined += child.subtree_size;
        }
        if let Some(parent) = node.parent {
            channel.step(Step::send(parent, own.unwrap_or(combined)))?;
        }
    }
    Ok(())
}

pub(super) fn gather(
    channel: &mut impl Channel,
    root: usize,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let own_block = channel.block(channel.rank());
    if channel.rank() != root {
        let outgoing = input.unwrap_or_else(|| &output[own_block]);
        return channel.step(Step::send(root, outgoing));
    }
    if let Some(input) = input {
        output[own_block].copy_from_slice(input);
    }
    for rank in (0..channel.size()).filter(|&rank| rank != root) {
        channel.step(Step::receive(rank, &mut output[channel.block(rank)]))?;
    }
    Ok(())
}

pub(super) fn scatter(
    channel: &mut impl Channel,
    root: usize,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let own_block = channel.block(channel.rank());
    if channel.rank() != root {
        let into = if input.is_some() { output } else { &mut output[own_block] };
        return channel.step(Step::receive(root, into));
    }
    let array = input.unwrap_or(output);
    for rank in (0..channel.size()).filter(|&rank| rank != root) {
        channel.step(Step::send(rank, &array[channel.block(rank)]))?;
    }
    if let Some(input) = input {
        output.copy_from_slice(&input[own_block]);
    }
    Ok(())
}
