//! Timing an operation as nccl-tests does: calls back to back, and the result checked afterwards.

use std::hint::black_box;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use tightknit_collectives::{Clique, Collective, DataType, Error, ReduceOp, Route};

use crate::verify::PreparedOperation;
use crate::verify::objects::ObjectCase;
use crate::verify::tensors::TensorCase;

/// On NCCL a call returns when it is queued, so this many are timed together.
const CALLS_A_GPU_SAMPLE: usize = 20;
/// A batch is long by itself, so few are timed.
const BATCH_SAMPLES: usize = 3;

/// What to time. A `usize` is the root.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Operation {
    /// A collective on tensors.
    Collective(Collective),
    /// Each rank sends to the next and receives from the one before.
    SendReceive,
    /// A barrier.
    Barrier,
    /// A gather of one object from each rank.
    GatherObjects(usize),
    /// An allgather of one object from each rank.
    AllgatherObjects,
    /// A broadcast of one object.
    BroadcastObject(Route, usize),
    /// A batch of `i32` sums, from so many sources to so many targets.
    Batch(usize, usize),
    /// A copy within each rank's own memory, which no transport can beat.
    Memcpy,
}

/// How to time it.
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
    /// As many before the timing; by default a tenth.
    pub warm_up: Option<usize>,
}

/// One size, as this rank saw it.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Measurement {
    /// The size that was asked for: the whole array, or one message of a batch.
    pub bytes: usize,
    /// That size rounded up to whole elements for each rank, or all messages of a batch.
    pub moved_bytes: usize,
    /// Timed calls, or each source's messages in a batch.
    pub iterations: usize,
    /// As many before the timing.
    pub warm_up: usize,
    /// The median time of a call, or of a whole batch, in microseconds.
    pub median_us: f64,
    /// `moved_bytes` over that time, in GB/s.
    pub algbw_gb_per_s: f64,
    /// That, scaled as nccl-tests does to what each link must carry.
    pub busbw_gb_per_s: f64,
    /// For a sum of `f32` by allreduce on NCCL: the same time with NCCL called bare.
    pub bare_nccl_us: Option<f64>,
    /// How far the calls raised this process's peak memory, if Linux tells.
    pub extra_memory_bytes: Option<usize>,
    /// Whether every rank got the right result.
    pub verified: bool,
}

impl Plan {
    /// On `f32`, out of place.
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
        let iterations = self
            .iterations
            .unwrap_or(((2 << 30) / size / bytes.max(1)).min(20_000 / size).max(20))
            .max(1);
        let warm_up = self.warm_up.unwrap_or(iterations.div_ceil(10));
        let (mut exercise, moved_bytes) = self.prepare(clique, bytes, iterations)?;
        let is_on_gpu = clique.nccl_id().is_some()
            && matches!(self.operation, Operation::Collective(_) | Operation::SendReceive);
        let (samples, calls) = match self.operation {
            Operation::Batch(..) => (BATCH_SAMPLES, 1),
            _ if is_on_gpu => (iterations.div_ceil(CALLS_A_GPU_SAMPLE), CALLS_A_GPU_SAMPLE),
            _ => (iterations, 1),
        };
        let mut times = vec![Duration::MAX; samples];
        let memory_before = reset_peak_memory();
        match self.operation {
            Operation::Batch(..) => self.prepare(clique, bytes, warm_up)?.0.run(clique)?,
            _ => (0..warm_up).try_for_each(|_| exercise.run(clique))?,
        }
        clique.synchronize()?;
        for time in &mut times {
            let make_calls =
                |clique: &mut Clique| (0..calls).try_for_each(|_| exercise.run(clique));
            *time = time_calls(clique, is_on_gpu, make_calls)?;
        }
        let extra_memory_bytes =
            memory_before.and_then(|before| Some(peak_memory()?.saturating_sub(before)));
        let is_right = exercise.verify(clique)?;
        drop(exercise);

