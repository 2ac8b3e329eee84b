//! The flags of `tightknit bench`, their checks, and the plan that they describe.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, RangedU64ValueParser, TypedValueParser};
use tightknit_agent::bench::{Operation, Plan};
use tightknit_client::env;
use tightknit_collectives::{Collective, DataType, ReduceOp, Route, Transport};
use tightknit_topology::MAX_GPUS;

use crate::failure::Failure;
use crate::output::Format;

const MAX_BYTES: usize = 16 << 30;
const MAX_SIZES: usize = 64;
const MAX_ITERATIONS: u64 = 10_000_000;
const MAX_TASKS: u64 = 65_536;
/// Each rank has an input and an output, and copies of both while it checks them.
const COPIES_PER_RANK: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// What to time
    #[arg(value_name = "OP", value_enum, ignore_case = true)]
    operation: OperationArg,
    /// How many ranks to start on this machine
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = in_range(1, MAX_GPUS as u64))]
    pub ranks: usize,
    /// What carries the data
    #[arg(long, value_enum, ignore_case = true, default_value_t = TransportArg::Auto)]
    transport: TransportArg,
    /// The sizes, such as 8,64K,4M: of the whole array, or of one message of a batch
    /// [default: 8,64K,4M,64M; 4K for a batch]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = parse_size)]
    bytes: Vec<usize>,
    /// The type of a tensor's elements [default: f32]
    #[arg(long = "type", value_name = "TYPE", ignore_case = true)]
    #[arg(value_parser = one_of(DataType::ALL))]
    data_type: Option<DataType>,
    /// How a tensor's values are combined [default: sum]
    #[arg(long, value_name = "OP", ignore_case = true, value_parser = one_of(ReduceOp::ALL))]
    op: Option<ReduceOp>,
    /// The root, for an operation that has one
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: usize,
    /// Use one array as both input and output
    #[arg(long)]
    in_place: bool,
    /// Timed calls, or each source's messages in a batch [default: fewer for more bytes]
    #[arg(long, value_name = "N", value_parser = in_range(1, MAX_ITERATIONS))]
    iterations: Option<usize>,
    /// Untimed calls before the timed ones [default: a tenth]
    #[arg(long, alias = "warmup", value_name = "N", value_parser = in_range(0, MAX_ITERATIONS))]
    warm_up: Option<usize>,
    /// A batch's sources [default: one a rank]
    #[arg(long, value_name = "N", value_parser = in_range(1, MAX_TASKS))]
    sources: Option<usize>,
    /// A batch's targets [default: one a rank]
    #[arg(long, value_name = "N", value_parser = in_range(1, MAX_TASKS))]
    targets: Option<usize>,
    /// Also append a row for each size to this file
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// How to print the results
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub format: Format,
    /// Start no ranks, and join the clique that the environment names as one rank; for several
    /// hosts
    #[arg(long, conflicts_with = "ranks")]
    pub join: bool,
    /// Run as one of the ranks that this command starts
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OperationArg {
    #[value(alias = "all-reduce", alias = "all_reduce")]
    Allreduce,
    Reduce,
    Broadcast,
    #[value(alias = "all-gather", alias = "all_gather")]
    Allgather,
    Gather,
    Scatter,
    #[value(alias = "reduce_scatter")]
    ReduceScatter,
    #[value(alias = "alltoall", alias = "all_to_all")]
    AllToAll,
    #[value(alias = "sendrecv", alias = "send-recv", alias = "send", alias = "receive")]
    SendReceive,
    Barrier,
    GatherObjects,
    AllgatherObjects,
    ChainBroadcast,
    TreeBroadcast,
    BatchAllreduce,
    Memcpy,
}

#[derive(Clone, Copy, ValueEnum)]
enum TransportArg {
    Auto,
    Shm,
    Tcp,
    Nccl,
}

impl Args {
    /// The transport of the flag, or else of the environment. `None` lets the clique choose.
    pub fn transport(&self) -> Option<Transport> {
        match self.transport {
            TransportArg::Auto => std::env::var(env::TRANSPORT).ok()?.trim().parse().ok(),
            TransportArg::Shm => Some(Transport::Shm),
            TransportArg::Tcp => Some(Transport::Tcp),
            TransportArg::Nccl => Some(Transport::Nccl),
        }
    }

    /// The sizes to time, in bytes.
    pub fn sizes(&self) -> Vec<usize> {
        if !self.bytes.is_empty() {
            return self.bytes.clone();
        }
        match self.operation {
            OperationArg::Barrier => vec![0],
            OperationArg::BatchAllreduce => vec![4 << 10],
            _ => vec![8, 64 << 10, 4 << 20, 64 << 20],
        }
    }

