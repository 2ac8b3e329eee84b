//! `tightknit history`: prints who held which GPU when, from the service's audit trail.

use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};
use jiff::{Span, Timestamp};
use tightknit_client::{AuditQuery, Tenure};

use crate::args::ServiceArgs;
use crate::failure::Failure;
use crate::output::{self, Format, node_and_gpus, optional_cell};

const HEADINGS: [&str; 6] = ["ALLOCATION", "USER", "QUEUE", "FROM", "UNTIL", "GPUS"];

#[derive(clap::Args)]
#[command(after_help = "A TIME is as in 2026-01-31T09:00, in UTC unless it has an offset, \
                        or as in 2h for two hours ago.")]
pub struct Args {
    /// Only allocations on this node
    #[arg(long, value_name = "NAME")]
    node: Option<String>,
    /// Only allocations with this GPU
    #[arg(long, value_name = "UUID|INDEX")]
    gpu: Option<String>,
    /// Only allocations of this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Only allocations that lasted until this time or later
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<u64>,
    /// Only allocations that began at this time or earlier
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<u64>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let mut query = AuditQuery::default();
    query.node = args.node;
    query.gpu = args.gpu;
    query.user = args.user;
    query.since_ms = args.since;
    query.until_ms = args.until;
    let audit = args.service.client()?.audit(&query)?;

    if audit.more {
        let count = audit.items.len();
        output::warn(format!("only the latest {count} are shown; narrow it with --until"));
    }
    if let Some(kept_since) = audit.kept_since_ms
        && query.since_ms.is_none_or(|since| since < kept_since)
    {
        let time = format_time(kept_since);
        output::warn(format!("releases before {time} are no longer on record"));
    }
    match args.service.format {
        Format::Json => output::json(&audit),
        Format::Table if audit.items.is_empty() => output::line("Nothing on record matches."),
        Format::Table => output::print(output::table(HEADINGS, audit.items.iter().map(row))),
    }
}

fn row(tenure: &Tenure) -> [String; 6] {
    [
        tenure.allocation.clone(),
        optional_cell(tenure.user.as_ref()),
        tenure.queue.clone(),
        format_time(tenure.from_ms),
        tenure.until_ms.map_or("now".into(), format_time),
        gpus_held(tenure),
    ]
}

/// The nodes and GPUs of a tenure, as in `a:0,1 b:2,3`.
pub(super) fn gpus_held(tenure: &Tenure) -> String {
    let holdings: Vec<String> =
        tenure.holdings.iter().map(|holding| node_and_gpus(&holding.node, &holding.gpus)).collect();
    holdings.join(" ")
}

/// Milliseconds since 1970 as a time in UTC, to the second. A number out of range stays a number.
pub(super) fn format_time(milliseconds: u64) -> String {
    match Timestamp::from_second((milliseconds / 1000) as i64) {
        Ok(time) => time.to_string(),
        Err(_) => milliseconds.to_string(),
    }
}

/// Parses a TIME into milliseconds since 1970. An earlier time is 0.
fn parse_time(text: &str) -> Result<u64, &'static str> {
    match parse_date(text).or_else(|_| parse_time_ago(text)) {
        Ok(time) => Ok(time.as_millisecond().try_into().unwrap_or(0)),
        Err(_) => Err("give a time such as 2026-01-31T09:00, or 2h for two hours ago"),
    }
}

fn parse_date(text: &str) -> Result<Timestamp, jiff::Error> {
    if let Ok(time_with_offset) = text.parse() {
        return Ok(time_with_offset);
    }
    Offset::UTC.to_timestamp(text.parse::<DateTime>()?)
}

fn parse_time_ago(text: &str) -> Result<Timestamp, jiff::Error> {
    let span: Span = text.parse()?;
    // Days and months can be subtracted only from a time that has a zone.
    let now = Timestamp::now().to_zoned(TimeZone::UTC);
    Ok(now.checked_sub(span.abs())?.timestamp())
}
