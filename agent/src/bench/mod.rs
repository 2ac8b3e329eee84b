//! Times an operation as nccl-tests does: calls back to back, and the result checked afterwards.

mod memcpy;
mod process;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tightknit_collectives::{Clique, Collective, DataType, Error, ReduceOp, Route};

use crate::verify::{ListLength, ObjectCase, PreparedOperation, TensorCase};
use memcpy::Memcpy;
pub use process::pin_to_cpu;
use process::{peak_memory, reset_peak_memory};

/// By default a clique's ranks together move about this many bytes, in at most this many calls.
const DEFAULT_TOTAL_BYTES: usize = 2 << 30;
const DEFAULT_TOTAL_CALLS: usize = 20_000;
/// The default is never fewer calls than this for each rank.
const MIN_DEFAULT_ITERATIONS: usize = 20;
/// On NCCL a call returns when it is queued, so this many are timed together.
const CALLS_A_GPU_SAMPLE: usize = 20;
/// A batch is long by itself, so few are timed.
const BATCH_SAMPLES: usize = 3;

/// What to time.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A collective on tensors.
    Collective(Collective),
    /// Each rank sends to the next and receives from the one before.
    SendReceive,
    /// A barrier.
    Barrier,
    /// A gather of one object from each rank to this root.
    GatherObjects(usize),
    /// An allgather of one object from each rank.
    AllgatherObjects,
    /// A broadcast of one object, by this route and from this root.
    BroadcastObject(Route, usize),
    /// A batch of `i32` sums, from so many sources to so many targets.
    Batch(usize, usize),
    /// A copy within each rank's own memory, which no transport can beat.
    Memcpy,
}

/// How to time an operation.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Plan {
    /// What to time.
    pub operation: Operation,
    /// The type of a tensor's elements.
    pub data_type: DataType,
    /// Whether a collective works in place.
    pub in_place: bool,
    /// Timed calls, or each source's messages in a batch; by default fewer for more bytes.
    pub iterations: Option<usize>,
    /// Untimed calls or messages before those; by default a tenth.
    pub warm_up: Option<usize>,
}

/// The timing of one size, as this rank saw it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The size that was asked for: the whole array, or one message of a batch.
    pub bytes: usize,
    /// That size rounded up to whole elements for each rank, or all messages of a batch.
    pub moved_bytes: usize,
    /// Timed calls, or each source's messages in a batch.
    pub iterations: usize,
    /// Untimed calls or messages before those.
    pub warm_up: usize,
    /// The median time of a call, or of a whole batch, in microseconds.
    pub median_us: f64,
    /// `moved_bytes` over that time, in GB/s.
    pub algbw_gb_per_s: f64,
    /// `algbw_gb_per_s`, scaled as nccl-tests does to what each link must carry.
    pub busbw_gb_per_s: f64,
    /// For a sum of `f32` by allreduce on NCCL: the same time with NCCL called bare.
    pub bare_nccl_us: Option<f64>,
    /// How far the calls raised this process's peak memory, if Linux tells.
    pub extra_memory_bytes: Option<usize>,
    /// Whether every rank got the right result.
    pub verified: bool,
}

/// An operation that is ready to run.
struct Workload {
    operation: Box<dyn PreparedOperation>,
    /// As [`Measurement::moved_bytes`].
    moved_bytes: usize,
}

/// How the timed calls are grouped. Each sample is timed as a whole.
struct Sampling {
    samples: usize,
    calls_per_sample: usize,
}

impl Plan {
    /// A plan on `f32`, out of place.
    pub fn new(operation: Operation) -> Self {
        Self {
            operation,
            data_type: DataType::F32,
            in_place: false,
            iterations: None,
            warm_up: None,
        }
    }

