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
const COPIES_A_RANK: usize = 5;

#[derive(clap::Args)]
pub struct Args {
    /// What to time
    #[arg(value_name = "OP", value_enum, ignore_case = true)]
    pub name: Name,
    /// How many ranks to start on this machine
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = within(1, MAX_GPUS as u64))]
    pub ranks: usize,
    /// What carries the data
    #[arg(long, value_enum, ignore_case = true, default_value_t = TransportArg::Auto)]
    transport: TransportArg,
    /// The sizes, such as 8,64K,4M: of the whole array, or of one message of a batch [default: 8,64K,4M,64M; 4K for a batch]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size)]
    bytes: Vec<usize>,
    /// The type of a tensor's elements [default: f32]
    #[arg(long = "type", value_name = "TYPE", ignore_case = true, value_parser = named(DataType::ALL))]
    data_type: Option<DataType>,
    /// How a tensor's values are combined [default: sum]
    #[arg(long, value_name = "OP", ignore_case = true, value_parser = named(ReduceOp::ALL))]
    op: Option<ReduceOp>,
    /// The root, for an operation that has one
    #[arg(long, value_name = "RANK", default_value_t = 0)]
    root: usize,
    /// Work on one array, not from an input to an output
    #[arg(long)]
    in_place: bool,
    /// Timed calls, or each source's messages in a batch [default: fewer for more bytes]
    #[arg(long, value_name = "N", value_parser = within(1, MAX_ITERATIONS))]
    iterations: Option<usize>,
    /// As many before the timing [default: a tenth]
    #[arg(long, alias = "warmup", value_name = "N", value_parser = within(0, MAX_ITERATIONS))]
    warm_up: Option<usize>,
    /// A batch's sources [default: one a rank]
    #[arg(long, value_name = "N", value_parser = within(1, MAX_TASKS))]
    sources: Option<usize>,
    /// A batch's targets [default: one a rank]
    #[arg(long, value_name = "N", value_parser = within(1, MAX_TASKS))]
    targets: Option<usize>,
    /// Also append a row for each size to this file
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// How to print the results
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    pub format: Format,
    /// Start no ranks, but be one, of the clique that the environment names: for several hosts
    #[arg(long, conflicts_with = "ranks")]
    pub join: bool,
    #[arg(long, hide = true)]
    pub as_rank: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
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
    pub fn transport(&self) -> Option<Transport> {
        match self.transport {
            TransportArg::Auto => std::env::var(env::TRANSPORT).ok()?.trim().parse().ok(),
            TransportArg::Shm => Some(Transport::Shm),
            TransportArg::Tcp => Some(Transport::Tcp),
            TransportArg::Nccl => Some(Transport::Nccl),
        }
    }

    pub fn bytes(&self) -> Vec<usize> {
        match self.name {
            _ if !self.bytes.is_empty() => self.bytes.clone(),
            Name::Barrier => vec![0],
            Name::BatchAllreduce => vec![4 << 10],
            _ => vec![8, 64 << 10, 4 << 20, 64 << 20],
        }
    }

    pub fn plan(&self, ranks: usize) -> Plan {
        let (op, root) = (self.op.unwrap_or(ReduceOp::Sum), self.root);
        let mut plan = Plan::new(match self.name {
            Name::Allreduce => Operation::Collective(Collective::Allreduce(op)),
            Name::Reduce => Operation::Collective(Collective::Reduce(op, root)),
            Name::Broadcast => Operation::Collective(Collective::Broadcast(root)),
            Name::Allgather => Operation::Collective(Collective::Allgather),
            Name::Gather => Operation::Collective(Collective::Gather(root)),
            Name::Scatter => Operation::Collective(Collective::Scatter(root)),
            Name::ReduceScatter => Operation::Collective(Collective::ReduceScatter(op)),
            Name::AllToAll => Operation::Collective(Collective::AllToAll),
            Name::SendReceive => Operation::SendReceive,
            Name::Barrier => Operation::Barrier,
            Name::GatherObjects => Operation::GatherObjects(root),
            Name::AllgatherObjects => Operation::AllgatherObjects,
            Name::ChainBroadcast => Operation::BroadcastObject(Route::Chain, root),
            Name::TreeBroadcast => Operation::BroadcastObject(Route::Tree, root),
            Name::BatchAllreduce => {
                Operation::Batch(self.sources.unwrap_or(ranks), self.targets.unwrap_or(ranks))
            }
            Name::Memcpy => Operation::Memcpy,
        });
        plan.data_type = self.data_type.unwrap_or(plan.data_type);
        (plan.in_place, plan.iterations, plan.warm_up) =
            (self.in_place, self.iterations, self.warm_up);
        plan
    }

    /// Refuses what would be ignored, or would exhaust the machine.
    pub fn check(&self) -> Result<(), Failure> {
        let operation = self.plan(self.ranks).operation;
        let is_collective = matches!(operation, Operation::Collective(_));
        let is_batch = self.name == Name::BatchAllreduce;
        let flags = [
            (
                "--type",
                self.data_type.is_some_and(|given| !is_batch || given != DataType::I32),
                is_collective || self.name == Name::SendReceive,
            ),
            (
                "--op",
                self.op.is_some_and(|op| op != ReduceOp::Sum),
                matches!(self.name, Name::Allreduce | Name::Reduce | Name::ReduceScatter),
            ),
            ("--in-place", self.in_place, is_collective),
            ("--sources", self.sources.is_some(), is_batch),
            ("--targets", self.targets.is_some(), is_batch),
        ];
        let (sizes, ranks_here) = (self.bytes(), if self.join { 1 } else { self.ranks });
        let copies = match operation {
            Operation::Batch(sources, targets) => {
                COPIES_A_RANK * ranks_here + 2 * sources + targets
            }
            _ => COPIES_A_RANK * ranks_here,
        };
        let needed = sizes.iter().max().map_or(0, |largest| largest * copies);
        let problem = if let Some((flag, ..)) =
            flags.iter().find(|(_, is_given, applies)| *is_given && !applies)
        {
            format!("{flag} does not apply to {}; leave it out", self.label())
        } else if sizes.len() > MAX_SIZES {
            format!("--bytes has {} sizes; give at most {MAX_SIZES}", sizes.len())
        } else if !self.join && self.root >= self.ranks {
            format!("--root is {}; it must be a rank from 0 to {}", self.root, self.ranks - 1)
        } else if let Some(free) = available_memory().filter(|&free| free < needed) {
            format!(
                "this needs about {} MiB of memory, and {} MiB are free; use fewer bytes or ranks",
                needed >> 20,
                free >> 20
            )
        } else {
            return Ok(());
        };
        Err(Failure::bad_input(problem))
    }

    pub fn label(&self) -> String {
        self.name.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }
}

fn within(least: u64, most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least..=most)
}

fn named<T: ToString + Copy + Send + Sync>(all: &'static [T]) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().map(T::to_string)).map(move |name| {
        *all.iter()
            .find(|item| item.to_string().eq_ignore_ascii_case(&name))
            .expect("clap has checked it")
    })
}

/// Bytes, with the binary suffixes of nccl-tests.
fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_ascii_uppercase();
    let (digits, suffix) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let shift = match suffix.trim() {
        "" | "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        _ => None,
    };
    let bytes = digits
        .parse::<usize>()
        .ok()
        .zip(shift)
        .and_then(|(number, shift)| number.checked_mul(1 << shift));
    bytes.filter(|&bytes| bytes <= MAX_BYTES).ok_or(format!(
        "give a whole number of bytes up to {}G, such as 8, 64K or 4M",
        MAX_BYTES >> 30
    ))
}

fn available_memory() -> Option<usize> {
    let report = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes =
        report.lines().find_map(|line| line.strip_prefix("MemAvailable:")?.strip_suffix("kB"))?;
    Some(kibibytes.trim().parse::<usize>().ok()? << 10)
}
