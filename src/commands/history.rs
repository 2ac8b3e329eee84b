//! `events` and `history`.

use std::io::{self, Write};
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use tightknit_client::shared::retry_transient;
use tightknit_client::{AuditQuery, Error, Event, Tenure};

use crate::failure::Failure;
use crate::output::{self, Format, gpu_list};
use crate::service::Remote;

const FOLLOW_WAIT: Duration = Duration::from_secs(30);
const OUTAGE_TIME: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct EventArgs {
    /// Start after the event with this id [default: with the oldest that is kept, or with --follow from now]
    #[arg(long, value_name = "ID")]
    after: Option<u64>,
    /// Go on as new ones come
    #[arg(long, short)]
    follow: bool,
    #[command(flatten)]
    remote: Remote,
}

#[derive(clap::Args)]
#[command(
    after_help = "A TIME is as in 2026-01-31T09:00, in UTC unless it has an offset, or as in 2h for two hours ago."
)]
pub struct HistoryArgs {
    /// Only on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only with this GPU
    #[arg(long, value_name = "UUID|INDEX")]
    gpu: Option<String>,
    /// Only of this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only those that lasted until this time or later
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    since: Option<u64>,
    /// Only those that began at this time or earlier
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    until: Option<u64>,
    #[command(flatten)]
    remote: Remote,
}

pub fn events(EventArgs { after, follow, remote }: EventArgs) -> Result<(), Failure> {
    let client = remote.client()?;
    let latest = client.events(None, Duration::ZERO)?.next;
    let (start, end, wait) =
        if follow { (latest, u64::MAX, FOLLOW_WAIT) } else { (0, latest, Duration::ZERO) };
    let mut after = after.or(Some(start));
    loop {
        let mut has_warned = false;
        let should_retry = |error: &Error| {
            if follow && !has_warned {
                output::remark("warning", format!("{error}; trying again"));
                has_warned = true;
            }
            follow
        };
        let page = retry_transient(OUTAGE_TIME, || client.events(after, wait), should_retry)?;
        let print = |event: &Event| match remote.format {
            Format::Table => writeln!(io::stdout(), "{}", event_line(event)),
            Format::Json => output::stream(event),
        };
        if page.items.iter().try_for_each(print).is_err() || page.next >= end {
            return Ok(());
        }
        after = Some(page.next);
    }
}

fn event_line(event: &Event) -> String {
    let (places, by) =
        (event.tenure.as_ref().map(places), event.by.as_ref().map(|name| format!("by {name}")));
    let facts = [&event.allocation, &event.node, &places, &event.detail, &by].into_iter().flatten();
    format!(
        "{:<6}  {}  {:<16}  {}",
        event.id,
        time(event.time_ms),
        event.kind,
        Vec::from_iter(facts.cloned()).join("  ")
    )
}

pub fn history(args: HistoryArgs) -> Result<(), Failure> {
    let mut query = AuditQuery::default();
    (query.node, query.gpu, query.user, query.since_ms, query.until_ms) =
        (args.node, args.gpu, args.user, args.since, args.until);
    let audit = args.remote.client()?.audit(&query)?;
    if audit.more {
        output::remark(
            "warning",
            format!("only the latest {} are shown; narrow it with --until", audit.items.len()),
        );
    }
    if let Some(kept) = audit.kept_since_ms.filter(|&kept| query.since_ms < Some(kept)) {
        output::remark(
            "warning",
            format!("releases before {} are no longer on record", time(kept)),
        );
    }
    let row = |tenure: &Tenure| {
        let until = tenure.until_ms.map_or("now".into(), time);
        [
            tenure.allocation.clone(),
            tenure.user.clone().unwrap_or_default(),
            tenure.queue.clone(),
            time(tenure.from_ms),
            until,
            places(tenure),
        ]
    };
    match args.remote.format {
        Format::Json => output::json(&audit),
        Format::Table if audit.items.is_empty() => output::line("Nothing on record matches."),
        Format::Table => output::print(output::table(
            ["ALLOCATION", "USER", "QUEUE", "FROM", "UNTIL", "GPUS"],
            audit.items.iter().map(row),
        )),
    }
}

fn places(tenure: &Tenure) -> String {
    Vec::from_iter(
        tenure
            .holdings
            .iter()
            .map(|holding| format!("{}:{}", holding.node, gpu_list(&holding.gpus))),
    )
    .join(" ")
}

fn time(milliseconds: u64) -> String {
    Timestamp::from_second((milliseconds / 1000) as i64)
        .map_or_else(|_| milliseconds.to_string(), |time| time.to_string())
}

fn milliseconds(text: &str) -> Result<u64, String> {
    let dated =
        text.parse::<Timestamp>().or_else(|_| Offset::UTC.to_timestamp(text.parse::<DateTime>()?));
    let time = dated.or_else(|_| {
        Timestamp::now()
            .to_zoned(Offset::UTC.to_time_zone())
            .checked_sub(text.parse::<jiff::Span>()?.abs())
            .map(Timestamp::from)
    });
    time.map(|time| time.as_millisecond().try_into().unwrap_or(0))
        .map_err(|_| "give a time such as 2026-01-31T09:00, or 2h for two hours ago".into())
}
