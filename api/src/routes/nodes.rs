//! The routes that register, show, change and remove nodes.

use std::ops::ControlFlow;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use tightknit_client::{Node, NodeChange, NodePage, RegisteredNode};
use tightknit_scheduler::cluster::{Command, NodeName, NodeStatus, Refusal};
use tightknit_topology::Topology;
use tightknit_topology::shared::{DomainLabels, excerpt, parse_tolerant};

use super::app::App;
use super::body;
use super::extract::{PathParam, QueryParams, node_name};
use super::page::{PageBounds, list_query};
use crate::auth::Caller;
use crate::convert;
use crate::ledger::Ledger;
use crate::problem::Problem;

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct RegisterQuery {
    /// Set by an agent. A new node then takes no job before its first report, and unknown fields in
    /// a JSON topology are ignored.
    #[serde(default)]
    await_report: bool,
    /// With `await_report`: labels that name the node's domains, as comma-separated `KEY=VALUE`.
    labels: Option<String>,
}

impl RegisterQuery {
    /// The change that gives the node its labels.
    fn labelling(&self) -> Result<NodeChange, Problem> {
        let mut change = NodeChange::default();
        for label in self.labels.iter().flat_map(|list| list.split(',')) {
            // Without `await_report` the node could get a job before it has its labels.
            let Some((key, value)) = label.split_once('=').filter(|_| self.await_report) else {
                return Err(Problem::invalid(
                    "give `labels` as KEY=VALUE,KEY=VALUE, and only with `await_report`",
                ));
            };
            change.labels.insert(key.into(), Some(value.into()));
        }
        Ok(change)
    }
}

/// A node may say where it is. Other labels select nodes for jobs, so only an admin sets those.
fn check_name_domains(change: &NodeChange, domain_labels: &DomainLabels) -> Result<(), Problem> {
    match change.labels.keys().find(|key| !domain_labels.has_key(key)) {
        None => Ok(()),
        Some(key) => Err(Problem::invalid(format!(
            "the label `{}` names no domain; add it to the service's --domain-labels, or set it \
             with `tightknit nodes label`",
            excerpt(key)
        ))),
    }
}

/// Adds a node, or replaces its topology
#[utoipa::path(
    put,
    path = "/v1/nodes/{name}",
    params(("name" = String, Path), RegisterQuery),
    request_body(
        content = String,
        content_type = "text/plain",
        description = "Any topology that `tightknit topo` reads",
    ),
    responses(
        (status = 201, description = "Added", body = RegisteredNode),
        (status = 200, description = "Replaced", body = RegisteredNode),
    ),
)]
pub(super) async fn register(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
    query: QueryParams<RegisterQuery>,
    body: Body,
) -> Result<(StatusCode, Json<RegisteredNode>), Problem> {
    let name = node_name(name)?;
    caller.may_act_for_node(&name)?;
    let Query(query) = query?;
    let is_from_agent = query.await_report;
    let labelling = query.labelling()?;
    // An unknown field is a typo if a person wrote it, and a newer format if an agent did.
    let parse = if is_from_agent { parse_tolerant } else { tightknit_topology::parse };
    let reading = body::file(body, parse).await?;
    let reply = convert::node::registered(&name, &reading);
    let topology = Arc::new(reading.topology);

    let register = move |ledger: &mut Ledger| {
        let existed = ledger.cluster.has_node(&name);
        if is_from_agent {
            check_name_domains(&labelling, ledger.cluster.domain_labels())?;
            ledger.execute(Command::RegisterByAgent(name.clone(), topology))?;
            if !labelling.labels.is_empty() {
                change_node(ledger, &name, labelling)?;
            }
        } else {
            ledger.execute(Command::Register(name, topology))?;
        }
        Ok(if existed { StatusCode::OK } else { StatusCode::CREATED })
    };
    let status = app.writer.call(register).await?;
    Ok((status, Json(reply)))
}

