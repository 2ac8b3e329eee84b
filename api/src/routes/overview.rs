//! What the GPUs of the cluster or of one domain are doing, counted by the domains in it.
//!
//! The nodes are counted a slice at a time, and one overview at a time, so that no other call waits
//! for more than a slice. The counts of a large cluster are therefore not of one instant.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use tightknit_client::NodeState;
use tightknit_scheduler::GpuSet;
use tightknit_scheduler::cluster::{NodeName, NodeStatus};
use tightknit_topology::{Domains, Withheld};
use tokio::sync::Semaphore;
use utoipa::ToSchema;

use super::page::{self, list_query};
use super::{App, Parameters, body, nodes};
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::usage::Usage;

const SLICE_NODES: usize = 1024;
const MAX_DOMAINS: usize = 1000;

static COUNTS: Semaphore = Semaphore::const_new(1);

list_query!(OverviewQuery {
    /// The domain to look at; the whole cluster if left out.
    domain: Option<String>,
    /// Lists only the nodes with a GPU in this state, and puts the domains with the most first.
    #[param(inline)]
    state: Option<GpuState>,
    /// Lists only the nodes with this in their name.
    name: Option<String>,
});

/// `stranded` is free on a partly used node. `closed` is in MIG mode, or idle on a node that takes no job.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum GpuState {
    Free,
    Stranded,
    Busy,
    Faulty,
    Closed,
}

const STATES: [GpuState; 5] =
    [GpuState::Free, GpuState::Stranded, GpuState::Busy, GpuState::Faulty, GpuState::Closed];

#[derive(Serialize, ToSchema)]
pub(super) struct Overview {
    /// The domains around the one asked for, outermost first.
    within: Vec<String>,
    total: DomainUse,
    /// The domains directly in it, by name: at most 1,000.
    domains: Vec<DomainUse>,
    /// How many more there are.
    more_domains: usize,
    /// How many of its nodes the query matches.
    matching_nodes: usize,
    /// One page of those, by name.
    nodes: Vec<NodeUse>,
    /// The cursor of the next page, if there is one.
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct DomainUse {
    /// `None` for the whole cluster.
    name: Option<String>,
    /// `nvlink`, `rack` or `spine`; `None` for the whole cluster.
    level: Option<String>,
    nodes: usize,
    simulated_nodes: usize,
    /// How many GPUs are `free`, `stranded`, `busy`, `faulty` and `closed`.
    #[schema(value_type = BTreeMap<String, usize>)]
    gpus: BTreeMap<GpuState, usize>,
}

#[derive(Serialize, ToSchema)]
struct NodeUse {
    name: String,
    /// Its innermost domain.
    domain: Option<String>,
    state: NodeState,
    simulated: bool,
    /// By index.
    gpus: Vec<GpuState>,
}

/// What the GPUs are doing, by domain
#[utoipa::path(get, path = "/v1/overview", params(OverviewQuery),
    responses((status = 200, description = "As they stand", body = Overview)))]
pub(super) async fn show(
    State(app): State<App>,
    caller: Caller,
    query: Parameters<OverviewQuery>,
) -> Result<Json<Overview>, Problem> {
    caller.may_read()?;
    let OverviewQuery { domain, state, name, cursor, limit } = query?.0;
    let (first, limit) = page::bounds(cursor, limit, |cursor| NodeName::new(cursor).ok())?;
    let mut census = Census { domain, state, name, first, limit, ..Census::default() };
    let _turn = body::turn(&COUNTS).await?;
    loop {
        census = app.writer.call(move |ledger| Ok(census.count_slice(ledger))).await?;
        if census.uncounted.is_none() {
            return body::off_thread(|| census.into_overview()).await?.map(Json);
        }
    }
}

/// An overview while it is being counted.
#[derive(Default)]
struct Census {
    domain: Option<String>,
    state: Option<GpuState>,
    name: Option<String>,
    first: Option<NodeName>,
    limit: usize,

    uncounted: Option<NodeName>,
    listed_domains: Option<Arc<Domains>>,
    within: Vec<String>,
    total: Tally,
    inner: BTreeMap<Arc<str>, Tally>,
    matching_nodes: usize,
    nodes: Vec<NodeUse>,
}

#[derive(Default)]
struct Tally {
    nodes: usize,
    simulated_nodes: usize,
    gpus: [usize; STATES.len()],
}

