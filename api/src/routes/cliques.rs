use axum::Json;
use axum::body::Body;
use axum::extract::State;
use tightknit_client::{JoinReply, JoinRequest};
use tightknit_collectives::Rendezvous;

use super::allocations::is_allocation_id;
use super::{App, Name, body};
use crate::ledger::Ledger;
use crate::problem::Problem;

pub(super) async fn join(
    State(app): State<App>,
    name: Name,
    body: Body,
) -> Result<Json<JoinReply>, Problem> {
    let name = name?.0;
    let request: JoinRequest = body::json(body).await?;
    let hold = Rendezvous::hold_time(&request);
    // So that the ranks of an allocation that has ended cannot found a clique under its id.
    let join = move |ledger: &mut Ledger| match is_allocation_id(&name) {
        true => ledger.join(&name.into(), request),
        false => ledger.join_named(name, request),
    };
    let (reply, mut changes) = app.writer.call(join).await?;
    if reply.generation.is_none() {
        let _ = tokio::time::timeout(hold, changes.changed()).await;
    }
    Ok(Json(reply))
}
