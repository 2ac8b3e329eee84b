//! `tightknit doctor`: prints what is wrong with a machine, and fails if that is a fault.

mod fleet;

use std::path::PathBuf;

use serde::Serialize;
use tightknit_agent::Eligibility;
use tightknit_scheduler::{Request, Solver};
use tightknit_topology::{Finding, Reading, Severity};

use crate::args::TopologyArgs;
use crate::failure::Failure;
use crate::output::{self, Format, counted, gpu_noun};
use crate::set_text::link_summary;
use crate::{input, service};

/// The sizes for which the best set is shown.
const SET_SIZES: [usize; 3] = [2, 4, 8];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,
    /// A known-good node to compare with, in any format that `topo` reads
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
    /// Examine all nodes of this service instead, each beside the majority of its kind
    #[arg(long, value_name = "URL", conflicts_with_all = ["file", "p2p", "weights", "against"])]
    service: Option<String>,
    /// How to print the findings
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Serialize)]
struct Report<'a> {
    faults: usize,
    simulated: bool,
    findings: &'a [Finding],
}

pub fn run(args: Args) -> Result<(), Failure> {
    if let Some(url) = &args.service {
        return fleet::examine(&service::client(Some(url))?, args.format);
    }
    let reading = args.topology.read_node()?;
    let reference = args.against.as_deref().map(input::read_node).transpose()?;
    let findings = reading.diagnose(reference.as_ref());
    let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault).count();
    let report = Report { faults, simulated: reading.topology.is_simulated(), findings: &findings };
    match args.format {
        Format::Json => output::json(&report)?,
        Format::Table => output::print(report_text(&report, &reading))?,
    }
    if faults > 0 {
        return Err(Failure::failed(format!("the node has {}", counted(faults, "fault"))));
    }
    Ok(())
}

fn report_text(report: &Report, reading: &Reading) -> String {
    let mut text: String = report.findings.iter().map(finding_text).collect();
    let gpus = counted(reading.topology.gpu_count(), gpu_noun(report.simulated));
    let summary = if report.faults == 0 { "sound".into() } else { counted(report.faults, "fault") };
    text += &format!("{gpus}, {summary}.\n");
    text + &best_sets_text(reading)
}

fn finding_text(finding: &Finding) -> String {
    let severity = finding.severity.to_string().to_uppercase();
    let mut text = format!("{severity:<8}{}\n", finding.summary);
    text += &format!("  Evidence  {}\n", finding.evidence);
    text += &format!("  Cost      {}\n", finding.cost);
    text += &format!("  Fix       {}\n\n", finding.fix);
    text
}

/// The best set of each size among the GPUs that are not faulty.
fn best_sets_text(reading: &Reading) -> String {
    let solver = Solver::new(&reading.topology);
    let healthy = solver.gpus() - Eligibility::of(reading).faulty;
    let mut text = String::new();
    for size in SET_SIZES {
        if let Ok(best) = solver.place(&Request::new(size, healthy)) {
            let links = link_summary(&reading.topology, best.gpus);
            text += &format!("Best set of {size}: {} ({links})\n", best.gpus);
        }
    }
    text
}