    /// Times the operation on `bytes`. Every rank must call it.
    pub fn measure(&self, clique: &mut Clique, bytes: usize) -> Result<Measurement, Error> {
        let size = clique.size();
        let iterations = self.iterations.unwrap_or(default_iterations(size, bytes)).max(1);
        let warm_up = self.warm_up.unwrap_or(iterations.div_ceil(10));
        let Workload { mut operation, moved_bytes } = self.prepare(clique, bytes, iterations)?;
        let is_on_gpu = clique.nccl_id().is_some()
            && matches!(self.operation, Operation::Collective(_) | Operation::SendReceive);
        let Sampling { samples, calls_per_sample } = self.sampling(iterations, is_on_gpu);
        // `times` is filled before the peak is reset, so that it does not count towards the peak.
        let mut times = vec![Duration::MAX; samples];
        let memory_before = reset_peak_memory();

        if let Operation::Batch(..) = self.operation {
            self.prepare(clique, bytes, warm_up)?.operation.run(clique)?;
        } else {
            run_repeatedly(operation.as_mut(), clique, warm_up)?;
        }
        clique.synchronize()?;
        for time in &mut times {
            *time = time_calls(clique, is_on_gpu, |clique| {
                run_repeatedly(operation.as_mut(), clique, calls_per_sample)
            })?;
        }
        let extra_memory_bytes =
            memory_before.and_then(|before| Some(peak_memory()?.saturating_sub(before)));
        let is_right = operation.verify(clique)?;
        drop(operation);

        let mut bare_nccl_us = None;
        if is_on_gpu && self.is_plain_sum() {
            bare_nccl_us = Some(time_bare_nccl(clique, moved_bytes, warm_up, samples)?);
        }
        let verified = clique.context("bench").barrier("verdict", is_right)?;
        let median_us = median_us(times, calls_per_sample);
        let algbw_gb_per_s = moved_bytes as f64 / median_us.max(0.001) / 1e3;
        Ok(Measurement {
            bytes,
            moved_bytes,
            iterations,
            warm_up,
            median_us,
            algbw_gb_per_s,
            busbw_gb_per_s: algbw_gb_per_s * self.bus_factor(size as f64),
            bare_nccl_us,
            extra_memory_bytes,
            verified,
        })
    }

    fn sampling(&self, iterations: usize, is_on_gpu: bool) -> Sampling {
        if let Operation::Batch(..) = self.operation {
            Sampling { samples: BATCH_SAMPLES, calls_per_sample: 1 }
        } else if is_on_gpu {
            let samples = iterations.div_ceil(CALLS_A_GPU_SAMPLE);
            Sampling { samples, calls_per_sample: CALLS_A_GPU_SAMPLE }
        } else {
            Sampling { samples: iterations, calls_per_sample: 1 }
        }
    }

    /// Whether this is the one operation that is also timed on bare NCCL.
    fn is_plain_sum(&self) -> bool {
        self.operation == Operation::Collective(Collective::Allreduce(ReduceOp::Sum))
            && self.data_type == DataType::F32
            && !self.in_place
    }

    /// Sets the operation up for `bytes`. In a batch, each source sends `messages` messages.
    fn prepare(
        &self,
        clique: &mut Clique,
        bytes: usize,
        messages: usize,
    ) -> Result<Workload, Error> {
        let size = clique.size();
        let mut object_bytes = bytes;
        let mut moved_bytes = bytes;
        if matches!(self.operation, Operation::GatherObjects(_) | Operation::AllgatherObjects) {
            // `bytes` is the size of all ranks' objects together.
            object_bytes = bytes.div_ceil(size);
            moved_bytes = object_bytes * size;
        }
        let case = match self.operation {
            Operation::Collective(collective) => {
                return self.prepare_tensors(clique, Some(collective), bytes);
            }
            Operation::SendReceive => return self.prepare_tensors(clique, None, bytes),
            Operation::Memcpy => {
                return Ok(Workload { operation: Box::new(Memcpy::new(bytes)), moved_bytes });
            }
            Operation::Barrier => {
                object_bytes = 0;
                moved_bytes = 0;
                ObjectCase::Barrier { objector: None }
            }
            Operation::GatherObjects(root) => ObjectCase::Gather { root },
            Operation::AllgatherObjects => ObjectCase::Allgather,
            Operation::BroadcastObject(route, root) => {
                ObjectCase::Broadcast { root, route, send_only: false }
            }
            Operation::Batch(sources, targets) => {
                let message_bytes = bytes.next_multiple_of(size_of::<i32>());
                moved_bytes = message_bytes.saturating_mul(sources).saturating_mul(messages);
                ObjectCase::Batch { sources, targets, messages }
            }
        };
        Ok(Workload { operation: case.prepare(clique, object_bytes, ListLength::One), moved_bytes })
    }

