//! What the Kubernetes controller calls. Only these allocations land on a kubelet's nodes.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use tightknit_client::{self as wire, GangRequest};
use tightknit_scheduler::cluster::{Command, NodeName, Pods, Room, Rooms};

use super::{App, Name, allocations, body};
use crate::auth::Caller;
use crate::demand::demand;
use crate::problem::Problem;

/// Room for 5,000 nodes and as many pods, with names of 80 characters.
const MAX_BODY_BYTES: usize = 1280 << 10;

/// Asks for GPUs for a gang of pods
#[utoipa::path(post, path = "/v1/gangs",
    params(("Idempotency-Key" = Option<String>, Header, min_length = 1, max_length = 255, description = "A repeat gives the same allocation")),
    request_body = GangRequest,
    responses((status = 201, description = "Granted", body = wire::Allocation),
        (status = 202, description = "Queued", body = wire::Allocation)))]
pub(super) async fn create(
    State(app): State<App>,
    caller: Caller,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Problem> {
    caller.may_administer()?;
    let GangRequest { request, pods: members, rooms: given, .. } =
        body::json_up_to(body, MAX_BODY_BYTES).await?;
    let (mut demand, mut pods) = (demand(request)?, Pods::default());
    pods.members = members.into_iter().map(|pod| (pod.name, pod.uid)).collect();
    pods.rooms = rooms(given)?;
    demand.pods = Some(Box::new(pods));
    allocations::allocate(app, caller, &headers, demand).await
}

/// Replaces the nodes that a waiting gang's pods fit
#[utoipa::path(put, path = "/v1/gangs/{id}/rooms", params(("id" = String, Path)),
    request_body = BTreeMap<String, wire::Room>, responses((status = 204, description = "Taken, if it still waits")))]
pub(super) async fn set_rooms(
    State(app): State<App>,
    caller: Caller,
    id: Name,
    body: Body,
) -> Result<StatusCode, Problem> {
    caller.may_administer()?;
    let command =
        Command::SetRooms(id?.0.into(), rooms(body::json_up_to(body, MAX_BODY_BYTES).await?)?);
    app.writer.call(|ledger| Ok(ledger.execute(command)?)).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn rooms(given: BTreeMap<String, wire::Room>) -> Result<Arc<Rooms>, Problem> {
    let rooms =
        given.iter().map(|(node, room)| Ok((NodeName::new(node)?, Room::new(room.now, room.ever))));
    rooms.collect::<Result<_, _>>().map(Arc::new)
}
