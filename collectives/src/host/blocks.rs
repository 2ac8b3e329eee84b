//! The collectives in which every rank has a block for, or from, every other.

use std::ops::Range;

use super::CHUNK_BYTES;
use super::channel::{Channel, Step, apart, chunks};
use crate::Error;
use crate::reduce::Reducer;

/// A chunk of the block of the rank that is `steps_back` before this one in the ring.
fn behind(channel: &impl Channel, steps_back: usize, chunk: &Range<usize>) -> Range<usize> {
    let start =
        channel.block((channel.rank() + channel.size() - steps_back) % channel.size()).start;
    start + chunk.start..start + chunk.end
}

/// Round the ring, each rank passing on what it has just received.
pub(super) fn allgather(
    channel: &mut impl Channel,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let (previous, next) = channel.neighbours();
    for chunk in chunks(channel.call().block_bytes(), CHUNK_BYTES) {
        input.inspect(|input| {
            output[behind(channel, 0, &chunk)].copy_from_slice(&input[chunk.clone()])
        });
        for step in 0..channel.size() - 1 {
            let (held, into) =
                apart(output, behind(channel, step, &chunk), behind(channel, step + 1, &chunk));
            channel.step(Step::exchange(next, Some(held), previous, into))?;
        }
    }
    Ok(())
}

/// Each block starts just after its owner and gathers values round the ring. Partial results pass
/// through `scratch`, so the other blocks stay as they were.
pub(super) fn reduce_scatter(
    channel: &mut impl Channel,
    reducer: Reducer,
    scratch: &mut [u8],
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let (size, (previous, next)) = (channel.size(), channel.neighbours());
    for chunk in chunks(channel.call().block_bytes(), CHUNK_BYTES) {
        let partial = &mut scratch[..chunk.len()];
        for step in 1..size - 1 {
            let source = input.unwrap_or(output);
            let outgoing = (step == 1).then(|| &source[behind(channel, 1, &chunk)]);
            let own = Some(&source[behind(channel, step + 1, &chunk)]);
            channel.step(
                Step::exchange(next, outgoing, previous, partial).merging(reducer, own, 1, step),
            )?;
        }
        let (first, last) = (behind(channel, 1, &chunk), behind(channel, 0, &chunk));
        let (own, (first, into)) = match input {
            Some(input) => (Some(&input[last]), (&input[first], &mut output[chunk])),
            None => (None, apart(output, first, last)),
        };
        let outgoing = if size == 2 { first } else { partial };
        channel.step(Step::exchange(next, Some(outgoing), previous, into).merging(
            reducer,
            own,
            1,
            size - 1,
        ))?;
    }
    Ok(())
}

/// In round `k`, the ranks whose numbers add up to `k` swap blocks, which needs no spare memory.
pub(super) fn all_to_all(
    channel: &mut impl Channel,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let (rank, size) = (channel.rank(), channel.size());
    for partner in (0..size).map(|round| (round + size - rank) % size) {
        let block = channel.block(partner);
        let (outgoing, into) = (input.map(|input| &input[block.clone()]), &mut output[block]);
        if partner == rank {
            outgoing.inspect(|own| into.copy_from_slice(own));
        } else {
            channel.step(Step::exchange(partner, outgoing, partner, into))?;
        }
    }
    Ok(())
}
