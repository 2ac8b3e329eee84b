//! What a node's agent calls.

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use tightknit_client::{self as wire, Output, Taken, Work};
use tightknit_scheduler::GpuSet;
use tightknit_scheduler::cluster::{AllocationId, Command, NodeName, Owner, Report};
use tightknit_topology::MAX_GPUS;

use super::wait::WaitQuery;
use super::{App, Name, Parameters, body};
use crate::auth::Caller;
use crate::ledger::{Ledger, Topic};
use crate::problem::Problem;

const MAX_OUTPUT_BYTES: usize = 512 << 10;

/// Tells of a node's faulty and busy GPUs; a node that has reported must go on doing so
#[utoipa::path(put, path = "/v1/nodes/{name}/report", params(("name" = String, Path)), request_body = wire::Report, responses((status = 204, description = "Taken")))]
pub(super) async fn report(
    State(app): State<App>,
    caller: Caller,
    name: Name,
    body: Body,
) -> Result<StatusCode, Problem> {
    let name = NodeName::new(&name?)?;
    caller.may_speak_for(&name)?;
    let (given, mut report): (wire::Report, _) = (body::json(body).await?, Report::default());
    (report.agent.instance, report.agent.launch_address, report.endings) =
        (given.instance, given.launch_address, given.endings);
    report.faults = given.faults.into_iter().map(|fault| (fault.gpu, fault.reason)).collect();
    let set = |gpus: Vec<usize>| {
        GpuSet::from_indices(gpus)
            .ok_or_else(|| Problem::invalid("the report has an index that no GPU has"))
    };
    report.busy = set(given.busy)?;
    if given.tenants.len() > MAX_GPUS {
        return Err(Problem::invalid(format!("there are over {MAX_GPUS} tenants, the limit")));
    }
    for (tenant, gpus) in given.tenants {
        report.tenants.insert(tenant, set(gpus)?);
    }
    report.owner = match given.owner {
        wire::Owner::Service => Owner::Service,
        wire::Owner::Kubelet => Owner::Kubelet,
        wire::Owner::NodeManager => Owner::NodeManager,
        _ => {
            return Err(Problem::invalid("`owner` must be `service`, `kubelet` or `node_manager`"));
        }
    };
    app.writer.call(move |ledger| Ok(ledger.execute(Command::Report(name, report))?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// What a node's agent should run, and how many allocations have ended there
#[utoipa::path(get, path = "/v1/nodes/{name}/work", params(("name" = String, Path), WaitQuery),
    responses((status = 200, description = "With the revision of `after`, it lists no tasks", body = Work)))]
pub(super) async fn work(
    State(app): State<App>,
    caller: Caller,
    name: Name,
    query: Parameters<WaitQuery>,
) -> Result<Json<Work>, Problem> {
    let (name, shared) = (NodeName::new(&name?)?, app.clone());
    caller.may_speak_for(&name)?;
    let WaitQuery { wait_seconds, after } = query?.0;
    let look = move |ledger: &mut Ledger| {
        let work = ledger.work(&name, &shared.url, after.as_deref())?;
        let topic = (after.as_ref() == Some(&work.revision)).then(|| Topic::Node(name.clone()));
        Ok((work, topic))
    };
    app.poll(wait_seconds, look).await.map(Json)
}

/// Offers a launch's output, and waits for the reader to take it
#[utoipa::path(put, path = "/v1/nodes/{name}/output/{id}", params(("name" = String, Path), ("id" = String, Path), WaitQuery),
    request_body = Output, responses((status = 200, description = "How much has been taken", body = Taken)))]
pub(super) async fn offer_output(
    State(app): State<App>,
    caller: Caller,
    path: Result<Path<(String, String)>, PathRejection>,
    query: Parameters<WaitQuery>,
    body: Body,
) -> Result<Json<Taken>, Problem> {
    let Path((name, id)) = path?;
    let (name, id) = (NodeName::new(&name)?, AllocationId::from(id));
    caller.may_speak_for(&name)?;
    let output: Output = body::json_up_to(body, MAX_OUTPUT_BYTES).await?;
    let look = move |ledger: &mut Ledger| {
        let (count, mut taken) =
            (ledger.offer_output(&id, &name, output.clone())?, Taken::default());
        taken.taken.insert(name.to_string(), count);
        Ok((taken, (count <= output.first).then(|| Topic::Taken(id.clone(), name.clone()))))
    };
    app.poll(query?.wait_seconds, look).await.map(Json)
}
