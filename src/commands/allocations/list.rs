//! `tightknit list`: prints the allocations that hold GPUs or wait for them.

use serde_json::json;
use tightknit_client::shared::all_pages;
use tightknit_client::{Allocation, Client, State};

use super::text;
use crate::args::{ServiceArgs, format_span, now_ms};
use crate::failure::Failure;
use crate::output::{self, Format, json_name, optional_cell};

const HEADINGS: [&str; 12] =
    ["ID", "JOB", "STATE", "QUEUE", "USER", "PRIO", "GPUS", "WHERE", "AGE", "LEFT", "USE", "NOTE"];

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
    /// Only allocations that hold GPUs which do no work
    #[arg(long)]
    idle: bool,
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
    if args.idle {
        allocations.retain(|allocation| allocation.idle_gpus.is_some_and(|count| count > 0));
    }
    // Only queued allocations have a position, so they come last.
    allocations.sort_by_key(|allocation| allocation.position);
    match args.service.format {
        Format::Json => output::json(&json!({"items": allocations})),
        Format::Table if allocations.is_empty() => output::line("No allocations."),
        Format::Table => {
            let now_ms = now_ms();
            let rows = allocations.iter().map(|allocation| row(allocation, now_ms));
            output::print(output::table(HEADINGS, rows))
        }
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

/// A cell that says nothing stays empty, so that the table can leave out its column.
fn row(allocation: &Allocation, now_ms: u64) -> [String; 12] {
    // A pod's name starts with its namespace, which is the user.
    let user = text::pods(allocation).or(allocation.user.clone());
    let in_state_since_ms = allocation.granted_ms.or(allocation.submitted_ms);
    [
        allocation.short_id.as_ref().unwrap_or(&allocation.id).clone(),
        optional_cell(text::job(allocation)),
        json_name(allocation.state),
        allocation.queue.clone(),
        optional_cell(user),
        optional_cell(Some(allocation.priority).filter(|&priority| priority != 0)),
        text::gpu_count(allocation),
        text::location(allocation),
        optional_cell(in_state_since_ms.map(|since| format_span(now_ms.saturating_sub(since)))),
        optional_cell(milliseconds_left(allocation, now_ms).map(format_span)),
        optional_cell(allocation.utilization_percent.map(|percent| format!("{percent}%"))),
        notes(allocation, now_ms).join("; "),
    ]
}

/// The time until a granted allocation's run limit or notice ends it.
fn milliseconds_left(allocation: &Allocation, now_ms: u64) -> Option<u64> {
    let granted_ms = allocation.granted_ms.filter(|_| allocation.state == State::Granted)?;
    let run_end_ms = allocation.max_run_seconds.map(|limit| granted_ms + 1000 * u64::from(limit));
    let of_run = run_end_ms.map(|end_ms| end_ms.saturating_sub(now_ms));
    let of_notice = allocation.notice_seconds.map(|seconds| 1000 * seconds);
    of_run.into_iter().chain(of_notice).min()
}

fn notes(allocation: &Allocation, now_ms: u64) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(start_ms) = allocation.expected_start_ms {
        notes
            .push(format!("expected to start in {}", format_span(start_ms.saturating_sub(now_ms))));
    }
    notes.extend(text::idleness(allocation));
    notes.extend(allocation.reason.clone());
    notes.extend(allocation.faults.iter().cloned());
    if allocation.cost != allocation.ideal_cost || allocation.limited_by.is_some() {
        notes.extend(allocation.versus_ideal.clone());
    }
    notes.extend(allocation.limited_by.clone());
    notes
}
