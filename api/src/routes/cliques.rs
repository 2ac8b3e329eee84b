//! The route by which ranks join a clique.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::{Path, State};
use tightknit_client::{JoinReply, JoinRequest};
use tightknit_collectives::Rendezvous;
use tightknit_scheduler::cluster::AllocationId;

use super::app::App;
use super::body;
use super::extract::PathParam;
use crate::auth::{Caller, Role};
use crate::ledger::{Ledger, is_allocation_id};
use crate::problem::Problem;

/// The clique that a request is for.
enum Target {
    /// An allocation's clique. Its ranks need no token, so the caller may be unknown.
    Allocation {
        id: AllocationId,
        caller: Option<Caller>,
    },
    Named(String),
}

/// One round of a rendezvous
///
/// An allocation's clique needs only its secret. A clique that is formed by name needs a token too.
#[utoipa::path(
    post,
    path = "/v1/cliques/{name}/join",
    params(("name" = String, Path)),
    request_body = JoinRequest,
    security((), ("token" = [])),
    responses((status = 200, description = "Formed, or still forming", body = JoinReply)),
)]
pub(super) async fn join(
    State(app): State<Arc<App>>,
    caller: Result<Caller, Problem>,
    name: PathParam,
    body: Body,
) -> Result<Json<JoinReply>, Problem> {
    let Path(name) = name?;
    // A name that looks like an id is never a named clique. Otherwise the ranks of an allocation
    // that has ended could form one under its id.
    let target = if is_allocation_id(&name) {
        Target::Allocation { id: AllocationId::from(name), caller: caller.ok() }
    } else {
        caller?.may_form_cliques()?;
        Target::Named(name)
    };
    let request: JoinRequest = body::json(body).await?;
    let max_wait = Rendezvous::hold_time(&request);

    let join = move |ledger: &mut Ledger| match target {
        Target::Named(name) => ledger.join_named(name, request),
        Target::Allocation { id, caller } => {
            if let Some(caller) = caller
                && caller.role() == Role::User
            {
                caller.may_control(ledger.allocation(&id)?)?;
            }
            ledger.join(&id, request)
        }
    };
    let mut joined = app.writer.call(join).await?;
    // While the clique is forming, delay the reply until there is a reason to ask again.
    if joined.reply.generation.is_none() {
        let _ = tokio::time::timeout(max_wait, joined.changes.changed()).await;
    }
    Ok(Json(joined.reply))
}