    /// The operation as the command line spells it.
    pub fn operation_name(&self) -> String {
        let value = self.operation.to_possible_value();
        value.map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// What to time in a clique of `ranks` ranks.
    pub fn plan(&self, ranks: usize) -> Plan {
        let mut plan = Plan::new(self.operation(ranks));
        if let Some(data_type) = self.data_type {
            plan.data_type = data_type;
        }
        plan.in_place = self.in_place;
        plan.iterations = self.iterations;
        plan.warm_up = self.warm_up;
        plan
    }

    fn operation(&self, ranks: usize) -> Operation {
        let op = self.op.unwrap_or(ReduceOp::Sum);
        let root = self.root;
        match self.operation {
            OperationArg::Allreduce => Operation::Collective(Collective::Allreduce(op)),
            OperationArg::Reduce => Operation::Collective(Collective::Reduce(op, root)),
            OperationArg::Broadcast => Operation::Collective(Collective::Broadcast(root)),
            OperationArg::Allgather => Operation::Collective(Collective::Allgather),
            OperationArg::Gather => Operation::Collective(Collective::Gather(root)),
            OperationArg::Scatter => Operation::Collective(Collective::Scatter(root)),
            OperationArg::ReduceScatter => Operation::Collective(Collective::ReduceScatter(op)),
            OperationArg::AllToAll => Operation::Collective(Collective::AllToAll),
            OperationArg::SendReceive => Operation::SendReceive,
            OperationArg::Barrier => Operation::Barrier,
            OperationArg::GatherObjects => Operation::GatherObjects(root),
            OperationArg::AllgatherObjects => Operation::AllgatherObjects,
            OperationArg::ChainBroadcast => Operation::BroadcastObject(Route::Chain, root),
            OperationArg::TreeBroadcast => Operation::BroadcastObject(Route::Tree, root),
            OperationArg::BatchAllreduce => {
                Operation::Batch(self.sources.unwrap_or(ranks), self.targets.unwrap_or(ranks))
            }
            OperationArg::Memcpy => Operation::Memcpy,
        }
    }

    /// Refuses flags that would be ignored, and sizes that would exhaust the machine's memory.
    pub fn check(&self) -> Result<(), Failure> {
        if let Some(flag) = self.inapplicable_flag() {
            let operation = self.operation_name();
            let problem = format!("{flag} does not apply to {operation}; leave it out");
            return Err(Failure::bad_input(problem));
        }
        if self.bytes.len() > MAX_SIZES {
            let count = self.bytes.len();
            let problem = format!("--bytes has {count} sizes; give at most {MAX_SIZES}");
            return Err(Failure::bad_input(problem));
        }
        if !self.join && self.root >= self.ranks {
            let last = self.ranks - 1;
            let problem = format!("--root is {}; it must be a rank from 0 to {last}", self.root);
            return Err(Failure::bad_input(problem));
        }
        let needed = self.memory_needed();
        if let Some(free) = available_memory()
            && free < needed
        {
            return Err(Failure::bad_input(format!(
                "this needs about {} MiB of memory, and {} MiB are free; use fewer bytes or ranks",
                needed >> 20,
                free >> 20
            )));
        }
        Ok(())
    }

    /// The first flag that is given although the operation would ignore it.
    fn inapplicable_flag(&self) -> Option<&'static str> {
        use OperationArg::{Allreduce, BatchAllreduce, Reduce, ReduceScatter, SendReceive};
        let is_collective = matches!(self.operation(self.ranks), Operation::Collective(_));
        let is_reduction = matches!(self.operation, Allreduce | Reduce | ReduceScatter);
        let is_batch = self.operation == BatchAllreduce;
        // A batch always sums `i32`, and the flags may say so.
        let takes_the_type = is_collective
            || self.operation == SendReceive
            || (is_batch && self.data_type == Some(DataType::I32));

        if self.data_type.is_some() && !takes_the_type {
            Some("--type")
        } else if self.op.is_some_and(|op| op != ReduceOp::Sum) && !is_reduction {
            Some("--op")
        } else if self.in_place && !is_collective {
            Some("--in-place")
        } else if self.sources.is_some() && !is_batch {
            Some("--sources")
        } else if self.targets.is_some() && !is_batch {
            Some("--targets")
        } else {
            None
        }
    }

    /// About how many bytes the ranks on this machine need for the largest size.
    fn memory_needed(&self) -> usize {
        let local_ranks = if self.join { 1 } else { self.ranks };
        let mut copies = COPIES_PER_RANK * local_ranks;
        if let Operation::Batch(sources, targets) = self.operation(self.ranks) {
            copies += 2 * sources + targets;
        }
        let largest = self.sizes().into_iter().max().unwrap_or(0);
        largest * copies
    }
}

fn in_range(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

/// A parser that takes the name of any of `choices`.
fn one_of<T>(choices: &'static [T]) -> impl TypedValueParser<Value = T>
where
    T: ToString + Copy + Send + Sync,
{
    let names = choices.iter().map(T::to_string);
    PossibleValuesParser::new(names).try_map(move |name| {
        let choice = choices.iter().find(|choice| choice.to_string().eq_ignore_ascii_case(&name));
        choice.copied().ok_or("there is no such value")
    })
}

/// Parses a number of bytes, with the binary suffixes of nccl-tests.
fn parse_size(text: &str) -> Result<usize, String> {
    match bytes_with_suffix(&text.trim().to_ascii_uppercase()) {
        Some(bytes) if bytes <= MAX_BYTES => Ok(bytes),
        _ => Err(format!(
            "give a whole number of bytes up to {}G, such as 8, 64K or 4M",
            MAX_BYTES >> 30
        )),
    }
}

fn bytes_with_suffix(text: &str) -> Option<usize> {
    let digit_count = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    let (digits, suffix) = text.split_at(digit_count);
    let unit = match suffix.trim() {
        "" | "B" => 1,
        "K" | "KB" | "KIB" => 1 << 10,
        "M" | "MB" | "MIB" => 1 << 20,
        "G" | "GB" | "GIB" => 1 << 30,
        _ => return None,
    };
    digits.parse::<usize>().ok()?.checked_mul(unit)
}

/// The bytes that the kernel can hand out without swapping.
fn available_memory() -> Option<usize> {
    let meminfo = std::fs::read_to_string("/proc/meminfo").ok()?;
    let value = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: usize = value.strip_suffix("kB")?.trim().parse().ok()?;
    Some(kibibytes << 10)
}
