use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use tightknit_client::{
    self as wire, Fault, Node, NodeChange, NodePage, NodeState, RegisteredNode,
};
use tightknit_scheduler::cluster::{
    Admission, Command, NodeName, NodeSettings, NodeStatus, Owner, Refusal,
};
use tightknit_topology::{Reading, Topology};

use super::page::{self, list_query};
use super::{App, Name, Parameters, body};
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;

const DRAIN_GRACE_SECONDS: u32 = 60;

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct RegisterQuery {
    /// From an agent: a new node takes no job before its first report.
    #[serde(default)]
    await_report: bool,
}

/// Adds a node, or replaces its topology
#[utoipa::path(put, path = "/v1/nodes/{name}", params(("name" = String, Path), RegisterQuery),
    request_body(content = String, content_type = "text/plain", description = "Any topology that `tightknit topo` reads"),
    responses((status = 201, description = "Added", body = RegisteredNode),
        (status = 200, description = "Replaced", body = RegisteredNode)))]
pub(super) async fn register(
    State(app): State<App>,
    caller: Caller,
    name: Name,
    query: Parameters<RegisterQuery>,
    body: Body,
) -> Result<(StatusCode, Json<RegisteredNode>), Problem> {
    let name = NodeName::new(&name?)?;
    caller.may_speak_for(&name)?;
    let command = if query?.await_report { Command::Enlist } else { Command::Register };
    let Reading { topology, warnings, .. } = body::file(body, tightknit_topology::parse).await?;

    let mut node = RegisteredNode::default();
    node.name = name.to_string();
    (node.gpu_count, node.simulated) = (topology.gpu_count(), topology.is_simulated());
    node.warnings = warnings.iter().map(ToString::to_string).collect();
    let register = move |ledger: &mut Ledger| {
        let status =
            if ledger.cluster.has_node(&name) { StatusCode::OK } else { StatusCode::CREATED };
        ledger.execute(command(name, Arc::new(topology)))?;
        Ok(status)
    };
    Ok((app.writer.call(register).await?, Json(node)))
}

/// Removes a node on which nothing is allocated
#[utoipa::path(delete, path = "/v1/nodes/{name}", params(("name" = String, Path)),
    responses((status = 204, description = "Removed")))]
pub(super) async fn remove(
    State(app): State<App>,
    caller: Caller,
    name: Name,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    let name = NodeName::new(&name?)?;
    app.writer.call(move |ledger| Ok(ledger.execute(Command::Remove(name))?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A node
#[utoipa::path(get, path = "/v1/nodes/{name}", params(("name" = String, Path)),
    responses((status = 200, description = "As it stands", body = Node)))]
pub(super) async fn show(
    State(app): State<App>,
    caller: Caller,
    name: Name,
) -> Result<Json<Node>, Problem> {
    let name = NodeName::new(&name?)?;
    caller.may_speak_for(&name).or_else(|_| caller.may_read())?;
    app.writer.call(move |ledger| Ok(view(status(ledger, &name)?))).await.map(Json)
}

/// A node's GPUs and links, with the weights that count here
#[utoipa::path(get, path = "/v1/nodes/{name}/topology", params(("name" = String, Path)),
    responses((status = 200, description = "As `tightknit topo` dumps it", body = Object)))]
pub(super) async fn show_topology(
    State(app): State<App>,
    caller: Caller,
    name: Name,
) -> Result<Json<Topology>, Problem> {
    caller.may_read()?;
    topology(&app, name).await.map(Json)
}

pub(super) async fn topology(app: &App, name: Name) -> Result<Topology, Problem> {
    let name = NodeName::new(&name?)?;
    let look = move |ledger: &mut Ledger| {
        Ok(ledger.cluster.weighted_topology(&name).ok_or(Refusal::UnknownNode)?)
    };
    app.writer.call(look).await
}

list_query!(ListQuery {});

/// The nodes, in order of name
#[utoipa::path(get, path = "/v1/nodes", params(ListQuery),
    responses((status = 200, description = "One page", body = NodePage)))]
pub(super) async fn list(
    State(app): State<App>,
    caller: Caller,
    query: Parameters<ListQuery>,
) -> Result<Json<NodePage>, Problem> {
    caller.may_read()?;
    let ListQuery { cursor, limit } = query?.0;
    let (first, limit) = page::bounds(cursor, limit, |cursor| NodeName::new(cursor).ok())?;
    let page = move |ledger: &mut Ledger| {
        let (mut nodes, mut page) =
            (ledger.cluster.nodes_from(first.as_ref()), NodePage::default());
        page.items = nodes.by_ref().take(limit).map(view).collect();
        page.next = nodes.next().map(|node| node.name.to_string());
        Ok(page)
    };
    app.writer.call(page).await.map(Json)
}

