//! A node's picture and its doctor's findings: for a registered node, or with a placement for a pasted one.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use tightknit_client as wire;
use tightknit_scheduler::shared::PlaceReport;
use tightknit_scheduler::{GpuSet, PlaceError, Request, Solver};
use tightknit_topology::{Finding, Reading, Weights};
use tokio::sync::Semaphore;

use super::{App, Name, body, nodes};
use crate::auth::Caller;
use crate::demand;
use crate::problem::Problem;

const MAX_TRIAL_BYTES: usize = 1 << 20;

/// A large irregular node takes the solver's whole budget, so trials get no more than this many cores.
static TRIALS: Semaphore = Semaphore::const_new(2);

#[derive(Serialize, utoipa::ToSchema)]
pub(super) struct Inspection {
    /// As `tightknit topo --format svg` draws it.
    svg: String,
    /// As `tightknit doctor --format json` lists them.
    #[schema(value_type = Vec<Object>)]
    findings: Vec<Finding>,
}

impl Inspection {
    fn of(reading: &Reading) -> Self {
        Self { svg: reading.topology.to_svg(&[]), findings: reading.diagnose(None) }
    }
}

/// The arguments of `tightknit place`.
#[derive(Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Trial {
    /// Any topology that `tightknit topo` reads.
    topology: String,
    /// How many GPUs the job needs.
    #[schema(minimum = 1)]
    gpus: usize,
    /// The GPUs to choose from, such as `0,1,4-7`; all if left out.
    free: Option<String>,
    policy: Option<wire::Policy>,
    require: Option<wire::Require>,
    /// `default` or `hadoop`; if left out, the topology's own, or else `default`.
    weights: Option<String>,
}

#[derive(Serialize, utoipa::ToSchema)]
pub(super) struct TrialOutcome {
    /// As `tightknit place --format json` gives it; `None` if nothing fits.
    #[schema(value_type = Option<Object>)]
    placement: Option<PlaceReport>,
    /// Why nothing fits.
    reason: Option<String>,
    /// The GPUs that it could choose from.
    free: Vec<usize>,
    /// What was doubtful in the topology.
    warnings: Vec<String>,
    inspection: Inspection,
}

/// A node's picture, and what is wrong with its links
#[utoipa::path(get, path = "/v1/nodes/{name}/inspection", params(("name" = String, Path)),
    responses((status = 200, description = "Of the topology as registered", body = Inspection)))]
pub(super) async fn show(
    State(app): State<App>,
    caller: Caller,
    name: Name,
) -> Result<Json<Inspection>, Problem> {
    caller.may_read()?;
    let reading = nodes::topology(&app, name).await?.into();
    body::off_thread(move || Inspection::of(&reading)).await.map(Json)
}

/// Places a job on a pasted node; nothing is stored
#[utoipa::path(post, path = "/v1/playground", request_body = Trial,
    responses((status = 200, description = "Also when nothing fits", body = TrialOutcome)))]
pub(super) async fn try_placement(
    caller: Caller,
    body: Body,
) -> Result<Json<TrialOutcome>, Problem> {
    caller.may_read()?;
    let trial = body::json_up_to(body, MAX_TRIAL_BYTES).await?;
    // The work keeps the turn, since it goes on when its caller has left.
    let turn = body::turn(&TRIALS).await?;
    body::off_thread(move || (run(trial), turn)).await?.0.map(Json)
}

fn run(trial: Trial) -> Result<TrialOutcome, Problem> {
    let mut reading =
        tightknit_topology::parse(trial.topology.as_bytes()).map_err(Problem::invalid)?;
    if let Some(name) = trial.weights {
        let unknown = || Problem::invalid("`weights` must be `default` or `hadoop`");
        reading.topology =
            reading.topology.with_weights(&Weights::named(&name).ok_or_else(unknown)?);
    }
    let solver = Solver::new(&reading.topology);
    let free =
        trial.free.map(|list| list.parse::<GpuSet>()).transpose().map_err(Problem::invalid)?;
    let mut request = Request::new(trial.gpus, free.unwrap_or(solver.gpus()));
    (request.policy, request.require) =
        (demand::policy(trial.policy)?, demand::links(trial.require)?);
    let (placement, reason) = match solver.explain(&request) {
        Ok(why) => (Some(PlaceReport::new(&reading.topology, &why)), None),
        Err(PlaceError::NoFit(reason)) => (None, Some(reason.to_string())),
        Err(error) => return Err(Problem::invalid(error)),
    };
    Ok(TrialOutcome {
        placement,
        reason,
        free: (request.free & solver.usable_gpus()).iter().collect(),
        warnings: reading.warnings.iter().map(ToString::to_string).collect(),
        inspection: Inspection::of(&reading),
    })
}
