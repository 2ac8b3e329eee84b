use serde_json::json;
use tightknit_client::{Allocation, Client};

use super::text;
use crate::failure::Failure;
use crate::output::{self, Format, word};
use crate::service::{self, Remote};

#[derive(clap::Args)]
pub struct Args {
    /// Only those of this queue, or of the queues in it
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Only those of this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only those in this state
    #[arg(long, value_parser = ["queued", "granted", "expired", "preempted"])]
    state: Option<String>,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(Args { queue, user, state, remote }: Args) -> Result<(), Failure> {
    let client = remote.client()?;
    let mut allocations = service::all_pages(|cursor| {
        client.allocations(cursor).map(|page| (page.items, page.next))
    })?;
    let queues = queue.map(|queue| queues_in(&client, &queue)).transpose()?;
    allocations.retain(|allocation| {
        queues.as_ref().is_none_or(|queues| queues.contains(&allocation.queue))
            && (user.is_none() || user == allocation.user)
            && state.as_ref().is_none_or(|state| *state == word(allocation.state))
    });
    allocations.sort_by_key(|allocation| allocation.position);
    let headings =
        ["ID", "STATE", "QUEUE", "USER", "PRIORITY", "GPUS", "WHERE", "COST", "IDEAL", "REASON"];
    match remote.format {
        Format::Json => output::json(&json!({"items": allocations})),
        Format::Table if allocations.is_empty() => output::line("No allocations."),
        Format::Table => output::print(output::table(headings, allocations.iter().map(row))),
    }
}

/// A queue's name, and those of all queues below it.
fn queues_in(client: &Client, path: &str) -> Result<Vec<String>, Failure> {
    let mut names = Vec::new();
    for queue in client.queues()?.items {
        if path.rsplit('.').next() == Some(&queue.name)
            || queue.parent.is_some_and(|parent| names.contains(&parent))
        {
            names.push(queue.name);
        }
    }
    let unknown =
        || Failure::bad_input(format!("there is no queue {path:?}; `tightknit queues` lists them"));
    Some(names).filter(|names| !names.is_empty()).ok_or_else(unknown)
}

fn row(allocation: &Allocation) -> [String; 10] {
    let number = |number: Option<u64>| number.map(|number| number.to_string()).unwrap_or_default();
    [
        allocation.id.clone(),
        word(allocation.state),
        allocation.queue.clone(),
        // A pod's name starts with its namespace, which is the user.
        text::pods(allocation).or(allocation.user.clone()).unwrap_or_default(),
        allocation.priority.to_string(),
        text::gpu_count(allocation),
        text::place(allocation),
        number(allocation.cost),
        number(allocation.ideal_cost),
        Vec::from_iter(allocation.reason.iter().chain(&allocation.faults).cloned()).join("; "),
    ]
}
