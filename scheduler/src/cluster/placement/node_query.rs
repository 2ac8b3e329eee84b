//! Filters and scores one node.

use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::sync::Arc;

use super::access::Access;
use crate::cluster::model::{
    Closure, Conditions, ExternalGang, Launcher, Model, Node, NodeCapacity, NodeFilter, NodeName,
    Owner,
};
use crate::resources::{Amounts, Availability, Hindrance, Slice};
use crate::solver::{Fragmentation, JointPlacement, JointRequest};
use crate::{GpuSet, NoFit, Policy, Request, Require};

/// One question to a node about containers of one kind.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct NodeQuery {
    pub question: Question,
    /// GPUs in each container.
    pub gpus: usize,
    pub slice: Option<Slice>,
    /// The cores and host memory of each container.
    pub amounts: Amounts,
    /// A node's room is counted up to this, so that more nodes answer alike.
    pub most_containers: usize,
    pub policy: Policy,
    pub require: Option<Require>,
    pub conditions: Vec<Arc<Conditions>>,
    /// If set, only GPUs of this family count.
    pub family: Option<GpuFamily>,
    pub node_filter: Option<SharedFilter>,
    /// GPUs of these models do not count.
    pub barred_models: Vec<Conditions>,
}

/// A gang's node filter. It can name every node, so it is compared by its address.
#[derive(Debug, Clone)]
pub(crate) struct SharedFilter(Arc<NodeFilter>);

impl SharedFilter {
    pub fn of(gang: &ExternalGang) -> Self {
        Self(Arc::clone(&gang.node_filter))
    }
}

impl Deref for SharedFilter {
    type Target = NodeFilter;

    fn deref(&self) -> &NodeFilter {
        &self.0
    }
}

impl PartialEq for SharedFilter {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for SharedFilter {}

impl Hash for SharedFilter {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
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
    /// All nodes rank alike unless they are asked to hold all containers.
    pub rank: Rank,
}

/// A node's place among those that could have a grant. Ranks compare by their fields, in order, and
/// the lowest is best.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    pub simulated: bool,
    /// See [`cost_key`].
    pub cost_key: u64,
    fragmentation: Fragmentation,
}

impl Rank {
    /// The rank of a node where links do not count.
    pub(super) fn without_links(node: &Node) -> Self {
        Self { simulated: node.simulated, ..Self::default() }
    }
}

/// A cost as a number that is lower the better it suits the policy. The function is its own
/// inverse.
pub(crate) fn cost_key(policy: Policy, cost: u64) -> u64 {
    if policy == Policy::Spread { u64::MAX - cost } else { cost }
}

/// The answer of a node that does not fit. The order is that in which messages list the reasons.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum UnfitReason {
    TooFewFreeGpus,
    TooManyWithheldGpus,
    /// No GPU has room for the fraction, or no instance of the profile is free.
    NoRoomForSlice,
    NoNvlinkSet,
    NoSocketSet,
    /// The solver ran out of steps before it found a set.
    OutOfSteps,
    /// The allocation holds out for a better set than the node has free.
    NoIdealSet,
    TooFewCores,
    TooLittleHostMemory,
    /// The node would fit, but for this hindrance on some of its GPUs.
    Hindered(Hindrance),
    Closed(Closure),
    NoLauncher,
    /// The node's agent starts ranks, but runs no jobs.
    AgentTooOld,
    MeasuredSlow,
    MissingLabel,
    WrongModel,
    TooLittleMemory,
    UnknownCores,
    UnknownHostMemory,
    UnknownGpuMemory,
    NoSuchProfile,
    FarFromNic,
    WrongFamily,
    /// The request's queue is at its limit on the node's model.
    BarredModel,
    /// The node filter allows too few containers on the node.
    OverCapacity,
    /// The node filter does not list the node.
    FilteredOut,
    /// The node's owner does not take this kind of allocation.
    WrongOwner(Owner),
}

