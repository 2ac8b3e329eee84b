//! `tightknit history`: prints who held which GPU when, from the service's audit trail.

use tightknit_client::{Audit, AuditQuery, Tenure};

use crate::args::{ServiceArgs, TIME_HELP, format_time, parse_time};
use crate::failure::Failure;
use crate::output::{self, Format, counted, hours, node_and_gpus, optional_cell};

const HEADINGS: [&str; 7] = ["ALLOCATION", "USER", "QUEUE", "FROM", "UNTIL", "CAUSE", "GPUS"];

#[derive(clap::Args)]
#[command(after_help = TIME_HELP)]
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
    /// Only allocations of this queue, or of the queues below it
    #[arg(long, value_name = "NAME")]
    queue: Option<String>,
    /// Only allocations that lasted until this time or later
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<u64>,
    /// Only allocations that began at this time or earlier
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<u64>,
    /// The most rows to print [default: 1000]
    #[arg(long, value_name = "ROWS", value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: Option<u16>,
    /// Continue from the cursor that an earlier answer printed
    #[arg(long, value_name = "CURSOR")]
    cursor: Option<String>,
    #[command(flatten)]
    service: ServiceArgs,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let mut query = AuditQuery::default();
    query.node = args.node;
    query.gpu = args.gpu;
    query.user = args.user;
    query.queue = args.queue;
    query.limit = args.limit.map(usize::from);
    query.cursor = args.cursor;
    query.since_ms = args.since;
    query.until_ms = args.until;
    let audit = args.service.client()?.audit(&query)?;

    if audit.more {
        let count = audit.items.len();
        let advice = match &audit.next {
            Some(cursor) => format!("for the next, add --cursor '{cursor}'"),
            None => "narrow it with --until".into(),
        };
        output::warn(format!("only {count} are shown; {advice}"));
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
        Format::Table => output::print(table(&audit)),
    }
}

fn table(audit: &Audit) -> String {
    let mut text = output::table(HEADINGS, audit.items.iter().map(row));
    let Some(totals) = &audit.totals else { return text };
    text.push('\n');
    for (count, noun, gpu_seconds) in [
        (totals.allocations, "allocation", totals.allocation_gpu_seconds),
        (totals.tenants, "tenant", totals.tenant_gpu_seconds),
    ] {
        if count > 0 {
            let holders = counted(count as usize, noun);
            text += &format!("{holders} in all, with {} GPU-hours.\n", hours(gpu_seconds as f64));
        }
    }
    text
}

fn row(tenure: &Tenure) -> [String; 7] {
    [
        tenure.allocation.clone(),
        optional_cell(tenure.user.as_ref()),
        tenure.queue.clone(),
        format_time(tenure.from_ms),
        tenure.until_ms.map_or("now".into(), format_time),
        optional_cell(tenure.cause.as_ref()),
        gpus_held(tenure),
    ]
}

/// The nodes and GPUs of a tenure, as in `a:0,1 b:2,3`.
pub(super) fn gpus_held(tenure: &Tenure) -> String {
    let holdings: Vec<String> =
        tenure.holdings.iter().map(|holding| node_and_gpus(&holding.node, &holding.gpus)).collect();
    holdings.join(" ")
}
