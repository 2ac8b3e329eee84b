//! `tightknit history`: prints who held which GPU when, from the service's audit trail.

use tightknit_client::{AuditQuery, Tenure};

use crate::args::{ServiceArgs, TIME_HELP, format_time, parse_time};
use crate::failure::Failure;
use crate::output::{self, Format, node_and_gpus, optional_cell};

const HEADINGS: [&str; 6] = ["ALLOCATION", "USER", "QUEUE", "FROM", "UNTIL", "GPUS"];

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
