//! `tightknit kube check`: prints what will not work on a cluster, and fails if that is certain.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use tightknit_kubernetes::{Check, CheckReport, Problem, Severity, parse_assignments};
use tightknit_topology::shared::{SizeLimits, document};

use super::kube;
use crate::failure::Failure;
use crate::input;
use crate::output::{self, Format, counted, gpu_noun};

const LIMITS: SizeLimits = SizeLimits::values(10_000);

#[derive(clap::Args)]
#[command(
    after_help = "It finds the cluster as kubectl does, and changes nothing there. It judges \
                        the installed values, or else the chart's defaults; --values and --set \
                        override those. The exit code is 1 if something will not work."
)]
pub struct Args {
    /// The release's namespace
    #[arg(short, long, value_name = "NAME", default_value = "gpu")]
    namespace: String,
    /// The release's name
    #[arg(long, value_name = "NAME", default_value = "tightknit")]
    release: String,
    /// A file of the chart's values, as for Helm; it can be repeated
    #[arg(short = 'f', long, value_name = "FILE")]
    values: Vec<PathBuf>,
    /// Values of the chart, as for Helm; it can be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// How to print the problems
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let mut overrides = Vec::new();
    for path in &args.values {
        overrides.push(read_values(path)?);
    }
    for text in &args.set {
        let layers = parse_assignments(text).map_err(Failure::bad_input);
        overrides.extend(layers.map_err(|failure| failure.with_context("--set"))?);
    }
    let subject = format!("Release {} in namespace {}", args.release, args.namespace);
    let check = Check { namespace: args.namespace, release: args.release, overrides };
    let report = kube::block_on(check.run())?;

    let faults = report.problems.iter().filter(|it| it.severity == Severity::Fault).count();
    match args.format {
        Format::Json => output::json(&report)?,
        Format::Table => output::line(report_text(&report, &subject, faults))?,
    }
    if faults > 0 {
        return Err(Failure::failed(format!("the check found {}", counted(faults, "fault"))));
    }
    Ok(())
}

fn read_values(path: &Path) -> Result<Value, Failure> {
    // An empty file is `None`.
    let values: Option<Map<String, Value>> =
        document(&input::read(path)?, &LIMITS).map_err(|error| input::bad_file(path, error))?;
    Ok(values.unwrap_or_default().into())
}

fn report_text(report: &CheckReport, subject: &str, faults: usize) -> String {
    let problems: String = report.problems.iter().map(problem_text).collect();
    let state = if report.installed { "installed" } else { "not installed" };
    let nodes = counted(report.gpu_nodes, &format!("{} node", gpu_noun(report.simulated)));
    let warnings = counted(report.problems.len() - faults, "warning");
    format!("{problems}{subject}: {state}, {nodes}, {}, {warnings}.", counted(faults, "fault"))
}

fn problem_text(problem: &Problem) -> String {
    let severity = output::json_name(problem.severity).to_uppercase();
    let mut fixes = Vec::new();
    if !problem.set.is_empty() {
        fixes.push(format!("--set '{}'", problem.set.join(",")));
    }
    fixes.extend(problem.advice.clone());
    format!("{severity:<8}{}\n  Fix   {}\n\n", problem.summary, fixes.join(", "))
}
