//! Converts request bodies into the core's types.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tightknit_client as wire;
use tightknit_client::shared::Capabilities;
use tightknit_scheduler::cluster::{
    Agent, AllocationSpec, Conditions, ExternalGang, GpuUtilization, Level, Member, MigReport,
    NodeAdmission, NodeCapacity, NodeFilter, NodeName, NodeSettings, Owner, Report, SlowLinks,
};
use tightknit_scheduler::{GpuSet, Policy, Require};

use super::resources;
use crate::problem::Problem;

const DEFAULT_DRAIN_GRACE_SECONDS: u32 = 60;

/// Converts the body of `POST /v1/allocations`, and fills in the defaults that do not depend on
/// the caller. `Caller::fill_in_defaults` does the rest.
pub(crate) fn allocation_spec(request: wire::AllocationRequest) -> Result<AllocationSpec, Problem> {
    let slice = resources::slice(&request)?;
    let required = request.require.unwrap_or_default();
    let preferred = request.prefer.unwrap_or_default();

    let mut spec = AllocationSpec::new(request.gpus);
    spec.slice = slice;
    spec.amounts = resources::amounts(request.cpus, request.host_memory_mib)?;
    spec.containers = request.containers.unwrap_or(1);
    spec.policy = policy(request.policy)?;
    spec.require = links(required.links)?;
    if preferred.links.is_some() {
        return Err(Problem::invalid(
            "the best links are always preferred; to prefer one NVLink domain, give \
             {\"level\": \"nvlink\"}",
        ));
    }
    spec.needs = conditions(required)?;
    spec.prefers = conditions(preferred)?;
    spec.mix_models = request.mix_models.unwrap_or(false);
    spec.span_zones = request.span_zones.unwrap_or(false);
    if let Some(node) = request.node {
        spec.node = Some(NodeName::new(&node)?);
    }
    spec.queue = request.queue.map(Arc::from);
    if let Some(user) = request.user
        && !user.is_empty()
    {
        spec.user = Some(user.into());
    }
    spec.priority = request.priority.unwrap_or(0);
    spec.ttl_seconds = request.ttl_seconds;
    spec.max_run_seconds = request.max_run_seconds;
    spec.wait = request.wait.unwrap_or(false);
    spec.hold_out_seconds = request.hold_out_seconds;
    Ok(spec)
}

/// Converts the body of `POST /v1/gangs`.
pub(crate) fn gang_spec(gang: wire::GangRequest) -> Result<AllocationSpec, Problem> {
    let mut spec = allocation_spec(gang.request)?;
    spec.omit_default_queue();
    let members = gang.pods.into_iter().map(|pod| Member { name: pod.name, uid: pod.uid });
    spec.set_external_gang(ExternalGang::new(members.collect(), node_filter(gang.rooms)?));
    Ok(spec)
}

/// Converts a gang's `rooms`.
pub(crate) fn node_filter(rooms: BTreeMap<String, wire::Room>) -> Result<Arc<NodeFilter>, Problem> {
    let mut filter = NodeFilter::new();
    for (node, room) in rooms {
        filter.insert(NodeName::new(&node)?, NodeCapacity::new(room.now, room.ever));
    }
    Ok(Arc::new(filter))
}

pub(crate) fn policy(policy: Option<wire::Policy>) -> Result<Policy, Problem> {
    match policy {
        None | Some(wire::Policy::Pack) => Ok(Policy::Pack),
        Some(wire::Policy::Spread) => Ok(Policy::Spread),
        Some(other) => Err(unsupported(other)),
    }
}

pub(crate) fn links(links: Option<wire::Require>) -> Result<Option<Require>, Problem> {
    match links {
        None => Ok(None),
        Some(wire::Require::Nvlink) => Ok(Some(Require::Nvlink)),
        Some(wire::Require::Socket) => Ok(Some(Require::Socket)),
        Some(other) => Err(unsupported(other)),
    }
}

fn level(level: Option<wire::Level>) -> Result<Option<Level>, Problem> {
    match level {
        None => Ok(None),
        Some(wire::Level::Nvlink) => Ok(Some(Level::Nvlink)),
        Some(wire::Level::Node) => Ok(Some(Level::Node)),
        Some(wire::Level::Rack) => Ok(Some(Level::Rack)),
        Some(wire::Level::Spine) => Ok(Some(Level::Spine)),
        Some(other) => Err(unsupported(other)),
    }
}

