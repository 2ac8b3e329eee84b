//! `tightknit audit`: prints or serves the ratings of the GPU sets that a kubelet has handed out.

use std::net::SocketAddr;

use tightknit_kubernetes::{Audit, Finding, Findings};
use tightknit_scheduler::Policy;
use tightknit_scheduler::shared::VersusIdeal;

use super::kube::{self, KubeletArgs};
use crate::args::{GpuArgs, WeightsArg, parse_address};
use crate::failure::Failure;
use crate::logging;
use crate::output::{self, Format, counted};

#[derive(clap::Args)]
#[command(
    after_help = "BEST NOW is the lowest cost among a container's own GPUs and the free ones. \
                  The ideal is the lowest on the empty node."
)]
pub struct Args {
    #[command(flatten)]
    kubelet: KubeletArgs,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    weights: WeightsArg,
    /// Keep running, and serve the findings at /metrics on this address and port
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    metrics_listen: Option<SocketAddr>,
    /// How to print the findings
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

pub fn run(args: Args) -> Result<(), Failure> {
    logging::start_for_warnings();
    let audit = Audit::new(args.kubelet.kubelet(), args.gpus.gpus()?, args.weights.load()?)?;
    if let Some(address) = args.metrics_listen {
        return kube::run_until_signal(audit.serve(address));
    }
    let findings = kube::block_on(audit.findings())?;
    output::warn_all(&findings.warnings);
    match args.format {
        Format::Json => output::json(&findings),
        Format::Table => output::line(table_and_summary(&findings)),
    }
}

fn table_and_summary(findings: &Findings) -> String {
    let items = &findings.items;
    let kind = if findings.simulated { "simulated GPUs" } else { "GPUs" };
    if items.is_empty() {
        return format!("No container on this node has {kind}.");
    }
    let headings = ["POD", "CONTAINER", "GPUS", "COST", "BEST NOW"];
    let table = output::table(headings, items.iter().map(row));
    let costlier = items.iter().filter(|finding| finding.cost > finding.ideal_cost).count();
    format!(
        "{}\n\nCostlier than the ideal: {costlier} of {} with {kind}.",
        table.trim_end(),
        counted(items.len(), "container")
    )
}

fn row(finding: &Finding) -> [String; 5] {
    let versus_ideal = |cost| VersusIdeal::by_cost(cost, finding.ideal_cost, Policy::Pack);
    [
        finding.pod.clone(),
        finding.container.clone(),
        output::gpu_list(&finding.gpus),
        versus_ideal(finding.cost).to_string(),
        versus_ideal(finding.best_cost).to_string(),
    ]
}
