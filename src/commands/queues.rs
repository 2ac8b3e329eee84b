use std::collections::HashMap;
use std::path::PathBuf;

use tightknit_client::{Queue, QueueList};

use crate::failure::Failure;
use crate::input;
use crate::output::{self, Format, counted};
use crate::service::Remote;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    remote: Remote,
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

pub fn run(Args { action, remote }: Args) -> Result<(), Failure> {
    let list = match action.unwrap_or(Action::List) {
        Action::List => remote.client()?.queues()?,
        Action::Load { file } => remote
            .client()?
            .set_queues(&input::read(&file)?)
            .map_err(|error| input::refused(&file, error))?,
        Action::Check { file } => {
            let queues = input::read_queues(&file)?;
            return match remote.format {
                Format::Table => output::line("The file is valid."),
                Format::Json => output::json(&queues),
            };
        }
    };
    match remote.format {
        Format::Table => output::print(table(&list)),
        Format::Json => output::json(&list),
    }
}

fn table(list: &QueueList) -> String {
    let mut depths = HashMap::<String, usize>::new();
    let row = |queue: &Queue| {
        let depth = queue
            .parent
            .as_ref()
            .and_then(|parent| depths.get(parent))
            .map_or(0, |depth| depth + 1);
        depths.insert(queue.name.clone(), depth);
        [
            "  ".repeat(depth) + &queue.name,
            queue.guaranteed.to_string(),
            queue.maximum.to_string(),
            queue.user_limit.map(|limit| limit.to_string()).unwrap_or_default(),
            queue.held.to_string(),
            queue.held.saturating_sub(queue.guaranteed).to_string(),
            match queue.waiting {
                0 => "-".into(),
                jobs => format!("{}, {}", counted(jobs, "job"), counted(queue.waiting_gpus, "GPU")),
            },
            if queue.preemptible { "" } else { "never preempted" }.into(),
        ]
    };
    let headings =
        ["QUEUE", "GUARANTEED", "MAXIMUM", "PER USER", "HELD", "BORROWED", "WAITING", "NOTE"];
    let preemption = list.grace_seconds.map_or("Preemption is off".into(), |seconds| {
        format!("Preemption gives {seconds} s of notice")
    });
    let table = output::table(headings, list.items.iter().map(row));
    format!("{table}\nAmounts are GPUs, of {} in the cluster. {preemption}.\n", list.gpus)
}
