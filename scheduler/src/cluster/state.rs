//! The cluster's state, and how to read it.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use tightknit_topology::shared::DomainLabels;
use tightknit_topology::{Domains, Topology, Weights};

use super::admission::{
    AdmissionView, PendingQueue, Plan, PlanEditor, QueueStatus, Quotas, VictimIndex,
};
use super::explain::{self, Ending, PlacementExplanation, WaitExplanation, WaitReason};
use super::model::{
    Allocation, AllocationId, AllocationTable, Health, NodeId, NodeName, NodeStatus,
    NodeUtilization, Preemption, Queues, RecentUsage, SharedFilters, State,
};
use super::placement::{Chooser, Inventory};
use super::timers::Timers;
use crate::Solver;
use crate::resources::Amounts;

/// Every node, queue and allocation that the scheduler knows.
#[derive(Debug, Default)]
pub struct Cluster {
    pub(crate) inventory: Inventory,
    pub(super) allocations: AllocationTable,
    pub(super) quotas: Quotas,
    pub(super) pending: PendingQueue,
    pub(super) plan: Plan,
    pub(super) victims: VictimIndex,
    pub(super) filters: SharedFilters,
    pub(super) timers: Timers,
    /// What the agents that still report have last measured.
    pub(super) utilization: BTreeMap<NodeName, NodeUtilization>,
    /// In a simulation: the rule of placement that stands in for ours.
    pub(crate) chooser: Option<Box<dyn Chooser>>,
}

impl Cluster {
    /// An empty cluster. Any `weights` replace those that each node's topology carries.
    pub fn new(weights: Option<Weights>) -> Self {
        Self { inventory: Inventory::new(weights), ..Self::default() }
    }

    /// The same cluster, in which these labels name a node's domains instead of the default ones.
    #[must_use]
    pub fn with_domain_labels(mut self, labels: DomainLabels) -> Self {
        self.inventory.set_domain_labels(labels);
        self
    }

    pub(super) fn admission_view(&self, now: Duration) -> AdmissionView<'_> {
        AdmissionView {
            inventory: &self.inventory,
            allocations: &self.allocations,
            quotas: &self.quotas,
            pending: &self.pending,
            plan: &self.plan,
            victims: &self.victims,
            chooser: self.chooser.as_deref(),
            now,
        }
    }

    pub(super) fn plan_editor(&mut self) -> PlanEditor<'_> {
        PlanEditor {
            plan: &mut self.plan,
            inventory: &mut self.inventory,
            quotas: &mut self.quotas,
            pending: &mut self.pending,
            allocations: &self.allocations,
            victims: &self.victims,
            chooser: self.chooser.as_deref(),
        }
    }

    /// How many nodes, groups of nodes and kinds of request the core has looked at so far. It
    /// measures work without a clock, so a test can tell how the work grows.
    pub fn steps(&self) -> u64 {
        self.inventory.steps()
    }

    /// The sequence number that the next allocation gets.
    pub fn next_sequence(&self) -> u64 {
        self.allocations.last_sequence() + 1
    }

    /// When [`Command::Tick`](super::Command::Tick) is next needed.
    pub fn poll_deadline(&self) -> Option<Duration> {
        // The deadline does not depend on the view's time.
        let victim_search = self.admission_view(Duration::ZERO).next_victim_search();
        let usage_update = self.quotas.next_usage_update();
        [self.timers.next_deadline(), self.plan.next_deadline(), victim_search, usage_update]
            .into_iter()
            .flatten()
            .min()
    }
}

/// Nodes and domains.
impl Cluster {
    /// Whether a node of this name is registered.
    pub fn has_node(&self, name: &NodeName) -> bool {
        self.inventory.id(name).is_some()
    }

    /// What a node's agent reports.
    pub fn health(&self, name: &NodeName) -> Option<&Health> {
        Some(&self.inventory.get(name)?.health)
    }

