use axum::Json;
use axum::body::Body;
use axum::extract::State;
use tightknit_client::{JoinReply, JoinRequest};
use tightknit_collectives::Rendezvous;

use super::allocations::is_allocation_id;
use super::{App, Name, body};
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;

/// One round of a rendezvous
///
/// An allocation's clique needs only its secret. One that is formed by name needs a token too.
#[utoipa::path(post, path = "/v1/cliques/{name}/join", params(("name" = String, Path)), request_body = JoinRequest,
    security((), ("token" = [])), responses((status = 200, description = "Formed, or still forming", body = JoinReply)))]
pub(super) async fn join(
    State(app): State<App>,
    caller: Result<Caller, Problem>,
    name: Name,
    body: Body,
) -> Result<Json<JoinReply>, Problem> {
    let name = name?.0;
    // So that the ranks of an allocation that has ended cannot found a clique under its id.
    let (is_named, owner) = match is_allocation_id(&name) {
        true => (false, caller.ok()),
        false => (true, caller?.may_form_cliques().map(|()| None)?),
    };
    let request: JoinRequest = body::json(body).await?;
    let hold = Rendezvous::hold_time(&request);
    let join = move |ledger: &mut Ledger| {
        if is_named {
            return ledger.join_named(name, request);
        }
        let id = name.into();
        owner
            .filter(|caller| caller.user().is_some())
            .map_or(Ok(()), |user| user.may_control(ledger.allocation(&id)?))?;
        ledger.join(&id, request)
    };
    let (reply, mut changes) = app.writer.call(join).await?;
    if reply.generation.is_none() {
        let _ = tokio::time::timeout(hold, changes.changed()).await;
    }
    Ok(Json(reply))
}
