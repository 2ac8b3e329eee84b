//! Allreduce: in few rounds for short data, and with few bytes for long data.

use super::channel::{Channel, Step, split_read_write};
use crate::reduce::{Counts, Reducer};
use crate::{DataType, Error, ReduceOp};

/// Longer than a chunk, since all ranks of the ring must take each step together.
const SEGMENT_BYTES: usize = 512 << 10;

/// Returns once every rank has made the same call. It is an allreduce of no data.
pub(crate) fn agree(channel: &mut impl Channel) -> Result<(), Error> {
    let reducer = Reducer { data_type: DataType::U8, op: ReduceOp::Sum };
    by_doubling(channel, reducer, None, &mut [])
}

/// Recursive doubling, among the *core*: the ranks below the largest power of two that fits.
///
/// In round `k`, ranks that differ in bit `k` swap all that they have, and both combine it to the
/// same bits. Each *extra* rank, past the core, hands its data to a rank of the core beforehand,
/// and gets the result back afterwards.
#[inline]
pub(super) fn by_doubling(
    channel: &mut impl Channel,
    reducer: Reducer,
    mut input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let rank = channel.rank();
    let size = channel.size();
    let call = channel.call();
    let rounds = size.ilog2();
    let core_size = 1 << rounds;
    if rank >= core_size {
        let proxy = rank - core_size;
        return channel.step(Step::exchange(proxy, input, proxy, output).with_header(call));
    }

    // Only the first merge reads `input`. From then on this rank's operand is in `output`.
    let extra_rank = rank + core_size;
    if extra_rank < size {
        let receive = Step::receive(extra_rank, output).with_header(call);
        channel.step(receive.merging(reducer, input.take(), Counts { own: 1, theirs: 1 }))?;
    }
    for round in 0..rounds {
        let width = 1 << round;
        let partner = rank ^ width;
        let counts = Counts {
            own: ranks_combined(rank, width, size - core_size),
            theirs: ranks_combined(partner, width, size - core_size),
        };
        let own = input.take();
        let swap = Step::exchange(partner, own, partner, output).with_header(call);
        channel.step(swap.merging(reducer, own, counts))?;
    }
    if extra_rank < size {
        channel.step(Step::send(extra_rank, output).with_header(call))?;
    }
    Ok(())
}

/// How many ranks' values `rank` holds once its aligned group of `width` core ranks has combined
/// theirs. Each of the first `extra_ranks` ranks of the core also holds an extra rank's values.
#[inline]
fn ranks_combined(rank: usize, width: usize, extra_ranks: usize) -> usize {
    let first_of_group = rank & !(width - 1);
    width + extra_ranks.saturating_sub(first_of_group).min(width)
}

/// The ring algorithm. The data is worked on in slices, and each slice is cut into one segment for
/// each rank. In `size - 1` steps every segment travels round the ring and gathers all ranks'
/// values. In as many steps again, the results are copied round.
pub(super) fn by_ring(
    channel: &mut impl Channel,
    reducer: Reducer,
    input: Option<&[u8]>,
    output: &mut [u8],
) -> Result<(), Error> {
    let rank = channel.rank();
    let size = channel.size();
    let previous = channel.previous();
    let next = channel.next();
    let element_bytes = reducer.data_type.bytes();
    let slice_bytes = size * SEGMENT_BYTES;

    for (slice, output) in output.chunks_mut(slice_bytes).enumerate() {
        let input = input.map(|input| &input[slice * slice_bytes..]);
        let elements = output.len() / element_bytes;
        // The bytes of the segment of the rank that is `steps_back` before this one.
        let segment = |steps_back: usize| {
            let owner = (rank + 2 * size - steps_back) % size;
            let start = owner * elements / size;
            let end = (owner + 1) * elements / size;
            start * element_bytes..end * element_bytes
        };
        for step in 0..2 * (size - 1) {
            let (last_received, into) = split_read_write(output, segment(step), segment(step + 1));
            let outgoing = match input {
                Some(input) if step == 0 => &input[segment(0)],
                _ => last_received,
            };
            let mut exchange = Step::exchange(next, Some(outgoing), previous, into);
            if step < size - 1 {
                let own = input.map(|input| &input[segment(step + 1)]);
                exchange = exchange.merging(reducer, own, Counts { own: 1, theirs: step + 1 });
            }
            channel.step(exchange)?;
        }
    }
    Ok(())
}
