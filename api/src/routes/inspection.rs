//! A node's picture and the findings of `tightknit doctor`: for a registered node, or together with
//! a placement for a topology that is pasted into the playground.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use tightknit_client as wire;
use tightknit_scheduler::shared::PlaceReport;
use tightknit_scheduler::{GpuSet, PlaceError, Request, Solver};
use tightknit_topology::{Finding, Reading, Weights};
use tokio::sync::Semaphore;

use super::app::App;
use super::extract::{PathParam, node_name};
use super::throttle::{self, run_blocking};
use super::{body, nodes};
use crate::auth::Caller;
use crate::convert;
use crate::problem::Problem;

const MAX_TRIAL_BYTES: usize = 1 << 20;

/// Limits the trials that run at once. A large irregular node takes the solver's whole budget, and
/// so a core for a while.
static TRIAL_PERMITS: Semaphore = Semaphore::const_new(2);

#[derive(Serialize, utoipa::ToSchema)]
pub(super) struct Inspection {
    /// The node's picture, as `tightknit topo --format svg` draws it.
    svg: String,
    /// The findings, as `tightknit doctor --format json` lists them.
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
    /// The placement, as `tightknit place --format json` gives it; `None` if nothing fits.
    #[schema(value_type = Option<Object>)]
    placement: Option<PlaceReport>,
    /// Why nothing fits.
    reason: Option<String>,
    /// The GPUs that the placement could use.
    free: Vec<usize>,
    /// What was doubtful in the topology.
    warnings: Vec<String>,
    inspection: Inspection,
}

/// A node's picture, and what is wrong with its links
#[utoipa::path(
    get,
    path = "/v1/nodes/{name}/inspection",
    params(("name" = String, Path)),
    responses((status = 200, description = "For the registered topology", body = Inspection)),
)]
pub(super) async fn show(
    State(app): State<Arc<App>>,
    caller: Caller,
    name: PathParam,
) -> Result<Json<Inspection>, Problem> {
    caller.may_read()?;
    let topology = nodes::weighted_topology(&app, node_name(name)?).await?;
    let reading = Reading::from(topology);
    run_blocking(move || Inspection::of(&reading)).await.map(Json)
}

/// Places a job on a pasted topology; nothing is stored
#[utoipa::path(
    post,
    path = "/v1/playground",
    request_body = Trial,
    responses((
        status = 200,
        description = "The placement, or why nothing fits",
        body = TrialOutcome,
    )),
)]
pub(super) async fn try_placement(
    caller: Caller,
    body: Body,
) -> Result<Json<TrialOutcome>, Problem> {
    caller.may_read()?;
    let trial: Trial = body::json_up_to(body, MAX_TRIAL_BYTES).await?;
    let permit = throttle::acquire(&TRIAL_PERMITS).await?;
    // The trial holds the permit, since it goes on even if the caller disconnects.
    let run = move || {
        let _permit = permit;
        trial.run()
    };
    run_blocking(run).await?.map(Json)
}

impl Trial {
    fn run(&self) -> Result<TrialOutcome, Problem> {
        let reading = self.read_topology()?;
        let solver = Solver::new(&reading.topology);
        let request = self.request(&solver)?;
        let mut outcome = TrialOutcome {
            placement: None,
            reason: None,
            free: (request.free & solver.usable_gpus()).iter().collect(),
            warnings: reading.warnings.iter().map(ToString::to_string).collect(),
            inspection: Inspection::of(&reading),
        };
        match solver.explain(&request) {
            Ok(explanation) => {
                let report = PlaceReport::new(&reading.topology, &solver, &request, &explanation);
                outcome.placement = Some(report);
            }
            Err(PlaceError::NoFit(reason)) => outcome.reason = Some(reason.to_string()),
            Err(error) => return Err(Problem::invalid(error)),
        }
        Ok(outcome)
    }

    fn read_topology(&self) -> Result<Reading, Problem> {
        let mut reading =
            tightknit_topology::parse(self.topology.as_bytes()).map_err(Problem::invalid)?;
        if let Some(name) = &self.weights {
            let Some(weights) = Weights::named(name) else {
                return Err(Problem::invalid("`weights` must be `default` or `hadoop`"));
            };
            reading.topology = reading.topology.with_weights(&weights);
        }
        Ok(reading)
    }

    fn request(&self, solver: &Solver) -> Result<Request, Problem> {
        let free = match &self.free {
            Some(list) => list.parse::<GpuSet>().map_err(Problem::invalid)?,
            None => solver.gpus(),
        };
        let mut request = Request::new(self.gpus, free);
        request.policy = convert::request::policy(self.policy)?;
        request.require = convert::request::links(self.require)?;
        Ok(request)
    }
}
