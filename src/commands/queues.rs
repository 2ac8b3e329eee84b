//! `tightknit queues`: shows, replaces or checks the tree of queues.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tightknit_client::{Queue, QueueList};

use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::input;
use crate::output::{self, Format, counted, optional_cell};

const HEADINGS: [&str; 8] =
    ["QUEUE", "GUARANTEED", "MAXIMUM", "PER USER", "HELD", "BORROWED", "WAITING", "NOTE"];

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
        /// A YAML tree of queues; `-` is standard input
        file: PathBuf,
    },
    /// Check a file, without a service
    Check {
        /// A YAML tree of queues; `-` is standard input
        file: PathBuf,
    },
}

pub fn run(args: Args) -> Result<(), Failure> {
    let format = args.service.format;
    match args.action.unwrap_or(Action::List) {
        Action::List => print_queues(&args.service.client()?.queues()?, format),
        Action::Load { file } => load(&args.service, &file),
        Action::Check { file } => check(&file, format),
    }
}

fn load(service: &ServiceArgs, file: &Path) -> Result<(), Failure> {
    let client = service.client()?;
    let bytes = input::read(file)?;
    let list = client.set_queues(&bytes).map_err(|error| input::upload_failure(file, error))?;
    print_queues(&list, service.format)
}

fn check(file: &Path, format: Format) -> Result<(), Failure> {
    let queues = input::read_queues(file)?;
    match format {
        Format::Table => output::line("The file is valid."),
        Format::Json => output::json(&queues),
    }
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
    format!("{table}\nAmounts are GPUs, of {} in the cluster. {preemption}.\n", list.gpus)
}

fn row(queue: &Queue, depth: usize) -> [String; 8] {
    let borrowed = queue.held.saturating_sub(queue.guaranteed);
    let waiting = match queue.waiting {
        0 => "-".into(),
        jobs => format!("{}, {}", counted(jobs, "job"), counted(queue.waiting_gpus, "GPU")),
    };
    let note = if queue.preemptible { "" } else { "never preempted" };
    [
        "  ".repeat(depth) + &queue.name,
        queue.guaranteed.to_string(),
        queue.maximum.to_string(),
        optional_cell(queue.user_limit),
        queue.held.to_string(),
        borrowed.to_string(),
        waiting,
        note.into(),
    ]
}
