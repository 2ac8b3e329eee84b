//! In words: why a grant is where it is.

use super::terms::noun;
use crate::cluster::model::{Allocation, Cost, Level, LostOn, PlacementInfo, RunnerUp};
use crate::cluster::placement::Inventory;
use crate::versus_ideal::VersusIdeal;
use crate::{Criterion, GpuSet, Policy, Request};

const LOST_ON_COST: &str = "its cost suits the policy less";

/// Why a grant is where it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlacementExplanation {
    /// The grant's place and cost, beside what an empty cluster offers.
    pub summary: String,
    /// The next best placement at the grant's level, if there was one.
    pub runner_up: Option<ExplainedRunnerUp>,
}

/// A placement that was not chosen.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExplainedRunnerUp {
    /// The placement's node or domain.
    pub place: String,
    /// The placement's GPUs, if it is another set on the grant's own node.
    pub gpus: Option<GpuSet>,
    /// The placement's cost.
    pub cost: u64,
    /// The placement beside the ideal.
    pub versus_ideal: VersusIdeal,
    /// Completes "it lost because …".
    pub because: &'static str,
}

/// `None` if the allocation has not been granted.
pub(crate) fn explain_placement(
    inventory: &Inventory,
    allocation: &Allocation,
) -> Option<PlacementExplanation> {
    let placement = allocation.placement.as_deref()?;
    let policy = allocation.spec.policy;
    let on_same_node = runner_up_on_same_node(inventory, allocation, placement);
    let elsewhere =
        placement.runner_up.as_ref().map(|other| runner_up_elsewhere(other, placement, policy));
    let runners_up = on_same_node.into_iter().chain(elsewhere);
    let nearest = runners_up.min_by_key(|other| other.cost.abs_diff(placement.cost.value));
    Some(PlacementExplanation { summary: summary(placement, policy), runner_up: nearest })
}

fn runner_up_elsewhere(
    other: &RunnerUp,
    placement: &PlacementInfo,
    policy: Policy,
) -> ExplainedRunnerUp {
    let because = match other.lost_on {
        LostOn::Simulated => "its GPUs are simulated",
        LostOn::Nodes => "it takes more nodes",
        LostOn::Nics => "its worst node reaches fewer NICs",
        LostOn::Cost => LOST_ON_COST,
        LostOn::Fragmentation => "it would leave less room in one piece for later jobs",
        LostOn::Order => "it is as good, and comes later by name",
    };
    let place = other.place.as_deref().unwrap_or("the cluster").into();
    let versus_ideal = placement.runner_up_versus_ideal(other.cost, other.lost_on, policy);
    ExplainedRunnerUp { place, gpus: None, cost: other.cost, versus_ideal, because }
}

/// For a grant of one container: searches its node again, for the second best set.
fn runner_up_on_same_node(
    inventory: &Inventory,
    allocation: &Allocation,
    placement: &PlacementInfo,
) -> Option<ExplainedRunnerUp> {
    let container = allocation.containers.first()?;
    let spec = &allocation.spec;
    let request = Request {
        policy: spec.policy,
        require: spec.require,
        ..Request::new(spec.gpus, placement.chosen_from?)
    };
    let explanation = inventory.get(&container.node)?.solver.explain(&request).ok()?;
    // The node may have got another topology since the grant.
    if explanation.placement.gpus != container.gpus {
        return None;
    }

    let because = match explanation.decided_by? {
        Criterion::Cost => LOST_ON_COST,
        Criterion::NvlinkCut => "its narrowest NVLink cut is narrower",
        Criterion::LookAhead => "it leaves worse sets for later jobs",
        Criterion::Nearness => "it spans more NUMA nodes or is farther from the NICs",
        Criterion::Index => "it is as good, and has higher indices",
    };
    let other = explanation.runner_up?;
    let place = container.node.to_string();
    let versus_ideal = VersusIdeal::by_cost(other.cost, placement.ideal_cost, spec.policy);
    Some(ExplainedRunnerUp {
        place,
        gpus: Some(other.gpus),
        cost: other.cost,
        versus_ideal,
        because,
    })
}

fn summary(placement: &PlacementInfo, policy: Policy) -> String {
    let mut clauses =
        vec![describe_place(placement), describe_cost(placement.versus_ideal(policy))];
    clauses.extend(placement.limited_by());
    clauses.extend(placement.slow_nodes.as_ref().map(ToString::to_string));
    if !placement.cost.optimal {
        clauses.push(describe_missing_proof(placement.cost));
    }
    if !placement.unmet.is_empty() {
        clauses.push(format!("it could not have the preferred {}", placement.unmet.join(", ")));
    }
    clauses.join("; ")
}

fn describe_place(placement: &PlacementInfo) -> String {
    let place = placement.place.as_deref().unwrap_or_default();
    match placement.level {
        Level::Nvlink => format!("it is connected over NVLink in {place}"),
        Level::Anywhere if placement.place.is_some() => format!("it lies in zone {place}"),
        Level::Anywhere => "it spans the cluster, since no one domain held it".into(),
        level => format!("it lies in {} {place}", noun(level)),
    }
}

fn describe_cost(versus_ideal: VersusIdeal) -> String {
    match versus_ideal {
        VersusIdeal::Costlier { ideal_cost: 0, .. } | VersusIdeal::LessSpread => {
            format!("it is {versus_ideal}")
        }
        VersusIdeal::AsGood | VersusIdeal::Costlier { .. } => format!("it costs {versus_ideal}"),
        VersusIdeal::Narrower | VersusIdeal::Wider => format!("it has a {versus_ideal}"),
    }
}

fn describe_missing_proof(cost: Cost) -> String {
    let gap = cost.value.saturating_sub(cost.lower_bound);
    if gap == 0 {
        return "it is not proven the best".into();
    }
    let percent = (100 * u128::from(gap)).div_ceil(cost.value.into());
    format!("it is not proven the best, which costs at most {percent} % less")
}
