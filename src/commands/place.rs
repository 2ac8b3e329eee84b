//! `tightknit place`: chooses the best GPUs of one node for a job, and says why.

use tightknit_agent::Eligibility;
use tightknit_scheduler::shared::{PlaceReport, VersusIdeal};
use tightknit_scheduler::{Criterion, Explanation, GpuSet, Placement, Request, Solver};
use tightknit_topology::Topology;

use crate::args::{PlacementArgs, TopologyArgs};
use crate::failure::Failure;
use crate::output::{self, counted};
use crate::set_text::link_groups;

/// Beyond this many pairs of one link type, the table counts them instead of listing them.
const MAX_LISTED_PAIRS: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    topology: TopologyArgs,
    /// How many GPUs the job needs
    #[arg(long, value_name = "K", allow_negative_numbers = true)]
    gpus: usize,
    /// The GPUs to choose from, such as 0,1,4-7 [default: all]
    #[arg(long, value_name = "LIST", allow_negative_numbers = true)]
    free: Option<GpuSet>,
    /// Free GPUs that the set must have
    #[arg(long, value_name = "LIST", allow_negative_numbers = true)]
    include: Option<GpuSet>,
    #[command(flatten)]
    placement: PlacementArgs,
    /// How to print the answer
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    /// For Graphviz, with the set highlighted
    Dot,
    /// A picture with the set highlighted
    Svg,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let reading = args.topology.read_node()?;
    // Reading the machine has already printed a warning for each faulty GPU.
    let faulty = Eligibility::of(&reading).faulty;
    let topology = reading.topology;
    let solver = Solver::new(&topology);

    let free = args.free.unwrap_or(solver.gpus()) - faulty;
    let mut request = Request::new(args.gpus, free);
    request.include = args.include.unwrap_or_default();
    request.policy = args.placement.policy();
    request.require = args.placement.require();
    warn_of_withheld_gpus(&topology, free);

    let explanation = solver.explain(&request)?;
    warn_of_unknown_p2p(&topology, &request, explanation.placement.gpus);
    let chosen: Vec<usize> = explanation.placement.gpus.iter().collect();
    let report = PlaceReport::new(&topology, &solver, &request, &explanation);
    match args.format {
        Format::Table => {
            output::print(table(&topology, &request, &explanation, report.versus_ideal))
        }
        Format::Json => output::json(&report),
        Format::Dot => output::print(topology.to_dot(&chosen)),
        Format::Svg => output::print(topology.to_svg(&chosen)),
    }
}

fn warn_of_withheld_gpus(topology: &Topology, free: GpuSet) {
    for (index, gpu) in topology.gpus().enumerate() {
        if let Some(reason) = gpu.withheld
            && free.contains(index)
        {
            output::warn(format!("GPU{index} is withheld: it is {reason}"));
        }
    }
}

/// Warns if the source does not say whether there is P2P, and another set would win without it.
fn warn_of_unknown_p2p(topology: &Topology, request: &Request, chosen: GpuSet) {
    if topology.gpus_with_unknown_p2p().is_empty() {
        return;
    }
    let solver = Solver::new(&topology.clone().assuming_no_p2p());
    if let Ok(other) = solver.place(request)
        && other.cost != solver.cost(chosen)
    {
        output::warn(format!(
            "this assumes that the GPUs have P2P, which GeForce RTX cards lack; without it the \
             choice would be {}. To find out, pass the output of `nvidia-smi topo -p2p r` with --p2p",
            other.gpus
        ));
    }
}

fn table(
    topology: &Topology,
    request: &Request,
    explanation: &Explanation,
    versus_ideal: VersusIdeal,
) -> String {
    let placement = &explanation.placement;
    let simulated = if topology.is_simulated() { " (simulated)" } else { "" };
    let mut text = row("GPUs", &format!("{}{simulated}", placement.gpus));
    text += &row("Cost", &format!("{}; {versus_ideal}", cost_text(placement)));
    for (index, links) in link_lines(topology, placement.gpus).iter().enumerate() {
        text += &row(if index == 0 { "Links" } else { "" }, links);
    }
    if explanation.narrowest_nvlink_cut > 0 {
        let links = counted(explanation.narrowest_nvlink_cut as usize, "NVLink");
        text += &row("", &format!("narrowest cut: {links}"));
    }
    if let Some(other) = explanation.runner_up {
        let tie_break = tie_break_text(explanation.decided_by);
        text += &row("Runner-up", &format!("{} costs {}{tie_break}", other.gpus, other.cost));
    } else if request.gpus == request.free.len() {
        text += &row("Runner-up", "none: the job takes every free GPU");
    }
    text + &row("First fit", &first_fit_text(explanation))
}

fn row(heading: &str, value: &str) -> String {
    format!("{heading:<11}{value}\n")
}

fn cost_text(placement: &Placement) -> String {
    if placement.optimal {
        return format!("{}, proven optimal", placement.cost);
    }
    format!(
        "{}, not proven optimal: the best lies between {} and {}",
        placement.cost, placement.lower_bound, placement.upper_bound
    )
}

/// A line for each type of link in the set, such as "NV4   0-1 2-3".
fn link_lines(topology: &Topology, gpus: GpuSet) -> Vec<String> {
    let mut lines = Vec::new();
    for group in link_groups(topology, gpus) {
        let pairs = if group.pairs.len() > MAX_LISTED_PAIRS {
            counted(group.pairs.len(), "pair")
        } else {
            let pairs: Vec<String> = group.pairs.iter().map(|(a, b)| format!("{a}-{b}")).collect();
            pairs.join(" ")
        };
        lines.push(format!("{:<4}  {pairs}", group.link));
    }
    lines
}

fn first_fit_text(explanation: &Explanation) -> String {
    let first_fit = explanation.first_fit;
    if first_fit.gpus == explanation.placement.gpus {
        return "the same set".into();
    }
    let ratio = cost_ratio(first_fit.cost, explanation.placement.cost);
    format!("{} costs {}{ratio}", first_fit.gpus, first_fit.cost)
}

/// The end of a sentence, such as ", 3.33 times as much". It is empty if the costs are equal.
fn cost_ratio(cost: u64, baseline: u64) -> String {
    if baseline == 0 || cost == baseline {
        return String::new();
    }
    format!(", {:.2} times as much", cost as f64 / baseline as f64)
}

/// Why a runner-up of equal cost lost, as the end of a sentence. Empty if the cost decided.
fn tie_break_text(criterion: Option<Criterion>) -> &'static str {
    match criterion {
        Some(Criterion::NvlinkCut) => " too, but has a narrower NVLink cut",
        Some(Criterion::LookAhead) => " too, but leaves worse sets for later jobs",
        Some(Criterion::Nearness) => " too, but spans more NUMA nodes or is farther from the NICs",
        Some(Criterion::Index) => " too, and is as good but for its higher indices",
        _ => "",
    }
}
