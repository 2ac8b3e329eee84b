//! The parts of a URL as handlers take them.
//!
//! Each is a `Result`. A handler can therefore check its caller first, and a part that cannot be
//! parsed is answered as a [`Problem`], not with axum's plain text.

use axum::extract::rejection::{PathRejection, QueryRejection};
use axum::extract::{Path, Query};
use tightknit_scheduler::cluster::{AllocationId, NodeName};
use tightknit_scheduler::jobs::JobId;

use super::app::App;
use crate::ledger::is_short_id;
use crate::problem::Problem;

/// The variable parts of a route's path.
pub(super) type PathParam<T = String> = Result<Path<T>, PathRejection>;
pub(super) type QueryParams<T> = Result<Query<T>, QueryRejection>;

pub(super) fn node_name(path: PathParam) -> Result<NodeName, Problem> {
    let Path(name) = path?;
    Ok(NodeName::new(&name)?)
}

/// The allocation that a path names, by its id or its short id.
pub(super) async fn allocation_id(app: &App, path: PathParam) -> Result<AllocationId, Problem> {
    let Path(id) = path?;
    if !is_short_id(&id) {
        return Ok(AllocationId::from(id));
    }
    app.writer.call(move |ledger| ledger.find_by_short_id(&id)).await
}

pub(super) fn job_id(path: PathParam) -> Result<JobId, Problem> {
    let Path(id) = path?;
    id.parse().map_err(Problem::not_found)
}
