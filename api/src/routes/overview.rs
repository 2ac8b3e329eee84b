//! Counts the GPUs of the cluster, or of one domain, by state and by the domains inside.
//!
//! One overview runs at a time. It is a scan, so the counts of a large cluster are not of one
//! instant.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use serde::Serialize;
use tightknit_client::{Decimal, NodeState};
use tightknit_scheduler::cluster::{Level, NodeName, NodeStatus};
use tightknit_scheduler::resources::Amounts;
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use super::app::App;
use super::extract::QueryParams;
use super::gpu_states::{GpuState, GpusByState};
use super::page::{PageBounds, contains_ignoring_case, list_query};
use super::throttle::{self, run_blocking};
use crate::auth::Caller;
use crate::convert;
use crate::problem::Problem;

const MAX_DOMAINS: usize = 1000;

static OVERVIEW_PERMIT: Semaphore = Semaphore::const_new(1);

list_query!(OverviewQuery {
    /// The domain to look at; the whole cluster if left out.
    domain: Option<String>,
    /// Lists only the nodes with a GPU in this state, and sorts the domains by their number of such
    /// GPUs.
    #[param(inline)]
    state: Option<GpuState>,
    /// Lists only the nodes whose name contains this text, in upper or lower case.
    name: Option<String>,
    /// Lists only the nodes that are silent, unconfirmed, slow or not open, or have a fault or a
    /// failed test.
    #[serde(default)]
    needs_attention: bool,
    /// Also tells apart the GPUs that are `reserved`, `idle`, `sliced` and `silent`.
    #[serde(default)]
    detailed: bool,
});

#[derive(Serialize, ToSchema)]
pub(super) struct Overview {
    /// The domains that contain the requested one, outermost first.
    within: Vec<String>,
    total: DomainUse,
    /// The domains directly inside the requested one, by name: at most 1,000.
    domains: Vec<DomainUse>,
    /// How many more such domains there are.
    more_domains: usize,
    /// How many nodes the query matches.
    matching_nodes: usize,
    /// One page of the matching nodes, by name.
    nodes: Vec<NodeUse>,
    /// The cursor of the next page, if there is one.
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct DomainUse {
    /// The domain's name; `None` for the whole cluster.
    name: Option<String>,
    /// `nvlink`, `rack`, `spine` or `zone`; `None` for the whole cluster.
    level: Option<String>,
    nodes: usize,
    simulated_nodes: usize,
    /// How many of the nodes were measured slow, or lie behind a slow uplink.
    slow_nodes: usize,
    /// In how many of the nodes' topologies `doctor` finds a fault.
    doctor_fault_nodes: usize,
    /// How many GPUs are in each state.
    #[schema(value_type = BTreeMap<String, usize>)]
    gpus: BTreeMap<GpuState, usize>,
    /// The cores of the nodes whose cores are known.
    cpus: Decimal,
    /// How many of those cores allocations have booked.
    booked_cpus: Decimal,
    /// The host memory of the nodes whose memory is known.
    host_memory_mib: u64,
    /// How much of that memory allocations have booked.
    booked_host_memory_mib: u64,
}

#[derive(Serialize, ToSchema)]
struct NodeUse {
    name: String,
    /// The node's innermost domain.
    domain: Option<String>,
    state: NodeState,
    simulated: bool,
    /// Whether the node was measured slow, or lies behind a slow uplink.
    slow: bool,
    /// How many faults `doctor` finds in its topology.
    doctor_faults: usize,
    /// The state of each GPU, by index.
    gpus: Vec<GpuState>,
    /// Whether the node's agent has stopped reporting.
    silent: bool,
    /// Whether the node was restored from a backup, and has not been confirmed since.
    unconfirmed: bool,
}

/// What the GPUs are doing, by domain
#[utoipa::path(
    get,
    path = "/v1/overview",
    params(OverviewQuery),
    responses((status = 200, description = "The counts, and a page of nodes", body = Overview)),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<OverviewQuery>,
) -> Result<Json<Overview>, Problem> {
    caller.may_read()?;
    let Query(query) = query?;
    let builder = OverviewBuilder::new(query)?;
    let _permit = throttle::acquire(&OVERVIEW_PERMIT).await?;
    let count = app.writer.scan_nodes(None, builder, |builder, node| {
        builder.count_node(node);
        ControlFlow::Continue(())
    });
    let builder = count.await?;
    run_blocking(move || builder.finish()).await?.map(Json)
}

