//! Times a clique's links. Every rank must make the same calls, and all get the same results.

use std::time::{Duration, Instant};

use tightknit_collectives::{Buffer, Clique, Error, ReduceOp};

/// The context of the ranks' objects.
pub(super) const CONTEXT: &str = "measure";

/// The sizes at which a link reaches its bandwidth: on GPUs, and in host memory.
const ALLREDUCE_BYTES: [usize; 2] = [256 << 20, 1 << 20];
const EXCHANGE_BYTES: [usize; 2] = [64 << 20, 512 << 10];
/// An allreduce starts this many times smaller, and grows fourfold unless it is already slow.
const FIRST_SIZE_DIVISOR: usize = 16;
const SLOW_CALL: Duration = Duration::from_millis(250);
/// How long an allreduce is timed, within these numbers of calls.
const TIMING_WINDOW: Duration = Duration::from_millis(400);
const MIN_CALLS: u32 = 4;
const MAX_CALLS: u32 = 40;
const EXCHANGE_CALLS: u32 = 5;

/// The bus bandwidth of an allreduce over all ranks, in KB/s. A wrong result is an error.
pub fn time_allreduce(clique: &mut Clique) -> Result<u32, Error> {
    let full_bytes = size_for(clique, ALLREDUCE_BYTES);
    let own_value = clique.rank() as f32;

    // 1. Find the size. On a link that is nearly dead, the full size would look like a hang.
    let mut bytes = full_bytes / FIRST_SIZE_DIVISOR;
    let (mut buffer, call_time) = loop {
        let mut buffer = filled(clique, bytes, own_value)?;
        // The first call sets up connections.
        let first = time_calls(clique, 2, |clique| clique.allreduce(&mut buffer, ReduceOp::Max))?;
        let call_time = slowest(clique, first)?;
        if bytes >= full_bytes || call_time > SLOW_CALL {
            break (buffer, call_time);
        }
        bytes *= 4;
    };

    // 2. Time it.
    let calls = TIMING_WINDOW.div_duration_f64(call_time).ceil() as u32;
    let calls = calls.clamp(MIN_CALLS, MAX_CALLS);
    let time = time_calls(clique, calls, |clique| clique.allreduce(&mut buffer, ReduceOp::Max))?;
    let time = slowest(clique, time)?;

    // 3. Check the data.
    let ranks = clique.size() as f64;
    let is_right = clique.read(&buffer)?.iter().all(|&value| f64::from(value) == ranks - 1.0);
    if !clique.context(CONTEXT).barrier("verdict", is_right)? {
        return Err(Error::Argument("the allreduce gave a wrong result".into()));
    }
    Ok(speed(bytes as f64 * 2.0 * (ranks - 1.0) / ranks, time))
}

/// The bandwidth of each pair of ranks in MB/s, one pair at a time. `gpu` is this rank's GPU, by
/// which the result goes.
pub fn time_pairs(clique: &mut Clique, gpu: usize) -> Result<Vec<(usize, usize, u32)>, Error> {
    let context = clique.context(CONTEXT);
    let gpus = context.allgather("gpus", &[gpu])?.concat();
    let mut exchange = Exchange::new(clique)?;
    let mut pairs = Vec::new();
    for a in 0..gpus.len() {
        for b in a + 1..gpus.len() {
            let own = match clique.rank() {
                rank if rank == a => vec![exchange.time_with(clique, b)?],
                rank if rank == b => vec![exchange.time_with(clique, a)?],
                _ => Vec::new(),
            };
            // This also keeps the next pair from starting early.
            let both = context.allgather("pair", &own)?.concat();
            let slower = both.into_iter().min().unwrap_or(1).div_ceil(1000);
            pairs.push((gpus[a].min(gpus[b]), gpus[a].max(gpus[b]), slower));
        }
    }
    pairs.sort_unstable();
    Ok(pairs)
}

/// The buffers with which two ranks send to each other at once.
pub(super) struct Exchange {
    outgoing: Buffer<f32>,
    incoming: Buffer<f32>,
    bytes: usize,
}

impl Exchange {
    pub fn new(clique: &mut Clique) -> Result<Self, Error> {
        let bytes = size_for(clique, EXCHANGE_BYTES);
        let outgoing = filled(clique, bytes, 1.0)?;
        let incoming = filled(clique, bytes, 0.0)?;
        Ok(Self { outgoing, incoming, bytes })
    }

    /// The bandwidth in each direction in KB/s, as this rank sees it. The `peer` must call it too.
    pub fn time_with(&mut self, clique: &mut Clique, peer: usize) -> Result<u32, Error> {
        let time = time_calls(clique, EXCHANGE_CALLS, |clique| {
            clique.send_receive(&self.outgoing, peer, &mut self.incoming, peer)
        })?;
        Ok(speed(self.bytes as f64, time))
    }
}

fn size_for(clique: &Clique, [on_gpu, on_host]: [usize; 2]) -> usize {
    if clique.nccl_id().is_some() { on_gpu } else { on_host }
}

fn filled(clique: &mut Clique, bytes: usize, value: f32) -> Result<Buffer<f32>, Error> {
    clique.buffer(&vec![value; bytes / size_of::<f32>()])
}

/// The lower quartile of some calls' times. Other work on the machine only ever slows a call down,
/// while the very fastest may have found its data waiting in a socket.
fn time_calls(
    clique: &mut Clique,
    calls: u32,
    mut call: impl FnMut(&mut Clique) -> Result<(), Error>,
) -> Result<Duration, Error> {
    let mut times = Vec::new();
    for _ in 0..calls {
        let start = Instant::now();
        call(clique)?;
        clique.synchronize()?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() / 4])
}

/// The longest of all ranks' times.
fn slowest(clique: &Clique, own: Duration) -> Result<Duration, Error> {
    let all = clique.context(CONTEXT).allgather("time", &[own])?;
    Ok(all.into_iter().flatten().max().unwrap_or(own))
}

/// In KB/s, and at least 1.
fn speed(bytes: f64, time: Duration) -> u32 {
    ((bytes / 1e3 / time.as_secs_f64()) as u32).max(1)
}
