//! Works out what a node's agent should run.

use tightknit_client::shared::Capabilities;
use tightknit_client::{Task, Work};
use tightknit_scheduler::cluster::{AllocationId, Cluster, NodeName, Refusal};

use super::keys::KeyIndex;
use super::launches::Launches;
use crate::convert::allocation::{CliqueEndpoint, containers, revision};
use crate::store::LaunchRecord;

/// An agent's request for its work.
pub(crate) struct WorkQuery<'a> {
    pub node: &'a NodeName,
    /// The revision that the agent already has.
    pub known_revision: Option<&'a str>,
    /// What the agent that asks can do.
    pub capabilities: &'a Capabilities,
    /// The URL at which ranks reach the service.
    pub service_url: &'a str,
}

/// A node's work. If the agent has the current revision, the reply lists no tasks.
pub(super) fn work_for(
    query: &WorkQuery,
    cluster: &Cluster,
    launches: &Launches,
    keys: &KeyIndex,
) -> Result<Work, Refusal> {
    let node = cluster.node(query.node).ok_or(Refusal::UnknownNode)?;
    let mut launched: Vec<(&AllocationId, &LaunchRecord)> = Vec::new();
    for &(id, _) in &node.holders {
        if let Some(record) = launches.record(id) {
            launched.push((id, record));
        }
    }
    launched.sort_by_key(|&(id, _)| id);

    let mut work = Work::default();
    work.endings = node.health.release_epoch;
    let stop_flags: Vec<_> = launched.iter().map(|(id, record)| (id, record.stop)).collect();
    work.revision = revision((work.endings, stop_flags));
    // The environment of a large gang takes time to make, so it is not made again.
    if query.known_revision == Some(&work.revision) {
        return Ok(work);
    }

    for (id, record) in launched {
        let allocation = cluster.allocation(id).ok_or(Refusal::UnknownAllocation)?;
        let endpoint = CliqueEndpoint { url: query.service_url, secret: Some(&keys.of(id).secret) };
        let mut task = Task::default();
        task.allocation = id.to_string();
        task.owner = record.owner.clone();
        task.instance = record.instances.get(query.node).cloned().unwrap_or_default();
        if query.capabilities.missing_for(&record.launch).is_empty() {
            task.launch = record.launch.clone();
            task.stop = record.stop;
        } else {
            // An older agent has replaced the one that the launch was checked against, and might
            // fail to parse the whole reply. It gets no command, and reports the task as failed.
            task.stop = true;
        }
        task.first_address = record.first_address.clone();
        task.containers = containers(cluster, allocation, Some(&endpoint), Some(query.node));
        work.tasks.push(task);
    }
    Ok(work)
}