impl NodeQuery {
    /// The node's answer to the question. The index gets the same answer in three steps:
    /// [`Self::capacity_if_selected`], [`Self::filter_shape`] and [`Self::score_gpus`].
    pub fn score(&self, node: &Node, availability: Availability) -> Result<NodeScore, UnfitReason> {
        let access = match availability {
            Availability::EmptyCluster => Access::EmptyCluster,
            _ => Access::Eventually,
        };
        let capacity = self.capacity_if_selected(node);
        let capacity = capacity.ok_or_else(|| self.why_unselected(node, access))?;
        let suitable = self.filter_shape(node, access)?;
        let on_gpus = match self.whole_gpus() {
            0 => self.score_slices(node, suitable, availability),
            _ => self.score_gpus(node, suitable, availability),
        };
        let answer = on_gpus.and_then(|score| self.within_amounts_on(node, score, availability));
        self.within_capacity(answer, capacity, availability)
    }

    /// Whether a node would fit once its jobs have left.
    pub fn could_use(&self, node: &Node) -> bool {
        self.score(node, Availability::Eventually).is_ok()
    }

    /// Whether some node of the same shape as this one could fit.
    pub(super) fn could_use_shape(&self, node: &Node) -> bool {
        let suitable = self.filter_shape(node, Access::Eventually);
        suitable.is_ok_and(|suitable| {
            self.whole_gpus() == 0 || self.count_containers(node, suitable).is_ok()
        })
    }

    /// Whether the query's amounts surely fit every node of a shape that another's fit.
    pub(super) fn fits_amounts_wherever(&self, other: &Self, of_shape: &Node) -> bool {
        // The amounts of the nodes of one shape differ by less than a sixteenth.
        let total = of_shape.parts.total;
        let least_of_shape = total.zip(total, |amount, _| amount - amount / 16);
        self.amounts.is_within(least_of_shape.zip(other.amounts, u64::max))
    }

    /// Whether two queries can want the same GPUs. One in MIG mode serves only MIG requests.
    pub fn competes_with(&self, other: &Self) -> bool {
        let takes_instances = |query: &Self| matches!(query.slice, Some(Slice::Mig(_)));
        takes_instances(self) == takes_instances(other)
    }

    /// Whether the query's labels and filter pass every node that another's pass.
    pub(super) fn selects_all_of(&self, other: &Self) -> bool {
        self.node_filter.is_none()
            && self.excluded_nodes().next().is_none()
            && self.labels().all(|label| other.labels().any(|its| its == label))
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

    /// The labels that a node must have.
    pub(super) fn labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.conditions.iter().flat_map(|conditions| &conditions.labels)
    }