    /// `collective` is as in [`TensorCase`].
    fn prepare_tensors(
        &self,
        clique: &mut Clique,
        collective: Option<Collective>,
        bytes: usize,
    ) -> Result<Workload, Error> {
        let blocks = collective.map_or(1, |collective| collective.blocks_in_place(clique.size()));
        // The size of one element in every block.
        let unit_bytes = self.data_type.bytes() * blocks;
        let count = bytes.div_ceil(unit_bytes);
        let in_place = self.in_place && collective.is_some();
        let case = TensorCase { collective, data_type: self.data_type, count, in_place };
        Ok(Workload { operation: case.prepare(clique)?, moved_bytes: count * unit_bytes })
    }

    /// The bus bandwidth over the algorithm bandwidth, as nccl-tests defines them.
    fn bus_factor(&self, size: f64) -> f64 {
        match self.operation {
            Operation::Collective(Collective::Allreduce(_)) => 2.0 * (size - 1.0) / size,
            // The collectives whose array has a block for each rank.
            Operation::Collective(collective) if collective.blocks_in_place(2) == 2 => {
                (size - 1.0) / size
            }
            Operation::GatherObjects(_) | Operation::AllgatherObjects => (size - 1.0) / size,
            _ => 1.0,
        }
    }
}

fn default_iterations(ranks: usize, bytes: usize) -> usize {
    let by_bytes = DEFAULT_TOTAL_BYTES / ranks / bytes.max(1);
    by_bytes.min(DEFAULT_TOTAL_CALLS / ranks).max(MIN_DEFAULT_ITERATIONS)
}

fn run_repeatedly(
    operation: &mut dyn PreparedOperation,
    clique: &mut Clique,
    calls: usize,
) -> Result<(), Error> {
    for _ in 0..calls {
        operation.run(clique)?;
    }
    Ok(())
}

/// Times `make_calls`, and on a GPU the work that they queue. Our calls and bare ones both go
/// through here, so the two are timed alike: until the stream is idle. Waiting to hear that the
/// other ranks made the same calls, which bare NCCL does not check, comes after.
fn time_calls(
    clique: &mut Clique,
    is_on_gpu: bool,
    make_calls: impl FnOnce(&mut Clique) -> Result<(), Error>,
) -> Result<Duration, Error> {
    let since = Instant::now();
    make_calls(clique)?;
    if !is_on_gpu {
        return Ok(since.elapsed());
    }
    clique.wait_for_buffers()?;
    let time = since.elapsed();
    clique.synchronize()?;
    Ok(time)
}

/// The median time of a bare NCCL call, after as long a warm-up as ours got.
fn time_bare_nccl(
    clique: &mut Clique,
    bytes: usize,
    warm_up: usize,
    samples: usize,
) -> Result<f64, Error> {
    let values = vec![1f32; bytes / size_of::<f32>()];
    let input = clique.buffer(&values)?;
    let mut output = clique.buffer(&values)?;
    let mut time_sums = |calls| {
        time_calls(clique, true, |clique| clique.queue_bare_nccl_sums(&input, &mut output, calls))
    };
    time_sums(warm_up)?;
    let mut times = Vec::with_capacity(samples);
    for _ in 0..samples {
        times.push(time_sums(CALLS_A_GPU_SAMPLE)?);
    }
    Ok(median_us(times, CALLS_A_GPU_SAMPLE))
}

/// The median time of one call in microseconds, from samples of `calls` calls each.
fn median_us(mut times: Vec<Duration>, calls: usize) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_nanos() as f64 / 1e3 / calls as f64
}
