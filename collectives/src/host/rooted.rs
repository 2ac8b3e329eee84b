//! The collectives that have a root. Along a tree, each chunk moves on while the next is coming.

use super::CHUNK_BYTES;
use super::channel::{Channel, Step, chunks};
use crate::Error;
use crate::reduce::Reducer;
use crate::tree::Branch;

pub(super) fn broadcast(
    channel: &mut impl Channel,
    branch: &Branch,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    for range in chunks(output.len(), CHUNK_BYTES) {
        let chunk = &mut output[range.clone()];
        match (branch.parent, input) {
            (Some(parent), _) => channel.step(Step::receive(parent, chunk))?,
            (None, Some(input)) => chunk.copy_from_slice(&input[range]),
            (None, None) => {}
        }
        for &(child, _) in &branch.children {
            channel.step(Step::send(child, chunk))?;
        }
    }
    Ok(())
}

pub(super) fn reduce(
    channel: &mut impl Channel,
    branch: &Branch,
    reducer: Reducer,
    scratch: &mut [u8],
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    for range in chunks(channel.call().block_bytes(), CHUNK_BYTES) {
        let (mut own, sum) = match branch.parent {
            None => (input.map(|input| &input[range.clone()]), &mut output[range]),
            Some(_) => (Some(&input.unwrap_or(output)[range.clone()]), &mut scratch[..range.len()]),
        };
        let mut share = 1;
        // The last child has the smallest subtree, and so is ready first.
        for &(child, subtree) in branch.children.iter().rev() {
            channel.step(Step::receive(child, sum).merging(reducer, own.take(), share, subtree))?;
            share += subtree;
        }
        if let Some(parent) = branch.parent {
            channel.step(Step::send(parent, own.unwrap_or(sum)))?;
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
    let own = channel.block(channel.rank());
    if channel.rank() != root {
        return channel.step(Step::send(root, input.unwrap_or_else(|| &output[own])));
    }
    input.inspect(|input| output[own].copy_from_slice(input));
    (0..channel.size())
        .filter(|&rank| rank != root)
        .try_for_each(|rank| channel.step(Step::receive(rank, &mut output[channel.block(rank)])))
}

pub(super) fn scatter(
    channel: &mut impl Channel,
    root: usize,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let own = channel.block(channel.rank());
    if channel.rank() != root {
        return channel
            .step(Step::receive(root, if input.is_some() { output } else { &mut output[own] }));
    }
    for rank in (0..channel.size()).filter(|&rank| rank != root) {
        channel.step(Step::send(rank, &input.unwrap_or(output)[channel.block(rank)]))?;
    }
    input.inspect(|input| output.copy_from_slice(&input[own]));
    Ok(())
}
