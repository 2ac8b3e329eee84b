//! An explanation as JSON, for `tightknit place` and the service's playground.

use serde::Serialize;
use tightknit_topology::{Link, Topology};

use super::{Alternative, Criterion, Explanation, Policy, Request, Solver};
use crate::GpuSet;
use crate::versus_ideal::VersusIdeal;

/// A placement with its links and the sets that it beat.
#[derive(Serialize)]
pub struct PlaceReport {
    gpus: GpuSet,
    cost: u64,
    ideal_cost: u64,
    /// The set beside the best one of the empty node.
    pub versus_ideal: VersusIdeal,
    optimal: bool,
    lower_bound: u64,
    upper_bound: u64,
    simulated: bool,
    links: Vec<PairReport>,
    narrowest_nvlink_cut: u32,
    runner_up: Option<Alternative>,
    decided_by: Option<Criterion>,
    first_fit: Alternative,
}

#[derive(Serialize)]
struct PairReport {
    gpus: [usize; 2],
    link: String,
    weight: u32,
}

impl PlaceReport {
    /// Reports the `explanation` that `solver`, which is that of `topology`, gave for `request`.
    pub fn new(
        topology: &Topology,
        solver: &Solver,
        request: &Request,
        explanation: &Explanation,
    ) -> Self {
        let placement = explanation.placement;
        let ideal_cost = ideal_cost(solver, request, placement.cost);
        let pair = |(a, b, link): (usize, usize, Link)| PairReport {
            gpus: [a, b],
            link: link.to_string(),
            weight: link.weight(),
        };
        Self {
            gpus: placement.gpus,
            cost: placement.cost,
            ideal_cost,
            versus_ideal: VersusIdeal::by_cost(placement.cost, ideal_cost, request.policy),
            optimal: placement.optimal,
            lower_bound: placement.lower_bound,
            upper_bound: placement.upper_bound,
            simulated: topology.is_simulated(),
            links: links_inside(topology, placement.gpus).map(pair).collect(),
            narrowest_nvlink_cut: explanation.narrowest_nvlink_cut,
            runner_up: explanation.runner_up,
            decided_by: explanation.decided_by,
            first_fit: explanation.first_fit,
        }
    }
}

/// What a request costs on the empty node, with no GPU that it must include.
fn ideal_cost(solver: &Solver, request: &Request, chosen_cost: u64) -> u64 {
    let on_empty_node = Request { free: solver.gpus(), include: GpuSet::EMPTY, ..*request };
    // A search that runs out of steps can find nothing, or a worse set than the chosen one.
    let found_cost = solver.place(&on_empty_node).map_or(chosen_cost, |ideal| ideal.cost);
    match request.policy {
        Policy::Pack => found_cost.min(chosen_cost),
        Policy::Spread => found_cost.max(chosen_cost),
    }
}

/// The links between the GPUs of a set.
pub fn links_inside(
    topology: &Topology,
    gpus: GpuSet,
) -> impl Iterator<Item = (usize, usize, Link)> {
    topology.links().filter(move |&(a, b, _)| gpus.contains(a) && gpus.contains(b))
}
