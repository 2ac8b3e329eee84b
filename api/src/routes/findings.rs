//! The route that lists the findings of `tightknit doctor` for all nodes.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Query, State};
use serde_json::json;
use tightknit_client::{FindingPage, NodeFinding};
use tightknit_scheduler::cluster::NodeName;
use tightknit_topology::{Reading, Topology};
use tokio::sync::Semaphore;

use super::app::App;
use super::extract::QueryParams;
use super::page::{PageBounds, list_query};
use super::throttle::{self, run_blocking};
use crate::auth::Caller;
use crate::ledger::Ledger;
use crate::problem::Problem;
use crate::writer::{Portion, Progress};

/// Limits the pages that are examined at once, because each holds a copy of its topologies.
static PAGE_PERMITS: Semaphore = Semaphore::const_new(2);

list_query!(ListQuery {});

/// What `tightknit doctor` finds in the registered topologies
///
/// `limit` counts the nodes that are examined, so a page may be empty and still have a `next`.
#[utoipa::path(
    get,
    path = "/v1/findings",
    params(ListQuery),
    responses((status = 200, description = "One page", body = FindingPage)),
)]
pub(super) async fn list(
    State(app): State<Arc<App>>,
    caller: Caller,
    query: QueryParams<ListQuery>,
) -> Result<Json<FindingPage>, Problem> {
    caller.may_read()?;
    let Query(ListQuery { cursor, limit }) = query?;
    let bounds = PageBounds::new(cursor.as_deref(), limit, |text| NodeName::new(text).ok())?;
    let permit = throttle::acquire(&PAGE_PERMITS).await?;
    let nodes = NodesToExamine { next: bounds.first, limit: bounds.limit, topologies: Vec::new() };
    let nodes = app.writer.scan(nodes, NodesToExamine::read_portion).await?;
    // The examination holds the permit, since it goes on even if the caller disconnects.
    let examine = move || {
        let _permit = permit;
        nodes.examine()
    };
    run_blocking(examine).await.map(Json)
}

struct NodesToExamine {
    /// The first node that has not been copied.
    next: Option<NodeName>,
    limit: usize,
    topologies: Vec<(NodeName, Topology)>,
}

impl NodesToExamine {
    fn read_portion(&mut self, ledger: &Ledger, portion: &mut Portion) -> Progress {
        let start = self.next.take();
        for node in ledger.cluster.nodes_from(start.as_ref()) {
            let is_full = self.topologies.len() == self.limit;
            if is_full || portion.is_over() {
                self.next = Some(node.name.clone());
                return if is_full { Progress::Finished } else { Progress::Unfinished };
            }
            if let Some(topology) = ledger.cluster.weighted_topology(node.name) {
                self.topologies.push((node.name.clone(), topology));
            }
        }
        Progress::Finished
    }

    fn examine(self) -> FindingPage {
        let mut page = FindingPage::default();
        page.next = self.next.map(|name| name.to_string());
        for (name, topology) in self.topologies {
            let reading = Reading::from(topology);
            for finding in reading.diagnose(None) {
                let mut item = NodeFinding::default();
                item.node = name.to_string();
                item.simulated = reading.topology.is_simulated();
                item.check = json!(finding.check).as_str().unwrap_or_default().into();
                item.severity = finding.severity.to_string();
                item.gpus = finding.gpus;
                item.summary = finding.summary;
                item.evidence = finding.evidence;
                item.cost = finding.cost;
                item.fix = finding.fix;
                page.items.push(item);
            }
        }
        page
    }
}
