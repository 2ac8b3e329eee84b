use std::path::PathBuf;

use serde::Serialize;
use tightknit_agent::Eligibility;
use tightknit_scheduler::{Request, Solver};
use tightknit_topology::{Finding, Reading, Severity};

use crate::failure::Failure;
use crate::input::{self, Source};
use crate::output::{self, Format, counted};
use crate::sets::link_summary;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
    /// A known-good node to compare with, in any format that `topo` reads
    #[arg(long, value_name = "FILE")]
    against: Option<PathBuf>,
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
    let reading = args.source.read()?;
    let reference = args.against.as_deref().map(input::read_node).transpose()?;
    let findings = reading.diagnose(reference.as_ref());
    let faults = findings.iter().filter(|finding| finding.severity == Severity::Fault).count();
    match args.format {
        Format::Json => output::json(&Report {
            faults,
            simulated: reading.topology.is_simulated(),
            findings: &findings,
        }),
        Format::Table => output::print(table(&reading, &findings, faults)),
    }?;
    if faults == 0 {
        Ok(())
    } else {
        Err(Failure::failed(format!("the node has {}", counted(faults, "fault"))))
    }
}

fn table(reading: &Reading, findings: &[Finding], faults: usize) -> String {
    let topology = &reading.topology;
    let describe = |Finding { severity, summary, evidence, cost, fix, .. }: &Finding| {
        let severity = severity.to_string().to_uppercase();
        format!(
            "{severity:<8}{summary}\n  Evidence  {evidence}\n  Cost      {cost}\n  Fix       {fix}\n\n"
        )
    };
    let mut text: String = findings.iter().map(describe).collect();
    let gpus = counted(
        topology.gpu_count(),
        if topology.is_simulated() { "simulated GPU" } else { "GPU" },
    );
    text += &if faults == 0 {
        format!("{gpus}, sound.\n")
    } else {
        format!("{gpus}, {}.\n", counted(faults, "fault"))
    };
    let solver = Solver::new(topology);
    let sound = solver.gpus() - Eligibility::of(reading).faulty;
    for best in
        [2, 4, 8].into_iter().filter_map(|gpus| solver.place(&Request::new(gpus, sound)).ok())
    {
        text += &format!(
            "Best set of {}: {} ({})\n",
            best.gpus.len(),
            best.gpus,
            link_summary(topology, best.gpus)
        );
    }
    text
}