/// Converts all conditions but `links`, which the core keeps apart. `None` if none is set.
fn conditions(given: wire::Conditions) -> Result<Option<Arc<Conditions>>, Problem> {
    let conditions = Conditions {
        level: level(given.level)?,
        model: given.model,
        memory_mib: given.memory_mib,
        near_nic: given.near_nic,
        launcher: given.launcher,
        not_slow: if given.not_slow { SlowLinks::OF_NODE } else { SlowLinks::default() },
        labels: given.labels,
        ..Conditions::default()
    };
    if conditions == Conditions::default() {
        return Ok(None);
    }
    Ok(Some(Arc::new(conditions)))
}

/// Converts an agent's report, and the capabilities that came with it.
pub(crate) fn report(given: wire::Report, capabilities: Capabilities) -> Result<Report, Problem> {
    let busy = reported_gpus(given.busy)?;
    let mut tenants = BTreeMap::new();
    for (name, gpus) in given.tenants {
        tenants.insert(name, reported_gpus(gpus)?);
    }
    let mut utilization = BTreeMap::new();
    for measured in given.utilization {
        let idle_time = Duration::from_secs(measured.idle_seconds);
        utilization.insert(measured.gpu, GpuUtilization { percent: measured.percent, idle_time });
    }
    let agent = Agent {
        instance: given.instance,
        launch_address: given.launch_address,
        capabilities: super::capabilities::to_core(capabilities),
        no_limits: given.no_limits,
    };
    Ok(Report {
        agent,
        faults: given.faults.into_iter().map(|fault| (fault.gpu, fault.reason)).collect(),
        busy,
        release_epoch: given.endings,
        owner: owner(given.owner)?,
        tenants,
        utilization,
        amounts: resources::amounts(given.cpus, given.host_memory_mib)?,
        mig: MigReport {
            faults: given
                .mig_faults
                .into_iter()
                .map(|(uuid, fault)| (uuid.into(), fault))
                .collect(),
            busy: given.mig_busy.into_iter().map(Into::into).collect(),
        },
        running: given.running.into_iter().map(Into::into).collect(),
    })
}

fn reported_gpus(indices: Vec<usize>) -> Result<GpuSet, Problem> {
    GpuSet::from_indices(indices)
        .ok_or_else(|| Problem::invalid("the report has an index that no GPU has"))
}

fn owner(owner: wire::Owner) -> Result<Owner, Problem> {
    match owner {
        wire::Owner::Service => Ok(Owner::Service),
        wire::Owner::Kubelet => Ok(Owner::Kubelet),
        wire::Owner::NodeManager => Ok(Owner::NodeManager),
        _ => Err(Problem::invalid("`owner` must be `service`, `kubelet` or `node_manager`")),
    }
}

/// Applies the body of `PATCH /v1/nodes/{name}` to a node's settings.
pub(crate) fn changed_settings(
    mut settings: NodeSettings,
    change: wire::NodeChange,
) -> Result<NodeSettings, Problem> {
    if let Some(admission) = admission(&change)?
        && admission != settings.admission
    {
        settings.admission = admission;
        settings.note = None;
    }
    if change.note.is_some() {
        settings.note = change.note;
    }
    if settings.note.as_deref() == Some("") {
        settings.note = None;
    }
    if change.cpus.is_some() {
        settings.amounts.millicpus = resources::amounts(change.cpus, None)?.millicpus;
    }
    if let Some(host_memory_mib) = change.host_memory_mib {
        settings.amounts.host_memory_mib = host_memory_mib;
    }
    for (name, value) in change.labels {
        match value {
            Some(value) => settings.labels.insert(name, value),
            None => settings.labels.remove(&name),
        };
    }
    Ok(settings)
}

/// The admission that a change asks for, if it gives a `state`.
fn admission(change: &wire::NodeChange) -> Result<Option<NodeAdmission>, Problem> {
    if change.grace_seconds.is_some() && change.state != Some(wire::NodeState::Draining) {
        return Err(Problem::invalid("`grace_seconds` goes with the `state` `draining`"));
    }
    match change.state {
        None => Ok(None),
        Some(wire::NodeState::Open) => Ok(Some(NodeAdmission::Open)),
        Some(wire::NodeState::Cordoned) => Ok(Some(NodeAdmission::Cordoned)),
        Some(wire::NodeState::Draining) => {
            let grace_seconds = change.grace_seconds.unwrap_or(DEFAULT_DRAIN_GRACE_SECONDS);
            Ok(Some(NodeAdmission::Draining(grace_seconds)))
        }
        Some(_) => Err(Problem::invalid("`state` must be `open`, `cordoned` or `draining`")),
    }
}

fn unsupported(value: impl std::fmt::Debug) -> Problem {
    Problem::invalid(format!("this service does not know {value:?}"))
}