/// Removes a node on which nothing is allocated
#[utoipa::path(
    delete,
    path = "/v1/nodes/{name}",
    params(("name" = String, Path)),
    responses((status = 204, description = "Removed")),
)]
pub(super) async fn remove(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    app.writer.execute(Command::Remove(node_name(name)?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// A node's state, health and allocations
#[utoipa::path(
    get,
    path = "/v1/nodes/{name}",
    params(("name" = String, Path)),
    responses((status = 200, description = "The node", body = Node)),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
) -> Result<Json<Node>, Problem> {
    let name = node_name(name)?;
    // A node's token may read its own node, and no other.
    if caller.may_act_for_node(&name).is_err() {
        caller.may_read()?;
    }
    let show = move |ledger: &mut Ledger| Ok(convert::node::to_wire(&ledger.node(&name)?));
    app.writer.call(show).await.map(Json)
}

/// A node's GPUs and links, with the weights that the service uses
#[utoipa::path(
    get,
    path = "/v1/nodes/{name}/topology",
    params(("name" = String, Path)),
    responses((status = 200, description = "As `tightknit topo` dumps it", body = Object)),
)]
pub(super) async fn show_topology(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
) -> Result<Json<Topology>, Problem> {
    caller.may_read()?;
    weighted_topology(&app, node_name(name)?).await.map(Json)
}

pub(super) async fn weighted_topology(app: &App, name: NodeName) -> Result<Topology, Problem> {
    let topology =
        app.writer.call(move |ledger| Ok(ledger.cluster.weighted_topology(&name))).await?;
    Ok(topology.ok_or(Refusal::UnknownNode)?)
}

list_query!(ListQuery {});

/// The nodes, in order of name
#[utoipa::path(
    get,
    path = "/v1/nodes",
    params(ListQuery),
    responses((status = 200, description = "One page", body = NodePage)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<ListQuery>,
) -> Result<Json<NodePage>, Problem> {
    caller.may_read()?;
    let Query(ListQuery { cursor, limit }) = query?;
    let bounds = PageBounds::new(cursor.as_deref(), limit, |text| NodeName::new(text).ok())?;
    let start = (NodePage::default(), bounds.limit);
    let scan = app.writer.scan_nodes(bounds.first, start, |(page, limit), node| {
        if page.items.len() == *limit {
            page.next = Some(node.name.to_string());
            return ControlFlow::Break(());
        }
        page.items.push(convert::node::to_wire(node));
        ControlFlow::Continue(())
    });
    let (page, _) = scan.await?;
    Ok(Json(page))
}

/// Labels, cordons, drains, opens or confirms a node
#[utoipa::path(
    patch,
    path = "/v1/nodes/{name}",
    params(("name" = String, Path)),
    request_body = NodeChange,
    responses((status = 200, description = "The node after the change", body = Node)),
)]
pub(super) async fn change(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
    body: Body,
) -> Result<Json<Node>, Problem> {
    caller.may_administer()?;
    let name = node_name(name)?;
    let change = body::json(body).await?;
    app.writer.call(move |ledger| change_node(ledger, &name, change)).await.map(Json)
}

fn change_node(ledger: &mut Ledger, name: &NodeName, change: NodeChange) -> Result<Node, Problem> {
    let NodeChange { confirm, forget_agent, .. } = change;
    let node = ledger.node(name)?;
    check_preconditions(&change, &node)?;
    let old_settings = node.settings.clone();
    let settings = convert::request::changed_settings(old_settings, change)?;
    ledger.execute(Command::Configure(name.clone(), settings))?;
    if forget_agent {
        ledger.execute(Command::ForgetAgent(name.clone()))?;
    } else if confirm {
        ledger.execute(Command::Confirm(name.clone()))?;
    }
    Ok(convert::node::to_wire(&ledger.node(name)?))
}

/// Keeps a change from overwriting another that its sender has not seen.
fn check_preconditions(change: &NodeChange, node: &NodeStatus) -> Result<(), Problem> {
    let state = convert::node::state(node);
    let note = node.settings.note.as_deref().unwrap_or_default();
    let is_as_expected = change.if_state.is_none_or(|expected| expected == state)
        && change.if_note.as_ref().is_none_or(|expected| expected == note);
    if is_as_expected {
        return Ok(());
    }
    let state = serde_json::json!(state);
    let state = state.as_str().unwrap_or_default();
    let with_note =
        if note.is_empty() { String::new() } else { format!(", with the note `{note}`") };
    let detail =
        format!("node {} has changed: it is now {state}{with_note}; look at it again", node.name);
    Err(Problem::conflict("node_changed", detail))
}