    /// The nodes that must not be used.
    pub(super) fn excluded_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.conditions.iter().flat_map(|conditions| &conditions.not_nodes)
    }

    /// Whether the query tells nodes of one shape apart.
    pub fn selects_nodes(&self) -> bool {
        self.node_filter.is_some()
            || self.labels().next().is_some()
            || self.excluded_nodes().next().is_some()
    }

    /// How many containers the node filter allows; `None` if it or the labels rule the node out.
    pub fn capacity_if_selected(&self, node: &Node) -> Option<NodeCapacity> {
        if self.labels().any(|(name, value)| node.settings.labels.get(name) != Some(value)) {
            return None;
        }
        if self.excluded_nodes().any(|name| *name == node.name) {
            return None;
        }
        match &self.node_filter {
            Some(filter) => filter.get(&node.name).copied(),
            None => Some(NodeCapacity::UNLIMITED),
        }
    }

    /// The reason to give for the nodes of a shape that the filter or the labels rule out.
    pub(super) fn why_unselected(&self, of_shape: &Node, access: Access) -> UnfitReason {
        match self.check_admission(of_shape, access) {
            Err(wrong_owner @ UnfitReason::WrongOwner(_)) => wrong_owner,
            _ if self.node_filter.is_some() => UnfitReason::FilteredOut,
            Err(closed) => closed,
            Ok(()) => UnfitReason::MissingLabel,
        }
    }

    /// Cuts an answer down to what the node filter allows.
    pub(super) fn within_capacity(
        &self,
        answer: Result<NodeScore, UnfitReason>,
        capacity: NodeCapacity,
        availability: Availability,
    ) -> Result<NodeScore, UnfitReason> {
        if usize::from(capacity.ever) < self.least_containers() {
            return Err(UnfitReason::OverCapacity);
        }
        let score = answer?;
        let allowed = if availability.is_immediate() { capacity.now } else { capacity.ever };
        let allowed = usize::from(allowed);
        if allowed < self.least_containers() {
            return Err(UnfitReason::OverCapacity);
        }
        Ok(NodeScore { containers: score.containers.min(allowed), ..score })
    }

    /// The GPUs that meet the conditions, on any node of the same shape as this one.
    pub(super) fn filter_shape(&self, node: &Node, access: Access) -> Result<GpuSet, UnfitReason> {
        self.check_admission(node, access)?;
        let mut gpus = node.gpus.all;
        for conditions in &self.conditions {
            gpus = self.apply_conditions(conditions, node, gpus)?;
        }
        if let Some(family) = &self.family {
            gpus = self.narrow(gpus, family.gpus_on(node), UnfitReason::WrongFamily)?;
        }
        for barred in &self.barred_models {
            let others = node.gpus_of_models(|model| !barred.admits_model(model.as_deref()));
            gpus = self.narrow(gpus, others, UnfitReason::BarredModel)?;
        }
        if self.is_plain() { Ok(gpus) } else { self.filter_parts(node, gpus) }
    }

    /// Checks that a node takes this kind of request.
    ///
    /// Each GPU has one owner. So external gangs, which are the requests with a filter, land only
    /// where the owner binds the GPUs, and all other requests only where grants do.
    fn check_admission(&self, node: &Node, access: Access) -> Result<(), UnfitReason> {
        let pool = node.owner.pool();
        let is_external = self.node_filter.is_some();
        if !pool.takes_allocations || pool.owner_binds_gpus != is_external {
            return Err(UnfitReason::WrongOwner(node.owner));
        }
        match node.closure() {
            Some(closure) if !access.is_empty_cluster() => Err(UnfitReason::Closed(closure)),
            _ => Ok(()),
        }
    }

    /// The answer of any node with the same hardware and state as this one, on which these GPUs
    /// are `suitable`.
    pub(super) fn score_gpus(
        &self,
        node: &Node,
        suitable: GpuSet,
        availability: Availability,
    ) -> Result<NodeScore, UnfitReason> {
        let available = suitable & node.gpus.available(availability);
        let free = if availability.is_immediate() { node.free() } else { node.gpus.usable };
        let score = self.score_available(node, available, free);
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

    /// The GPUs of a node that the query may use, free or not, and whether or not it is closed.
    /// `None` if the node is of no use to the query.
    pub fn suitable_gpus(&self, node: &Node) -> Option<GpuSet> {
        self.capacity_if_selected(node)?;
        self.filter_shape(node, Access::EmptyCluster).ok()
    }

    fn apply_conditions(
        &self,
        conditions: &Conditions,
        node: &Node,
        mut gpus: GpuSet,
    ) -> Result<GpuSet, UnfitReason> {
        if conditions.launcher && node.launcher == Launcher::None {
            return Err(UnfitReason::NoLauncher);
        }
        if conditions.runs_jobs && node.launcher != Launcher::RunsJobs {
            return Err(UnfitReason::AgentTooOld);
        }
        if conditions.not_slow.intersects(node.measured.slow_links) {
            return Err(UnfitReason::MeasuredSlow);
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
    /// few for a container. One without a GPU needs a node that has such a GPU.
    pub(super) fn narrow(
        &self,
        gpus: GpuSet,
        allowed: GpuSet,
        reason: UnfitReason,
    ) -> Result<GpuSet, UnfitReason> {
        let kept = gpus & allowed;
        if kept != gpus && kept.len() < self.gpus.max(1) {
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
        JointRequest { each, containers, linked, least_nics: 0 }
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

    /// How many containers the `available` GPUs of a node hold, whatever the node filter allows.
    /// The count is never 0.
    pub fn count_containers(&self, node: &Node, available: GpuSet) -> Result<usize, UnfitReason> {
        if let Question::HoldsAll { containers, .. } = self.question {
            self.place(node, available, containers)?;
            return Ok(containers);
        }
        let most = (available & node.gpus.usable).len() / self.gpus;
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
    fn score_available(
        &self,
        node: &Node,
        available: GpuSet,
        free: GpuSet,
    ) -> Result<NodeScore, UnfitReason> {
        let Question::HoldsAll { containers, .. } = self.question else {
            let containers = self.count_containers(node, available)?;
            return Ok(NodeScore { containers, rank: Rank::default() });
        };
        let placement = self.place(node, available, containers)?;
        let fragmentation = node.solver.fragmentation(&placement, free);
        let cost_key = cost_key(self.policy, placement.cost);
        let rank = Rank { simulated: node.simulated, cost_key, fragmentation };
        Ok(NodeScore { containers, rank })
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
