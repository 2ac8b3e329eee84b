//! Filters and scores one node.

use std::sync::Arc;
use std::time::Duration;

use super::sort_key::{Readiness, SortKey, cost_key};
use crate::cluster::model::{Closure, Conditions, Model, Node, NodeCapacity, NodeFilter, Owner};
use crate::resources::{Availability, Hindrance};
use crate::solver::{JointPlacement, JointRequest};
use crate::{GpuSet, NoFit, Policy, Request, Require};

/// One question to a node about containers of one kind.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct NodeQuery {
    pub question: Question,
    /// GPUs in each container.
    pub gpus: usize,
    pub policy: Policy,
    pub require: Option<Require>,
    pub conditions: Vec<Arc<Conditions>>,
    /// If set, only GPUs of this family count.
    pub family: Option<GpuFamily>,
    pub node_filter: Option<Arc<NodeFilter>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Question {
    /// How many containers does the node hold?
    HowMany,
    /// Does the node hold all these containers, and at what cost?
    HoldsAll {
        containers: usize,
        /// Whether NVLinks must connect the GPUs of all containers.
        linked: bool,
        /// While the allocation holds out: the worst cost that will do.
        ideal_cost: Option<u64>,
    },
}

/// GPUs that one gang may have together. Real ones sort first.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct GpuFamily {
    pub simulated: bool,
    /// `None` is any model.
    pub model: Option<Model>,
}

impl GpuFamily {
    pub(super) fn of_model(simulated: bool, model: Model) -> Self {
        Self { simulated, model: Some(model) }
    }

    fn gpus_on(&self, node: &Node) -> GpuSet {
        if self.simulated != node.simulated {
            return GpuSet::EMPTY;
        }
        node.gpus_of_models(|model| self.model.as_ref().is_none_or(|own| own == model))
    }
}

/// The answer of a node that fits.
#[derive(Debug, Clone, Copy)]
pub(crate) struct NodeScore {
    /// How many containers the node holds.
    pub containers: usize,
    pub sort_key: SortKey,
}

/// The answer of a node that does not fit. The order is that in which messages list the reasons.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UnfitReason {
    TooFewFreeGpus,
    TooManyWithheldGpus,
    NoNvlinkSet,
    NoSocketSet,
    /// The solver ran out of steps before it found a set.
    OutOfSteps,
    /// The allocation holds out for a better set than the node has free.
    NoIdealSet,
    /// The node would fit, but for this hindrance on some of its GPUs.
    Hindered(Hindrance),
    Closed(Closure),
    NoLauncher,
    MissingLabel,
    WrongModel,
    TooLittleMemory,
    FarFromNic,
    WrongFamily,
    /// The node filter allows too few containers on the node.
    OverCapacity,
    /// The node filter does not list the node.
    FilteredOut,
    /// The node's owner does not take this kind of allocation.
    WrongOwner(Owner),
}

impl NodeQuery {
    /// The node's answer to the question.
    pub fn score(&self, node: &Node, availability: Availability) -> Result<NodeScore, UnfitReason> {
        let capacity = self.capacity(node)?;
        let score = self.score_gpus(node, availability)?;
        let allowed = if availability.is_immediate() { capacity.now } else { capacity.ever };
        let allowed = usize::from(allowed);
        if allowed < self.least_containers() {
            return Err(UnfitReason::OverCapacity);
        }
        Ok(NodeScore { containers: score.containers.min(allowed), ..score })
    }

    /// The fewest containers that a node must hold to fit.
    pub fn least_containers(&self) -> usize {
        match self.question {
            Question::HowMany => 1,
            Question::HoldsAll { containers, .. } => containers,
        }
    }

    /// While the allocation holds out: the worst cost that will do on one node.
    pub fn ideal_cost(&self) -> Option<u64> {
        match self.question {
            Question::HowMany => None,
            Question::HoldsAll { ideal_cost, .. } => ideal_cost,
        }
    }

    /// How many containers the node's owner and the node filter allow.
    ///
    /// Each GPU has one owner. So external gangs, which are the requests with a filter, land only
    /// where the owner binds the GPUs, and all other requests only where grants do.
    fn capacity(&self, node: &Node) -> Result<NodeCapacity, UnfitReason> {
        let pool = node.owner.pool();
        let is_external = self.node_filter.is_some();
        if !pool.takes_allocations || pool.owner_binds_gpus != is_external {
            return Err(UnfitReason::WrongOwner(node.owner));
        }
        let Some(filter) = &self.node_filter else { return Ok(NodeCapacity::UNLIMITED) };
        let capacity = *filter.get(&node.name).ok_or(UnfitReason::FilteredOut)?;
        if usize::from(capacity.ever) < self.least_containers() {
            return Err(UnfitReason::OverCapacity);
        }
        Ok(capacity)
    }