/// An overview while it is being counted.
struct OverviewBuilder {
    query: OverviewQuery,
    page: PageBounds<NodeName>,
    outer_domains: Vec<String>,
    total: Counts,
    inner_domains: BTreeMap<Arc<str>, Counts>,
    matching_nodes: usize,
    nodes: Vec<NodeUse>,
    next_cursor: Option<String>,
}

impl OverviewBuilder {
    fn new(query: OverviewQuery) -> Result<Self, Problem> {
        let cursor = query.cursor.as_deref();
        let page = PageBounds::new(cursor, query.limit, |text| NodeName::new(text).ok())?;
        Ok(Self {
            query,
            page,
            outer_domains: Vec::new(),
            total: Counts::default(),
            inner_domains: BTreeMap::new(),
            matching_nodes: 0,
            nodes: Vec::new(),
            next_cursor: None,
        })
    }

    fn count_node(&mut self, node: &NodeStatus) {
        // `node.domains` runs from the innermost domain outwards. The cluster lies past its end.
        let position = match &self.query.domain {
            Some(name) => node.domains.iter().position(|domain| **domain == **name),
            None => Some(node.domains.len()),
        };
        let Some(position) = position else { return };
        if self.total.nodes == 0 {
            self.total.level = node.domain_levels.get(position).copied();
            let outer = node.domains.iter().skip(position + 1);
            self.outer_domains = outer.rev().map(ToString::to_string).collect();
        }

        let gpus = if self.query.detailed {
            GpusByState::detailed(node)
        } else {
            GpusByState::basic(node)
        };
        self.total.add(node, &gpus);
        if let Some(inner) = position.checked_sub(1) {
            let counts = self.inner_domains.entry(Arc::clone(&node.domains[inner])).or_default();
            counts.level = Some(node.domain_levels[inner]);
            counts.add(node, &gpus);
        }
        if self.matches(node, &gpus) {
            self.matching_nodes += 1;
            self.add_to_page(node, &gpus);
        }
    }

    fn matches(&self, node: &NodeStatus, gpus: &GpusByState) -> bool {
        let OverviewQuery { state, name, .. } = &self.query;
        state.is_none_or(|state| !gpus.get(state).is_empty())
            && name.as_ref().is_none_or(|part| contains_ignoring_case(&node.name.to_string(), part))
            && (!self.query.needs_attention || needs_attention(node, gpus))
    }

    fn add_to_page(&mut self, node: &NodeStatus, gpus: &GpusByState) {
        let is_before_page = self.page.first.as_ref().is_some_and(|first| node.name < first);
        if is_before_page || self.next_cursor.is_some() {
            return;
        }
        if self.nodes.len() == self.page.limit {
            self.next_cursor = Some(node.name.to_string());
            return;
        }
        self.nodes.push(NodeUse {
            name: node.name.to_string(),
            domain: node.domains.first().map(ToString::to_string),
            state: convert::node::state(node),
            simulated: node.topology.is_simulated(),
            slow: has_slow_link(node),
            doctor_faults: node.doctor_faults(),
            gpus: node.solver.gpus().iter().filter_map(|gpu| gpus.state_of(gpu)).collect(),
            silent: node.health.silent,
            unconfirmed: node.health.unconfirmed,
        });
    }

