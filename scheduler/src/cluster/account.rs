//! In words: why a grant is where it is.

use std::fmt::Write;

use super::{Allocation, Cluster, Level, LostOn, PlacementInfo};
use crate::{Criterion, GpuSet, Request};

/// Why a grant is where it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PlacementExplanation {
    /// Its place and cost, beside what an empty cluster offers.
    pub summary: String,
    /// The next best placement at its level, if there was one.
    pub runner_up: Option<ExplainedRunnerUp>,
}

/// A placement that was not chosen.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ExplainedRunnerUp {
    /// Its node or domain.
    pub place: String,
    /// Its GPUs, if it is another set of the same node.
    pub gpus: Option<GpuSet>,
    /// Its cost.
    pub cost: u64,
    /// Completes "it lost because …".
    pub because: &'static str,
}

impl Cluster {
    /// Why a grant is where it is. For one container this searches its node again.
    pub fn explain_placement(&self, allocation: &Allocation) -> Option<PlacementExplanation> {
        let grounds = allocation.grounds.as_deref()?;
        let elsewhere = grounds.runner_up.as_ref().map(|other| ExplainedRunnerUp {
            place: other.place.as_deref().unwrap_or("the cluster").into(),
            gpus: None,
            cost: other.cost,
            because: match other.lost_on {
                LostOn::Simulated => "its GPUs are simulated",
                LostOn::Cost => BY_COST,
                LostOn::Room => "it would leave less room in one piece for later jobs",
                LostOn::Order => "it is as good, and comes later by name",
            },
        });
        let rivals = self.rival_on_node(allocation, grounds).into_iter().chain(elsewhere);
        Some(PlacementExplanation {
            summary: summary(grounds),
            runner_up: rivals.min_by_key(|rival| rival.cost.abs_diff(grounds.cost)),
        })
    }

    fn rival_on_node(
        &self,
        allocation: &Allocation,
        grounds: &PlacementInfo,
    ) -> Option<ExplainedRunnerUp> {
        let (container, demand) = (allocation.containers.first()?, &allocation.demand);
        let request = Request {
            policy: demand.policy,
            require: demand.require,
            ..Request::new(demand.gpus, grounds.choice?)
        };
        // The node may have had another topology since.
        let why = self
            .solver(&container.node)?
            .explain(&request)
            .ok()
            .filter(|why| why.placement.gpus == container.gpus)?;
        let because = match why.decided_by? {
            Criterion::Cost => BY_COST,
            Criterion::NvlinkCut => "its narrowest NVLink cut is narrower",
            Criterion::LookAhead => "it leaves worse sets for later jobs",
            Criterion::Nearness => "it spans more NUMA nodes or is farther from the NICs",
            Criterion::Index => "it is as good, and has higher indices",
        };
        why.runner_up.map(|other| ExplainedRunnerUp {
            place: container.node.to_string(),
            gpus: Some(other.gpus),
            cost: other.cost,
            because,
        })
    }
}

const BY_COST: &str = "its cost suits the policy less";

fn summary(grounds: &PlacementInfo) -> String {
    let PlacementInfo { cost, level, ideal_cost, ideal_level, .. } = *grounds;
    let place = grounds.place.as_deref().unwrap_or_default();
    let mut text = match level {
        Level::Nvlink => format!("it is connected over NVLink in {place}"),
        Level::Anywhere => "it spans the cluster, since no one domain held it".into(),
        _ => format!("it lies in {} {place}", level.noun()),
    };
    let _ = match (cost == ideal_cost, level == ideal_level) {
        (true, _) => write!(text, "; its cost of {cost} is what an empty cluster offers"),
        (false, true) => write!(text, "; it costs {cost}, and {ideal_cost} in an empty cluster"),
        (false, false) => write!(
            text,
            "; it costs {cost}, and {ideal_cost} at level {ideal_level} in an empty cluster"
        ),
    };
    if !grounds.optimal {
        let _ = write!(
            text,
            "; it is not proven the best, which costs at least {}",
            grounds.lower_bound
        );
    }
    if !grounds.unmet.is_empty() {
        let _ = write!(text, "; it could not have the preferred {}", grounds.unmet.join(", "));
    }
    text
}
