//! `tightknit simulate`: reads the nodes and the jobs, runs each placement rule, and reports.

mod html;
mod plots;
mod report;

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::builder::PossibleValuesParser;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tightknit_scheduler::simulation::{
    Fleet, Jobs, MAX_TRACE_BYTES, Machines, Outcome, Rule, Simulation, Synthetic,
};

use crate::args::WeightsArg;
use crate::failure::Failure;
use crate::{input, output};
use report::Report;

/// The progress bar appears after this long, so that a short run shows none.
const PROGRESS_DELAY: Duration = Duration::from_millis(500);
const DEFAULT_SEED: u64 = 1;

#[derive(clap::Args)]
#[command(after_help = "With no files it runs a synthetic load on 32 simulated cube meshes.")]
pub struct Args {
    /// Alibaba's node list, or a CSV with `gpus` and any of name, model, topology, count, rack,
    /// cpus and host_memory_mib
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "count"])]
    nodes: Option<PathBuf>,
    /// Without --nodes: the topology of each node's 8 GPUs
    #[arg(long, value_parser = ["mesh", "pairs", "switch", "pcie"], default_value = "mesh")]
    shape: String,
    /// Without --nodes: how many nodes
    #[arg(long, value_name = "N", default_value_t = 32)]
    count: usize,
    /// The topology of a model: mesh, pairs, switch, pcie, or any file that `topo` reads
    #[arg(long, value_name = "MODEL=SHAPE|FILE", value_parser = parse_model_topology)]
    topology: Vec<ModelTopology>,
    /// A CSV with `submit`, `duration` and `gpus`, the output of `sacct`, or a trace of Philly,
    /// Helios, Acme or Alibaba
    #[arg(long, value_name = "FILE", conflicts_with_all = ["synthetic", "load"])]
    jobs: Option<PathBuf>,
    /// Without --jobs: how many synthetic jobs
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=5_000_000))]
    synthetic: u32,
    /// The same seed gives the same synthetic jobs, and the same draws for --demand [default: 1]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The GPU time that the synthetic jobs ask for, as a share of the cluster's
    #[arg(long, value_name = "SHARE", default_value_t = 0.8, value_parser = parse_load)]
    load: f64,
    /// Ignore the times: offer each job once, in order, and let none end
    #[arg(long)]
    fill: bool,
    /// With --fill: shuffle, and repeat or drop jobs until they ask for this share of the GPUs
    #[arg(long, value_name = "SHARE", requires = "fill", value_parser = parse_load)]
    demand: Option<f64>,
    /// A YAML tree of queues, or YARN's capacity-scheduler.xml [default: one queue for all jobs]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Slurm's topology, the output of ibnetdiscover, or our YAML [default: the nodes' racks]
    #[arg(long, value_name = "FILE")]
    domains: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
    /// With the `tightknit` rule, each job waits this long for an ideal set
    #[arg(long, value_name = "SECONDS")]
    hold_out_seconds: Option<u32>,
    /// The rules to run [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(Rule::ALL.iter().map(|rule| rule.name())))]
    policies: Vec<String>,
    /// How to print the result
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
    /// Also write the page with plots to this file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    /// A page with plots
    Html,
}

/// A value of `--topology`.
#[derive(Clone)]
struct ModelTopology {
    model: String,
    /// The name of a built-in shape, or else a path.
    shape_or_file: String,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let fleet = read_fleet(&args)?;
    let mut jobs = read_jobs(&args, &fleet)?;
    if let Some(demand) = args.demand {
        let seed = args.seed.unwrap_or(DEFAULT_SEED);
        jobs = jobs.into_filling_to(&fleet, demand, seed).map_err(Failure::bad_input)?;
    } else if args.fill {
        jobs = jobs.into_filling();
    }
    let mut simulation = Simulation::new(&fleet, &jobs);
    if let Some(path) = &args.queues {
        simulation.queues = Some(Arc::new(input::read_queues(path)?));
    }
    if let Some(path) = &args.domains {
        simulation.domains = Some(Arc::new(input::read_domains(path)?));
    }
    simulation.weights = args.weights.load()?;
    simulation.hold_out_seconds = args.hold_out_seconds;
    if let Some(path) = &args.html {
        check_writable(path)?;
    }

