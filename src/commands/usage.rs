//! `tightknit usage`: prints what users, queues or GPU models have used in a period.

use std::borrow::Cow;

use tightknit_client::{
    Client, Usage, UsageGrouping, UsagePage, UsagePoint, UsageQuery, UsageStep,
};

use crate::args::{TIME_HELP, format_time, parse_time};
use crate::failure::Failure;
use crate::output::{self, hours};
use crate::service;

const PAGE_ITEMS: usize = 1000;
const SECONDS_PER_HOUR: f64 = 3600.0;
const MIB_PER_GIB: f64 = 1024.0;
const CSV_AMOUNTS: [&str; 5] =
    ["gpu_hours", "gpu_seconds", "simulated_gpu_seconds", "cpu_seconds", "host_memory_mib_seconds"];

#[derive(clap::Args)]
#[command(after_help = TIME_HELP)]
pub struct Args {
    /// The column to group by
    #[arg(long, value_enum, ignore_case = true, default_value_t = Grouping::User)]
    by: Grouping,
    /// The start of the period [default: 30 days before its end]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<u64>,
    /// The end of the period [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<u64>,
    /// Count only this user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Count only this queue, and the queues below it
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Give each hour or day of the period a row of its own
    #[arg(long, value_enum, ignore_case = true)]
    step: Option<Step>,
    /// The service [default: $TIGHTKNIT_URL, or else http://127.0.0.1:7450]
    #[arg(long, value_name = "URL")]
    service: Option<String>,
    /// How to print the answer
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Grouping {
    User,
    Queue,
    Model,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Step {
    Hour,
    Day,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let by = match args.by {
        Grouping::User => UsageGrouping::User,
        Grouping::Queue => UsageGrouping::Queue,
        Grouping::Model => UsageGrouping::Model,
    };
    let mut query = UsageQuery::default();
    query.by = Some(by);
    query.since_ms = args.since;
    query.until_ms = args.until;
    query.user = args.user;
    query.queue = args.queue.clone();
    query.step = args.step.map(|step| match step {
        Step::Hour => UsageStep::Hour,
        Step::Day => UsageStep::Day,
    });
    let client = service::client(args.service.as_deref())?;
    let mut usage = whole_report(&client, query)?;
    if let Some(name) = args.queue.filter(|_| usage.items.is_empty())
        && !client.queues()?.items.iter().any(|queue| queue.name == name)
    {
        output::warn(format!("there is no queue {name:?} now; `tightknit queues` lists them"));
    }
    if args.since.is_some_and(|since| since < usage.since_ms) {
        output::warn(format!("usage before {} is not kept", format_time(usage.since_ms)));
    }
    usage.items.sort_by(|one, other| other.gpu_seconds.total_cmp(&one.gpu_seconds));

    let heading = output::json_name(by);
    let is_series = args.step.is_some();
    match args.format {
        Format::Json => output::json(&usage),
        Format::Csv => output::print(csv(&usage, &heading, is_series).map_err(Failure::failed)?),
        Format::Table => output::print(table(&usage, &heading, is_series)),
    }
}

/// All pages as one. Each is asked for the period that the first one counted.
fn whole_report(client: &Client, mut query: UsageQuery) -> Result<UsagePage, Failure> {
    query.limit = Some(PAGE_ITEMS);
    let mut whole = client.usage(&query)?;
    query.since_ms = Some(whole.since_ms);
    query.until_ms = Some(whole.until_ms);
    while whole.next.is_some() && whole.next != query.cursor {
        query.cursor = whole.next.take();
        let page = client.usage(&query)?;
        whole.items.extend(page.items);
        whole.next = page.next;
    }
    Ok(whole)
}

/// The amounts of an item over the whole period.
fn total_of(item: &Usage) -> UsagePoint {
    let mut total = UsagePoint::default();
    total.gpu_seconds = item.gpu_seconds;
    total.simulated_gpu_seconds = item.simulated_gpu_seconds;
    total.cpu_seconds = item.cpu_seconds;
    total.host_memory_mib_seconds = item.host_memory_mib_seconds;
    total
}

fn table(usage: &UsagePage, heading: &str, is_series: bool) -> String {
    let period = format!("from {} to {}", format_time(usage.since_ms), format_time(usage.until_ms));
    if usage.items.is_empty() {
        return format!("Nothing was used {period}.\n");
    }
    let all_gpu_seconds: f64 = usage.items.iter().map(|item| item.gpu_seconds).sum();
    let mut rows = Vec::new();
    for item in &usage.items {
        let name = if item.name.is_empty() { "(none)" } else { &item.name };
        if !is_series {
            rows.push(table_row(name, String::new(), &total_of(item), all_gpu_seconds));
        }
        for point in &item.series {
            if point.gpu_seconds + point.cpu_seconds + point.host_memory_mib_seconds > 0.0 {
                rows.push(table_row(name, format_time(point.from_ms), point, all_gpu_seconds));
            }
        }
    }
    let heading = heading.to_uppercase();
    let headings = [&heading, "FROM", "GPU-HOURS", "SHARE", "SIMULATED", "CPU-HOURS", "GIB-HOURS"];
    let total = hours(all_gpu_seconds);
    output::table(headings, rows) + &format!("\n{total} GPU-hours in all, {period}.\n")
}

fn table_row(name: &str, from: String, used: &UsagePoint, all_gpu_seconds: f64) -> [String; 7] {
    let hours_if_any = |seconds: f64| if seconds > 0.0 { hours(seconds) } else { String::new() };
    let share = if all_gpu_seconds > 0.0 { used.gpu_seconds / all_gpu_seconds } else { 0.0 };
    [
        name.into(),
        from,
        hours(used.gpu_seconds),
        format!("{:.1}%", 100.0 * share),
        hours_if_any(used.simulated_gpu_seconds),
        hours_if_any(used.cpu_seconds),
        hours_if_any(used.host_memory_mib_seconds / MIB_PER_GIB),
    ]
}

fn csv(usage: &UsagePage, heading: &str, is_series: bool) -> Result<String, csv::Error> {
    let mut bytes = Vec::new();
    let mut writer = csv::Writer::from_writer(&mut bytes);
    let time_heading = is_series.then_some("from");
    writer.write_record([heading].into_iter().chain(time_heading).chain(CSV_AMOUNTS))?;
    for item in &usage.items {
        let total = [total_of(item)];
        let points = if is_series { item.series.as_slice() } else { &total };
        for used in points {
            writer.write_field(as_text(&item.name).as_bytes())?;
            if is_series {
                writer.write_field(format_time(used.from_ms))?;
            }
            writer.write_field(format!("{:.6}", used.gpu_seconds / SECONDS_PER_HOUR))?;
            let amounts = [
                used.gpu_seconds,
                used.simulated_gpu_seconds,
                used.cpu_seconds,
                used.host_memory_mib_seconds,
            ];
            writer.write_record(amounts.map(|amount| amount.to_string()))?;
        }
    }
    writer.flush()?;
    drop(writer);
    Ok(String::from_utf8_lossy(&bytes).into())
}

/// A name that no spreadsheet runs as a formula.
fn as_text(name: &str) -> Cow<'_, str> {
    if name.trim_start().starts_with(['=', '+', '-', '@']) {
        return format!("'{name}").into();
    }
    name.into()
}
