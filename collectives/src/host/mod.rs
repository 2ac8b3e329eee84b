//! Collectives on host memory, each written once over [`Channel`].
//!
//! Every collective starts with the same exchange between pairs of ranks, whose messages carry
//! each rank's call. So none returns unless all made the same call, whatever algorithm each would
//! have chosen. A small allreduce is that exchange itself, and pays nothing for it.

mod allreduce;
mod blocks;
mod channel;
mod data_plane;
mod rooted;
mod spin;
mod transfer;

pub(crate) use allreduce::agree;
pub(crate) use data_plane::DataPlane;
pub(crate) use spin::SpinPolicy;
pub(crate) use transfer::transfer;

use crate::reduce::Reducer;
use crate::tree::Trees;
use crate::{Collective, Error};
use channel::{CHUNK_BYTES, Channel};

/// Up to this length of an allreduce, few rounds matter more than few bytes.
const DOUBLING_BYTES: usize = 64 << 10;

/// Picks an algorithm for `collective`, and runs it.
///
/// With no `input`, `output` is worked on in place. The lengths have been checked.
pub(crate) fn collective(
    channel: &mut impl Channel,
    trees: &Trees,
    scratch: &mut Vec<u8>,
    collective: Collective,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let call = channel.call();
    let size = channel.size();
    let bytes = call.block_bytes();
    let reducer = |op| Reducer { data_type: call.data_type, op };
    if size == 1 {
        if let Some(input) = input {
            output.copy_from_slice(input);
        }
        return Ok(());
    }
    // Between two ranks no algorithm moves fewer bytes than doubling.
    if let Collective::Allreduce(op) = collective
        && (bytes <= DOUBLING_BYTES || size == 2)
    {
        return allreduce::by_doubling(channel, reducer(op), input, output);
    }
    agree(channel)?;
    if bytes == 0 {
        return Ok(());
    }
    scratch.resize(CHUNK_BYTES, 0);
    // A chain sends each byte once from each rank, but must be filled before it flows.
    let fills_chain = bytes >= size * CHUNK_BYTES;
    let tree = |root| if fills_chain { trees.chain(root) } else { trees.spanning(root) };
    match collective {
        Collective::Allreduce(op) => allreduce::by_ring(channel, reducer(op), input, output),
        Collective::Reduce(op, root) => {
            rooted::reduce(channel, &tree(root), reducer(op), scratch, input, output)
        }
        Collective::Broadcast(root) => rooted::broadcast(channel, &tree(root), input, output),
        Collective::Gather(root) => rooted::gather(channel, root, input, output),
        Collective::Scatter(root) => rooted::scatter(channel, root, input, output),
        Collective::Allgather => blocks::allgather(channel, input, output),
        Collective::ReduceScatter(op) => {
            blocks::reduce_scatter(channel, reducer(op), scratch, input, output)
        }
        Collective::AllToAll => blocks::all_to_all(channel, input, output),
    }
}
