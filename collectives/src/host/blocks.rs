//! The collectives in which every rank has a block for, or from, every other.

use std::ops::Range;

use super::channel::{Channel, Step, chunks, split_read_write};
use crate::Error;
use crate::reduce::{Counts, Reducer};

/// Where `chunk` lies in the block of the rank that is `steps_back` before this one in the ring.
fn chunk_behind(channel: &impl Channel, steps_back: usize, chunk: &Range<usize>) -> Range<usize> {
    let owner = (channel.rank() + channel.size() - steps_back) % channel.size();
    let block_start = channel.block(owner).start;
    block_start + chunk.start..block_start + chunk.end
}

/// The blocks travel round the ring. Each rank passes on what it has just received.
pub(super) fn allgather(
    channel: &mut impl Channel,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let previous = channel.previous();
    let next = channel.next();
    for chunk in chunks(channel.call().block_bytes()) {
        if let Some(input) = input {
            output[chunk_behind(channel, 0, &chunk)].copy_from_slice(&input[chunk.clone()]);
        }
        for step in 0..channel.size() - 1 {
            let to_send = chunk_behind(channel, step, &chunk);
            let to_receive = chunk_behind(channel, step + 1, &chunk);
            let (outgoing, into) = split_read_write(output, to_send, to_receive);
            channel.step(Step::exchange(next, Some(outgoing), previous, into))?;
        }
    }
    Ok(())
}

/// Each block starts at the rank after its owner, and gathers values on its way round the ring.
/// Partial results pass through `scratch`, so the other ranks' blocks stay as they were.
pub(super) fn reduce_scatter(
    channel: &mut impl Channel,
    reducer: Reducer,
    scratch: &mut [u8],
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let size = channel.size();
    let previous = channel.previous();
    let next = channel.next();
    for chunk in chunks(channel.call().block_bytes()) {
        let partial = &mut scratch[..chunk.len()];
        let first_sent = chunk_behind(channel, 1, &chunk);

        // The first step sends this rank's own values. Each later one sends the partial result.
        for step in 1..size - 1 {
            let values = input.unwrap_or(output);
            let outgoing = if step == 1 { Some(&values[first_sent.clone()]) } else { None };
            let own = &values[chunk_behind(channel, step + 1, &chunk)];
            let exchange = Step::exchange(next, outgoing, previous, partial);
            channel.step(exchange.merging(reducer, Some(own), Counts { own: 1, theirs: step }))?;
        }

        // The last step brings this rank's block, which goes to the output.
        let own_block = chunk_behind(channel, 0, &chunk);
        let own = input.map(|input| &input[own_block.clone()]);
        let (first_values, into) = match input {
            Some(input) => (&input[first_sent], &mut output[chunk]),
            None => split_read_write(output, first_sent, own_block),
        };
        // Between two ranks, the last step is also the first.
        let outgoing = if size == 2 { first_values } else { partial };
        let exchange = Step::exchange(next, Some(outgoing), previous, into);
        channel.step(exchange.merging(reducer, own, Counts { own: 1, theirs: size - 1 }))?;
    }
    Ok(())
}

/// In round `k`, the ranks whose numbers add up to `k`, modulo the size, swap blocks. That needs no
/// spare memory.
pub(super) fn all_to_all(
    channel: &mut impl Channel,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let rank = channel.rank();
    let size = channel.size();
    for round in 0..size {
        let partner = (round + size - rank) % size;
        let block = channel.block(partner);
        let outgoing = input.map(|input| &input[block.clone()]);
        let into = &mut output[block];
        if partner != rank {
            channel.step(Step::exchange(partner, outgoing, partner, into))?;
        } else if let Some(own) = outgoing {
            into.copy_from_slice(own);
        }
    }
    Ok(())
}
