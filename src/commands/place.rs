use tightknit_agent::Eligibility;
use tightknit_scheduler::shared::PlaceReport;
use tightknit_scheduler::{Criterion, Explanation, GpuSet, Request, Solver};
use tightknit_topology::Topology;

use crate::failure::Failure;
use crate::input::Source;
use crate::output::{self, counted};
use crate::sets::{pairs_by_kind, ratio};
use crate::wishes::Wishes;

/// Beyond this many pairs of one link type, the table counts them instead of listing them.
const MAX_LISTED_PAIRS: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: Source,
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
    wishes: Wishes,
    /// How to print the answer
    #[arg(long, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    /// For Graphviz, with the set lit
    Dot,
    /// A picture with the set lit
    Svg,
}

pub fn run(args: Args) -> Result<(), Failure> {
    let reading = args.source.read()?;
    // Reading the machine has warned of these.
    let faulty = Eligibility::of(&reading).faulty;
    let topology = reading.topology;
    let solver = Solver::new(&topology);
    let mut request = Request::new(args.gpus, args.free.unwrap_or(solver.gpus()) - faulty);
    request.include = args.include.unwrap_or_default();
    (request.policy, request.require) = (args.wishes.policy(), args.wishes.require());
    for (index, gpu) in
        topology.gpus().enumerate().filter(|&(index, _)| request.free.contains(index))
    {
        gpu.withheld.inspect(|reason| {
            output::remark("warning", format!("GPU{index} is withheld: it is {reason}"))
        });
    }
    let why = solver.explain(&request)?;
    let chosen: Vec<usize> = why.placement.gpus.iter().collect();
    match args.format {
        Format::Table => output::print(table(&topology, &request, &why)),
        Format::Json => output::json(&PlaceReport::new(&topology, &why)),
        Format::Dot => output::print(topology.to_dot(&chosen)),
        Format::Svg => output::print(topology.to_svg(&chosen)),
    }
}

fn table(topology: &Topology, request: &Request, why: &Explanation) -> String {
    let placement = why.placement;
    let simulated = if topology.is_simulated() { " (simulated)" } else { "" };
    let proof = match placement.optimal {
        true => "proven optimal".into(),
        false => format!(
            "not proven optimal: the best lies between {} and {}",
            placement.lower_bound, placement.upper_bound
        ),
    };
    let mut rows = vec![
        ("GPUs", format!("{}{simulated}", placement.gpus)),
        ("Cost", format!("{}, {proof}", placement.cost)),
    ];

    let mut heading = "Links";
    for pairs in pairs_by_kind(topology, placement.gpus) {
        let listed: Vec<String> = pairs.iter().map(|(a, b, _)| format!("{a}-{b}")).collect();
        let listed = if listed.len() > MAX_LISTED_PAIRS {
            counted(listed.len(), "pair")
        } else {
            listed.join(" ")
        };
        rows.push((std::mem::take(&mut heading), format!("{:<4}  {listed}", pairs[0].2)));
    }
    if why.narrowest_nvlink_cut > 0 {
        rows.push((
            "",
            format!("narrowest cut: {}", counted(why.narrowest_nvlink_cut as usize, "NVLink")),
        ));
    }
    if let Some(other) = why.runner_up {
        rows.push((
            "Runner-up",
            format!("{} costs {}{}", other.gpus, other.cost, lost_because(why.decided_by)),
        ));
    } else if request.gpus == request.free.len() {
        rows.push(("Runner-up", "none: the job takes every free GPU".into()));
    }
    let first_fit = why.first_fit;
    let comparison = match first_fit.gpus == placement.gpus {
        true => "the same set".into(),
        false => format!(
            "{} costs {}{}",
            first_fit.gpus,
            first_fit.cost,
            ratio(first_fit.cost, placement.cost)
        ),
    };
    rows.push(("First fit", comparison));
    rows.iter().map(|(heading, text)| format!("{heading:<11}{text}\n")).collect()
}

fn lost_because(criterion: Option<Criterion>) -> &'static str {
    match criterion {
        Some(Criterion::NvlinkCut) => " too, but has a narrower NVLink cut",
        Some(Criterion::LookAhead) => " too, but leaves worse sets for later jobs",
        Some(Criterion::Nearness) => " too, but spans more NUMA nodes or is farther from the NICs",
        Some(Criterion::Index) => " too, and is as good but for its higher indices",
        _ => "",
    }
}
