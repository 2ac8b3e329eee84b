use std::collections::BTreeMap;

use tightknit_scheduler::shared::{PlaceReport, links_inside};
use tightknit_scheduler::{
    Criterion, Explanation, GpuSet, PlaceError, Policy, Request, Require, Solver,
};
use tightknit_topology::{Link, Topology};

use crate::failure::Failure;
use crate::input::Source;
use crate::output::{self, counted};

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

/// What a job may ask of its set.
#[derive(clap::Args)]
pub struct Wishes {
    /// Which end of the cost scale to take
    #[arg(long, value_enum, ignore_case = true, default_value_t = PolicyArg::Pack)]
    policy: PolicyArg,
    /// Refuse any set without this
    #[arg(long, value_enum, ignore_case = true)]
    require: Option<RequireArg>,
}

impl Wishes {
    pub fn policy(&self) -> Policy {
        match self.policy {
            PolicyArg::Pack => Policy::Pack,
            PolicyArg::Spread => Policy::Spread,
        }
    }

    pub fn require(&self) -> Option<Require> {
        self.require.map(|require| match require {
            RequireArg::Nvlink => Require::Nvlink,
            RequireArg::Socket => Require::Socket,
        })
    }
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PolicyArg {
    /// The cheapest set
    Pack,
    /// The costliest set
    Spread,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum RequireArg {
    /// The set is connected over NVLink
    Nvlink,
    /// No pair's link crosses CPU sockets
    Socket,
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
    let topology = args.source.read()?.topology;
    let solver = Solver::new(&topology);
    let mut request = Request::new(args.gpus, args.free.unwrap_or(solver.gpus()));
    request.include = args.include.unwrap_or_default();
    (request.policy, request.require) = (args.wishes.policy(), args.wishes.require());
    for (index, gpu) in
        topology.gpus().enumerate().filter(|&(index, _)| request.free.contains(index))
    {
        gpu.withheld.inspect(|reason| {
            output::remark("warning", format!("GPU{index} is withheld: it is {reason}"))
        });
    }
    let why = solver.explain(&request).map_err(refusal)?;
    let chosen: Vec<usize> = why.placement.gpus.iter().collect();
    match args.format {
        Format::Table => output::print(table(&topology, &request, &why)),
        Format::Json => output::json(&PlaceReport::new(&topology, &why)),
        Format::Dot => output::print(topology.to_dot(&chosen)),
        Format::Svg => output::print(topology.to_svg(&chosen)),
    }
}

pub fn refusal(error: PlaceError) -> Failure {
    match error {
        PlaceError::NoFit(reason) => Failure::failed(format!("no fit: {reason}")),
        other => Failure::bad_input(other),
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

/// How one cost compares with another, as the end of a sentence.
pub fn ratio(cost: u64, to: u64) -> String {
    if to == 0 || cost == to {
        String::new()
    } else {
        format!(", {:.2} times as much", cost as f64 / to as f64)
    }
}

/// The links of a set in a few words, such as "2 NV2, 4 NV1".
pub fn link_summary(topology: &Topology, gpus: GpuSet) -> String {
    let counts: Vec<String> = pairs_by_kind(topology, gpus)
        .map(|pairs| format!("{} {}", pairs.len(), pairs[0].2))
        .collect();
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}

fn pairs_by_kind(
    topology: &Topology,
    gpus: GpuSet,
) -> impl Iterator<Item = Vec<(usize, usize, Link)>> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    links_inside(topology, gpus)
        .for_each(|pair| by_kind.entry(pair.2.kind()).or_default().push(pair));
    by_kind.into_values()
}
