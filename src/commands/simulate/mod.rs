//! `simulate`: reads the inputs, runs each rule, and reports.

mod html;
mod plots;
mod report;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::builder::PossibleValuesParser;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tightknit_scheduler::simulation::{
    Fleet, Jobs, MAX_TRACE_BYTES, Machines, Outcome, Rule, Simulation, Synthetic, TraceError,
};

use crate::failure::Failure;
use crate::input::{self, WeightsArg};
use crate::output;
use report::Report;

/// A run that ends sooner shows no progress bar.
const QUIET_TIME: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[command(after_help = "With no files it runs a synthetic load on 32 simulated cube meshes.")]
pub struct Args {
    /// Alibaba's node list, or a CSV with `gpus` and any of name, model, topology, count and rack
    #[arg(long, value_name = "FILE", conflicts_with_all = ["shape", "count"])]
    nodes: Option<PathBuf>,
    /// Without --nodes: the topology of each node's 8 GPUs
    #[arg(long, value_parser = ["mesh", "pairs", "switch", "pcie"], default_value = "mesh")]
    shape: String,
    /// Without --nodes: how many nodes
    #[arg(long, value_name = "N", default_value_t = 32)]
    count: usize,
    /// The topology of a model: mesh, pairs, switch, pcie, or any file that `topo` reads
    #[arg(long, value_name = "MODEL=SHAPE|FILE", value_parser = model_and_shape)]
    topology: Vec<(String, String)>,
    /// Alibaba's pod list, the output of `sacct`, or a CSV with `submit`, `duration` and `gpus`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["synthetic", "seed", "load"])]
    jobs: Option<PathBuf>,
    /// Without --jobs: how many synthetic jobs
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = clap::value_parser!(u32).range(1..=5_000_000))]
    synthetic: u32,
    /// The same seed gives the same synthetic jobs
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// The GPU time that they ask for, as a share of the cluster's
    #[arg(long, value_name = "SHARE", default_value_t = 0.8, value_parser = load)]
    load: f64,
    /// Ignore the times: offer each job once, in order, and let none end
    #[arg(long)]
    fill: bool,
    /// A YAML tree of queues [default: one queue for all jobs]
    #[arg(long, value_name = "FILE")]
    queues: Option<PathBuf>,
    /// Slurm's topology.conf, or our YAML [default: the nodes' racks]
    #[arg(long, value_name = "FILE")]
    domains: Option<PathBuf>,
    #[command(flatten)]
    weights: WeightsArg,
    /// Under our rule, every job waits this long for an ideal set
    #[arg(long, value_name = "SECONDS")]
    hold_out_seconds: Option<u32>,
    /// The rules to run [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = PossibleValuesParser::new(Rule::ALL.iter().map(|rule| rule.name())))]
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

pub fn run(args: Args) -> Result<(), Failure> {
    let fleet = fleet(&args)?;
    let jobs = jobs(&args, &fleet)?;
    if let Some(path) = &args.jobs
        && args.queues.is_some()
    {
        jobs.check_names_for_queues().map_err(|error| input::in_file(path, error))?;
    }
    let mut simulation = Simulation::new(&fleet, &jobs);
    simulation.queues = args.queues.as_deref().map(input::read_queues).transpose()?.map(Arc::new);
    simulation.domains =
        args.domains.as_deref().map(input::read_domains).transpose()?.map(Arc::new);
    (simulation.weights, simulation.hold_out_seconds) =
        (args.weights.load()?, args.hold_out_seconds);
    // A path that cannot be written is refused before the run, and not after it.
    let cannot_write = |path: &Path, error| {
        Failure::bad_input(format!("cannot write {}: {error}", path.display()))
    };
    if let Some(path) = &args.html {
        std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .map_err(|error| cannot_write(path, error))?;
    }

    let is_wanted = |rule: &Rule| {
        args.policies.is_empty() || args.policies.iter().any(|name| name == rule.name())
    };
    let rules = Vec::from_iter(Rule::ALL.iter().copied().filter(is_wanted));
    let report =
        Report::new(&fleet, &jobs, &simulation, run_all(&simulation, &rules, jobs.count()));
    if let Some(path) = &args.html {
        std::fs::write(path, html::page(&report)?).map_err(|error| cannot_write(path, error))?;
    }
    match args.format {
        Format::Table => output::print(report.text()),
        Format::Json => output::json(&report),
        Format::Html => output::print(html::page(&report)?),
    }
}

fn fleet(args: &Args) -> Result<Fleet, Failure> {
    let mut machines = Machines::default();
    for (model, shape) in &args.topology {
        if !machines.set_built_in(model, shape) {
            machines.set(model, input::read_node(Path::new(shape))?.topology);
        }
    }
    match &args.nodes {
        Some(path) => read(path, |list| Fleet::parse(list, &machines)),
        None => Fleet::uniform(&args.shape, args.count, &machines).map_err(Failure::bad_input),
    }
}

fn jobs(args: &Args, fleet: &Fleet) -> Result<Jobs, Failure> {
    let mut synthetic = Synthetic::new(args.synthetic as usize, args.seed);
    synthetic.load = args.load;
    let jobs = args
        .jobs
        .as_ref()
        .map_or_else(|| Ok(synthetic.jobs(fleet)), |path| read(path, Jobs::parse))?;
    Ok(if args.fill { jobs.into_filling() } else { jobs })
}

fn read<T>(path: &Path, parse: impl Fn(&[u8]) -> Result<T, TraceError>) -> Result<T, Failure> {
    parse(&input::read_up_to(path, MAX_TRACE_BYTES)?).map_err(|error| input::in_file(path, error))
}

fn run_all(simulation: &Simulation, rules: &[Rule], jobs: usize) -> Vec<Outcome> {
    let style = ProgressStyle::with_template("{msg:10} {wide_bar} {percent:>3} %, {eta} left")
        .expect("it is constant");
    let bar = ProgressBar::with_draw_target(
        Some((rules.len() * jobs) as u64),
        ProgressDrawTarget::hidden(),
    )
    .with_style(style);
    let (start, mut is_shown) = (Instant::now(), false);
    let run = |(done, &rule): (usize, &Rule)| {
        bar.set_message(rule.name());
        simulation.run(rule, |submitted| {
            if !is_shown && start.elapsed() > QUIET_TIME {
                is_shown = true;
                bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            bar.set_position((done * jobs + submitted) as u64);
        })
    };
    let outcomes = rules.iter().enumerate().map(run).collect();
    bar.finish_and_clear();
    outcomes
}

fn model_and_shape(text: &str) -> Result<(String, String), String> {
    let (model, shape) = text.split_once('=').ok_or("write it as in G2=mesh or V100=node.txt")?;
    Ok((model.into(), shape.into()))
}

fn load(text: &str) -> Result<f64, String> {
    let share = text.parse().ok().filter(|share| (0.01..=10.0).contains(share));
    share.ok_or("give a share from 0.01 to 10, such as 0.8 for 80 %".into())
}