    fn score_gpus(
        &self,
        node: &Node,
        availability: Availability,
    ) -> Result<NodeScore, UnfitReason> {
        if availability != Availability::EmptyCluster
            && let Some(closure) = node.closure()
        {
            return Err(UnfitReason::Closed(closure));
        }
        let suitable = self.suitable_gpus(node)?;
        let available = suitable & node.gpus.available(availability);
        let score = match availability {
            Availability::Unreserved | Availability::IncludingReserved => {
                self.score_for_grant(node, available, node.free())
            }
            Availability::Eventually => self.score_for_reservation(node, available),
            Availability::EmptyCluster => self.score_for_grant(node, available, node.gpus.usable),
        };
        score.map_err(|reason| {
            let unhindered = suitable & node.gpus.unhindered(availability);
            let hindrance = self.hindrance_to_blame(node, available, unhindered);
            hindrance.map_or(reason, UnfitReason::Hindered)
        })
    }

    /// For a node that does not fit with its `available` GPUs: the mildest hindrance without which
    /// it would.
    fn hindrance_to_blame(
        &self,
        node: &Node,
        available: GpuSet,
        unhindered: GpuSet,
    ) -> Option<Hindrance> {
        if available == unhindered {
            return None;
        }
        for (hindrance, gpus) in node.gpus.as_hindrances_lift(unhindered) {
            if gpus != available && self.count_containers(node, gpus).is_ok() {
                return Some(hindrance);
            }
        }
        None
    }

    /// The GPUs of a node that the containers may be chosen from.
    pub fn available_gpus(&self, node: &Node, availability: Availability) -> GpuSet {
        self.suitable_gpus(node).unwrap_or_default() & node.gpus.available(availability)
    }

    /// The GPUs of a node that meet the conditions, free or not.
    pub fn suitable_gpus(&self, node: &Node) -> Result<GpuSet, UnfitReason> {
        self.capacity(node)?;
        let mut gpus = node.gpus.all;
        for conditions in &self.conditions {
            gpus = self.apply_conditions(conditions, node, gpus)?;
        }
        if let Some(family) = &self.family {
            gpus = self.narrow(gpus, family.gpus_on(node), UnfitReason::WrongFamily)?;
        }
        Ok(gpus)
    }

    fn apply_conditions(
        &self,
        conditions: &Conditions,
        node: &Node,
        mut gpus: GpuSet,
    ) -> Result<GpuSet, UnfitReason> {
        let labels = &node.settings.labels;
        if conditions.labels.iter().any(|(name, value)| labels.get(name) != Some(value)) {
            return Err(UnfitReason::MissingLabel);
        }
        if conditions.launcher && !node.health.has_launcher() {
            return Err(UnfitReason::NoLauncher);
        }
        let of_model = node.gpus_of_models(|model| conditions.admits_model(model.as_deref()));
        gpus = self.narrow(gpus, of_model, UnfitReason::WrongModel)?;
        if let Some(least) = conditions.memory_mib {
            let memory = |gpu| node.topology.gpu(gpu).and_then(|gpu| gpu.memory_mib);
            let large_enough = node.gpus.all.filter(|gpu| memory(gpu) >= Some(least));
            gpus = self.narrow(gpus, large_enough, UnfitReason::TooLittleMemory)?;
        }
        if conditions.near_nic {
            gpus = self.narrow(gpus, node.near_nic, UnfitReason::FarFromNic)?;
        }
        Ok(gpus)
    }

    /// Keeps the `allowed` GPUs of a set. Fails with `reason` if that drops some, and leaves too
    /// few for a container.
    fn narrow(
        &self,
        gpus: GpuSet,
        allowed: GpuSet,
        reason: UnfitReason,
    ) -> Result<GpuSet, UnfitReason> {
        let kept = gpus & allowed;
        if kept != gpus && kept.len() < self.gpus {
            return Err(reason);
        }
        Ok(kept)
    }

    /// What the node's solver is asked for some containers among the `available` GPUs.
    pub fn solver_request(&self, available: GpuSet, containers: usize) -> JointRequest {
        let each = Request {
            policy: self.policy,
            require: self.require,
            ..Request::new(self.gpus, available)
        };
        let linked = matches!(self.question, Question::HoldsAll { linked: true, .. });
        JointRequest { each, containers, linked }
    }

