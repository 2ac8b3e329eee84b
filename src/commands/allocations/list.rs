//! `tightknit list`: prints the allocations that hold GPUs or wait for them.

use serde_json::json;
use tightknit_client::shared::all_pages;
use tightknit_client::{Allocation, Client};

use super::text;
use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::output::{self, Format, json_name, optional_cell};

const HEADINGS: [&str; 10] =
    ["ID", "STATE", "QUEUE", "USER", "PRIORITY", "GPUS", "WHERE", "COST", "LIMIT", "REASON"];

#[derive(clap::Args)]
pub struct Args {
    /// Only allocations of this queue, or of the queues below it
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Only allocations of this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only allocations in this state
    #[arg(long, value_parser = ["queued", "granted", "expired", "preempted"])]
    state: Option<String>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let mut allocations = all_pages(|cursor| {
        let page = client.allocations(cursor)?;
        Ok((page.items, page.next))
    })?;
    if let Some(queue) = &args.queue {
        let queues = queue_and_descendants(&client, queue)?;
        allocations.retain(|allocation| queues.contains(&allocation.queue));
    }
    if args.user.is_some() {
        allocations.retain(|allocation| allocation.user == args.user);
    }
    if let Some(state) = &args.state {
        allocations.retain(|allocation| json_name(allocation.state) == *state);
    }
    // Only queued allocations have a position, so they come last.
    allocations.sort_by_key(|allocation| allocation.position);
    match args.service.format {
        Format::Json => output::json(&json!({"items": allocations})),
        Format::Table if allocations.is_empty() => output::line("No allocations."),
        Format::Table => output::print(output::table(HEADINGS, allocations.iter().map(row))),
    }
}

/// The names of a queue and of all queues below it. `path` is a name, or a path as in `root.a.b`.
fn queue_and_descendants(client: &Client, path: &str) -> Result<Vec<String>, Failure> {
    let name = path.rsplit('.').next().unwrap_or(path);
    let mut names = Vec::new();
    // The service lists a parent before its children.
    for queue in client.queues()?.items {
        let is_descendant = queue.parent.is_some_and(|parent| names.contains(&parent));
        if queue.name == name || is_descendant {
            names.push(queue.name);
        }
    }
    if names.is_empty() {
        let problem = format!("there is no queue {path:?}; `tightknit queues` lists them");
        return Err(Failure::bad_input(problem));
    }
    Ok(names)
}

fn row(allocation: &Allocation) -> [String; 10] {
    // A pod's name starts with its namespace, which is the user.
    let user = text::pods(allocation).or(allocation.user.clone());
    let reasons: Vec<String> =
        allocation.reason.iter().chain(&allocation.faults).cloned().collect();
    [
        allocation.id.clone(),
        json_name(allocation.state),
        allocation.queue.clone(),
        optional_cell(user),
        allocation.priority.to_string(),
        text::gpu_count(allocation),
        text::location(allocation),
        optional_cell(text::cost(allocation)),
        optional_cell(allocation.limited_by.as_ref()),
        reasons.join("; "),
    ]
}
