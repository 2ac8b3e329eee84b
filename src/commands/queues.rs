//! `tightknit queues`: shows, replaces or checks the tree of queues, or shows a queue's usage.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tightknit_client::{Decimal, Queue, QueueList, QueueUsage};

use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::input;
use crate::output::{self, Format, counted, optional_cell};

const HEADINGS: [&str; 10] = [
    "QUEUE",
    "GUARANTEED",
    "MAXIMUM",
    "PER USER",
    "HELD",
    "BORROWED",
    "CORES",
    "MIB",
    "WAITING",
    "NOTE",
];

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    service: ServiceArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each queue's shares and use, in GPUs (the default)
    List,
    /// Replace the queues. If the file is refused, the old ones stay
    Load {
        /// A YAML tree of queues, or YARN's capacity-scheduler.xml; `-` is standard input
        file: PathBuf,
    },
    /// Check a file, without a service
    Check {
        /// A YAML tree of queues, or YARN's capacity-scheduler.xml; `-` is standard input
        file: PathBuf,
    },
    /// Show the recent usage of each user of a queue, highest first
    Usage {
        /// A queue that has a `usage_half_life_seconds`
        queue: String,
    },
}

pub fn run(args: Args) -> Result<(), Failure> {
    let format = args.service.format;
    match args.action.unwrap_or(Action::List) {
        Action::List => print_queues(&args.service.client()?.queues()?, format),
        Action::Load { file } => load(&args.service, &file),
        Action::Check { file } => check(&file, format),
        Action::Usage { queue } => {
            print_usage(&args.service.client()?.queue_usage(&queue)?, format)
        }
    }
}

fn load(service: &ServiceArgs, file: &Path) -> Result<(), Failure> {
    let client = service.client()?;
    let bytes = input::read(file)?;
    let list = client.set_queues(&bytes).map_err(|error| input::upload_failure(file, error))?;
    output::warn_all(&list.notes);
    print_queues(&list, service.format)
}

fn check(file: &Path, format: Format) -> Result<(), Failure> {
    let queues = input::read_queues(file)?;
    match format {
        Format::Table => output::line("The file is valid."),
        Format::Json => output::json(&queues),
    }
}

fn print_usage(usage: &QueueUsage, format: Format) -> Result<(), Failure> {
    match format {
        Format::Table => output::print(usage_table(usage)),
        Format::Json => output::json(usage),
    }
}

fn usage_table(usage: &QueueUsage) -> String {
    let total =
        format!("The queue's recent usage is {} GPU-hours.\n", hours(usage.recent_gpu_seconds));
    if usage.users.is_empty() {
        return total;
    }
    let mut rows = Vec::new();
    for user in &usage.users {
        rows.push([optional_cell(user.user.as_ref()), hours(user.recent_gpu_seconds)]);
    }
    format!("{}\n{total}", output::table(["USER", "GPU-HOURS"], rows))
}

fn hours(seconds: u64) -> String {
    format!("{:.2}", seconds as f64 / 3600.0)
}

fn print_queues(list: &QueueList, format: Format) -> Result<(), Failure> {
    match format {
        Format::Table => output::print(table(list)),
        Format::Json => output::json(list),
    }
}

fn table(list: &QueueList) -> String {
    // The service lists a parent before its children.
    let mut depths: HashMap<&str, usize> = HashMap::new();
    let mut rows = Vec::new();
    for queue in &list.items {
        let parent_depth = queue.parent.as_deref().and_then(|parent| depths.get(parent));
        let depth = parent_depth.map_or(0, |depth| depth + 1);
        depths.insert(&queue.name, depth);
        rows.push(row(queue, depth));
    }
    let table = output::table(HEADINGS, rows);
    let preemption = match list.grace_seconds {
        Some(seconds) => format!("Preemption gives {seconds} s of notice"),
        None => "Preemption is off".into(),
    };
    let mut text =
        format!("{table}\nAmounts are GPUs, of {} in the cluster. {preemption}.\n", list.gpus);
    if list.backfill_seconds > 0 {
        text += &format!(
            "Jobs of up to {} s may backfill a reservation whose start is unknown.\n",
            list.backfill_seconds
        );
    }
    text
}

fn row(queue: &Queue, depth: usize) -> [String; 10] {
    let held = queue.held_gpus.map_or(queue.held as f64, Decimal::get);
    let borrowed = (1000.0 * (held - queue.guaranteed as f64)).max(0.0).round() / 1000.0;
    let waiting = match queue.waiting {
        0 => "-".into(),
        jobs => format!("{}, {}", counted(jobs, "job"), counted(queue.waiting_gpus, "GPU")),
    };
    [
        "  ".repeat(depth) + &queue.name,
        queue.guaranteed.to_string(),
        queue.maximum.to_string(),
        optional_cell(queue.user_limit),
        held.to_string(),
        borrowed.to_string(),
        optional_cell(queue.held_cpus),
        optional_cell(queue.held_host_memory_mib),
        waiting,
        notes(queue).join("; "),
    ]
}

/// The settings that few queues have, and so get no column.
fn notes(queue: &Queue) -> Vec<String> {
    let mut notes = Vec::new();
    if !queue.preemptible {
        notes.push("never preempted".into());
    }
    if queue.claimable > queue.guaranteed {
        notes.push(format!("can claim up to {}", queue.claimable));
    }
    for limit in &queue.model_limits {
        notes.push(format!("{} of {} {}", limit.held, limit.maximum, limit.model));
    }
    if let Some(cpus) = queue.cpus_per_gpu {
        notes.push(format!("cores for each GPU: {cpus}"));
    }
    if let Some(mib) = queue.host_memory_mib_per_gpu {
        notes.push(format!("{mib} MiB for each GPU"));
    }
    if let Some(seconds) = queue.max_run_seconds {
        notes.push(format!("runs up to {seconds} s"));
    }
    if let Some(seconds) = queue.max_idle_seconds {
        notes.push(format!("idle up to {seconds} s"));
    }
    if queue.stop_overuse {
        notes.push("stops overuse".into());
    }
    if let Some(priority) = queue.max_priority {
        notes.push(format!("priority up to {priority}"));
    }
    if let Some(seconds) = queue.recent_gpu_seconds {
        notes.push(format!("{} GPU-hours lately", hours(seconds)));
    }
    notes
}