/// Labels, cordons, drains, opens or confirms a node
#[utoipa::path(patch, path = "/v1/nodes/{name}", params(("name" = String, Path)), request_body = NodeChange,
    responses((status = 200, description = "As it now stands", body = Node)))]
pub(super) async fn change(
    State(app): State<App>,
    caller: Caller,
    name: Name,
    body: Body,
) -> Result<Json<Node>, Problem> {
    caller.may_administer()?;
    let (name, change): (_, NodeChange) = (NodeName::new(&name?)?, body::json(body).await?);
    let change = move |ledger: &mut Ledger| {
        let confirm = change.confirm.then(|| Command::Confirm(name.clone()));
        let confirm = change.forget_agent.then(|| Command::ForgetAgent(name.clone())).or(confirm);
        let settings = changed(status(ledger, &name)?.settings.clone(), change)?;
        ledger.execute(Command::Configure(name.clone(), settings))?;
        confirm.into_iter().try_for_each(|command| ledger.execute(command))?;
        Ok(view(status(ledger, &name)?))
    };
    app.writer.call(change).await.map(Json)
}

fn status<'a>(ledger: &'a Ledger, name: &NodeName) -> Result<NodeStatus<'a>, Refusal> {
    ledger.cluster.node(name).ok_or(Refusal::UnknownNode)
}

fn changed(mut settings: NodeSettings, change: NodeChange) -> Result<NodeSettings, Problem> {
    let admission = match (change.state, change.grace_seconds) {
        (None, None) => settings.admission,
        (Some(NodeState::Open), None) => Admission::Open,
        (Some(NodeState::Cordoned), None) => Admission::Cordoned,
        (Some(NodeState::Draining), grace) => {
            Admission::Draining(grace.unwrap_or(DRAIN_GRACE_SECONDS))
        }
        (_, None) => {
            return Err(Problem::invalid("`state` must be `open`, `cordoned` or `draining`"));
        }
        _ => return Err(Problem::invalid("`grace_seconds` goes with the `state` `draining`")),
    };
    let old_note = settings.note.filter(|_| admission == settings.admission);
    (settings.admission, settings.note) =
        (admission, change.note.or(old_note).filter(|note| !note.is_empty()));
    for (name, value) in change.labels {
        match value {
            Some(value) => settings.labels.insert(name, value),
            None => settings.labels.remove(&name),
        };
    }
    Ok(settings)
}

pub(super) fn state(status: &NodeStatus) -> NodeState {
    match status.settings.admission {
        Admission::Open => NodeState::Open,
        Admission::Cordoned => NodeState::Cordoned,
        Admission::Draining(_) if status.holders.is_empty() => NodeState::Drained,
        Admission::Draining(_) => NodeState::Draining,
        _ => NodeState::Unknown,
    }
}

fn view(status: NodeStatus) -> Node {
    let NodeStatus { topology, settings, health, .. } = status;
    let mut node = Node::default();
    node.name = status.name.to_string();
    node.state = state(&status);
    (node.note, node.labels) = (settings.note.clone(), settings.labels.clone());
    (node.gpu_count, node.simulated) = (topology.gpu_count(), topology.is_simulated());
    node.models =
        Vec::from_iter(BTreeSet::from_iter(topology.gpus().filter_map(|gpu| gpu.model.clone())));
    (node.free, node.reserved) = (status.free.iter().collect(), status.reserved.iter().collect());
    node.allocations =
        status.holders.iter().map(|(id, gpus)| (id.to_string(), gpus.iter().collect())).collect();
    node.agent =
        health.agent.as_ref().map(|_| if health.silent { "silent" } else { "reporting" }.into());
    node.owner = match health.owner {
        Owner::Service => wire::Owner::Service,
        Owner::Kubelet => wire::Owner::Kubelet,
        Owner::NodeManager => wire::Owner::NodeManager,
        _ => wire::Owner::Unknown,
    };
    for (name, held) in &health.tenants {
        let (tenant, solver) = (node.tenants.push_mut(wire::Tenant::default()), status.solver);
        (tenant.name, tenant.gpus, tenant.cost) =
            (name.clone(), held.gpus.iter().collect(), solver.cost(held.gpus));
        tenant.ideal_cost = solver.best_cost(held.gpus.len(), solver.gpus()).unwrap_or(tenant.cost);
    }
    node.launcher = health.agent.as_ref().is_some_and(|agent| agent.launch_address.is_some());
    node.faults = health.faults.iter().map(|(&gpu, reason)| Fault::new(gpu, reason)).collect();
    (node.unconfirmed, node.busy) = (health.unconfirmed, health.busy.iter().collect());
    node.held_back = health.held_back.keys().copied().collect();
    node.domains = status.domains.iter().map(ToString::to_string).collect();
    node
}
