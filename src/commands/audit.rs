use std::net::SocketAddr;

use tightknit_kubernetes::{Audit, Finding, Findings};

use super::kube::{self, KubeletArgs};
use crate::failure::Failure;
use crate::input::WeightsArg;
use crate::node::GpuArgs;
use crate::output::{self, Format, counted};

#[derive(clap::Args)]
#[command(
    after_help = "BEST NOW is the lowest cost among a container's own GPUs and the free ones. IDEAL is that on the empty node."
)]
pub struct Args {
    #[command(flatten)]
    kubelet: KubeletArgs,
    #[command(flatten)]
    gpus: GpuArgs,
    #[command(flatten)]
    weights: WeightsArg,
    /// Keep running, and serve the findings at /metrics on this address and port
    #[arg(long, value_name = "ADDRESS", value_parser = super::serve::resolve)]
    metrics_listen: Option<SocketAddr>,
    /// How to print the findings
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

pub fn run(args: Args) -> Result<(), Failure> {
    output::start_logging("warn");
    let audit = Audit::new(args.kubelet.kubelet(), args.gpus.gpus()?, args.weights.load()?)?;
    if let Some(address) = args.metrics_listen {
        return kube::until_stopped(audit.serve(address));
    }
    let findings = kube::block_on(audit.findings())?;
    findings.warnings.iter().for_each(|warning| output::remark("warning", warning));
    match args.format {
        Format::Json => output::json(&findings),
        Format::Table => output::line(text(&findings)),
    }
}

fn text(Findings { items, simulated, .. }: &Findings) -> String {
    let kind = if *simulated { "simulated GPUs" } else { "GPUs" };
    if items.is_empty() {
        return format!("No container on this node has {kind}.");
    }
    let rows = items.iter().map(|Finding { pod, container, gpus, cost, best_cost, ideal_cost }| {
        [
            pod.clone(),
            container.clone(),
            output::gpu_list(gpus),
            cost.to_string(),
            best_cost.to_string(),
            ideal_cost.to_string(),
        ]
    });
    let table = output::table(["POD", "CONTAINER", "GPUS", "COST", "BEST NOW", "IDEAL"], rows);
    let poor = items.iter().filter(|finding| finding.cost > finding.ideal_cost).count();
    format!(
        "{}\n\nCostlier than the ideal: {poor} of {} with {kind}.",
        table.trim_end(),
        counted(items.len(), "container")
    )
}
