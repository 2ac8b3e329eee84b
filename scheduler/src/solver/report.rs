//! An explanation as JSON, for `tightknit place` and the service's playground.

use serde::Serialize;
use tightknit_topology::{Link, Topology};

use super::{Alternative, Criterion, Explanation};
use crate::GpuSet;

/// A placement with its links and the sets that it beat.
#[derive(Serialize)]
pub struct PlaceReport {
    gpus: GpuSet,
    cost: u64,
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
    /// Reports an explanation that the solver of `topology` gave.
    pub fn new(topology: &Topology, explanation: &Explanation) -> Self {
        let placement = explanation.placement;
        let pair = |(a, b, link): (usize, usize, Link)| PairReport {
            gpus: [a, b],
            link: link.to_string(),
            weight: link.weight(),
        };
        Self {
            gpus: placement.gpus,
            cost: placement.cost,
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

/// The links between the GPUs of a set.
pub fn links_inside(
    topology: &Topology,
    gpus: GpuSet,
) -> impl Iterator<Item = (usize, usize, Link)> {
    topology.links().filter(move |&(a, b, _)| gpus.contains(a) && gpus.contains(b))
}