    /// Where some containers go among the `available` GPUs of a node.
    pub fn place(
        &self,
        node: &Node,
        available: GpuSet,
        containers: usize,
    ) -> Result<JointPlacement, UnfitReason> {
        if available.len() < self.gpus * containers {
            return Err(UnfitReason::TooFewFreeGpus);
        }
        let placement = node.solver.place_joint(&self.solver_request(available, containers))?;
        if self.ideal_cost().is_some_and(|ideal| !self.is_as_good(placement.cost, ideal)) {
            return Err(UnfitReason::NoIdealSet);
        }
        Ok(placement)
    }

    /// Whether one cost suits the policy at least as well as another.
    pub fn is_as_good(&self, cost: u64, other: u64) -> bool {
        cost_key(self.policy, cost) <= cost_key(self.policy, other)
    }

    /// How many containers the `available` GPUs of a node hold. The count is never 0.
    pub fn count_containers(&self, node: &Node, available: GpuSet) -> Result<usize, UnfitReason> {
        if let Question::HoldsAll { containers, .. } = self.question {
            self.place(node, available, containers)?;
            return Ok(containers);
        }
        let by_gpus = (available & node.gpus.usable).len() / self.gpus;
        let most = by_gpus.min(self.capacity(node)?.ever.into());
        let any_gpus_do = self.require.is_none() || self.gpus == 1;
        if most > 0 && any_gpus_do {
            return Ok(most);
        }
        self.place(node, available, 1)?;
        let mut count = 1;
        while count < most && self.place(node, available, count + 1).is_ok() {
            count += 1;
        }
        Ok(count)
    }

    /// Scores the `available` GPUs. `free` are all that later jobs could otherwise have.
    fn score_for_grant(
        &self,
        node: &Node,
        available: GpuSet,
        free: GpuSet,
    ) -> Result<NodeScore, UnfitReason> {
        let Question::HoldsAll { containers, .. } = self.question else {
            let containers = self.count_containers(node, available)?;
            return Ok(NodeScore { containers, sort_key: SortKey::UNRANKED });
        };
        let placement = self.place(node, available, containers)?;
        let fragmentation = node.solver.fragmentation(&placement, free);
        let cost_key = cost_key(self.policy, placement.cost);
        Ok(NodeScore {
            containers,
            sort_key: SortKey::for_grant(node.simulated, cost_key, fragmentation),
        })
    }

    /// Scores the GPUs `in_service` by how soon they are free.
    fn score_for_reservation(
        &self,
        node: &Node,
        in_service: GpuSet,
    ) -> Result<NodeScore, UnfitReason> {
        let containers = self.count_containers(node, in_service)?;
        let wanted_gpus = containers * self.gpus;
        let free_now = in_service & node.gpus.available(Availability::IncludingReserved);
        let readiness = Readiness {
            ready: self.ready_time(node, in_service, containers),
            has_abandoned_holder: node.holders.iter().any(|holder| holder.is_abandoned),
            missing_gpus: wanted_gpus.saturating_sub(free_now.len()),
            wanted_gpus,
            holders: node.holders.len(),
        };
        Ok(NodeScore { containers, sort_key: SortKey::for_reservation(node.simulated, readiness) })
    }

    /// When the GPUs `in_service` of a node will hold some containers at the latest; `None` if an
    /// allocation without a known end is in the way.
    pub fn ready_time(
        &self,
        node: &Node,
        in_service: GpuSet,
        containers: usize,
    ) -> Option<Duration> {
        let eligible = in_service - node.gpus.nominated;
        let mut idle = node.gpus.all - node.gpus.in_use();
        let mut ready = Duration::ZERO;
        while self.place(node, idle & eligible, containers).is_err() {
            let staying = node.holders.iter().filter(|holder| !holder.gpus.intersects(idle));
            let with_end = staying.filter(|holder| holder.end.is_some());
            let next_to_leave = with_end.min_by_key(|holder| holder.end)?;
            ready = next_to_leave.end?;
            idle |= next_to_leave.gpus;
        }
        Some(ready)
    }
}

impl From<NoFit> for UnfitReason {
    fn from(reason: NoFit) -> Self {
        match reason {
            NoFit::TooFewFree { .. } => Self::TooFewFreeGpus,
            NoFit::Withheld { .. } => Self::TooManyWithheldGpus,
            NoFit::NoNvlinkSet { .. } => Self::NoNvlinkSet,
            NoFit::NoSocketSet { .. } => Self::NoSocketSet,
            // Only a forecast gives the second of these.
            NoFit::Undecided | NoFit::CheapestMisses { .. } => Self::OutOfSteps,
        }
    }
}