impl Tally {
    fn add(&mut self, node: &NodeStatus, sets: &[GpuSet; STATES.len()]) {
        self.nodes += 1;
        self.simulated_nodes += usize::from(node.topology.is_simulated());
        self.gpus.iter_mut().zip(sets).for_each(|(count, set)| *count += set.len());
    }
}

impl Census {
    fn count_slice(mut self, ledger: &Ledger) -> Self {
        let start = self.uncounted.take();
        let mut nodes = ledger.cluster.nodes_from(start.as_ref());
        nodes.by_ref().take(SLICE_NODES).for_each(|node| self.count(&node));
        self.uncounted = nodes.next().map(|node| node.name.clone());
        self.listed_domains = ledger.cluster.domains().cloned();
        self
    }

    fn count(&mut self, node: &NodeStatus) {
        let depth = match &self.domain {
            None => Some(node.domains.len()),
            Some(name) => node.domains.iter().position(|own| **own == **name),
        };
        let Some((inside, outside)) = depth.map(|depth| node.domains.split_at(depth)) else {
            return;
        };
        if self.total.nodes == 0 {
            self.within = outside.iter().skip(1).rev().map(ToString::to_string).collect();
        }
        let sets = gpus_by_state(node);
        self.total.add(node, &sets);
        if let Some(inner) = inside.last() {
            self.inner.entry(Arc::clone(inner)).or_default().add(node, &sets);
        }

        if self.state.is_some_and(|state| sets[state as usize].is_empty())
            || self.name.as_ref().is_some_and(|part| !node.name.to_string().contains(part))
        {
            return;
        }
        self.matching_nodes += 1;
        // One past the limit gives the next page's cursor.
        if self.nodes.len() <= self.limit
            && self.first.as_ref().is_none_or(|first| node.name >= first)
        {
            let state_of =
                |gpu| STATES.into_iter().find(|&state| sets[state as usize].contains(gpu));
            self.nodes.push(NodeUse {
                name: node.name.to_string(),
                domain: node.domains.first().map(ToString::to_string),
                state: nodes::state(node),
                simulated: node.topology.is_simulated(),
                gpus: node.solver.gpus().iter().filter_map(state_of).collect(),
            });
        }
    }

    fn into_overview(mut self) -> Result<Overview, Problem> {
        if self.domain.is_some() && self.total.nodes == 0 {
            let detail = "no node counts in a domain of this name";
            return Err(Problem::new(StatusCode::NOT_FOUND, "not_found", detail));
        }
        let listed = self.listed_domains.iter().flat_map(|domains| domains.iter());
        let levels = HashMap::<_, _>::from_iter(listed.map(|domain| (&*domain.name, domain.level)));
        // Only an NVLink fabric forms a domain without being listed.
        let level = |name| levels.get(name).map_or("nvlink".into(), ToString::to_string);
        let view = |name: Option<_>, tally: &Tally| DomainUse {
            name: name.map(String::from),
            level: name.map(level),
            nodes: tally.nodes,
            simulated_nodes: tally.simulated_nodes,
            gpus: STATES.into_iter().zip(tally.gpus).collect(),
        };
        let mut inner = Vec::from_iter(&self.inner);
        inner.sort_by_key(|(_, tally)| self.state.map(|state| Reverse(tally.gpus[state as usize])));
        let shown = inner.iter().take(MAX_DOMAINS);
        let beyond = self.nodes.split_off(self.nodes.len().min(self.limit));
        Ok(Overview {
            within: self.within,
            total: view(self.domain.as_deref(), &self.total),
            domains: shown.map(|&(name, tally)| view(Some(&**name), tally)).collect(),
            more_domains: inner.len().saturating_sub(MAX_DOMAINS),
            matching_nodes: self.matching_nodes,
            nodes: self.nodes,
            next: beyond.into_iter().next().map(|node| node.name),
        })
    }
}

/// In the order of [`STATES`].
fn gpus_by_state(node: &NodeStatus) -> [GpuSet; STATES.len()] {
    let Usage { faulty, allocated, held_back, busy, withheld, closed, free } = Usage::of(node);
    let is_lost =
        |&gpu: &usize| node.topology.gpu(gpu).and_then(|gpu| gpu.withheld) == Some(Withheld::Lost);
    let lost = GpuSet::from_indices(withheld.iter().filter(is_lost)).unwrap_or_default();
    let busy = allocated | held_back | busy;
    let stranded = if busy.is_empty() { GpuSet::EMPTY } else { free };
    [free - stranded, stranded, busy, faulty | lost, closed | (withheld - lost)]
}