    /// A node as it stands.
    pub fn node(&self, name: &NodeName) -> Option<NodeStatus<'_>> {
        self.inventory.id(name).map(|id| self.node_status(id))
    }

    /// The nodes in order of name, from this name on.
    pub fn nodes_from(&self, first: Option<&NodeName>) -> impl Iterator<Item = NodeStatus<'_>> {
        let start = first.map_or(Bound::Unbounded, Bound::Included);
        let nodes = self.inventory.by_name().range::<NodeName, _>((start, Bound::Unbounded));
        nodes.map(|(_, &id)| self.node_status(id))
    }

    fn node_status(&self, id: NodeId) -> NodeStatus<'_> {
        let tree = self.inventory.domain_tree();
        let around = tree.around(tree.of_node(id)).map(|domain| &tree[domain]);
        let (names, levels) =
            around.filter_map(|domain| Some((domain.name.clone()?, domain.level))).unzip();
        let node = &self.inventory[id];
        let mut status = node.status(names, levels);
        status.idle = self.idle_gpus_on(node);
        status
    }

    /// The labels that name a node's domains.
    pub fn domain_labels(&self) -> &DomainLabels {
        self.inventory.domain_labels()
    }

    /// The solver of a node, which knows the weights of the node's links.
    pub fn solver(&self, name: &NodeName) -> Option<&Solver> {
        Some(&self.inventory.get(name)?.solver)
    }

    /// A node's topology with its measured pairs, under the weights that count in this cluster.
    pub fn weighted_topology(&self, name: &NodeName) -> Option<Topology> {
        let node = self.inventory.get(name)?;
        Some(self.inventory.weighted(&node.measured.laid_over(&node.topology)).into_owned())
    }

    /// The domains, if any are set.
    pub fn domains(&self) -> Option<&Arc<Domains>> {
        self.inventory.domains()
    }
}

/// Queues and allocations.
impl Cluster {
    /// The settings of the queues.
    pub fn queue_settings(&self) -> &Arc<Queues> {
        &self.quotas.settings
    }

    /// The queues as they stand, each before its children.
    pub fn queues(&self) -> impl Iterator<Item = &QueueStatus> {
        self.quotas.iter().map(|queue| &queue.status)
    }

    /// The queue in which an allocation counts.
    pub(crate) fn queue_of(&self, allocation: &Allocation) -> &QueueStatus {
        &self.quotas[self.quotas.queue_of(&allocation.spec)].status
    }

    /// The recent usage of a queue and its users; `None` unless a queue of this name counts it.
    pub fn recent_usage(&self, queue: &str, now: Duration) -> Option<RecentUsage> {
        self.quotas.recent_usage(queue, now)
    }

    /// The total of [`Self::recent_usage`], without the pass over the queue's users.
    pub fn recent_gpu_time(&self, queue: &str, now: Duration) -> Option<Duration> {
        self.quotas.recent_gpu_time(queue, now)
    }

    /// How many GPUs the queues share: those that are not withheld or that have MIG instances,
    /// on nodes that take allocations.
    pub fn usable_gpus(&self) -> usize {
        self.inventory.size().gpus
    }

    /// The cores and memory that the queues share.
    pub fn usable_amounts(&self) -> Amounts {
        self.inventory.size().amounts
    }

    /// An allocation, live or lately released.
    pub fn allocation(&self, id: &AllocationId) -> Option<&Allocation> {
        self.allocations.get(id)
    }

    /// The allocations that are not released, oldest first, from this sequence number on.
    pub fn live_from(&self, sequence: u64) -> impl Iterator<Item = &Allocation> {
        self.allocations.live_from(sequence)
    }

    /// Up to `count` waiting allocations in the order of service, after the first `skipped`.
    pub fn waiting_in_order(&self, skipped: usize, count: usize) -> Vec<&Allocation> {
        // The order does not depend on the view's time.
        let view = self.admission_view(Duration::ZERO);
        let sequences = view.in_order().skip(skipped).take(count);
        sequences.map(|sequence| self.allocations.live(sequence)).collect()
    }
}

/// Explanations, in words.
impl Cluster {
    /// Why an allocation waits, or would if it joined now; `None` if it is not queued.
    pub fn explain_wait(&self, allocation: &Allocation, now: Duration) -> Option<WaitExplanation> {
        if allocation.state != State::Queued {
            return None;
        }
        let view = self.admission_view(now);
        let position = view.position_of(&view.entry_of(allocation));
        Some(WaitExplanation {
            position,
            expected_start: view.expected_start(allocation, position),
            reason: WaitReason::of(&view, allocation).to_string(),
        })
    }

    /// What a search for victims would find for a queued allocation now; `None` if it would
    /// preempt nothing. The allocation need not have joined the pending queue.
    pub fn would_preempt(&self, allocation: &Allocation, now: Duration) -> Option<Preemption> {
        self.admission_view(now).would_preempt(allocation)
    }

    /// Why a grant is where it is. For a grant of one container, this searches its node again.
    pub fn explain_placement(&self, allocation: &Allocation) -> Option<PlacementExplanation> {
        explain::explain_placement(&self.inventory, allocation)
    }

    /// Why an allocation has notice, or has ended by anything but its release.
    pub fn explain_ending(&self, allocation: &Allocation, now: Duration) -> Option<String> {
        Ending::of(&self.inventory, allocation, now).map(|ending| ending.to_string())
    }

    /// What is wrong with the GPUs and nodes that an allocation holds.
    pub fn explain_faults(&self, allocation: &Allocation) -> Vec<String> {
        explain::describe_faults(&self.inventory, allocation)
    }
}
