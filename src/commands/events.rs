//! `tightknit events`: prints what has happened at the service, and may follow new events.

use std::io;
use std::time::Duration;

use tightknit_client::Event;

use super::history::gpus_held;
use crate::args::{ServiceArgs, format_time};
use crate::failure::Failure;
use crate::output::{self, Format};
use crate::service::through_outage;

/// The length of each long poll of `--follow`.
const POLL_TIME: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Args {
    /// Start after the event with this id
    /// [default: with the oldest that is kept, or with --follow from now]
    #[arg(long, value_name = "ID")]
    after: Option<u64>,
    /// Keep printing new events as they come
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let client = args.service.client()?;
    let latest_id = client.events(None, Duration::ZERO)?.next;
    let mut after = args.after.unwrap_or(if args.follow { latest_id } else { 0 });
    loop {
        let page = if args.follow {
            through_outage(|| client.events(Some(after), POLL_TIME))?
        } else {
            client.events(Some(after), Duration::ZERO)?
        };
        for event in &page.items {
            if print_event(event, args.service.format).is_err() {
                // The reader has gone.
                return Ok(());
            }
        }
        if !args.follow && page.next >= latest_id {
            return Ok(());
        }
        after = page.next;
    }
}

fn print_event(event: &Event, format: Format) -> io::Result<()> {
    match format {
        Format::Table => output::stream_line(event_line(event)),
        Format::Json => output::stream_json(event),
    }
}

fn event_line(event: &Event) -> String {
    let details = [
        event.job.as_ref().map(|job| format!("job {job}")),
        event.allocation.clone(),
        event.node.clone(),
        event.tenure.as_ref().map(gpus_held),
        event.detail.clone(),
        event.by.as_ref().map(|name| format!("by {name}")),
    ];
    let details: Vec<String> = details.into_iter().flatten().collect();
    let time = format_time(event.time_ms);
    format!("{:<6}  {time}  {:<16}  {}", event.id, event.kind, details.join("  "))
}