    let outcomes = run_rules(&simulation, &chosen_rules(&args.policies), jobs.count());
    let report = Report::new(&fleet, &jobs, &simulation, outcomes);
    if let Some(path) = &args.html {
        fs::write(path, html::page(&report)?).map_err(|error| cannot_write(path, error))?;
    }
    match args.format {
        Format::Table => output::print(report.text()),
        Format::Json => output::json(&report),
        Format::Html => output::print(html::page(&report)?),
    }
}

/// The nodes of `--nodes`, or else `--count` nodes of one shape.
fn read_fleet(args: &Args) -> Result<Fleet, Failure> {
    let mut machines = Machines::default();
    for ModelTopology { model, shape_or_file } in &args.topology {
        let is_built_in = machines.set_built_in(model, shape_or_file);
        if !is_built_in {
            machines.set(model, input::read_node(Path::new(shape_or_file))?.topology);
        }
    }
    let Some(path) = &args.nodes else {
        return Fleet::uniform(&args.shape, args.count, &machines).map_err(Failure::bad_input);
    };
    let bytes = input::read_large(path, MAX_TRACE_BYTES, "drop the unused columns")?;
    Fleet::parse(&bytes, &machines).map_err(|error| input::bad_file(path, error))
}

/// The jobs of `--jobs`, or else synthetic ones.
fn read_jobs(args: &Args, fleet: &Fleet) -> Result<Jobs, Failure> {
    let Some(path) = &args.jobs else {
        let mut synthetic =
            Synthetic::new(args.synthetic as usize, args.seed.unwrap_or(DEFAULT_SEED));
        synthetic.load = args.load;
        return Ok(synthetic.jobs(fleet));
    };
    if args.seed.is_some() && args.demand.is_none() {
        return Err(Failure::bad_input("with --jobs, only --demand draws at random; drop --seed"));
    }
    let bytes = input::read_large(path, MAX_TRACE_BYTES, "take a shorter period")?;
    let mut jobs = Jobs::parse(&bytes).map_err(|error| input::bad_file(path, error))?;
    jobs.fit_to(fleet);
    if args.queues.is_some() {
        jobs.check_names_for_queues().map_err(|error| input::bad_file(path, error))?;
    }
    Ok(jobs)
}

/// Refuses a path before the simulation has taken its time. An existing file keeps its content.
fn check_writable(path: &Path) -> Result<(), Failure> {
    match File::options().append(true).create(true).open(path) {
        Ok(_) => Ok(()),
        Err(error) => Err(cannot_write(path, error)),
    }
}

fn cannot_write(path: &Path, error: io::Error) -> Failure {
    Failure::bad_input(format!("cannot write {}: {error}", path.display()))
}

/// The rules of `--policies` in their usual order, or else all.
fn chosen_rules(names: &[String]) -> Vec<Rule> {
    let mut rules = Rule::ALL.to_vec();
    if !names.is_empty() {
        rules.retain(|rule| names.iter().any(|name| name == rule.name()));
    }
    rules
}

/// Runs the simulation under each rule, with one progress bar for all.
fn run_rules(simulation: &Simulation, rules: &[Rule], job_count: usize) -> Vec<Outcome> {
    let template = "{msg:14} {wide_bar} {percent:>3} %, {eta} left";
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let total = (rules.len() * job_count) as u64;
    let bar = ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden());
    bar.set_style(style);

    let start = Instant::now();
    let mut is_bar_shown = false;
    let mut outcomes = Vec::new();
    for (rules_done, &rule) in rules.iter().enumerate() {
        bar.set_message(rule.name());
        let show_progress = |submitted: usize| {
            if !is_bar_shown && start.elapsed() > PROGRESS_DELAY {
                bar.set_draw_target(ProgressDrawTarget::stderr());
                is_bar_shown = true;
            }
            bar.set_position((rules_done * job_count + submitted) as u64);
        };
        outcomes.push(simulation.run(rule, show_progress));
    }
    bar.finish_and_clear();
    outcomes
}

fn parse_model_topology(text: &str) -> Result<ModelTopology, &'static str> {
    let (model, shape_or_file) =
        text.split_once('=').ok_or("write it as in G2=mesh or V100=node.txt")?;
    Ok(ModelTopology { model: model.into(), shape_or_file: shape_or_file.into() })
}

fn parse_load(text: &str) -> Result<f64, &'static str> {
    match text.parse() {
        Ok(share) if (0.01..=10.0).contains(&share) => Ok(share),
        _ => Err("give a share from 0.01 to 10, such as 0.8 for 80 %"),
    }
}