        let median_us = median_us(times, calls);
        let algbw_gb_per_s = moved_bytes as f64 / median_us.max(0.001) / 1e3;
        let is_plain_sum = (self.operation, self.data_type, self.in_place)
            == (Operation::Collective(Collective::Allreduce(ReduceOp::Sum)), DataType::F32, false);
        Ok(Measurement {
            bytes,
            moved_bytes,
            iterations,
            warm_up,
            median_us,
            algbw_gb_per_s,
            busbw_gb_per_s: algbw_gb_per_s * self.bus_factor(size as f64),
            bare_nccl_us: (is_on_gpu && is_plain_sum)
                .then(|| time_bare_nccl(clique, moved_bytes, warm_up, samples))
                .transpose()?,
            extra_memory_bytes,
            verified: clique.context("bench").barrier("verdict", is_right)?,
        })
    }

    fn prepare(
        &self,
        clique: &mut Clique,
        bytes: usize,
        messages: usize,
    ) -> Result<(Box<dyn PreparedOperation>, usize), Error> {
        let size = clique.size();
        let mut tensors = |collective: Option<Collective>| {
            let unit = self.data_type.bytes()
                * collective.map_or(1, |collective| collective.blocks_in_place(size));
            let (count, in_place) = (bytes.div_ceil(unit), self.in_place && collective.is_some());
            Ok((
                TensorCase { collective, data_type: self.data_type, count, in_place }
                    .prepare(clique)?,
                count * unit,
            ))
        };
        let (case, each, moved) = match self.operation {
            Operation::Collective(collective) => return tensors(Some(collective)),
            Operation::SendReceive => return tensors(None),
            Operation::Memcpy => {
                return Ok((Box::new(Memcpy::new(bytes)), bytes));
            }
            Operation::Barrier => (ObjectCase::Barrier(None), 0, 0),
            Operation::GatherObjects(root) => {
                (ObjectCase::Gather(Some(root)), bytes.div_ceil(size), bytes.next_multiple_of(size))
            }
            Operation::AllgatherObjects => {
                (ObjectCase::Gather(None), bytes.div_ceil(size), bytes.next_multiple_of(size))
            }
            Operation::BroadcastObject(route, root) => {
                (ObjectCase::Broadcast { root, route, send_only: false }, bytes, bytes)
            }
            Operation::Batch(sources, targets) => {
                let all =
                    bytes.next_multiple_of(4).saturating_mul(sources).saturating_mul(messages);
                (ObjectCase::Batch { sources, targets, messages }, bytes, all)
            }
        };
        Ok((case.prepare(clique, each, false), moved))
    }

    fn bus_factor(&self, size: f64) -> f64 {
        match self.operation {
            Operation::Collective(Collective::Allreduce(_)) => 2.0 * (size - 1.0) / size,
            Operation::Collective(collective) if collective.blocks_in_place(2) == 2 => {
                (size - 1.0) / size
            }
            Operation::GatherObjects(_) | Operation::AllgatherObjects => (size - 1.0) / size,
            _ => 1.0,
        }
    }
}

/// Keeps this thread, and those that it starts, on one processor, if each of `ranks` can have its own.
pub fn pin_to_cpu(rank: usize, ranks: usize) {
    let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
    let cpus = Vec::from_iter((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)));
    let mut own = CpuSet::new();
    if ranks <= cpus.len() && cpus.get(rank).is_some_and(|&cpu| own.set(cpu).is_ok()) {
        // Unpinned, the figures are only noisier.
        let _ = sched_setaffinity(Pid::from_raw(0), &own);
    }
}

struct Memcpy {
    memory: Vec<u8>,
    bytes: usize,
}

impl Memcpy {
    /// Both ends lie alike within a page: some processors copy far more slowly if they nearly do.
    fn new(bytes: usize) -> Self {
        Self { memory: vec![1; 2 * bytes.next_multiple_of(4096)], bytes }
    }

    fn ends(&mut self) -> (&mut [u8], &mut [u8]) {
        let (from, to) = self.memory.split_at_mut(self.bytes.next_multiple_of(4096));
        (&mut from[..self.bytes], &mut to[..self.bytes])
    }
}

impl PreparedOperation for Memcpy {
    fn run(&mut self, _: &mut Clique) -> Result<(), Error> {
        let (from, to) = black_box(self.ends());
        to.copy_from_slice(from);
        Ok(())
    }

    fn verify(&mut self, clique: &mut Clique) -> Result<bool, Error> {
        self.ends().1.fill(2);
        self.run(clique)?;
        let (from, to) = self.ends();
        Ok(from == to)
    }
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

fn median_us(mut times: Vec<Duration>, calls: usize) -> f64 {
    times.sort_unstable();
    times[times.len() / 2].as_nanos() as f64 / 1e3 / calls as f64
}

fn reset_peak_memory() -> Option<usize> {
    std::fs::write("/proc/self/clear_refs", "5").ok().and_then(|()| peak_memory())
}

fn peak_memory() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes =
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<usize>().ok()? << 10)
}

pub use pin_to_cpu as pin; // TEMPORARY-ALIAS
