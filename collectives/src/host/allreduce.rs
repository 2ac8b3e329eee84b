//! Allreduce: in few rounds for short data, and with few bytes for long.

use super::channel::{Channel, Step, apart};
use crate::reduce::Reducer;
use crate::{DataType, Error, ReduceOp};

/// Longer than a chunk, since all ranks of the ring must take each step together.
const SEGMENT_BYTES: usize = 512 << 10;

/// Returns once every rank has made the same call.
pub(crate) fn agree(channel: &mut impl Channel) -> Result<(), Error> {
    by_doubling(channel, Reducer { data_type: DataType::U8, op: ReduceOp::Sum }, None, &mut [])
}

/// In round `k`, ranks that differ in bit `k` swap all they have and both combine it, to the same
/// bits. Ranks past the last power of two hand their data to a partner and get the result back.
#[inline]
pub(super) fn by_doubling(
    channel: &mut impl Channel,
    reducer: Reducer,
    mut input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let (rank, size, call) = (channel.rank(), channel.size(), channel.call());
    let core = 1 << size.ilog2();
    if rank >= core {
        return channel.step(Step::exchange(rank - core, input, rank - core, output).headed(call));
    }
    let has_guest = rank + core < size;
    if has_guest {
        channel.step(
            Step::receive(rank + core, output).merging(reducer, input.take(), 1, 1).headed(call),
        )?;
    }
    for width in (0..size.ilog2()).map(|round| 1 << round) {
        let (partner, own) = (rank ^ width, input.take());
        let share =
            |member: usize| width + (size - core).saturating_sub(member & !(width - 1)).min(width);
        let swap = Step::exchange(partner, own, partner, output).headed(call);
        channel.step(swap.merging(reducer, own, share(rank), share(partner)))?;
    }
    if has_guest {
        channel.step(Step::send(rank + core, output).headed(call))?;
    }
    Ok(())
}

/// Each stretch of the data is cut into a segment for each rank. In `size - 1` steps every segment
/// travels round the ring and gathers all ranks' values; in as many again the results are copied round.
pub(super) fn by_ring(
    channel: &mut impl Channel,
    reducer: Reducer,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let (rank, size, (previous, next)) = (channel.rank(), channel.size(), channel.neighbours());
    let unit = reducer.data_type.bytes();
    for (index, output) in output.chunks_mut(size * SEGMENT_BYTES).enumerate() {
        let input = input.map(|input| &input[index * size * SEGMENT_BYTES..]);
        let count = output.len() / unit;
        let segment = |steps_back: usize| {
            let index = (rank + 2 * size - steps_back) % size;
            index * count / size * unit..(index + 1) * count / size * unit
        };
        for step in 0..2 * (size - 1) {
            let (held, into) = apart(output, segment(step), segment(step + 1));
            let outgoing = input.filter(|_| step == 0).map_or(held, |input| &input[segment(0)]);
            let pass = Step::exchange(next, Some(outgoing), previous, into);
            let own = input.map(|input| &input[segment(step + 1)]);
            channel.step(if step < size - 1 {
                pass.merging(reducer, own, 1, step + 1)
            } else {
                pass
            })?;
        }
    }
    Ok(())
}