    fn finish(self) -> Result<Overview, Problem> {
        if self.query.domain.is_some() && self.total.nodes == 0 {
            return Err(Problem::not_found("no node counts in a domain of this name"));
        }

        let mut inner: Vec<(&Arc<str>, &Counts)> = self.inner_domains.iter().collect();
        if let Some(state) = self.query.state {
            inner.sort_by_key(|(_, counts)| Reverse(counts.gpus_in(state)));
        }
        let more_domains = inner.len().saturating_sub(MAX_DOMAINS);
        inner.truncate(MAX_DOMAINS);
        let states = if self.query.detailed { GpuState::ALL } else { GpuState::BASIC };
        let domains = inner.iter().map(|(name, counts)| counts.to_wire(Some(name), states));

        Ok(Overview {
            within: self.outer_domains,
            total: self.total.to_wire(self.query.domain.as_deref(), states),
            domains: domains.collect(),
            more_domains,
            matching_nodes: self.matching_nodes,
            nodes: self.nodes,
            next: self.next_cursor,
        })
    }
}

fn needs_attention(node: &NodeStatus, gpus: &GpusByState) -> bool {
    convert::node::state(node) != NodeState::Open
        || node.health.silent
        || node.health.unconfirmed
        || !gpus.get(GpuState::Faulty).is_empty()
        || !node.health.mig.faults.is_empty()
        || has_slow_link(node)
        || node.measurement().is_some_and(|measurement| measurement.problem.is_some())
        || node.doctor_faults() > 0
}

fn has_slow_link(node: &NodeStatus) -> bool {
    node.measurement().is_some_and(|measurement| !measurement.slow_links().is_empty())
}

/// The nodes and GPUs of one domain, or of the cluster.
#[derive(Default)]
struct Counts {
    /// `None` for the whole cluster.
    level: Option<Level>,
    nodes: usize,
    simulated_nodes: usize,
    slow_nodes: usize,
    doctor_fault_nodes: usize,
    /// Indexed by [`GpuState`].
    gpus: [usize; GpuState::ALL.len()],
    amounts: Amounts,
    booked: Amounts,
}

impl Counts {
    fn add(&mut self, node: &NodeStatus, gpus: &GpusByState) {
        self.nodes += 1;
        if node.topology.is_simulated() {
            self.simulated_nodes += 1;
        }
        self.slow_nodes += usize::from(has_slow_link(node));
        self.doctor_fault_nodes += usize::from(node.doctor_faults() > 0);
        for &state in GpuState::ALL {
            self.gpus[state as usize] += gpus.get(state).len();
        }
        self.amounts += node.amounts();
        self.booked += node.booked_amounts();
    }

    fn gpus_in(&self, state: GpuState) -> usize {
        self.gpus[state as usize]
    }

    /// `domain` is `None` for the whole cluster.
    fn to_wire(&self, domain: Option<&str>, states: &[GpuState]) -> DomainUse {
        let level = self.level.map(|level| match level {
            Level::Anywhere => "zone".into(),
            level => level.to_string(),
        });
        DomainUse {
            name: domain.map(String::from),
            level,
            nodes: self.nodes,
            simulated_nodes: self.simulated_nodes,
            slow_nodes: self.slow_nodes,
            doctor_fault_nodes: self.doctor_fault_nodes,
            gpus: states.iter().map(|&state| (state, self.gpus_in(state))).collect(),
            cpus: Decimal::from_thousandths(self.amounts.millicpus),
            booked_cpus: Decimal::from_thousandths(self.booked.millicpus),
            host_memory_mib: self.amounts.host_memory_mib,
            booked_host_memory_mib: self.booked.host_memory_mib,
        }
    }
}

#[cfg(test)]
mod tests {
    use tightknit_scheduler::cluster::{Cluster, Event, Measurement};
    use tightknit_topology::Topology;

    use super::*;

    #[test]
    fn a_node_needs_attention_until_it_passes_its_tests_again() {
        let name = NodeName::new("n0").unwrap();
        let mut cluster = Cluster::default();
        cluster.apply(Event::Node(name.clone(), Arc::new(Topology::simulated_mesh())));
        for (problem, expected) in [(Some("job 1 hung".into()), true), (None, false)] {
            let measurement = Measurement { problem, ..Measurement::default() };
            cluster.apply(Event::Measurement(name.clone(), Arc::new(measurement)));
            let node = cluster.node(&name).unwrap();
            assert_eq!(needs_attention(&node, &GpusByState::basic(&node)), expected);
        }
    }
}
